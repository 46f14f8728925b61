"""The two ways to run a layer's own steps without gathering: on the number 1, or on stand-ins."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing, aggr

from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.messages import forms
from nasc_kernels.messages.arguments import Arguments
from nasc_kernels.messages.deferral import Deferral
from nasc_kernels.messages.forms import Form
from nasc_kernels.messages.plans import Plan
from nasc_kernels.messages.rules import reduce_node, unchanged
from nasc_kernels.messages.stand_in import NARROW, Node, Scope, StandIn, realised
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import PLAIN_TYPES
from nasc_kernels.runtime.records import record_fallback

_KEPT = "the layer keeps an edge tensor"
_SEPARATE = (
    *(aggr.SumAggregation, aggr.MeanAggregation, aggr.MaxAggregation, aggr.MinAggregation),
    *(aggr.MultiAggregation, aggr.DegreeScalerAggregation, aggr.fused.FusedAggregation),
)


class _One:
    """The number 1, but a product with it is the other factor itself and no copy."""

    def __mul__(self, other: Any) -> Any:
        return other

    __rmul__ = __mul__


def record_for(conv: MessagePassing, reason: str) -> None:
    record_fallback(f"{conv.__class__.__name__}: {reason}")


def by_weights(
    conv: MessagePassing, plan: Plan, found: Arguments, pattern: Pattern, reduce: Reduce
) -> Any:
    """Aggregate a `message` that only scales its rows. Run on 1, it gives the weights."""
    name, is_compiling = plan.factor, torch.compiler.is_compiling()
    assert name is not None
    (x, side, axis, width), edges = found.gathers[name], found.ends[0].size(0)
    one = 1 if is_compiling else _One()
    given = {key: found.given[key] for key in plan.parameters["message"] if key in found.given}
    factor = conv.message(**given, **{name: one})
    weight = _weights(factor, x, axis, edges) if type(factor) in PLAIN_TYPES else None
    if weight is not None or (not isinstance(factor, Tensor) and factor == one):
        dtype = x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)
        rows = forms.reduced(Form(forms.as_rows(x, axis), weight=weight), pattern, reduce, dtype)
        return forms.from_rows(rows, x.shape, axis)
    if is_compiling or edges < 2:
        record_for(conv, "no rule for mul")
        return conv.aggregate(found.real(name) * factor, **found.for_step(plan, "aggregate"))
    scope = Scope(pattern, found.ends)
    held = [scope.gather(x, side, axis)]
    with Deferral(scope):
        held = [held[0] * factor]
    out = _aggregated(conv, plan, found, scope, held, reduce)
    _close(conv, scope, width)
    return out


@torch.compiler.disable  # After a graph break, the compiler would take up the frames inside.
def by_stand_ins(
    conv: MessagePassing,
    plan: Plan,
    step: str,
    found: Arguments,
    pattern: Pattern,
    reduce: Reduce | None,
    deferred: Collection[str],
) -> Any:
    """Run `edge_update`, or `message` and `aggregate`, with stand-ins for the `deferred` names."""
    scope, widest = Scope(pattern, found.ends), max(found.gathers[n].width for n in deferred)
    lazy = [name for name in deferred if found.gathers[name].width > 1 or widest == 1]
    given = {name: scope.gather(*found.gathers[name][:3]) for name in lazy}
    given |= found.for_step(plan, step, without=lazy)
    with Deferral(scope):
        held = [getattr(conv, step)(**given)]
    del given
    if step == "message":
        out = _aggregated(conv, plan, found, scope, held, reduce)
    else:
        if scope.has_kept(held[0]):
            scope.flush(_KEPT)
        out = realised(held.pop(), "edge_update returns a row for each edge")
    _close(conv, scope, widest)
    return out


def _weights(factor: Tensor, x: Tensor, axis: int, edges: int) -> Tensor | None:
    """`[edges, heads]`, if the factor has one number for each edge, or each edge and head."""
    if factor.layout != torch.strided or factor.device != x.device or factor.dtype not in FLOATS:
        return None
    heads, ones = factor.shape[1:2], (1,) * (x.dim() - axis - 1)
    if factor.shape == (edges, *ones):
        return factor if len(ones) == 1 else factor.reshape(edges, 1)
    if axis == 0 and x.dim() == 3 and heads == x.shape[1:2] and factor.shape == (edges, *heads, 1):
        return factor.squeeze(2)
    return None


def _aggregated(
    conv: MessagePassing,
    plan: Plan,
    found: Arguments,
    scope: Scope,
    held: list[Any],
    reduce: Reduce | None,
) -> Any:
    """`held` has the messages. Once it lets go, whatever stand-in lives is one the layer keeps."""
    if isinstance(held[0], StandIn) and held[0].node.value is None and held[0].scope is scope:
        node: Node = unchanged(scope, _itself, held[0].node)
        messages = scope.stand_in(node, _itself, (held.pop(),), {})
        if scope.has_kept(messages):
            scope.flush(_KEPT)
        elif reduce is None and not node.is_copy and _compares_messages(conv):
            scope.flush("the aggregation compares messages, which a kernel would round otherwise")
        elif reduce is None:
            given = found.for_step(plan, "aggregate")
            with Deferral(scope):
                out = conv.aggregate(messages, **given)
            return realised(out, "aggregate returns a row for each edge")
        elif (out := reduce_node(scope, node, reduce, conv.node_dim)) is not None:
            return out
        held.append(messages)
    elif scope.has_kept(None):
        scope.flush(_KEPT)
    messages = realised(held.pop(), f"no kernel takes the {reduce or 'reduction'} of this message")
    return conv.aggregate(messages, **found.for_step(plan, "aggregate"))


def _compares_messages(conv: MessagePassing) -> bool:
    """Whether the aggregation is more than sums and extremes side by side, as a variance is."""
    inner = conv.aggr_module.modules() if conv.aggr_module is not None else ()
    return any(isinstance(m, aggr.Aggregation) and type(m) not in _SEPARATE for m in inner)


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _close(conv: MessagePassing, scope: Scope, widest: int) -> None:
    scope.flush(_KEPT)
    scope.zeros = None
    width, reason = scope.obstacle or (0, "the result depends on no gathered features")
    is_minor = width < widest or width < min(scope.kernel_width, NARROW + 1)
    if not (scope.kernel_width and is_minor):
        record_for(conv, reason)
