"""The expressions that the messages' kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nasc_kernels.backends.interface import wide_dtype
from nasc_kernels.backends.interface.messages import Activation
from nasc_kernels.edges.expression import NARROW, Expr, Index
from nasc_kernels.ops.general_messages import MAX_PAIR_RANK
from nasc_kernels.runtime.checks import FLOATS

Operand = Expr | Tensor | float
Weights = list[tuple[Operand, Expr]]
Seen = Callable[[Expr], Expr]  # Gives the leaf that holds an expression's tensor, if there is one.

# Each activation's parameters in order, with their defaults.
_PARAMETERS: dict[str, dict[str, float | str]] = {
    **{name: {} for name in ("relu", "sigmoid", "tanh", "silu")},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "gelu": {"approximate": "none"},
}


@dataclass(eq=False)
class Match:
    """`root` as `act(src[j] ± dst[i] ± term) gate weights + shift`, made from left to right.

    A row is then cut into `fold` pieces, which are summed.

    Attributes:
        ends: The gathers in the sum, each with its sign.
        term: What else is added, with its sign and the sum that broadcasts it.
        weights: The products and quotients, from the first to be made, with their factors.
        second: Another activated sum, which stands in the gate's place.
        is_gate_inside: Whether the gate multiplies `src[j]` instead.
        kind: The index of a gate or term that is gathered by neither end.
        is_reordered: Whether a weight was written before the gate.
        steps: Those that the kernel makes, from the root, and whether each rounds as in torch.
    """

    root: Expr
    target: Index
    seen: Seen
    source: Index | None = None
    ends: list[tuple[Expr, int]] = field(default_factory=list)
    term: tuple[Operand, int, Expr] | None = None
    act: Activation | None = None
    gate: tuple[Operand, Expr] | None = None
    weights: Weights = field(default_factory=list)
    second: Match | None = None
    is_gate_inside: bool = False
    kind: Index | None = None
    shift: float = 0.0
    most_features: int = NARROW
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
        if not isinstance(x, Expr) or not is_linear or x.args[0].width > self.most_features:
            return None
        return x if self.term is not None and x.width == self.term[2].width else None

    @property
    def table(self) -> Expr | None:
        """The term, if a kernel reads its rows through the index of kinds."""
        x = self.term and self.term[0]
        if self.term is None or not isinstance(x, Expr) or x.name != "gather":
            return None
        is_full = x.width == self.term[2].width and x.dtype in FLOATS
        return x if is_full and x.end is self.kind else None

    @property
    def wide_term(self) -> Expr | None:
        """The term, if a kernel must read it whole."""
        if self.term is None or not isinstance(x := self.term[0], Expr) or self.projected:
            return None
        return x if x.width == self.term[2].width and not self.table else None


def matched(root: Expr, target: Index, seen: Seen, may_fold: bool = False) -> Match | None:
    """How a kernel would make the root's rows, if that spares a sum or an extreme some work."""
    if (match := parsed(root, target, seen, may_fold)) is None:
        return None
    wide, has_gather = match.wide_term, match.gate and isinstance(match.gate[0], Expr)
    is_activated = match.act and wide is not None and wide.name == "rows"
    return match if match.ends or has_gather or match.projected or is_activated else None


def parsed(root: Expr, target: Index, seen: Seen, may_fold: bool = False) -> Match | None:
    """The root in the kernels' form. Whatever has no place in that becomes the term."""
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
    shifted, x = x, _unshifted(match, x)
    x, match.weights = _unweighted(match, x)
    if (gated := _gated(match, x)) is not None:
        rest, gate, inner = gated
        match.gate, match.is_reordered = (gate, x), bool(inner)
        match.weights = inner + match.weights
        x = _taken(match, x, rest, is_exact=True)
    is_exact = [step.name for _, step in match.weights] == ["mul"] and not match.is_reordered
    match.steps[:0] = [(step, is_exact and _is_wide(step)) for _, step in match.weights[::-1]]
    if match.shift:
        match.steps.insert(0, (shifted, _is_wide(shifted)))
    if match.is_reordered and match.gate is not None:
        match.steps.append((match.gate[1], False))
    if match.gate is not None or not _take_pair(match, x):
        _take_activated_sum(match, x)
    _name_indices(match)
    is_float = all(each.dtype in FLOATS for each in (root, *(end for end, _ in match.ends)))
    return match if is_float else None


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


