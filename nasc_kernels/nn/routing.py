"""The one place that decides between the kernels and PyG's own path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.nn.aggr import MeanAggregation, SumAggregation

from nasc_kernels import backends
from nasc_kernels.graph import Graph
from nasc_kernels.graph.pattern import (
    Edges,
    Sizes,
    adjacency_reason,
    count_targets,
    for_pyg,
    is_adjacency,
    own_size,
)
from nasc_kernels.messages.evaluation import record_for
from nasc_kernels.messages.passing import acts_as, pass_messages, pyg_only_reason
from nasc_kernels.messages.plans import is_pygs, plan_for
from nasc_kernels.nn.linear import project
from nasc_kernels.nn.tap import tap_of
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import in_transform, portable_reason
from nasc_kernels.runtime.replay import as_in_forward

NodeFeatures = Tensor | Sequence[Tensor | None]  # Of all nodes, or of the sources and the targets.

_STEPS = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")
_DRIVERS = ("propagate", "edge_updater")
# The reasons that do not keep a layer without a twin off the kernels.
_FOR_ANY_LAYER = (
    "aggr is",
    "message is",
    "aggregate is",
    "update is",
    "x has 3",
    "x has 4",
    "tapped",
)


def falls_back(
    conv: MessagePassing,
    base: type,
    x: NodeFeatures,
    edge_index: Edges,
    own_reason: str | None = None,
    may_defer: bool = True,
    feeds_tap: bool = False,
) -> Any:
    """None if this call runs on the layer's own kernels, and otherwise the `self` for PyG's code.

    That is the layer, and the reason is recorded, unless its messages may still reach a kernel.
    `base` is the class whose message passing the kernels compute, and `own_reason` a reason that
    only this kind of layer has. Options can change after construction, so each call asks anew.
    With `feeds_tap`, the layer's own kernels can give its aggregate to a `Tap`.
    """
    reason = (
        portable_reason()
        or as_in_forward("reason", conv, _kernels_reason(x) or layer_reason(conv, base))
        or _input_reason(conv, x, edge_index)
        or own_reason
        or (None if feeds_tap or tap_of(conv) is None else "tapped for its aggregate")
    )
    if reason is None:
        return None
    may_defer = may_defer and not torch.compiler.is_compiling()
    if may_defer and reason.startswith(_FOR_ANY_LAYER) and vars(conv).keys().isdisjoint(_STEPS):
        return _Through(conv)
    record_for(conv, reason)
    return conv


def reversed_bipartite(
    conv: MessagePassing, x: NodeFeatures, edge_index: Edges, size: Sizes
) -> str | None:
    """A reason to fall back: PyG then sizes the result by the sources, whatever the targets."""
    if not is_flipped(conv):
        return None
    x_src, x_dst = sides(x)
    rows = [x_src.size(0), None if x_dst is None else x_dst.size(0), *(size or ())]
    if x_dst is None or isinstance(edge_index, Graph):
        rows += own_size(edge_index)
    if any(count is not None and count != rows[0] for count in rows):
        return "flow='target_to_source' between node sets of different sizes"
    return None


def unfused_adjacency(conv: MessagePassing, edge_index: Edges) -> str | None:
    """A reason to fall back: without its sparse product, PyG reads other weights than `adj_t`'s."""
    return "adj_t with `fuse` off" if not conv.fuse and is_adjacency(edge_index) else None


def sized_for_pyg(
    conv: MessagePassing, x: NodeFeatures, edge_index: Edges, size: Sizes = None
) -> tuple[Edges, Sizes]:
    """`edge_index` and `size` for a bipartite layer of PyG's. A `Graph` is checked, as if fused."""
    if not isinstance(edge_index, Graph):
        return for_pyg(edge_index), size
    x_src, x_dst = sides(x)
    dst_rows = None if x_dst is None else x_dst.size(conv.node_dim)
    count_targets(edge_index, x_src.size(conv.node_dim), dst_rows, size)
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
    return acts_as(conv.aggr_module, MeanAggregation)


def is_flipped(conv: MessagePassing) -> bool:
    return bool(conv.flow == "target_to_source")


class _Through:
    """Stands in as `self` for a twin's stock `forward`, which then runs as in any layer."""

    def __init__(self, conv: MessagePassing) -> None:
        vars(self)["conv"] = conv

    def __getattr__(self, name: str) -> Any:
        conv = vars(self)["conv"]
        tap = tap_of(conv) if name == "propagate" else None
        if name not in _DRIVERS or (name in vars(conv) and (tap is None or tap.shadowed)):
            value = getattr(conv, name)
            return partial(project, value) if isinstance(value, Linear) else value
        cls: type = type(conv)
        plan, stock = plan_for(cls), getattr(cls, name)

        def drive(*args: Any, **kwargs: Any) -> Any:
            result = pass_messages(conv, plan, name, stock, args, kwargs)
            return result if tap is None else tap.keep(result)

        return drive

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["conv"], name, value)


def layer_reason(conv: MessagePassing, base: type) -> str | None:
    if reason := pyg_only_reason(conv):
        return reason
    aggregation, cls, own = conv.aggr_module, type(conv), conv.__dict__
    if not (acts_as(aggregation, SumAggregation) or acts_as(aggregation, MeanAggregation)):
        return f"aggr is {conv.aggr}"
    for step in _STEPS:
        if getattr(cls, step) is not getattr(base, step) or step in own:
            return f"{step} is overridden"
    for driver in _DRIVERS:
        # PyG puts versions of these that it has generated on classes and instances.
        if not is_pygs(getattr(conv if driver in own else cls, driver), driver):
            return f"{driver} is overridden"
    return None


def _kernels_reason(x: NodeFeatures) -> str | None:
    first = x[0] if isinstance(x, (tuple, list)) and x else x
    return backends.missing_kernels(first) if isinstance(first, Tensor) else None


def _input_reason(conv: MessagePassing, x: NodeFeatures, edge_index: Edges) -> str | None:
    if in_transform():
        return "under a torch.func transform or forward-mode AD"
    for features in x if isinstance(x, (tuple, list)) else (x,):
        if not isinstance(features, Tensor):
            continue
        if features.dim() != 2:
            return f"x has {features.dim()} dimensions"
        if features.dtype not in FLOATS:
            return f"x has the dtype {features.dtype}"
        if features.size(1) == 0 or conv.__dict__.get("out_channels") == 0:
            return "there are no channels"
    if conv.node_dim not in (0, -2):
        return f"node_dim is {conv.node_dim}"
    return adjacency_reason(edge_index, is_flipped(conv)) if is_adjacency(edge_index) else None
