"""The normalised propagation that GCNConv and GCN2Conv share, with PyG's `cached` behaviour."""

from __future__ import annotations

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.typing import SparseTensor

from nasc_kernels.backends.interface import wide_dtype
from nasc_kernels.graph import Graph
from nasc_kernels.graph.matrix import Matrix, make_matrix
from nasc_kernels.graph.pattern import (
    Edges,
    Loops,
    count_edges,
    count_targets,
    edge_tensor,
    for_pyg,
    is_adjacency,
    own_size,
    read_edges,
    with_loops,
)
from nasc_kernels.nn.twin import is_flipped, takes_mean, unfused_adjacency
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.routing.twins import size_reason
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.compat import gcn_cache_name


def gcn_reason(
    conv: MessagePassing,
    x: Tensor,
    edge_index: Edges,
    edge_weight: Tensor | None,
    width: int | None = None,
) -> Reason | None:
    """The reasons to fall back that only these layers have. `width` is that of the messages."""
    if isinstance(edge_weight, Tensor) and edge_weight.is_complex():
        return Why.COMPLEX_WEIGHT()
    if reason := unfused_adjacency(conv, edge_index):
        return reason
    # PyG would cache unchecked edges, and give weights a gradient of NaN where a degree is zero.
    if conv.normalize and (conv.cached or edge_weight is not None):
        return None
    return size_reason(x, edge_index, width, is_plain_sum=not conv.normalize)


def gcn_edges_for_pyg(conv: MessagePassing, x: Tensor, edge_index: Edges) -> Edges:
    """The edges for PyG's path. A `Graph` is checked as on the kernels."""
    if isinstance(edge_index, Graph) and isinstance(x, Tensor) and not conv.cached:
        rows = x.size(conv.node_dim)
        count_targets(edge_index, rows, rows if conv.normalize else None, flip=is_flipped(conv))
    return for_pyg(edge_index, sized=True)


def gcn_matrix(
    conv: MessagePassing, x: Tensor, edge_index: Edges, edge_weight: Tensor | None, improved: bool
) -> tuple[Matrix, torch.dtype]:
    """This call's matrix, and the dtype that PyG's edge weights would have."""
    normalize, flip, mean = conv.normalize, is_flipped(conv), takes_mean(conv)
    if normalize and (cache := _cached(conv, x, edge_index, edge_weight, improved)) is not None:
        (edge_index, edge_weight), normalize = cache, False
    fill, has_values = 2.0 if improved else 1.0, is_adjacency(edge_index)
    loops: Loops = "keep"
    if normalize and conv.add_self_loops:
        is_torch_csr = has_values and isinstance(edge_index, Tensor)
        loops = "add" if is_torch_csr else "replace" if has_values else "complete"
    # Normalising takes one set of nodes, but PyG sizes the result by an EdgeIndex that fits x.
    is_sized = isinstance(edge_index, EdgeIndex) and own_size(edge_index)[flip] in (None, x.size(0))
    x_dst = x if normalize and not is_sized else None
    given = None if has_values else edge_weight
    pattern, edge_weight = read_edges(edge_index, x, x_dst, None, flip, loops, given)
    if has_values:
        stored = edge_weight
        if stored is None and improved and normalize:
            edge_weight = x.new_ones(count_edges(pattern))
        if stored is not None and loops == "add" and mean:  # PyG merges the two loops of a node.
            sources, targets = edge_tensor(pattern.edges)
            edge_weight = torch.where(sources == targets, stored + fill, stored)
            pattern = with_loops(pattern, "complete")
    dtype = x.dtype if normalize else torch.bool  # bool never wins a promotion.
    if isinstance(edge_weight, Tensor):
        dtype = edge_weight.dtype if edge_weight.is_floating_point() else dtype
        edge_weight = _as_vector(edge_weight, x, count_edges(pattern), broadcasts=not normalize)
    return make_matrix(pattern, x, edge_weight, sym=bool(normalize), mean=mean, fill=fill), dtype


def _as_vector(weight: Tensor, x: Tensor, num_edges: int, broadcasts: bool) -> Tensor:
    """Weights in any of the shapes and dtypes that PyG's `message` takes."""
    if weight.dim() != 1 and weight.numel() == num_edges:
        weight = weight.flatten()
    elif broadcasts and weight.numel() == 1 and num_edges != 1:
        weight = weight.flatten().expand(num_edges)
    return weight if weight.is_floating_point() else weight.to(wide_dtype(x.dtype))


def _cached(
    conv: MessagePassing, x: Tensor, edge_index: Edges, edge_weight: Tensor | None, improved: bool
) -> tuple[Edges, Tensor | None] | None:
    """The normalised graph in PyG's own cache, which is filled first if the layer asks for it."""
    by_sparse_tensor = isinstance(edge_index, SparseTensor)
    name = gcn_cache_name(by_sparse_tensor)
    cache = getattr(conv, name)
    if cache is None and conv.cached:
        pattern, _ = read_edges(edge_index, x, x)  # Bad edges get our errors, and are not cached.
        is_whole = isinstance(edge_weight, Tensor) and not edge_weight.is_floating_point()
        if edge_weight is not None and not is_adjacency(edge_index):
            edge_weight = _as_vector(edge_weight, x, count_edges(pattern), broadcasts=False)
            shape = (count_edges(pattern),)
            checks.check_beside("edge_weight", edge_weight, x, shape, checks.FLOATS)
        loops, edges = conv.add_self_loops, for_pyg(edge_index)
        cache = gcn_norm(edges, edge_weight, x.size(0), improved, loops, conv.flow, x.dtype)
        if is_whole and not is_adjacency(edge_index):  # As without weights, x gives the dtype.
            cache = cache[0], cache[1].to(x.dtype)
        setattr(conv, name, cache)
    return (cache, None) if by_sparse_tensor and cache is not None else cache
