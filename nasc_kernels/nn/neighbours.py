"""NASC's aggregate h = Â x, as a matrix for the kernels and through PyG's message passing."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

from nasc_kernels.graph.matrix import Matrix, make_matrix
from nasc_kernels.graph.pattern import (
    Edges,
    Loops,
    as_edge_index,
    count_edges,
    edge_tensor,
    read_edges,
)
from nasc_kernels.nn.blocks import Widths, padded_to, pair_of, target_features
from nasc_kernels.ops.skip import split_sides
from nasc_kernels.routing.twins import NodeFeatures
from nasc_kernels.runtime import checks


class Neighbours(NamedTuple):
    """Which Â: `norm` is "sym", "mean" or None, and `flip` reverses the edges."""

    norm: str | None
    self_loops: bool
    flip: bool


def checked_sides(x: NodeFeatures, widths: Widths) -> tuple[Tensor, Tensor | None]:
    """The sources' features, and the targets' if those are given apart."""
    sources, targets = pair_of(widths)
    x_src, x_dst = split_sides(x, None if sources == targets else targets)
    if x_src.size(1) != sources:
        raise ValueError(f"x must have shape [any, {sources}], got {list(x_src.shape)}")
    if x_dst is None and sources != targets:
        raise ValueError(f"x must be a (source, target) pair, since in_channels is {widths}")
    return x_src, x_dst


def matrix_of(
    kind: Neighbours, x_src: Tensor, x_dst: Tensor | None, edge_index: Edges, weight: Tensor | None
) -> Matrix:
    loops: Loops = "complete" if kind.self_loops else "keep"
    pattern, weight = read_edges(edge_index, x_src, x_dst, None, kind.flip, loops, weight)
    rows = pattern.num_sources, pattern.num_targets
    if _is_two_sided(kind, x_dst):
        checks.check_optional("edge_weight", weight, x_src, (count_edges(pattern),), checks.FLOATS)
        weight = _two_sided(edge_tensor(pattern.edges), weight, rows, kind.flip, x_src)
        return make_matrix(pattern, x_src, weight)
    _check_sides(kind, *rows)
    return make_matrix(pattern, x_src, weight, sym=kind.norm == "sym", mean=kind.norm == "mean")


def aggregate_in_pyg(
    layer: MessagePassing,
    kind: Neighbours,
    x_src: Tensor,
    x_dst: Tensor | None,
    edge_index: Edges,
    weight: Tensor | None,
) -> Tensor:
    """h through `layer.propagate`, for PyG's hooks and explainers. The layer takes any mean."""
    if x_src.dim() < 2 or not x_src.is_floating_point():
        checks.check_features("x", x_src)
    targets = target_features(x_src, x_dst, edge_index, kind.flip)
    edges, stored = as_edge_index(edge_index)
    weight, rows = stored if weight is None else weight, (x_src.size(-2), targets.size(-2))
    padded = padded_to(x_src, targets)
    if _is_two_sided(kind, x_dst):
        weight = _two_sided(edges, weight, rows, kind.flip, x_src)
    elif kind.norm == "sym":
        _check_sides(kind, *rows)
        size, loops = padded.size(-2), kind.self_loops
        edges, weight = gcn_norm(edges, weight, size, False, loops, layer.flow, x_src.dtype)
    return layer.propagate(edges, x=padded, edge_weight=weight)[..., : targets.size(-2), :]


def _is_two_sided(kind: Neighbours, x_dst: Tensor | None) -> bool:
    return kind.norm == "sym" and not kind.self_loops and x_dst is not None


def _two_sided(
    edges: Tensor, weight: Tensor | None, rows: tuple[int, int], flip: bool, x: Tensor
) -> Tensor:
    """Each weight over the roots of its source's outgoing sum and its target's incoming sum."""
    scaled = given = x.new_ones(edges.size(1)) if weight is None else weight
    for ends, count in zip(edges.flip(0) if flip else edges, rows, strict=True):
        sums = scatter(given, ends.long(), 0, count)
        scaled = scaled * sums.masked_fill(sums == 0, float("inf")).rsqrt()[ends]
    return scaled


def _check_sides(kind: Neighbours, num_sources: int, num_targets: int) -> None:
    if kind.norm == "sym" and num_targets > num_sources:
        raise ValueError(
            f"the symmetric norm takes the targets to be the first sources, but there are "
            f"{num_targets} targets and {num_sources} sources; use backbone='sage', "
            "or add_self_loops=False"
        )
