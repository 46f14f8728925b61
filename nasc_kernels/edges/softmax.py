"""The steps of a softmax over each node's edges, and the rewrite that makes one step of them.

These are the only expressions that do not treat each edge alone. A kernel takes them in, or
`Program` computes them before it cuts anything into blocks.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from nasc_kernels.backends.interface import wide_dtype
from nasc_kernels.edges.expression import Expr, Held, Index, rows
from nasc_kernels.edges.reductions import reduce_real
from nasc_kernels.edges.rewrites import rewrite
from nasc_kernels.ops.messages import Reduce

_EPSILON = 1e-16  # What PyG adds to the sum of exponentials.


class Zeros(Held):
    """The new tensor that a scatter will fill."""


def zeros(tensor: Tensor, axis: int) -> Expr:
    return rows(Zeros(tensor, is_private=True), axis)


def is_zeros(expr: Expr) -> bool:
    return expr.name == "rows" and isinstance(expr.args[0], Zeros)


def by_node(start: Expr, x: Expr, index: Index, how: Reduce) -> Expr:
    """Each node's sum or maximum of `x`, in place of the zeros `start`."""
    args = start, x, x.axis, index, how
    return Expr("by_node", _by_node, args, start.shape, x.axis, x.dtype, x.requires_grad)


def by_edge(x: Expr, index: Index) -> Expr:
    """The row of each edge's node, from values that `by_node` gave."""
    shape = x.resized(len(index.tensor))
    return Expr("by_edge", _by_edge, (x, x.axis, index), shape, x.axis, x.dtype, x.requires_grad)


def softly_weighted(x: Expr, index: Index, temperature: Tensor | float, is_semi_grad: bool) -> Expr:
    """`x * softmax(x * temperature)`, with a softmax for each channel."""
    args = x, x.axis, index, temperature, is_semi_grad
    is_learnt = torch.is_grad_enabled() and getattr(temperature, "requires_grad", False)
    dtype = torch.result_type(torch.empty(0, dtype=x.dtype), temperature)
    facts = x.shape, x.axis, dtype, x.requires_grad or is_learnt
    return Expr("softly_weighted", _softly_weighted, args, *facts)


def is_shifted(expr: Expr) -> bool:
    """Whether it is the exponential of scores less a value of their nodes."""
    x = expr.operands[0] if expr.name == "exp" else None
    return x is not None and x.name == "sub" and x.operands[-1].name == "by_edge"


@rewrite("div")
def softmax_by_node(expr: Expr) -> Expr | None:
    """`exp(s - max[i]) / sum[i]` is one step, which the attention kernels know."""
    if (pair := _two(expr)) is None or not is_shifted(pair[0]):
        return None
    powers, totals = pair
    if (difference := _two(powers.args[0])) is None:
        return None
    (scores, shifts), summed = difference, _spread(totals, "sum")
    if summed is None or (highest := _spread(shifts, "max")) is None:
        return None
    is_own = summed[0] is powers and highest[0].name == "detach" and highest[0].args[0] is scores
    if not (is_own and summed[1] is highest[1]):
        return None
    args = scores, scores.axis, summed[1], expr.dtype
    return replace(expr, name="softmax_by_node", call=_softmax, args=args)


def _two(expr: Expr) -> tuple[Expr, Expr] | None:
    is_plain = len(expr.args) == len(expr.operands) == 2 and not expr.kwargs
    return (expr.args[0], expr.args[1]) if is_plain else None


def _spread(expr: Expr, how: Reduce) -> tuple[Expr, Index] | None:
    """What was reduced and by which index, if each edge gets its node's result back."""
    if expr.name != "by_edge":
        return None
    x, _, index = expr.args
    if how == "sum" and x.name == "add" and not x.kwargs and _is_nothing(x.args[1], x.dtype):
        x = x.args[0]
    return (x.args[1], index) if x.name == "by_node" and x.args[3:] == (index, how) else None


def _is_nothing(addend: object, dtype: torch.dtype) -> bool:
    """Beside a sum of exponentials, which is at least 1."""
    return type(addend) is float and 0 <= addend <= torch.finfo(wide_dtype(dtype)).eps / 2


def _by_node(start: Tensor, x: Tensor, axis: int, index: Index, how: Reduce) -> Tensor:
    return reduce_real(x, axis, index.tensor, index.count, how)


def _by_edge(x: Tensor, axis: int, index: Index) -> Tensor:
    return x.index_select(axis, index.tensor)


def _softmax(scores: Tensor, axis: int, index: Index, dtype: torch.dtype) -> Tensor:
    highest = reduce_real(scores.detach(), axis, index.tensor, index.count, "max")
    powers = (scores - _by_edge(highest, axis, index)).exp()
    totals = reduce_real(powers, axis, index.tensor, index.count, "sum") + _EPSILON
    return (powers / _by_edge(totals, axis, index)).to(dtype)


def _softly_weighted(
    x: Tensor, axis: int, index: Index, temperature: Tensor | float, is_semi_grad: bool
) -> Tensor:
    scores = x * temperature
    weights = _softmax(scores, axis, index, scores.dtype)
    return x * (weights.detach() if is_semi_grad else weights)
