"""The normalised propagation that GCNConv and GCN2Conv share, with PyG's `cached` behaviour."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import SparseTensor

from nasc_kernels.graph.prepare import ADD, COMPLETE, KEEP, REPLACE, edge_tensor, resolve
from nasc_kernels.nn.links import read_links
from nasc_kernels.nn.routing import for_pyg, is_adjacency, is_flipped, takes_mean
from nasc_kernels.runtime import checks


def gcn_options(
    conv: Any, x: Tensor, edge_index: Any, edge_weight: Tensor | None, improved: bool
) -> tuple[dict[str, Any], torch.dtype]:
    """`propagate`'s keywords for this call, and the dtype that PyG's edge weights would have."""
    normalize, flip = conv.normalize, is_flipped(conv)
    if normalize:
        cache = _cached(conv, x, edge_index, edge_weight, improved)
        if cache is not None:
            (edge_index, edge_weight), normalize = cache, False
    links = read_links(edge_index, flip)
    loops = COMPLETE
    if is_adjacency(edge_index):
        edge_weight = links.values
        loops = REPLACE if isinstance(edge_index, SparseTensor) else ADD
        if edge_weight is None and improved and normalize:
            edge_weight = x.new_ones(edge_tensor(links.edges).size(1))
    if isinstance(edge_weight, Tensor):
        if edge_weight.dim() == 2 and edge_weight.size(1) == 1:
            edge_weight = edge_weight.squeeze(1)
        if not (edge_weight.is_floating_point() or edge_weight.is_complex()):
            edge_weight = edge_weight.to(x.dtype)
    options = {
        "edge_index": links.edges,
        "num_targets": x.size(0) if normalize else links.num_targets,
        "flip": flip,
        "loops": loops if normalize and conv.add_self_loops else KEEP,
        "sym": bool(normalize),
        "mean": takes_mean(conv),
        "edge_weight": edge_weight,
        "fill": 2.0 if improved else 1.0,
    }
    if isinstance(edge_weight, Tensor):
        return options, edge_weight.dtype
    return options, x.dtype if normalize else torch.bool  # bool never wins a promotion.


def _cached(
    conv: Any, x: Tensor, edge_index: Any, edge_weight: Tensor | None, improved: bool
) -> tuple[Any, Tensor | None] | None:
    """The normalised graph in PyG's own cache, which is filled first if the layer asks for it."""
    by_sparse_tensor = isinstance(edge_index, SparseTensor)
    name = "_cached_adj_t" if by_sparse_tensor else "_cached_edge_index"
    cache = getattr(conv, name)
    if cache is None and conv.cached:
        edges = resolve(read_links(edge_index).edges, x, x.size(0), x.size(0))
        if edge_weight is not None and edge_weight.is_floating_point():
            checks.check_edge_weight(edge_weight, x, edge_tensor(edges).size(1))
        loops, edge_index = conv.add_self_loops, for_pyg(edge_index)
        if not is_adjacency(edge_index):
            edge_index = edge_index.long()  # Older torch cannot scatter by int32.
        cache = gcn_norm(edge_index, edge_weight, x.size(0), improved, loops, conv.flow, x.dtype)
        setattr(conv, name, cache)
    return (cache, None) if by_sparse_tensor and cache is not None else cache
