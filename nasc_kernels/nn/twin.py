"""What the layers with kernels of their own share: their arguments, and the way to PyG's code."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import TypeVar

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import MeanAggregation

from nasc_kernels.capture.forward import run_forward
from nasc_kernels.graph import Graph
from nasc_kernels.graph.lending import lend
from nasc_kernels.graph.pattern import Edges, Sizes, count_targets, for_pyg, is_adjacency, own_size
from nasc_kernels.routing.decision import Decision, Route, acts_as
from nasc_kernels.routing.reasons import Reason, Why, record
from nasc_kernels.routing.twins import NodeFeatures
from nasc_kernels.runtime.compat import part
from nasc_kernels.runtime.nested import tensors_in

Result = TypeVar("Result")

_REFUSALS = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)


def through_pyg(
    decision: Decision, forward: Callable[..., Result], conv: MessagePassing, *args: object
) -> Result | None:
    """`forward(conv, *args)`, which is PyG's code, for a call that is off the twin's kernels.

    None if the call is here for its size alone and PyG refuses it. The twin then takes it after
    all, since its errors name the cause, and it accepts a little more.
    """
    assert decision.reason is not None
    match decision.route:
        case Route.EDGE_PROGRAM:
            return run_forward(conv, forward, args, {}, width=_message_width(conv, args))
        case Route.STOCK if is_for_size(decision):
            try:
                out = forward(conv, *args)
            except _REFUSALS:
                return None
            record(conv, decision.reason)
            return out
        case _:
            record(conv, decision.reason)
            return forward(conv, *args)


def is_for_size(decision: Decision) -> bool:
    """Whether nothing but its size keeps the call off the twin's kernels."""
    return decision.reason is not None and decision.reason.kind is Why.TOO_SMALL


def scattered(
    conv: MessagePassing, x: Tensor, edge_index: Tensor, nodes: int, weight: Tensor | None = None
) -> Tensor:
    """The operations of PyG's `propagate` without its Python, which is much of a small call."""
    sources, targets = edge_index.unbind()[:: -1 if is_flipped(conv) else 1]
    rows, targets = x.index_select(0, sources), targets.unsqueeze(1)
    rows = rows if weight is None else weight.view(-1, 1) * rows
    edges, width = rows.shape
    if edges != targets.shape[0]:
        raise ValueError(f"there are {edges} weights for one edge")
    h = rows.new_zeros(nodes, width).scatter_add_(0, targets.expand(-1, width), rows)
    if not takes_mean(conv):
        return h
    counts = h.new_zeros(nodes, 1).scatter_add_(0, targets, h.new_ones(edges, 1))
    return h.div_(counts.clamp_(min=1))


def _message_width(conv: MessagePassing, args: tuple[object, ...]) -> int:
    """The fewest values that the layer may gather as features, rather than as scores."""
    width, out = tensors_in(args)[0].size(-1), getattr(conv, "out_channels", None)
    heads = getattr(conv, "heads", None)
    return int(width if out is None else min(width, out) if heads is None else heads * out)


def reversed_bipartite(
    conv: MessagePassing, x: NodeFeatures, edge_index: Edges, size: Sizes
) -> Reason | None:
    """A reason to fall back: PyG then sizes the result by the sources, whatever the targets."""
    if not is_flipped(conv):
        return None
    x_src, x_dst = sides(x)
    rows = [x_src.size(0), None if x_dst is None else x_dst.size(0), *(size or ())]
    if x_dst is None or isinstance(edge_index, Graph):
        rows += own_size(edge_index)
    if any(count is not None and count != rows[0] for count in rows):
        return Why.REVERSED_BIPARTITE()
    return None


def unfused_adjacency(conv: MessagePassing, edge_index: Edges) -> Reason | None:
    """A reason to fall back: without its sparse product, PyG reads other weights than `adj_t`'s."""
    return Why.UNFUSED_ADJACENCY() if not conv.fuse and is_adjacency(edge_index) else None


def sized_for_pyg(
    conv: MessagePassing, route: Route, x: NodeFeatures, edge_index: Edges, size: Sizes = None
) -> tuple[Edges, Sizes]:
    """`edge_index` and `size` for a bipartite layer of PyG's. A `Graph` is checked, as if fused."""
    if not isinstance(edge_index, Graph):
        return for_pyg(edge_index), size
    x_src, x_dst = sides(x)
    dst_rows = None if x_dst is None else x_dst.size(conv.node_dim)
    count_targets(edge_index, x_src.size(conv.node_dim), dst_rows, size)
    if route is Route.EDGE_PROGRAM and not getattr(conv, "add_self_loops", False):
        return lend(edge_index), own_size(edge_index)  # With its preparation.
    return edge_index.edge_index, own_size(edge_index)


def stock_forward(base: type[MessagePassing]) -> Callable[..., Tensor]:
    """PyG's `forward` under another name, since TorchScript cannot compile `super()`."""
    forward = base.forward
    copy = FunctionType(
        forward.__code__, forward.__globals__, "_stock_forward", forward.__defaults__
    )
    copy.__annotations__ = forward.__annotations__
    return copy


def sides(x: NodeFeatures) -> tuple[Tensor, Tensor | None]:
    """The features of the sources and of the targets, as PyG's layers read `x`."""
    x_src, x_dst = (x, x) if isinstance(x, Tensor) else x
    if not isinstance(x_src, Tensor):
        raise TypeError(f"x[0] must be a tensor, got {type(x_src).__name__}")
    return x_src, x_dst


def densified(x: Tensor) -> Tensor:
    # Not `to_dense` on all: compiled by torch 2.7, that drops a dense tensor's gradient.
    return x if x.layout == torch.strided else x.to_dense()


def takes_mean(conv: MessagePassing) -> bool:
    return acts_as(part(conv, "aggr_module"), MeanAggregation)


def is_flipped(conv: MessagePassing) -> bool:
    return bool(conv.flow == "target_to_source")
