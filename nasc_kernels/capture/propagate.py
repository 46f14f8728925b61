"""`pass_messages`: a fused layer's `propagate` and `edge_updater`.

Capture would see PyG's own too. This one knows more: that the edges are checked once and for all,
and that nothing but the aggregation reads the messages.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing, aggr

from nasc_kernels.capture import softmax, variance
from nasc_kernels.capture.arguments import SOURCE, STEPS, Arguments, Gather, Signatures, collect
from nasc_kernels.capture.forward import compares_messages, is_opaque, obstacle_reason
from nasc_kernels.capture.indexing import deferred_gather
from nasc_kernels.capture.memory import is_plain
from nasc_kernels.capture.scope import Scope
from nasc_kernels.capture.session import captured, open_scope, paused, wants_recompute
from nasc_kernels.capture.stand_in import StandIn, realised
from nasc_kernels.capture.weighted import Weighted, factor_of, weighted_sum
from nasc_kernels.edges.expression import NARROW, Index
from nasc_kernels.graph import Graph
from nasc_kernels.graph.lending import as_tensors, lender_of
from nasc_kernels.graph.pattern import Pattern, is_adjacency, read_edges, without_size
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.routing.costs import is_toy, too_small_reason
from nasc_kernels.routing.decision import (
    acts_as,
    is_pygs,
    kernels_reason,
    meta_reason,
    tracer_reason,
)
from nasc_kernels.routing.reasons import Reason, Why, record
from nasc_kernels.routing.sharing import known_aggregate, report
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import part, without_function_handlers
from nasc_kernels.runtime.records import Way
from nasc_kernels.runtime.replay import as_in_forward

_REDUCTIONS: tuple[tuple[type[aggr.Aggregation], Reduce], ...] = (
    (aggr.SumAggregation, "sum"),
    (aggr.MeanAggregation, "mean"),
    (aggr.MaxAggregation, "max"),
    (aggr.MinAggregation, "min"),
)
_PYGS_LAYERS = "torch_geometric.nn.conv."
_TOO_SMALL = Why.TOO_SMALL()


def pass_messages(
    conv: MessagePassing,
    plan: Signatures,
    weighted: Weighted | None,
    driver: str,
    stock: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The result of `stock(conv, *args, **kwargs)`, which is the layer's method named `driver`."""
    if (known := known_aggregate(conv)) is not None:
        return known
    edge_index: Any = args[0] if args else kwargs.get("edge_index")
    if is_toy(edge_index) and not wants_recompute(conv):
        record(conv, _TOO_SMALL)
        return stock(conv, *args, **kwargs)
    if isinstance(edge_index, Graph):
        return pass_messages(conv, plan, weighted, driver, stock, *as_tensors(args, kwargs))
    is_compiling = torch.compiler.is_compiling()
    scope = None if is_compiling else open_scope()
    if scope is None:
        call = _planned(conv, plan, weighted, driver, stock, edge_index, len(args), kwargs)
    else:
        with without_function_handlers():  # The mode would slow each look at a size.
            call = _planned(conv, plan, weighted, driver, stock, edge_index, len(args), kwargs)
    if not isinstance(call, Reason):
        return call.edge_values() if driver == "edge_updater" else call.aggregate()
    if scope is None:
        record(conv, call)
    else:
        scope.program.account.stopped(0, call)
    return stock(conv, *args, **kwargs)


def _planned(
    conv: MessagePassing,
    plan: Signatures,
    weighted: Weighted | None,
    driver: str,
    stock: Callable[..., Any],
    edge_index: Any,
    positional: int,
    kwargs: dict[str, Any],
) -> _Passing | Reason:
    """The call's one decision, made before any of the layer's code has run."""
    if (reason := tracer_reason()) is not None:
        return reason
    steps = ("edge_update",) if driver == "edge_updater" else STEPS[:3]
    how = plain_reduction(conv) if driver == "propagate" else None
    if how is None or weighted is None or type(conv).message is not weighted.message:
        weighted = None
    x = None if wants_recompute(conv) else _first_source(plan, steps[0], kwargs)
    reason = (
        too_small_reason(edge_index, x, conv.node_dim, weighted is not None, conv)
        or _layer_reason(conv, plan, driver, stock)
        or _edges_reason(edge_index, positional)
    )
    if (reason := as_in_forward("passing", conv, reason)) is not None:
        return reason
    size = kwargs.get("size") if stock is not MessagePassing.edge_updater else None
    found = collect(conv, plan, steps, edge_index, size, kwargs)
    if isinstance(found, Reason):
        return found
    read = _read(conv, found, weighted is not None)
    return read if isinstance(read, Reason) else _Passing(conv, plan, found, read, how, weighted)


