"""The expressions that the messages' kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nasc_kernels.backends.interface import ACTIVATIONS, wide_dtype
from nasc_kernels.edges.expression import NARROW, Expr, Index
from nasc_kernels.runtime.checks import FLOATS

Operand = Expr | Tensor | float
Weights = list[tuple[Operand, Expr]]
Seen = Callable[[Expr], Expr]  # Gives the leaf that holds an expression's tensor, if there is one.


@dataclass(eq=False)
class Match:
    """`root` as `act(src[j] ± dst[i] ± term) gate weights`, made from left to right.

    A row is then cut into `fold` pieces, which are summed.

    Attributes:
        ends: The gathers in the sum, each with its sign.
        term: What else is added, with its sign and the sum that broadcasts it.
        weights: The products and quotients, from the first to be made, with their factors.
        is_reordered: Whether a weight was written before the gate.
        steps: Those that the kernel makes, from the root, and whether each rounds as in torch.
    """

    root: Expr
    target: Index
    seen: Seen
    source: Index | None = None
    ends: list[tuple[Expr, int]] = field(default_factory=list)
    term: tuple[Operand, int, Expr] | None = None
    act: Expr | None = None
    gate: tuple[Operand, Expr] | None = None
    weights: Weights = field(default_factory=list)
    is_reordered: bool = False
    fold: int = 1
    steps: list[tuple[Expr, bool]] = field(default_factory=list)

    @property
    def rounded(self) -> list[Expr]:
        """The steps whose values may differ from torch's in their last digits."""
        last = max((at for at, (_, is_exact) in enumerate(self.steps) if not is_exact), default=-1)
        return [step for step, _ in self.steps[: last + 1]]

    @property
    def projected(self) -> Expr | None:
        """The term, if it is a linear map of a few features, which the kernels make in passing."""
        x = self.term and self.term[0]
        is_linear = isinstance(x, Expr) and x.name == "linear" and len(x.shape) == 2
        if not isinstance(x, Expr) or not is_linear or x.args[0].width > NARROW:
            return None
        return x if self.term is not None and x.width == self.term[2].width else None

    @property
    def wide_term(self) -> Expr | None:
        """The term, if a kernel must read it whole."""
        if self.term is None or not isinstance(x := self.term[0], Expr) or self.projected:
            return None
        return x if x.width == self.term[2].width else None


def matched(root: Expr, target: Index, seen: Seen, may_fold: bool = False) -> Match | None:
    """How a kernel would make the root's rows. Whatever has no place in that becomes the term."""
    match = Match(root, target, seen)
    x = _peeled(match, root)
    if (
        x.name == "sum"
        and may_fold
        and x.axis == 0
        and _summed_dim(x) == 1 < len(x.args[0].shape) - 1
    ):
        match.steps.append((x, False))
        match.fold, x = x.args[0].shape[1], _peeled(match, x.args[0])
    x, match.weights = _unweighted(match, x)
    if (gated := _gated(match, x)) is not None:
        rest, gate, inner = gated
        match.gate, match.is_reordered = (gate, x), bool(inner)
        match.weights = inner + match.weights
        x = _taken(match, x, rest, is_exact=True)
    is_exact = [step.name for _, step in match.weights] == ["mul"] and not match.is_reordered
    match.steps[:0] = [(step, is_exact and _is_wide(step)) for _, step in match.weights[::-1]]
    if match.is_reordered and match.gate is not None:
        match.steps.append((match.gate[1], False))
    if x.name in ACTIVATIONS and len(x.args) == 1:
        match.act = x
        x = _taken(match, x, x.args[0], is_exact=x.name.endswith("relu"))
    if not _take_sum(match, x):
        match.term = x, 1, x
    if (projected := match.projected) is not None:
        match.steps.append((projected, False))
    factors = [each for each, _ in (*match.ends, *filter(None, [match.gate]))]
    gathers = [each for each in factors if isinstance(each, Expr)]
    others = {each.end for each in gathers} - {target}
    match.source = others.pop() if len(others) == 1 else None
    wide = match.wide_term
    is_worth = gathers or projected or (match.act and wide is not None and wide.name == "rows")
    is_float = all(each.dtype in FLOATS for each in (root, *(end for end, _ in match.ends)))
    return match if is_worth and is_float and not others else None


def dot_operands(expr: Expr, seen: Seen) -> tuple[Expr, Expr] | None:
    """The two gathers, if the expression sums their product over its last dimension."""
    if expr.name != "sum" or _summed_dim(expr) != len(expr.args[0].shape) - 1:
        return None
    both = seen(expr.args[0])
    if both.name != "mul" or both.kwargs or both.dtype not in FLOATS or len(both.operands) != 2:
        return None
    a, b = map(seen, both.operands)
    is_pair = a.name == b.name == "gather" and a.end is not b.end
    return (a, b) if is_pair and a.shape == b.shape else None


