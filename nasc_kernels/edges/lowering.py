"""The expressions that the messages' kernels take, and the calls of those kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.interface import ACTIVATIONS, Messages, cast, wide_dtype
from nasc_kernels.edges.expression import NARROW, Expr, Index
from nasc_kernels.edges.schedule import wide_product
from nasc_kernels.graph import Graph
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.ops.aggregate import reduce_rows
from nasc_kernels.ops.edge_dot import dot_by_head
from nasc_kernels.ops.filtered import filtered_sum
from nasc_kernels.ops.messages import Reduce, reduce_messages
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import in_capture

Operand = Expr | Tensor | float
Seen = Callable[[Expr], Expr]  # Gives the leaf that holds an expression's tensor, if there is one.
Compute = Callable[[Expr], Expr]  # Gives that leaf, and computes the tensor if it must.

_FP32 = torch.finfo(torch.float32)


@dataclass(eq=False)
class Match:
    """`root` as `act(src[j] ± dst[i] ± term) gate weights`, made from left to right.

    A row is then cut into `fold` pieces, which are summed.

    Attributes:
        ends: The gathers in the sum, each with its sign.
        term: What else is added, with its sign and the sum that broadcasts it.
        weights: The products and quotients, from the first to be made, with their factors.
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
    weights: list[tuple[Operand, Expr]] = field(default_factory=list)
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
    while (pair := _weighted(x)) is not None:
        match.weights.insert(0, (pair[1], x))
        x = _taken(match, x, pair[0], is_exact=x.name == "mul")
    if len(match.weights) > 1:
        match.steps.append((match.weights[1][1], False))
    if x.name == "mul" and (pair := _gated(match, x)) is not None:
        match.gate = pair[1], x
        x = _taken(match, x, pair[0], is_exact=True)
    if x.name in ACTIVATIONS and len(x.args) == 1:
        match.act = x
        x = _taken(match, x, x.args[0], is_exact=x.name.endswith("relu"))
    if not _take_sum(match, x):
        match.term = x, 1, x
    if (projected := match.projected) is not None:
        match.steps.append((projected, False))
    gate = match.gate and match.gate[0]
    gathers = [each for each, _ in match.ends] + [gate] * isinstance(gate, Expr)
    others = {each.end for each in gathers if isinstance(each, Expr)} - {target}
    match.source = others.pop() if len(others) == 1 else None
    wide = match.wide_term
    is_worth = gathers or projected or (match.act and wide is not None and wide.name == "rows")
    is_float = all(each.dtype in FLOATS for each in (root, *(end for end, _ in match.ends)))
    return match if is_worth and is_float and not others else None