def _activation(x: Expr) -> Activation | None:
    if (defaults := _PARAMETERS.get(x.name)) is None or len(x.args) > 1 + len(defaults):
        return None
    given = defaults | dict(zip(defaults, x.args[1:], strict=False)) | dict(x.kwargs)
    values = [given[name] for name in defaults]
    if x.name == "gelu":
        return Activation("gelu_tanh" if values == ["tanh"] else "gelu")
    if not all(isinstance(each, (int, float)) for each in values) or given.get("beta") == 0:
        return None
    return Activation(x.name, *map(float, values))


def _unshifted(match: Match, x: Expr) -> Expr:
    """The expression without a number that is added to an activation or a product."""
    for full, number, is_first in _sides(x, ("add", "sub")):
        is_added = type(number) in (int, float) and number and (is_first or x.name == "add")
        if is_added and _peeled(match, full).name in (*_PARAMETERS, "mul", "div"):
            match.shift = float(number if x.name == "add" else -number)
            return full
    return x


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
                is_first = _is_better_gate(match, gate, rest)
                found.insert(0 if is_first else 2, (rest, gate, weights + others))
        elif isinstance(gate, Tensor):
            found.append((rest, gate, weights))
    return found[0] if found else None


def _is_better_gate(match: Match, a: Expr, b: Expr) -> bool:
    """Of two factors, the target's or else the smaller table. The other then gives the sources."""
    if a.end is match.target or b.name != "gather":
        return a.end is match.target
    return b.end is not match.target and a.args[1].count < b.args[1].count


def _gather_in(match: Match, operand: Operand, step: Expr) -> Expr | None:
    if not isinstance(operand, Expr) or operand.shape != step.shape:
        return None
    inner = _peeled(match, operand)
    return inner if inner.name == "gather" and inner.dtype in FLOATS else None


def _scaled(match: Match, x: Expr) -> tuple[Expr, Expr] | None:
    """The sources' rows and their gate, if a product of two gathers can stand inside the sum."""
    if match.gate is not None or not _sides(x, ("mul",)):
        return None
    a, b = (_gather_in(match, each, x) for each in x.args)
    if a is None or b is None or a.end is b.end:
        return None
    return (b, a) if _is_better_gate(match, a, b) else (a, b)


def _end_in(match: Match, operand: Operand, step: Expr) -> Expr | None:
    if not isinstance(operand, Expr) or operand.shape != step.shape:
        return None
    inner = _peeled(match, operand)
    return inner if _scaled(match, inner) else _gather_in(match, operand, step)


def _ends_in(match: Match, x: Expr) -> list[tuple[Expr, int]]:
    """The signed ends, if the expression is one, or the sum or difference of both."""
    if x.name == "gather" or _scaled(match, x):
        return [(x, 1)]
    if _sides(x, ("add", "sub")):
        a, b = (_end_in(match, each, x) for each in x.args)
        if a is not None and b is not None and (a.end is match.target) != (b.end is match.target):
            _taken(match, x, a, is_exact=True)
            return [(a, 1), (b, -1 if x.name == "sub" else 1)]
    return []


