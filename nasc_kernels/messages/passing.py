"""`pass_messages`: any layer's `propagate` and `edge_updater`, on the kernels where they apply."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing, aggr

from nasc_kernels.graph import Graph
from nasc_kernels.graph.lending import as_tensors, lender_of
from nasc_kernels.graph.pattern import Pattern, is_adjacency, read_edges, without_size
from nasc_kernels.messages.arguments import Arguments, Gather, collect
from nasc_kernels.messages.evaluation import by_stand_ins, by_weights
from nasc_kernels.messages.forms import SOURCE
from nasc_kernels.messages.plans import STEPS, Plan
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.routing.costs import too_small_reason
from nasc_kernels.routing.decision import (
    acts_as,
    is_pygs,
    kernels_reason,
    meta_reason,
    pyg_only_reason,
    tracer_reason,
    transform_reason,
)
from nasc_kernels.routing.reasons import Reason, Why, record
from nasc_kernels.routing.sharing import known_aggregate, report
from nasc_kernels.runtime import compat
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.replay import as_in_forward

_REDUCTIONS: tuple[tuple[type[aggr.Aggregation], Reduce], ...] = (
    (aggr.SumAggregation, "sum"),
    (aggr.MeanAggregation, "mean"),
    (aggr.MaxAggregation, "max"),
    (aggr.MinAggregation, "min"),
)


def pass_messages(
    conv: MessagePassing,
    plan: Plan,
    driver: str,
    stock: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The result of `stock(conv, *args, **kwargs)`, which is the layer's method named `driver`."""
    if (known := known_aggregate(conv)) is not None:
        return known
    edge_index: Any = args[0] if args else kwargs.get("edge_index")
    if isinstance(edge_index, Graph):
        return pass_messages(conv, plan, driver, stock, *as_tensors(args, kwargs))
    steps = ("edge_update",) if driver == "edge_updater" else STEPS[:3]
    reason: Reason | str | None = tracer_reason()
    if reason is None:
        reason = (
            too_small_reason(edge_index, kwargs.get(plan.sources[steps[0]]), conv.node_dim)
            or _layer_reason(conv, plan, driver, stock)
            or _edges_reason(edge_index, len(args))
        )
        reason = as_in_forward("passing", conv, reason)
    if reason is None:
        is_sized = stock is not MessagePassing.edge_updater
        size = kwargs.get("size") if is_sized else None
        found = collect(conv, plan, steps, edge_index, size, kwargs)
        if isinstance(found, str):
            reason = found
        else:
            out, reason = _attempt(conv, plan, steps[0], found)
            if reason is None:
                return report(conv, out) if driver == "propagate" else out
    record(conv, Why.STATED(reason) if isinstance(reason, str) else reason)
    return stock(conv, *args, **kwargs)


def _layer_reason(
    conv: MessagePassing, plan: Plan, driver: str, stock: Callable[..., Any]
) -> Reason | str | None:
    if compat.in_export():
        return Why.EXPORT()
    if reason := transform_reason():
        return reason
    if not is_pygs(stock, driver):
        return Why.OVERRIDDEN(driver)
    for step in STEPS:
        if step in conv.__dict__:
            return Why.OVERRIDDEN(step)
    return plan.reason or pyg_only_reason(conv)


def _edges_reason(edge_index: Any, positional: int) -> str | None:
    if is_adjacency(edge_index):
        return "the edges are an adj_t"
    if type(edge_index) is not Tensor and not isinstance(edge_index, EdgeIndex):
        return f"edge_index is a {type(edge_index).__name__}"
    if edge_index.dim() != 2 or edge_index.size(0) != 2:
        return "edge_index is not [2, edges]"
    if edge_index.dtype not in (torch.int64, torch.int32):
        return f"edge_index has the dtype {edge_index.dtype}"
    return "arguments are given by position" if positional > 1 else None


def _attempt(
    conv: MessagePassing, plan: Plan, step: str, found: Arguments
) -> tuple[Any, Reason | str | None]:
    """The result, or a reason to fall back that is known before any of the layer's code has run."""
    deferred = [
        name
        for name, gather in found.gathers.items()
        if name in plan.parameters[step] and _is_deferrable(gather, found.ends[0])
    ]
    sources = [name for name in deferred if found.gathers[name].side == SOURCE]
    if not sources:
        return None, "the sources' features are no dense floating-point tensor with channels"
    source = found.gathers[sources[0]]
    missing = meta_reason(source.tensor) or kernels_reason(source.tensor)
    if missing := as_in_forward("kernels", conv, missing):
        return None, missing
    reduce = _plain_reduction(conv) if step == "message" else None
    is_product = (
        reduce is not None and plan.factor is not None and type(conv).message is plan.message
    )
    if not is_product:
        if torch.compiler.is_compiling():
            return None, "under torch.compile, only sums and extremes of weighted rows are fused"
        if reason := as_in_forward("hooks", conv, _hooks_reason(conv)):
            return None, reason
        if found.ends[0].size(0) < 2:
            return None, "there are fewer than two edges"
    pattern = _read(conv, found, source)
    if isinstance(pattern, str):
        return None, pattern
    if reduce is not None and is_product:
        out = by_weights(conv, plan, found, pattern, reduce)
    else:
        out = by_stand_ins(conv, plan, step, found, pattern, reduce, deferred)
    return (conv.update(out, **found.for_step(plan, "update")) if step == "message" else out), None


def _is_deferrable(gather: Gather, index: Tensor) -> bool:
    tensor = gather.tensor
    is_dense = type(tensor) in compat.PLAIN_TYPES and tensor.layout == torch.strided
    return (
        is_dense and tensor.dtype in FLOATS and tensor.device == index.device and gather.width > 0
    )


def _plain_reduction(conv: MessagePassing) -> Reduce | None:
    if type(conv).aggregate is MessagePassing.aggregate:
        for cls, reduce in _REDUCTIONS:
            if acts_as(conv.aggr_module, cls) and type(conv.aggr_module).reduce is cls.reduce:
                return reduce
    return None


def _hooks_reason(conv: MessagePassing) -> str | None:
    if compat.has_global_hooks():
        return "there are global module hooks"
    for name, module in conv.named_modules():
        if module is conv:
            continue
        if isinstance(module, torch.jit.ScriptModule):
            return f"{name} is scripted"
        if compat.has_hooks(module) and not isinstance(module, MessagePassing):
            own = compat.own_parameters(module).values()
            if not any(map(torch.nn.parameter.is_lazy, own)):  # Its hook only reads a size.
                return f"{name} has hooks"
    return None


def _read(conv: MessagePassing, found: Arguments, source: Gather) -> Pattern | str:
    edge_index = found.given["edge_index"]
    graph, (sources, targets) = lender_of(edge_index), found.sizes
    if graph is not None and graph.num_sources == sources and graph.num_targets != targets:
        graph = None  # The layer has counted its targets itself.
    x = source.tensor.movedim(source.axis, 0) if source.axis else source.tensor
    size = None if sources == targets else (None, targets)
    edges = without_size(edge_index) if graph is None else graph
    try:
        return read_edges(edges, x, None, size, conv.flow == "target_to_source")[0]
    except IndexError:
        if edge_index.is_cuda:  # There PyG's gather would end in a device-side assertion.
            raise
        return "an index is out of range"
