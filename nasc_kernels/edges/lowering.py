"""From a matched expression to the call of a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Messages, cast, wide_dtype
from nasc_kernels.backends.interface.messages import Activation
from nasc_kernels.edges.expression import Expr
from nasc_kernels.edges.matching import Match, Operand, features_of, full_shape
from nasc_kernels.edges.reductions import averaged
from nasc_kernels.edges.schedule import wide_product
from nasc_kernels.graph import Graph
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.ops.aggregate import reduce_rows
from nasc_kernels.ops.edge_dot import dot_by_head
from nasc_kernels.ops.filtered import filtered_sum
from nasc_kernels.ops.general_messages import is_general
from nasc_kernels.ops.messages import Reduce, reduce_messages
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import in_capture
from nasc_kernels.runtime.registration import takes_registered_op

Compute = Callable[[Expr], Expr]  # Gives that leaf, and computes the tensor if it must.

_FP32 = torch.finfo(torch.float32)
_MODERATE_ROW, _MODERATE_WEIGHT = 2.0**40, 2.0**10


def operands_of(match: Match, pattern: Pattern, compute: Compute) -> Messages | None:
    """The kernel's operands as matrices, unless its order of factors could leave fp32's range."""
    root, halves = match.root, [match, match.second] if match.second else [match]
    dtypes = [root.dtype, *(end.dtype for half in halves for end, _ in half.ends)]
    inner = torch.float64 if torch.float64 in dtypes else root.dtype
    inner = torch.float32 if inner != torch.float64 and len(set(dtypes)) > 1 else inner
    factors = [
        (_factor(x, step, compute).expand(root.edges, -1), step.name) for x, step in match.weights
    ]
    weight = _joint_weight(factors) if factors else None
    has_heads = weight is not None and weight.size(1) > 1
    if (factors and weight is None) or (has_heads and match.second):
        return None
    if (term := _term(match, inner, compute)) is None:
        return None
    edge, proj = term
    if edge is not None and proj is not None and has_heads:
        edge, proj = wide_product(edge, proj.T), None
    edge = edge if edge is None or proj is not None else cast(edge, inner)
    gate, gate_end = None, match.target
    if match.gate is not None and isinstance(x := match.gate[0], Expr):
        gate, gate_end = cast(_source_rows(x), inner), x.args[1]
    elif match.gate is not None:
        gate = _factor(*match.gate, compute).expand(pattern.num_targets, -1)
    src, dst = (_side(halves, is_target, pattern, inner) for is_target in (False, True))
    assert src is not None
    act = match.act or Activation()
    inputs = Messages(
        *(src, dst, edge, proj, None if gate is None else cast(gate, inner), weight),
        gate_of_source=gate_end is match.source,
        act=act.name,
        slope=act.slope,
        threshold=act.threshold,
        second=None if match.second is None else match.second.act or Activation(),
        shift=match.shift,
        is_gate_inside=match.is_gate_inside,
        third=None if match.kind is None else match.kind.tensor,
        edge_of_kind=match.table is not None,
        gate_of_kind=gate_end is not match.target and gate_end is not match.source,
    )
    return inputs if not match.is_reordered or _is_moderate(inputs) else None


def reduced(match: Match, inputs: Messages, pattern: Pattern, how: Reduce) -> Tensor:
    """The root's rows, reduced for each target."""
    src, dst, edge, _, gate, weight = inputs[:6]
    root, is_usual = match.root, not is_general(inputs)
    is_filter = match.wide_term and not match.ends and match.act is None and gate is not None
    if dst is None and edge is None and gate is None and match.act is None and is_usual:
        out = reduce_rows(src, weight, pattern, how)
    else:
        # Torch's own product would save its factor too.
        is_safe = bool(is_filter and gate is not None and gate.requires_grad) or owns_term(match)
        is_plain_sum = how in ("sum", "mean") and weight is None and is_usual
        is_plain_sum = is_plain_sum and not takes_registered_op(src)
        if is_filter and is_safe and inputs.gate_of_source and is_plain_sum:
            assert gate is not None and edge is not None
            out = filtered_sum(gate, edge, pattern)
            out = out if how == "sum" else averaged(out, 0, match.target.tensor)
        else:
            out = reduce_messages(inputs, pattern, how, shares_edge=is_safe)
    out = out if match.fold == 1 else out.unflatten(1, (match.fold, -1)).sum(1)
    return from_rows(cast(out, root.dtype), root.shape, root.axis)


