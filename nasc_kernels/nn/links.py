"""Reads the adjacency formats that PyG's layers accept into what the ops take."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from nasc_kernels.graph import Graph
from nasc_kernels.graph.cache import graph_for_csr
from nasc_kernels.nn.routing import is_adjacency


class Links(NamedTuple):
    edges: Tensor | Graph
    values: Tensor | None  # Those stored in an `adj_t`.
    num_targets: int | None  # Where the format states it.


def read_links(edge_index: Any, flip: bool = False) -> Links:
    if isinstance(edge_index, Graph):
        return Links(edge_index, None, edge_index.num_sources if flip else edge_index.num_targets)
    if isinstance(edge_index, EdgeIndex):
        return Links(edge_index, None, edge_index.sparse_size()[0 if flip else 1])
    if not is_adjacency(edge_index):
        return Links(edge_index, None, None)
    if isinstance(edge_index, SparseTensor):
        rowptr, col, values = edge_index.csr()
    else:
        rowptr, col = edge_index.crow_indices(), edge_index.col_indices()
        values = edge_index.values()
    if values is not None and not values.is_floating_point():
        values = values.float()
    return Links(graph_for_csr(rowptr, col, edge_index.size(1)), values, edge_index.size(0))


def densified(x: Tensor) -> Tensor:
    # Not `to_dense` on all: compiled by torch 2.7, that drops a dense tensor's gradient.
    return x if x.layout == torch.strided else x.to_dense()


def count_targets(
    x_src: Tensor, x_dst: Tensor | None, size: Any, links: Links, flip: bool = False
) -> int:
    """The number of rows of a layer's output, from the features, `size` or the edges."""
    stated = (None, None) if size is None else size
    for side, (x, rows) in enumerate(zip((x_src, x_dst), stated, strict=True)):
        if x is not None and rows is not None and x.size(0) != rows:
            raise ValueError(f"size[{side}] is {rows} but the features have {x.size(0)} rows")
    if x_dst is not None:
        return x_dst.size(0)
    if flip:
        return x_src.size(0)
    if stated[1] is not None:
        return stated[1]
    return x_src.size(0) if links.num_targets is None else links.num_targets


def reversed_bipartite(flip: bool, x: Any, size: Any = None) -> str | None:
    """A reason to fall back: PyG then sizes the result by the sources, whatever the targets."""
    if not flip:
        return None
    rows = list(size or ())
    if isinstance(x, (tuple, list)):
        rows += [features.size(0) for features in x if features is not None]
    rows = [count for count in rows if count is not None]
    if any(count != rows[0] for count in rows):
        return "flow='target_to_source' between node sets of different sizes"
    return None