class _Passing:
    """One call whose edges have been read."""

    def __init__(
        self,
        conv: MessagePassing,
        plan: Signatures,
        found: Arguments,
        pattern: Pattern,
        how: Reduce | None,
        weighted: Weighted | None,
    ) -> None:
        self.weighted, self.is_inside_forward = weighted, False
        self.conv, self.plan, self.found, self.pattern, self.how = conv, plan, found, pattern, how

    def edge_values(self) -> Any:
        return self._in_scope(
            lambda scope: self.conv.edge_update(**self._given(scope, "edge_update"))
        )

    def aggregate(self) -> Any:
        weighted = self.weighted
        out = (
            self._in_scope(self._by_stand_ins)
            if weighted is None
            else self._by_factor(weighted.name)
        )
        return report(self.conv, self.conv.update(out, **self.found.for_step(self.plan, "update")))

    def _in_scope(self, run: Callable[[Scope], Any]) -> Any:
        scope = open_scope()
        if scope is not None and scope.program.recompute == wants_recompute(self.conv):
            self.is_inside_forward = True
            return run(scope)
        return captured(self.conv, run, self.found.given["edge_index"], is_opaque)

    def _by_factor(self, name: str) -> Any:
        conv, found, is_compiling = self.conv, self.found, torch.compiler.is_compiling()
        assert self.how is not None
        factor = factor_of(conv.message, name, found.for_step(self.plan, "message", [name]))
        call = partial(weighted_sum, found.gathers[name], factor, self.pattern, self.how)
        if is_compiling or len(found.ends[0]) < 2:
            if (out := call()) is not None:
                return out
            record(conv, Why.COMPILING() if is_compiling else Why.FEW_EDGES())
            messages = found.real(name) if factor is None else found.real(name) * factor
            return conv.aggregate(messages, **found.for_step(self.plan, "aggregate"))
        is_deferred = wants_recompute(conv) or isinstance(factor, StandIn)
        if not is_deferred and (out := self._unwatched(call, name)) is not None:
            return out

        def scaled(scope: Scope) -> Any:
            held = [self._gathered(scope, name)]
            return self._reduced(scope, held if factor is None else [held.pop() * factor])

        return self._in_scope(scaled)

    def _unwatched(self, call: Callable[[], Tensor | None], name: str) -> Tensor | None:
        if (scope := open_scope()) is None:
            return call()
        with scope.working():
            out = call()
        if out is not None:
            scope.program.account.spared(Way.KERNEL, self.found.gathers[name].width)
        return out

    def _by_stand_ins(self, scope: Scope) -> Any:
        mark = scope.mark()
        given = self._given(scope, "message")
        if given.get("ptr") is not None and self.conv.message.__module__.startswith(_PYGS_LAYERS):
            given["ptr"] = None  # They only hand it to the softmax, which is deferred without it.
        held = [self.conv.message(**given)]
        del given
        # PyG's layers park their attention weights there, and `forward` mostly drops them.
        parked = vars(self.conv).get("_alpha") if self.is_inside_forward else None
        scope.compute_kept(mark, beside=[held[0], parked])
        return self._reduced(scope, held)

    def _reduced(self, scope: Scope, held: list[Any]) -> Any:
        """`held` has the messages, and gives them up."""
        conv, messages = self.conv, held.pop()
        if isinstance(messages, StandIn) and messages.scope is scope and messages.step.is_pending:
            expr = messages.step.expr
            is_by_edge = conv.node_dim in (expr.axis, expr.axis - len(expr.shape))
            is_fit = expr.edges == len(self.found.ends[1]) and expr.dtype in FLOATS
            if self.how is not None and is_by_edge and is_fit:
                held.append(messages)
                del messages
                return scope.reduce(held, self._ends(scope)[1], self.how)
            if is_by_edge and is_fit and (out := self._with_variance(scope, messages)) is not None:
                return out
        if (out := self._softly_reduced(scope, messages)) is not None:
            return out
        compares = compares_messages(conv)
        is_copy = isinstance(messages, StandIn) and messages.step.expr.end is not None
        if compares and not (is_copy or scope.program.recompute):  # Nothing is left to gain.
            messages = realised(messages, Why.COMPARED())
            with paused(scope):
                return conv.aggregate(messages, **self.found.for_step(self.plan, "aggregate"))
        with scope.comparing(compares):
            return conv.aggregate(messages, **self._given(scope, "aggregate"))

    def _with_variance(self, scope: Scope, messages: StandIn) -> Tensor | None:
        conv, is_copy = self.conv, messages.step.expr.end is not None
        if is_copy or type(conv).aggregate is not MessagePassing.aggregate:
            return None
        if not compares_messages(conv):
            return None
        return variance.aggregated(scope, messages, self._ends(scope)[1], conv.aggr_module)

    def _softly_reduced(self, scope: Scope, messages: Any) -> Tensor | None:
        if not _aggregates_as(self.conv, aggr.SoftmaxAggregation):
            return None
        is_matrix = (
            isinstance(messages, Tensor) and messages.dim() == 2 and messages.dtype in FLOATS
        )
        if not is_matrix or self.conv.node_dim not in (0, -2):
            return None
        if len(messages) != len(self.found.ends[1]) or not messages.numel():
            return None
        own = self.conv.aggr_module
        is_semi_grad = own.semi_grad and not own.learn
        return softmax.aggregated(scope, messages, self._ends(scope)[1], own.t, is_semi_grad)

    def _given(self, scope: Scope, step: str) -> dict[str, Any]:
        gathers = {n: g for n, g in self.found.gathers.items() if _is_deferrable(g, self.found)}
        least = min(max(each.width for each in gathers.values()), NARROW + 1)
        names = [
            n for n in self.plan.parameters[step] if n in gathers and gathers[n].width >= least
        ]
        deferred = {name: self._gathered(scope, name) for name in names}
        return deferred | self.found.for_step(self.plan, step, without=names)

    def _gathered(self, scope: Scope, name: str) -> StandIn:
        tensor, side, axis, _ = self.found.gathers[name]
        with scope.working():
            return deferred_gather(scope, tensor, axis, self._ends(scope)[side])

    def _ends(self, scope: Scope) -> tuple[Index, Index]:
        with scope.working():
            pairs = zip(self.found.ends, self.found.sizes, strict=True)
            source, target = (scope.ends.index(*pair, is_checked=True) for pair in pairs)
            assert source is not None and target is not None
            scope.ends.connect(source, target, self.pattern)
        return source, target