def owns_term(match: Match) -> bool:
    """Whether `operands_of` has given a wide term that nobody else holds."""
    wide = match.wide_term
    return wide is not None and (match.seen(wide).args[0].is_private or _copies_term(match))


def by_edge(match: Match, inputs: Messages) -> Tensor:
    """The root's rows, rounded as a kernel rounds them. Each edge gets two nodes of its own."""
    edges, target = match.root.edges, match.target.tensor
    source = target if match.source is None else match.source.tensor
    gate_index = source if inputs.gate_of_source else target
    is_by_end = inputs.gate is not None and not inputs.gate_of_kind
    apart = inputs._replace(
        src=inputs.src[source if match.source is not None else torch.zeros_like(source)],
        dst=None if inputs.dst is None else inputs.dst[target],
        gate=inputs.gate[gate_index] if inputs.gate is not None and is_by_end else inputs.gate,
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


def _source_rows(gathered: Expr) -> Tensor:
    return as_rows(gathered.args[0].tensor, gathered.axis)


def _side(
    halves: list[Match], is_target: bool, pattern: Pattern, dtype: torch.dtype
) -> Tensor | None:
    """What one end adds to each sum, side by side. Only the targets may have nothing."""
    match, parts = halves[0], list[Tensor | None]()
    for half in halves:
        own = [(end, sign) for end, sign in half.ends if (end.end is match.target) == is_target]
        signed = (_source_rows(end) if sign > 0 else -_source_rows(end) for end, sign in own)
        parts.append(cast(next(signed), dtype) if own else None)
    if is_target and all(part is None for part in parts):
        return None
    shape = pattern.num_targets if is_target else pattern.num_sources, match.root.width * match.fold
    device = match.root.device
    rows = [torch.zeros(shape, dtype=dtype, device=device) if t is None else t for t in parts]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def _term(
    match: Match, dtype: torch.dtype, compute: Compute
) -> tuple[Tensor | None, Tensor | None] | None:
    """The kernel's `edge` and `proj`, if it can take the term."""
    if match.term is None:
        return None, None
    (x, sign, step), width = match.term, match.root.width * match.fold
    if match.projected is not None:
        return _projection([match, match.second] if match.second else [match], dtype, compute)
    if (table := match.table) is not None:
        edge = _source_rows(table)
    elif (wide := match.wide_term) is not None:
        held = compute(wide).args[0]
        edge = as_rows(held.private() if _copies_term(match) else held.tensor, wide.axis)
    elif len(edge := _factor(x, step, compute)) == 1:
        shared = edge.repeat_interleave(width // edge.size(1), 1)
        return edge.new_ones(match.root.edges, 1), shared if sign > 0 else -shared
    else:
        return (edge, edge.new_full((1, width), sign)) if edge.size(1) == 1 else None
    return edge if sign > 0 else -cast(edge, dtype), None


def _projection(halves: list[Match], dtype: torch.dtype, compute: Compute) -> tuple[Tensor, Tensor]:
    """The features that each sum has a map of, and those maps. A bias is one more feature."""
    x = features_of(halves[0])
    features = cast(_factor(x, x, compute), wide_dtype(dtype))
    terms = [(half.projected, half.term[1]) for half in halves if half.projected and half.term]
    has_bias, maps = any(linear.args[2] is not None for linear, _ in terms), []
    for linear, sign in terms:
        _, weight, bias = linear.args
        last = weight.new_zeros(len(weight)) if has_bias and bias is None else bias
        rows = weight.T if last is None else torch.cat([weight.T, last[None]])
        maps.append(rows if sign > 0 else -rows)
    if has_bias:
        features = torch.cat([features, features.new_ones(len(features), 1)], 1)
    return features, maps[0] if len(maps) == 1 else torch.cat(maps, 1)


def _copies_term(match: Match) -> bool:
    """A ReLU's signs may spare the copy, so that is left to the op."""
    is_smooth = match.act is not None and not match.act.name.endswith("relu")
    return is_smooth and torch.is_grad_enabled()


def _factor(operand: Operand, step: Expr, compute: Compute) -> Tensor:
    return _by_piece(
        compute(operand).args[0].tensor if isinstance(operand, Expr) else operand, step
    )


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
