"""`decide`: the one decision of each call of a layer that has kernels of its own."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import MeanAggregation, SumAggregation

from nasc_kernels.graph.pattern import Edges, adjacency_reason, is_adjacency
from nasc_kernels.routing import costs
from nasc_kernels.routing.decision import (
    Decision,
    Route,
    acts_as,
    is_pygs,
    kernels_reason,
    pyg_only_reason,
    tracer_reason,
    transform_reason,
)
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.routing.sharing import is_heard
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import (
    in_autocast,
    in_capture,
    in_transform,
    is_plainly_eager,
    is_traced,
    part,
    version_of,
)
from nasc_kernels.runtime.replay import as_in_forward

NodeFeatures = Tensor | Sequence[Tensor | None]  # Of all nodes, or of the sources and the targets.

DRIVERS = ("propagate", "edge_updater")
_STEPS = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")
_STEPS_OF_ANY_LAYER = ("message", "aggregate", "update")
_ON_KERNELS = Decision(Route.TWIN)
_last_in_range: list[tuple[weakref.ref[Tensor], object] | None] = [None]


def decide(
    conv: MessagePassing,
    base: type,
    x: NodeFeatures,
    edge_index: Edges,
    own_reason: Reason | None = None,
    reports: bool = True,
) -> Decision:
    """This call's route. Options can change after construction, so each call asks anew.

    `base` is the class whose message passing the kernels compute, and `own_reason` a reason for
    PyG's path that only this kind of layer has. A layer that `reports` gives its aggregate to
    whoever listens.
    """
    sides = x if isinstance(x, (tuple, list)) else (x,)
    first = sides[0] if sides else None
    if isinstance(first, Tensor) and is_plainly_eager(first):  # The usual call, in few steps.
        return _by_call(conv, base, sides, edge_index, own_reason, reports)
    decision = _stock(tracer_reason() or transform_reason()) or _by_call(
        conv, base, sides, edge_index, own_reason, reports
    )
    return as_in_forward("route", conv, decision)


def _by_call(
    conv: MessagePassing,
    base: type,
    sides: Sequence[object],
    edge_index: Edges,
    own_reason: Reason | None,
    reports: bool,
) -> Decision:
    if sides and isinstance(sides[0], Tensor) and (reason := kernels_reason(sides[0])):
        return Decision(Route.STOCK, reason)
    if decision := by_layer(conv, base) or _by_input(conv, sides, edge_index):
        return decision
    if own_reason is not None:
        return Decision(Route.STOCK, own_reason)
    return _ON_KERNELS if reports or not is_heard(conv) else _as_any_layer(conv, Why.HEARD())


def size_reason(
    x: NodeFeatures, edge_index: Edges, width: int | None = None, is_plain_sum: bool = False
) -> Reason | None:
    """Why a twin that gathers `width` values an edge, or else those of `x`, is faster in PyG.

    Only the commonest inputs are weighed. Half precision stays, since the kernels sum it in fp32.
    """
    x_src, x_dst = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, x)
    if not (isinstance(x_src, Tensor) and isinstance(x_dst, Tensor)) or is_traced(x_src):
        return None
    if type(edge_index) is not Tensor or not x_src.dim() == x_dst.dim() == edge_index.dim() == 2:
        return None
    (sources, channels), targets, on_gpu = x_src.shape, x_dst.shape[0], not x_src.is_cpu
    sizes = max(sources, targets), edge_index.shape[1], channels if width is None else width
    if costs.twin_pays(*sizes, on_gpu, is_plain_sum):
        return None
    return _too_small(x_src, edge_index, sources, targets)


def typed_size_reason(
    x_src: Tensor,
    x_dst: Tensor,
    edge_index: Edges,
    weight: Tensor,
    conv: MessagePassing,
    by_masks: bool,
) -> Reason | None:
    """The same for a layer with a matrix for each relation, which PyG may take `by_masks`."""
    if type(edge_index) is not Tensor or edge_index.dim() != 2 or is_traced(x_src):
        return None
    if not (x_src.dim() and x_dst.dim()) or weight.dim() < 3:
        return None
    values = conv.out_channels
    if x_src.dim() == 2:
        values = x_src.shape[1] if by_masks else values * weight.shape[-2]
    sizes = edge_index.shape[1], conv.num_relations, values
    if costs.relations_pay(*sizes, not x_src.is_cpu, by_masks):
        return None
    return _too_small(weight, edge_index, x_src.shape[0], x_dst.shape[0])


def _too_small(x: Tensor, edge_index: Tensor, sources: int, targets: int) -> Reason | None:
    if not costs.is_open_to_choice(edge_index) or x.itemsize < 4 or in_autocast(x):
        return None
    if edge_index.dtype != torch.int64 or edge_index.shape[0] != 2:
        return None
    return Why.TOO_SMALL() if x.is_cpu or _is_in_range(edge_index, sources, targets) else None


def _is_in_range(edge_index: Tensor, sources: int, targets: int) -> bool:
    """On a GPU, PyG's gather would meet a bad index with an assertion that ends the process.

    A model's layers share one look. After a write that torch does not count, they are as stock.
    """
    if in_capture(edge_index) or in_transform() or edge_index.is_meta or not edge_index.numel():
        return False
    state, last = (version_of(edge_index), sources, targets), _last_in_range[0]
    if last is not None and last[0]() is edge_index and last[1] == state:
        return True
    bounds = edge_index.new_empty(2, 2)
    torch.aminmax(edge_index, dim=1, out=bounds.unbind())
    lowest, highest = bounds.tolist()
    if min(lowest) < 0 or highest[0] >= sources or highest[1] >= targets:
        return False
    _last_in_range[0] = None if state[0] is None else (weakref.ref(edge_index), state)
    return True


def by_layer(conv: MessagePassing, base: type) -> Decision | None:
    """None if the layer passes messages as `base` does, by a sum or mean that nobody watches."""
    if reason := pyg_only_reason(conv):
        return _stock(reason)
    aggregation, cls, own = part(conv, "aggr_module"), type(conv), conv.__dict__
    if not (acts_as(aggregation, SumAggregation) or acts_as(aggregation, MeanAggregation)):
        return _as_any_layer(conv, Why.AGGR(conv.aggr))
    for step in _STEPS:
        if getattr(cls, step) is not getattr(base, step) or step in own:
            reason = Why.OVERRIDDEN(step)
            return _as_any_layer(conv, reason) if step in _STEPS_OF_ANY_LAYER else _stock(reason)
    for driver in DRIVERS:
        if (
            is_replaced(conv, driver)
            if driver in own
            else not is_pygs(getattr(cls, driver), driver)
        ):
            return _stock(Why.OVERRIDDEN(driver))
    return None


def is_replaced(conv: MessagePassing, driver: str) -> bool:
    """Whether the instance has a `propagate` or `edge_updater` that PyG did not put there."""
    found = conv.__dict__.get(driver)
    return found is not None and (not is_pygs(found, driver) or hasattr(found, "__wrapped__"))


def _by_input(conv: MessagePassing, sides: Sequence[object], edge_index: Edges) -> Decision | None:
    for x in sides:
        if not isinstance(x, Tensor):
            continue
        if x.dim() != 2:
            reason = Why.DIMENSIONS(x.dim())
            return _as_any_layer(conv, reason) if x.dim() > 2 else _stock(reason)
        if x.dtype not in FLOATS:
            return _stock(Why.DTYPE("x", x.dtype))
        if x.size(1) == 0 or conv.__dict__.get("out_channels") == 0:
            return _stock(Why.NO_CHANNELS())
    if conv.node_dim not in (0, -2):
        return _stock(Why.NODE_DIM(conv.node_dim))
    if is_adjacency(edge_index):
        stated = adjacency_reason(edge_index, conv.flow == "target_to_source")
        return None if stated is None else _stock(Why.ADJACENCY_FORM(stated))
    return None


def _stock(reason: Reason | None) -> Decision | None:
    return None if reason is None else Decision(Route.STOCK, reason)


def _as_any_layer(conv: MessagePassing, reason: Reason) -> Decision:
    """For a reason that would not keep a layer without a twin off the kernels."""
    may_defer = not torch.compiler.is_compiling() and vars(conv).keys().isdisjoint(_STEPS)
    return Decision(Route.EDGE_PROGRAM if may_defer else Route.STOCK, reason)