def _peeled(match: Match, x: Expr) -> Expr:
    """The expression without the steps that leave each row's values as they are."""
    while (x := match.seen(x)).name in ("reshape", "round", "widen"):
        match.steps += [(x, False)] * (x.name == "round")
        x = x.args[0]
    return x


def _taken(match: Match, step: Expr, operand: Expr, is_exact: bool) -> Expr:
    """Note that the kernel makes this step, and go on to its operand."""
    match.steps.append((step, is_exact and _is_wide(step)))
    return _peeled(match, operand)


def _is_wide(step: Expr) -> bool:
    return step.dtype == wide_dtype(step.dtype)


def _summed_dim(x: Expr) -> int | None:
    dim = x.args[1] if len(x.args) > 1 else x.kwargs.get("dim")
    return dim % len(x.args[0].shape) if type(dim) is int and "dtype" not in x.kwargs else None


def _sides(x: Expr, names: tuple[str, ...]) -> list[tuple[Expr, Any, bool]]:
    """Each way to see a plain binary step as (a full operand, the other, whether in that order)."""
    if x.name not in names or x.kwargs or len(x.args) != 2 or x.dtype not in FLOATS:
        return []
    if any(getattr(each, "dtype", x.dtype).is_complex for each in x.args):
        return []
    first, second = x.args
    ways = [(first, second, True), (second, first, False)]
    return [way for way in ways if isinstance(way[0], Expr) and way[0].shape == x.shape]


def full_shape(operand: Operand, step: Expr) -> list[int]:
    """The operand's shape, broadcast so that each value holds for one equal piece of a row."""
    own = getattr(operand, "shape", ())
    shape = [1] * (len(step.shape) - len(own)) + list(own)
    last = max((d for d, size in enumerate(shape) if size != 1 and d != step.axis), default=-1)
    return [step.shape[d] if d < last and d != step.axis else size for d, size in enumerate(shape)]


def _pieces(operand: Operand, step: Expr) -> int:
    shape = full_shape(operand, step)
    return math.prod(shape) // shape[step.axis]


def _weighted(x: Expr) -> tuple[Expr, Operand] | None:
    """The rows and their weight, if that has fewer values than a row or only one."""
    for rows, weight, is_first in _sides(x, ("mul", "div")):
        is_narrow = _pieces(weight, x) < x.width or (x.width == 1 and rows.name != "rows")
        if is_narrow and (is_first or x.name == "mul"):
            return rows, weight
    return None


def _unweighted(match: Match, x: Expr) -> tuple[Expr, Weights]:
    weights: Weights = []
    while (pair := _weighted(x := _peeled(match, x))) is not None:
        weights.insert(0, (pair[1], x))
        x = pair[0]
    return x, weights


def _gated(match: Match, x: Expr) -> tuple[Expr, Operand, Weights] | None:
    """The rest, its gate, and any weights on either. The gate is a shared row or one end's rows."""
    found: list[tuple[Expr, Operand, Weights]] = []
    for rest, gate, _ in _sides(x, ("mul",)):
        rest, weights = _unweighted(match, rest)
        if isinstance(gate, Expr) and gate.shape == x.shape:
            gate, others = _unweighted(match, gate)
            if gate.name == "gather" and gate.dtype in FLOATS:
                found.insert(0 if gate.end is match.target else 2, (rest, gate, weights + others))
        elif isinstance(gate, Tensor):
            found.append((rest, gate, weights))
    return found[0] if found else None


def _gather_in(match: Match, operand: Operand, step: Expr) -> Expr | None:
    if not isinstance(operand, Expr) or operand.shape != step.shape:
        return None
    inner = _peeled(match, operand)
    return inner if inner.name == "gather" and inner.dtype in FLOATS else None


def _ends_in(match: Match, x: Expr) -> list[tuple[Expr, int]]:
    """The signed gathers, if the expression is one, or the sum or difference of both ends'."""
    if x.name == "gather":
        return [(x, 1)]
    if _sides(x, ("add", "sub")):
        a, b = (_gather_in(match, each, x) for each in x.args)
        if a is not None and b is not None and (a.end is match.target) != (b.end is match.target):
            _taken(match, x, a, is_exact=True)
            return [(a, 1), (b, -1 if x.name == "sub" else 1)]
    return []


def _take_sum(match: Match, x: Expr) -> bool:
    """Only in the kernels' order: the two ends meet first, and then the term."""
    match.ends = _ends_in(match, x)
    for full, other, is_first in [] if match.ends else _sides(x, ("add", "sub")):
        if ends := _ends_in(match, _peeled(match, full)):
            signs = (1, 1) if x.name == "add" else (1, -1) if is_first else (-1, 1)
            is_full = isinstance(other, Expr) and other.shape == x.shape
            term = _taken(match, x, other if is_full else full, is_exact=True)
            match.ends = [(end, sign * signs[0]) for end, sign in ends]
            match.term = term if is_full else other, signs[1], x
            break
    return bool(match.ends)