def _take_sum(match: Match, x: Expr) -> bool:
    """Only in the kernels' order: the two ends meet first, and then the term."""
    match.ends = _ends_in(match, x)
    ways = [] if match.ends else _sides(x, ("add", "sub"))
    for full, other, is_first in sorted(ways, key=lambda way: -_rows_read(match, way[0])):
        if ends := _ends_in(match, _peeled(match, full)):
            signs = (1, 1) if x.name == "add" else (1, -1) if is_first else (-1, 1)
            is_full = isinstance(other, Expr) and other.shape == x.shape
            term = _taken(match, x, other if is_full else full, is_exact=True)
            match.ends = [(end, sign * signs[0]) for end, sign in ends]
            match.term = term if is_full else other, signs[1], x
            break
    for at, (end, sign) in enumerate(match.ends):
        if end.name == "mul" and (scaled := _scaled(match, end)) is not None:
            match.ends[at] = _taken(match, end, scaled[0], is_exact=True), sign
            match.gate, match.is_gate_inside = (scaled[1], end), True
    return bool(match.ends)


def _rows_read(match: Match, x: Expr) -> float:
    """A smaller table is better left for the term than a larger one, or than a sum of gathers."""
    x = _peeled(match, x)
    return x.args[1].count if x.name == "gather" else math.inf


def _take_activated_sum(match: Match, x: Expr) -> None:
    if (act := _activation(x)) is not None:
        match.act = act
        x = _taken(match, x, x.args[0], is_exact=x.name.endswith("relu"))
    if not _take_sum(match, x):
        match.term = x, 1, x
    if (projected := match.projected) is not None:
        match.steps.append((projected, False))


def _take_pair(match: Match, x: Expr) -> bool:
    """A product of two sums of the ends' rows, with no terms or with maps of the same features."""
    if len(_sides(x, ("mul",))) != 2:
        return False
    halves = [Match(x, match.target, match.seen, most_features=MAX_PAIR_RANK - 1) for _ in x.args]
    for half, operand in zip(halves, x.args, strict=True):
        _take_activated_sum(half, _peeled(half, operand))
        if not half.ends or half.gate or (half.term and not half.projected):
            return False
    first, second = halves
    ends = [end for half in halves for end, _ in half.ends]
    features = [half.projected and features_of(half) for half in halves]
    if len({end.end for end in ends} - {match.target}) > 1 or not _is_same(*features):
        return False
    if not (first.act or second.act) or any(end.dtype not in FLOATS for end in ends):
        return False
    match.ends, match.term, match.act, match.second = first.ends, first.term, first.act, second
    match.most_features = first.most_features
    match.steps += [(x, False), *first.steps, *second.steps]
    return True


def features_of(match: Match) -> Expr:
    """What the projected term is a map of, without the copies that were made of it."""
    assert match.projected is not None
    x = match.seen(match.projected.args[0])
    while x.name == "reshape" and x.args[0].shape == x.shape:
        x = match.seen(x.args[0])
    return x


def _is_same(a: Expr | None, b: Expr | None) -> bool:
    """Whether they are one expression, or were joined and converted alike from the same."""
    if a is None or b is None or a is b:
        return a is b
    facts = [(x.name, x.shape, x.dtype, x.args[1:], len(x.operands)) for x in (a, b)]
    is_alike = a.name in ("cat", "to") and b.name == a.name and facts[0] == facts[1]
    return is_alike and all(map(_is_same, a.operands, b.operands))


def _name_indices(match: Match) -> None:
    """The ends give the sources if they can. A gate, or else a term, may bring one more index."""
    gate, term = match.gate and match.gate[0], match.term and match.term[0]
    ends = [end for half in (match, match.second) if half for end, _ in half.ends]
    gathers = [*ends, gate] if isinstance(gate, Expr) else ends
    others = dict.fromkeys(each.end for each in gathers if each.end is not match.target)
    match.source, match.kind, *_ = *others, None, None
    if match.kind is None and match.term is not None and isinstance(term, Expr):
        is_table = term.name == "gather" and term.width == match.term[2].width
        match.kind = term.end if is_table and term.dtype in FLOATS else None
