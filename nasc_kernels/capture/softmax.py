"""The calls of a softmax over each node's edges, which would otherwise need the scores for real.

PyG's softmax scatters into new zeros and gathers from the result, once for the maximum and once
for the sum. Those few values by node are stand-ins too, so that a kernel may take the whole.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels.capture import indexing
from nasc_kernels.capture.calls import name_of
from nasc_kernels.capture.memory import is_plain
from nasc_kernels.capture.scope import Scope
from nasc_kernels.capture.stand_in import StandIn, realised
from nasc_kernels.edges import softmax
from nasc_kernels.edges.expression import NARROW, Expr, Held, Index, applied, rows
from nasc_kernels.edges.rowwise import Function


def new_zeros(scope: Scope, like: StandIn, zeros: Tensor) -> Tensor:
    """A stand-in for the zeros, if a softmax is about to scatter `like` into them."""
    x = like.step.expr
    if like.scope is not scope or not like.step.is_pending or x.axis or not _is_scattered(x):
        return zeros
    if x.width >= scope.program.account.gathered:  # The kernels take one weight for a whole head.
        return zeros
    is_fit = (zeros.shape[1:], zeros.dtype, zeros.device) == (x.shape[1:], x.dtype, x.device)
    is_fit = is_fit and zeros.dim() == len(x.shape) and len(zeros) > 1 and not zeros.requires_grad
    return scope.defer(softmax.zeros(zeros, 0)) if is_fit else zeros


def scattered(scope: Scope, function: Function, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The scores' maxima or their exponentials' sums, scattered into those zeros."""
    call = indexing.read_scatter(function, args, kwargs)
    if call is None or not isinstance(start := call.out, StandIn) or start.step.is_shared():
        return None
    x, how = call.rows.step.expr, call.how
    if not (softmax.is_zeros(start.step.expr) and _is_scattered(x)):
        return None
    if (how, call.has_self) != (("max", False) if x.name == "detach" else ("sum", True)):
        return None
    if (index := scope.ends.index(call.vector, len(start))) is None:
        return None
    expr = softmax.by_node(start.step.expr, x, index, how)
    return scope.defer(expr, [start, call.rows], start if name_of(function)[-1] == "_" else None)


def gathered(scope: Scope, function: Function, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Each edge's row of those maxima or sums."""
    source, vector = args[0], args[-1]
    x = source.step.expr
    is_by_node = x.name == "by_node" or (x.name == "add" and x.operands[0].name == "by_node")
    leading = () if function is Tensor.__getitem__ else (0, -len(x.shape))
    is_fit = not kwargs and len(args) == 2 + bool(leading) and (not leading or args[1] in leading)
    if not (is_by_node and is_fit) or (vector := indexing.plain_index(vector)) is None:
        return None
    index = scope.ends.index(vector, x.edges) if vector.device == x.device else None
    return None if index is None else scope.defer(softmax.by_edge(x, index), [source])


def dropped(weights: Expr, rate: float) -> Expr | None:
    """Attention weights times the very mask that torch's dropout would draw for them."""
    x = weights
    while x.name in ("reshape", "to"):
        x = x.args[0]
    if x.name != "div" or x.operands[-1].name != "by_edge":
        return None
    ones = torch.ones(weights.shape, dtype=weights.dtype, device=weights.device)
    mask = rows(Held(functional.dropout(ones, rate), is_private=True), weights.axis)
    return applied("mul", torch.mul, weights, mask)


def aggregated(
    scope: Scope, messages: Tensor, index: Index, temperature: Tensor | float, is_semi_grad: bool
) -> Tensor | None:
    """Each node's `Σ m softmax(m temperature)`, if a kernel takes these messages."""
    with scope.working():
        if not (
            isinstance(messages, StandIn) and messages.scope is scope and messages.step.is_pending
        ):
            if not is_plain(messages := realised(messages, None)):
                return None
            messages = scope.defer(scope.watch.lift(messages, 0))
        if isinstance(temperature, Tensor):
            temperature = temperature.clone()
        expr = softmax.softly_weighted(messages.step.expr, index, temperature, is_semi_grad)
        return scope.sum_on_kernel(scope.defer(expr, [messages]), index)


def _is_scattered(x: Expr) -> bool:
    """Whether it is a softmax's detached scores, or their exponentials."""
    if x.name != "detach":
        return softmax.is_shifted(x)
    scores = x.args[0]
    if scores.end is not None:
        return False
    while scores.name not in ("sum", "einsum") and scores.width == x.width and scores.operands:
        scores = scores.operands[0]
    return x.width <= NARROW or scores.name in ("sum", "einsum")
