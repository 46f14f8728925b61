"""PyG's aggregations with a variance in them, such as PNA's, with each statistic on a kernel."""

from __future__ import annotations

from functools import partial
from typing import Any, cast

from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import aggr

from nasc_kernels.capture.scope import Scope
from nasc_kernels.capture.stand_in import StandIn
from nasc_kernels.edges.expression import Index
from nasc_kernels.edges.variance import variance_of
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.runtime.compat import has_hooks

_PLAIN: dict[type, Reduce] = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_KNOWN = (*_PLAIN, aggr.VarAggregation, aggr.StdAggregation)
_KNOWN += (aggr.MultiAggregation, aggr.DegreeScalerAggregation, aggr.fused.FusedAggregation)


def aggregated(scope: Scope, messages: StandIn, index: Index, module: Module) -> Tensor | None:
    """What the aggregation `module` gives, if it is PyG's own and the kernels take its variance."""
    parts = [each for each in module.modules() if isinstance(each, aggr.Aggregation)]
    if not isinstance(module, aggr.Aggregation) or not all(map(_is_known, parts)):
        return None
    step, axis = messages.step, messages.step.expr.axis
    with scope.working():
        if (variance := scope.program.variance(step.expr, index)) is None:
            return None
        variance = scope.insured(variance, step, partial(variance_of, axis=axis, index=index))
    return _result_of(module, scope, messages, index, variance)


def _result_of(
    part: Any, scope: Scope, messages: StandIn, index: Index, variance: Tensor
) -> Tensor:
    if (how := _PLAIN.get(type(part))) is not None:
        return scope.reduce([messages], index, how)
    if type(part) is aggr.VarAggregation:
        return variance
    given = scope, messages, index, variance
    if type(part) is aggr.MultiAggregation:
        return cast(Tensor, part.combine([_result_of(each, *given) for each in part.aggrs]))
    inner = "var_aggr" if type(part) is aggr.StdAggregation else "aggr"
    known = _Knowing(part, inner, _result_of(getattr(part, inner), *given))
    where = index.tensor, None, index.count, messages.step.expr.axis
    return cast(Tensor, type(part).forward(known, messages, *where))


def _is_known(part: Module) -> bool:
    is_changed = has_hooks(part) or not vars(part).keys().isdisjoint(("forward", "reduce"))
    return type(part) in _KNOWN and not is_changed and not getattr(part, "semi_grad", False)


class _Knowing:
    """The `self` for an aggregation's own `forward`, whose inner aggregation has its result."""

    def __init__(self, module: Module, inner: str, result: Tensor) -> None:
        self._module, self._inner, self._result = module, inner, result

    def __getattr__(self, name: str) -> Any:
        return (lambda *_: self._result) if name == self._inner else getattr(self._module, name)