def _first_source(plan: Signatures, step: str, kwargs: dict[str, Any]) -> Any:
    for name in plan.sources[step]:
        x = kwargs.get(name)
        if (x[0] if isinstance(x, (tuple, list)) and x else x) is not None:
            return x
    return None


def _layer_reason(
    conv: MessagePassing, plan: Signatures, driver: str, stock: Callable[..., Any]
) -> Reason | None:
    if not is_pygs(stock, driver):
        return Why.OVERRIDDEN(driver)
    for step in STEPS:
        if step in conv.__dict__:
            return Why.OVERRIDDEN(step)
    return obstacle_reason(conv) or plan.reason


def _edges_reason(edge_index: Any, positional: int) -> Reason | None:
    if is_adjacency(edge_index):
        return Why.ADJACENCY()
    if type(edge_index) is not Tensor and not isinstance(edge_index, EdgeIndex):
        return Why.EDGES()
    if edge_index.dim() != 2 or edge_index.size(0) != 2:
        return Why.EDGES()
    if edge_index.dtype not in (torch.int64, torch.int32):
        return Why.EDGES()
    return Why.POSITIONAL() if positional > 1 else None


def _is_deferrable(gather: Gather, found: Arguments) -> bool:
    tensor = gather.tensor
    is_dense = is_plain(tensor) and tensor.dtype in FLOATS and gather.width > 0
    return is_dense and tensor.device == found.ends[0].device


def plain_reduction(conv: MessagePassing) -> Reduce | None:
    for cls, how in _REDUCTIONS:  # Torch 2.7 cannot compile `next` with a default.
        if _aggregates_as(conv, cls):
            return how
    return None


def _aggregates_as(conv: MessagePassing, cls: type[aggr.Aggregation]) -> bool:
    if type(conv).aggregate is not MessagePassing.aggregate:
        return False
    aggregation = part(conv, "aggr_module")
    return acts_as(aggregation, cls) and type(aggregation).reduce is cls.reduce


def _read(conv: MessagePassing, found: Arguments, is_weighted: bool) -> Pattern | Reason:
    """The edges, or a reason to fall back that is known before any of the layer's code has run."""
    gathers = [g for g in found.gathers.values() if g.side == SOURCE and _is_deferrable(g, found)]
    if not gathers:
        return Why.NOTHING_GATHERED()
    x, _, axis, _ = gathers[0]
    missing = meta_reason(x) or (None if wants_recompute(conv) else kernels_reason(x))
    if missing := as_in_forward("kernels", conv, missing):
        return missing
    if not is_weighted and torch.compiler.is_compiling():
        return Why.COMPILING()
    if not is_weighted and len(found.ends[0]) < 2:
        return Why.FEW_EDGES()
    edge_index = found.given["edge_index"]
    graph, (sources, targets) = lender_of(edge_index), found.sizes
    if graph is not None and graph.num_sources == sources and graph.num_targets != targets:
        graph = None  # The layer has counted its targets itself.
    x = x.movedim(axis, 0) if axis else x
    size = None if sources == targets else (None, targets)
    edges = without_size(edge_index) if graph is None else graph
    try:
        return read_edges(edges, x, None, size, conv.flow == "target_to_source")[0]
    except IndexError:
        if edge_index.is_cuda:  # There PyG's gather would end in a device-side assertion.
            raise
        return Why.BAD_INDEX()
