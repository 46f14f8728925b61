"""`run_forward`: whether a module's whole `forward` is worth capturing, and the call if so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing, aggr

from nasc_kernels import backends
from nasc_kernels.capture.scope import Scope
from nasc_kernels.capture.session import EXCLUDED, captured, open_scope, wants_recompute
from nasc_kernels.graph.lending import is_lent
from nasc_kernels.routing import costs
from nasc_kernels.routing.decision import pyg_only_reason, tracer_reason, transform_reason
from nasc_kernels.routing.reasons import Reason, Why, record
from nasc_kernels.runtime import compat
from nasc_kernels.runtime.nested import tensors_in
from nasc_kernels.runtime.replay import as_in_forward

BASE = "nasc_kernels_base"  # A generated class keeps the class that it was made from here.

_SEPARATE = (
    *(aggr.SumAggregation, aggr.MeanAggregation, aggr.MaxAggregation, aggr.MinAggregation),
    *(aggr.MultiAggregation, aggr.DegreeScalerAggregation, aggr.fused.FusedAggregation),
)
_COORDINATES = 4  # An input this narrow says nothing of the width of the messages.


def stock_class(cls: type) -> type | None:
    """The class that `cls` was generated from, if it was."""
    base: type | None = vars(cls).get(BASE)
    return base


def run_forward(
    module: Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_weighted: bool = False,
    width: int | None = None,
) -> Any:
    """`forward(module, *args, **kwargs)`, with its work on the edges as an edge program.

    Args:
        is_weighted: Whether its messages are weighted rows, which `propagate` fuses by itself.
        width: That of its messages, for a layer whose `propagate` is PyG's own.
    """
    is_weighted = is_weighted and not (len(args) + len(kwargs) > 2 and _has_basis(args, kwargs))
    if is_weighted and args and _is_small_sum(module, args[0]):
        return forward(module, *args, **kwargs)
    speaks = width is not None or not isinstance(module, MessagePassing)  # Else `propagate` does.
    edges, reason = 0, Why.COMPILING() if torch.compiler.is_compiling() else tracer_reason()
    if reason is None:
        edges, features, is_chosen = _sizes(args, kwargs)
        is_worth = is_chosen or _is_worth(module, edges, features, is_weighted, width)
        is_worth = wants_recompute(module) or open_scope() is not None or is_worth
        reason = obstacle_reason(module) if is_worth else Why.TOO_SMALL()
        reason = as_in_forward("capture", module, reason)
    if reason is not None:
        if speaks:
            record(module, reason)
        return forward(module, *args, **kwargs)

    def run(scope: Scope) -> Any:
        if edges > 1 and (scope.is_forced or not _is_sparse(module, edges, features)):
            scope.counts.add(edges)
        if speaks:
            scope.program.account.stopped(-2, Why.NOTHING_GATHERED())
            known = width or (features.size(-1) if features is not None else 0)
            if width is not None or known > _COORDINATES:
                scope.least_width = min(scope.least_width, known)
        with scope.comparing(width is not None and compares_messages(module)):
            return forward(module, *args, **kwargs)

    return captured(module, run, (args, kwargs), is_opaque)


def obstacle_reason(module: Module) -> Reason | None:
    """Why nothing may be deferred in this module now."""
    if compat.in_export():
        return Why.EXPORT()
    if compat.has_global_hooks():
        return Why.GLOBAL_HOOKS()
    return transform_reason() or (
        pyg_only_reason(module) if isinstance(module, MessagePassing) else None
    )


def compares_messages(conv: Module) -> bool:
    """Whether the aggregation is more than sums and extremes side by side, as a variance is.

    Blocks round each route alike, so with `recompute` only a variance's gradient needs real rows.
    """
    inner = conv.aggr_module.modules() if isinstance(conv.aggr_module, Module) else ()
    if wants_recompute(conv):
        return any(isinstance(each, aggr.VarAggregation) for each in inner)
    return any(isinstance(each, aggr.Aggregation) and type(each) not in _SEPARATE for each in inner)


def is_opaque(module: Module) -> bool:
    """Twins have kernels of their own, and other layers may be excluded, or watched by hooks."""
    if EXCLUDED in vars(module) or not isinstance(module, MessagePassing):
        return EXCLUDED in vars(module)
    return not any(map(stock_class, type(module).__mro__)) or pyg_only_reason(module) is not None


def _is_small_sum(module: Module, x: Any) -> bool:
    """A quick test for the calls of a weighted sum on which the full one would show."""
    return (
        type(x) is Tensor
        and compat.is_plainly_eager(x)
        and x.dim() == 2
        and x.shape[0] < costs.MIN_WATCHED_ROWS
        and backends.chosen() == backends.AUTO
        and not wants_recompute(module)
        and open_scope() is None
    )


def _has_basis(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a weighted sum is given features of many edges, of which it may make a filter."""
    x, *others = *args, *kwargs.values()
    return (
        not torch.compiler.is_compiling()
        and isinstance(x, Tensor)
        and any(
            type(each) is Tensor
            and each.dim() > 1
            and each.shape[0] >= costs.MIN_WATCHED_EDGES
            and each.shape[:1] != x.shape[:1]
            and each.shape[-1] > _COORDINATES
            for each in others
        )
    )


def _has_wide_weights(module: Module) -> bool:
    shapes = (each.shape for each in module.parameters() if not is_lazy(each))
    return any(len(shape) == 2 and min(shape) >= costs.MIN_WATCHED_WEIGHT for shape in shapes)


def _sizes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, Tensor | None, bool]:
    """The likely number of edges or 0, the first features, and whether the user chose the route."""
    given = [*args, *kwargs.values()]
    given += [each.edge_index for each in given if isinstance(each, Data)]
    pairs = vectors = 0
    features, is_chosen = None, backends.chosen() != backends.AUTO
    for tensor in tensors_in(given):
        shape = tensor.shape
        if tensor.is_floating_point():
            features = tensor if features is None and len(shape) > 1 else features
        elif len(shape) == 2 and shape[0] == 2:
            pairs, is_chosen = max(pairs, shape[1]), is_chosen or is_lent(tensor)
        elif len(shape) == 1:
            vectors = max(vectors, shape[0])
    is_by_node = features is not None and vectors == features.size(0)
    return pairs or (0 if is_by_node else vectors), features, is_chosen


def _is_worth(
    module: Module, edges: int, features: Tensor | None, is_weighted: bool, width: int | None
) -> bool:
    if not isinstance(module, MessagePassing):  # Its edges may be a buffer, and its width any.
        return not edges or edges >= costs.MIN_WATCHED_EDGES
    if features is None or not -features.dim() <= module.node_dim < features.dim():
        return False
    nodes = features.size(module.node_dim)
    if nodes >= costs.MIN_WATCHED_ROWS and features.is_cpu:
        return not is_weighted or _has_wide_weights(module)
    if is_weighted or edges < costs.MIN_EDGES:
        return False
    own = features.numel() // max(nodes, 1)
    width = width or costs.likely_width(module, own)
    return costs.edge_program_pays(nodes, edges, width, features.is_cuda)


def _is_sparse(module: Module, edges: int, features: Tensor | None) -> bool:
    """Whether a layer has too few edges a node for its gathers to be deferred."""
    if not isinstance(module, MessagePassing) or features is None:
        return False
    is_fit = -features.dim() <= module.node_dim < features.dim()
    return is_fit and edges < costs.MIN_PROGRAM_DEGREE * features.size(module.node_dim)