def operands_of(match: Match, pattern: Pattern, compute: Compute) -> Messages | None:
    """The kernel's operands as matrices, unless the weights would leave fp32's range together."""
    root, edges = match.root, match.root.edges
    dtypes = [root.dtype, *(end.dtype for end, _ in match.ends)]
    inner = torch.float64 if torch.float64 in dtypes else root.dtype
    inner = torch.float32 if inner != torch.float64 and len(set(dtypes)) > 1 else inner

    def factor_of(operand: Operand, step: Expr) -> Tensor:
        value = compute(operand).args[0].tensor if isinstance(operand, Expr) else operand
        return _by_piece(value, step)

    factors = [(factor_of(x, step).expand(edges, -1), step.name) for x, step in match.weights]
    weight = _joint_weight(factors) if factors else None
    if factors and weight is None:
        return None
    sides: dict[bool, Tensor] = {}
    for end, sign in match.ends:
        rows = as_rows(end.args[0].tensor, end.axis)
        sides[end.end is match.target] = cast(rows if sign > 0 else -rows, inner)
    width, edge, proj, gate = root.width * match.fold, None, None, None
    if (linear := match.projected) is not None:
        edge, proj = (
            cast(factor_of(linear.args[0], linear.args[0]), wide_dtype(inner)),
            linear.args[1].T,
        )
        if (bias := linear.args[2]) is not None:
            edge, proj = (
                torch.cat([edge, edge.new_ones(edges, 1)], 1),
                torch.cat([proj, bias[None]]),
            )
    elif (wide := match.wide_term) is not None:
        held = compute(wide).args[0]
        is_shared = not torch.is_grad_enabled() or not match.act or match.act.name.endswith("relu")
        edge = as_rows(held.tensor if is_shared else held.private(), wide.axis)
    elif match.term is not None:
        edge = factor_of(match.term[0], match.term[2])
        if edge.size(1) not in (1, width) and len(edge) > 1:
            return None
        edge, proj = (
            (edge.new_ones(edges, 1), edge.repeat_interleave(width // edge.size(1), 1))
            if len(edge) == 1
            else (edge, edge.new_ones(1, width))
        )
    if edge is not None and match.term is not None and match.term[1] < 0:
        edge, proj = (-cast(edge, inner), None) if proj is None else (edge, -proj)
    if edge is not None and proj is not None and weight is not None and weight.size(1) > 1:
        edge, proj = wide_product(edge, proj.T), None
    if match.gate is not None:
        x, step = match.gate
        is_gathered = isinstance(x, Expr)
        gate = as_rows(x.args[0].tensor, x.axis) if isinstance(x, Expr) else _by_piece(x, step)
        gate = cast(gate if is_gathered else gate.expand(pattern.num_targets, -1), inner)
    src = sides.get(False)
    if src is None:
        src = torch.zeros(pattern.num_sources, width, dtype=inner, device=root.device)
    gate_end = match.gate[0].end if match.gate and isinstance(match.gate[0], Expr) else match.target
    act, slope = "identity", 0.0
    if match.act is not None:
        act, slope = match.act.name, float(match.act.kwargs.get("negative_slope", 0.01))
    edge = edge if edge is None or proj is not None else cast(edge, inner)
    return Messages(
        src, sides.get(True), edge, proj, gate, weight, gate_end is not match.target, act, slope
    )


def reduced(match: Match, inputs: Messages, pattern: Pattern, how: Reduce) -> Tensor:
    """The root's rows, reduced for each target."""
    src, dst, edge, _, gate, weight = inputs[:6]
    root, wide = match.root, match.wide_term
    is_filter = wide is not None and not match.ends and match.act is None and gate is not None
    if dst is None and edge is None and gate is None and match.act is None:
        out = reduce_rows(src, weight, pattern, how)
    else:
        # Torch's own product would save its factor too. Otherwise `operands_of` may have copied it.
        is_safe = (is_filter and gate is not None and gate.requires_grad) or (
            wide is not None
            and (
                match.seen(wide).args[0].is_private or not inputs.act.endswith(("relu", "identity"))
            )
        )
        if is_filter and is_safe and inputs.gate_of_source and weight is None and how == "sum":
            assert gate is not None and edge is not None
            out = filtered_sum(gate, edge, pattern)
        else:
            out = reduce_messages(inputs, pattern, how, shares_edge=is_safe)
    out = out if match.fold == 1 else out.unflatten(1, (match.fold, -1)).sum(1)
    return from_rows(cast(out, root.dtype), root.shape, root.axis)


def by_edge(match: Match, inputs: Messages) -> Tensor:
    """The root's rows, rounded as a kernel rounds them. Each edge gets two nodes of its own."""
    edges, target = match.root.edges, match.target.tensor
    source = target if match.source is None else match.source.tensor
    gate_index = source if inputs.gate_of_source else target
    apart = inputs._replace(
        src=inputs.src[source if match.source is not None else torch.zeros_like(source)],
        dst=None if inputs.dst is None else inputs.dst[target],
        gate=None if inputs.gate is None else inputs.gate[gate_index],
    )
    each = torch.arange(edges, device=target.device).expand(2, -1)
    return reduced(match, apart, Pattern(Graph(each, edges), edges, edges, False, "keep"), "sum")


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


def dotted(expr: Expr, of_source: Expr, of_target: Expr, pattern: Pattern) -> Tensor:
    def by_head(end: Expr) -> Tensor:
        held = end.args[0]
        rows = as_rows(held.private() if expr.requires_grad else held.tensor, end.axis)
        return cast(rows, expr.args[0].dtype).unflatten(1, (-1, end.shape[-1]))

    dots = dot_by_head(by_head(of_source), by_head(of_target), pattern)
    return from_rows(cast(dots, expr.dtype), expr.shape, expr.axis)


def as_rows(tensor: Tensor, axis: int) -> Tensor:
    """A matrix with a row for each index along `axis`."""
    if axis == 0 and tensor.dim() == 2:
        return tensor
    moved = tensor.movedim(axis, 0)
    return moved.reshape(moved.size(0), math.prod(moved.shape[1:]))


def from_rows(rows: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """The reverse of `as_rows`, for a tensor like `shape` in all but the number of rows."""
    if axis == 0 and len(shape) == 2:
        return rows
    tensor = rows.reshape(rows.size(0), *shape[:axis], *shape[axis + 1 :])
    return tensor.movedim(0, axis).contiguous() if axis else tensor


def _peeled(match: Match, x: Expr) -> Expr:
    """The expression without the steps that leave each row's values as they are."""
    while (x := match.seen(x)).name in ("reshape", "round", "widen"):
        match.steps += [(x, False)] * (x.name == "round")
        x = x.args[0]
    return x


def _taken(match: Match, step: Expr, operand: Expr, is_exact: bool) -> Expr:
    """Note that the kernel makes this step, and go on to its operand."""
    match.steps.append((step, is_exact and step.dtype == wide_dtype(step.dtype)))
    return _peeled(match, operand)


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


def _full_shape(operand: Operand, step: Expr) -> list[int]:
    """The operand's shape, broadcast so that each value holds for one equal piece of a row."""
    own = getattr(operand, "shape", ())
    shape = [1] * (len(step.shape) - len(own)) + list(own)
    last = max((d for d, size in enumerate(shape) if size != 1 and d != step.axis), default=-1)
    return [step.shape[d] if d < last and d != step.axis else size for d, size in enumerate(shape)]


def _pieces(operand: Operand, step: Expr) -> int:
    shape = _full_shape(operand, step)
    return math.prod(shape) // shape[step.axis]


def _by_piece(value: Tensor | float, step: Expr) -> Tensor:
    """`[1 or edges, pieces]`, in the dtype in which torch's step would take the value."""
    if not isinstance(value, Tensor):
        return torch.full((1, 1), value, dtype=wide_dtype(step.dtype), device=step.device)
    if not value.is_floating_point() or value.device != step.device:
        value = value.to(step.device, step.dtype if step.dtype in FLOATS else None)
    shape = _full_shape(value, step)
    return as_rows(value if list(value.shape) == shape else value.expand(shape), step.axis)


def _weighted(x: Expr) -> tuple[Expr, Operand] | None:
    """The rows and their weight, if that has fewer values than a row or only one."""
    for rows, weight, is_first in _sides(x, ("mul", "div")):
        is_narrow = _pieces(weight, x) < x.width or (x.width == 1 and rows.name != "rows")
        if is_narrow and (is_first or x.name == "mul"):
            return rows, weight
    return None


def _gated(match: Match, x: Expr) -> tuple[Expr, Operand] | None:
    """The rest and its gate: one end's rows, by preference the target's, or a shared row."""
    found: list[tuple[Expr, Operand]] = []
    for rest, gate, _ in _sides(x, ("mul",)):
        if isinstance(gate, Tensor) or (gate := _gather_in(match, gate, x)) is not None:
            found.insert(0 if getattr(gate, "end", None) is match.target else 2, (rest, gate))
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


def _joint_weight(factors: list[tuple[Tensor, str]]) -> Tensor | None:
    """Weights meet in fp64, where neither they nor their gradients overflow, if fp32 holds them."""
    first = factors[0][0]
    if len(factors) == 1 and factors[0][1] == "mul":
        return first
    if len({factor.size(1) for factor, _ in factors} - {1}) > 1 or in_capture(first):
        return None
    joint = least = first.new_ones(1, 1, dtype=torch.float64)
    for factor, name in factors:
        factor = factor.to(torch.float64, copy=True)
        joint = joint * factor if name == "mul" else joint / factor
        least = torch.minimum(least, factor.detach().abs())
    size = joint.detach().abs()
    # The tail of a softmax has hardly a digit to lose.
    fits = (size <= _FP32.max) & ((size >= _FP32.tiny) | (least < _FP32.tiny / _FP32.eps))
    return joint if fits.all() else None
