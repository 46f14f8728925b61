"""From a matched expression to the call of a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Messages, cast, wide_dtype
from nasc_kernels.edges.expression import Expr
from nasc_kernels.edges.matching import Match, Operand, full_shape
from nasc_kernels.edges.reductions import averaged
from nasc_kernels.edges.schedule import wide_product
from nasc_kernels.graph import Graph
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.ops.aggregate import reduce_rows
from nasc_kernels.ops.edge_dot import dot_by_head
from nasc_kernels.ops.filtered import filtered_sum
from nasc_kernels.ops.messages import Reduce, reduce_messages
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import in_capture

Compute = Callable[[Expr], Expr]  # Gives that leaf, and computes the tensor if it must.

_FP32 = torch.finfo(torch.float32)
_MODERATE_ROW, _MODERATE_WEIGHT = 2.0**40, 2.0**10


def operands_of(match: Match, pattern: Pattern, compute: Compute) -> Messages | None:
    """The kernel's operands as matrices, unless its order of factors could leave fp32's range."""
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
    inputs = Messages(
        src, sides.get(True), edge, proj, gate, weight, gate_end is not match.target, act, slope
    )
    return inputs if not match.is_reordered or _is_moderate(inputs) else None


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
        is_sum = how in ("sum", "mean")
        if is_filter and is_safe and inputs.gate_of_source and weight is None and is_sum:
            assert gate is not None and edge is not None
            out = filtered_sum(gate, edge, pattern)
            out = out if how == "sum" else averaged(out, 0, match.target.tensor)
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


def _by_piece(value: Tensor | float, step: Expr) -> Tensor:
    """`[1 or edges, pieces]`, in the dtype in which torch's step would take the value."""
    if not isinstance(value, Tensor):
        return torch.full((1, 1), value, dtype=wide_dtype(step.dtype), device=step.device)
    if not value.is_floating_point() or value.device != step.device:
        value = value.to(step.device, step.dtype if step.dtype in FLOATS else None)
    shape = full_shape(value, step)
    return as_rows(value if list(value.shape) == shape else value.expand(shape), step.axis)


@torch.no_grad()
def _is_moderate(inputs: Messages) -> bool:
    """Whether the factors stay within fp32's range in any order."""
    *rows, weight = inputs[:6]
    if weight is None or in_capture(weight):
        return False
    bounds = [(t, _MODERATE_ROW) for t in rows if t is not None] + [(weight, _MODERATE_WEIGHT)]
    return bool(
        torch.stack([torch.stack(t.aminmax()).abs().max() <= most for t, most in bounds]).all()
    )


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
