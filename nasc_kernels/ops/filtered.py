"""`Σ x[j] filter[e] weight[e]`, whose derivatives of any order stay on kernels.

The sum, its gradients, and theirs are all derivatives of one number, the `Form`, which is linear in
each of its operands. So the gradient that comes back to the derivative by one operand takes that
operand's place, and the derivatives by the others are asked for again.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, Csr, Messages, cast, wide_dtype
from nasc_kernels.backends.interface.filters import Filtered, FilterGrads
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.graph.prepare import looked_up, prepare_pattern
from nasc_kernels.runtime.compat import awaited, has_memory, in_transform, is_traced
from nasc_kernels.runtime.op import make_stand_in
from nasc_kernels.runtime.records import record_fallback, record_fused


class Form(NamedTuple):
    """`Σ dst[i, h, c] src[j, h, c] filter[e, c] weight[e, h]` over the edges e = j → i, h and c.

    The filter is `basis @ matrix`, or `basis` without `matrix`; the shapes and dtypes are those of
    `Filtered`. Without either it is ones, and both ends have all the heads: the derivatives are
    then the weighted sum by head and the edge dot.
    """

    dst: Tensor
    src: Tensor
    basis: Tensor | None = None
    matrix: Tensor | None = None
    weight: Tensor | None = None


def filtered_sum(x: Tensor, filters: Tensor, pattern: Pattern) -> Tensor:
    """The op on checked `[sources, width]` and `[edges, width]`. It saves `filters` itself."""
    is_saved = torch.is_grad_enabled() and (x.requires_grad or filters.requires_grad)
    return filtered_heads((x.clone() if is_saved else x).unsqueeze(1), filters, pattern).squeeze(1)


def filtered_heads(
    src: Tensor,
    basis: Tensor,
    pattern: Pattern,
    matrix: Tensor | None = None,
    weight: Tensor | None = None,
) -> Tensor:
    """Each target's sum, `[targets, heads, channels]` in `src`'s dtype. Nothing is copied."""
    record_call(src)
    form = Form(room_for_sums(src, weight, pattern), src, basis, matrix, weight)
    return derivatives(form, pattern, ["dst"], backends.chosen())["dst"]


def room_for_sums(src: Tensor, weight: Tensor | None, pattern: Pattern) -> Tensor:
    """A `dst` of which only the derivative is wanted."""
    heads = src.size(1) if weight is None else weight.size(1)
    shape = torch.Size((pattern.num_targets, heads, src.size(2)))
    return make_stand_in(shape, src.dtype, src.device)


def record_call(src: Tensor) -> None:
    if backends.for_features(src, backends.chosen()).HAS_KERNELS:
        record_fused()
    else:
        record_fallback("filtered_sum: on the reference back end")


def derivatives(
    form: Form, pattern: Pattern, wanted: Sequence[str], backend: str
) -> dict[str, Tensor]:
    """By the operands of these names, in their shapes and dtypes, and differentiable themselves."""
    if not wanted:
        return {}
    pattern = looked_up(pattern)
    if not are_readable(form):
        return _passes(backends.plain(), form, pattern, wanted)
    found = _Derivatives.apply(pattern, wanted, backend, *form)
    return dict(zip(wanted, found, strict=True))


def weighted_sum_backward(
    src: Tensor,
    weight: Tensor | None,
    pattern: Pattern,
    is_mean: bool,
    grad: Tensor,
    wanted: Sequence[str],
    backend: str,
) -> dict[str, Tensor]:
    """By "src" and "weight", for `[nodes, heads, channels]` and a wide `[edges, heads]`."""
    if is_mean:
        by_target = prepare_pattern(backends.for_features(grad, backend), pattern, False, True)
        counts = by_target.rowptr.diff().clamp_(min=1).view(-1, 1, 1)
        grad = cast(grad, wide_dtype(grad.dtype)) / counts
    return derivatives(Form(grad, src, weight=weight), pattern, wanted, backend)


def are_readable(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a kernel can take them, as it cannot a batch of gradients."""
    return not in_transform() and all(t is None or has_memory(t) for t in tensors)


def backend_for(x: Tensor, name: str) -> Backend:
    """A mode or a tracer would miss a kernel's work, so it is shown the reference's."""
    return backends.plain() if is_traced(x) else backends.for_features(x, name)


class _Derivatives(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pattern: Pattern, wanted: Sequence[str], backend: str, *operands: Any
    ) -> tuple[Tensor, ...]:
        pairs = list(zip(Form._fields, operands, strict=True))
        read = [None if [name] == list(wanted) else tensor for name, tensor in pairs]
        ctx.call, ctx.names = (pattern, wanted, backend), [n for n, t in pairs if t is not None]
        ctx.save_for_backward(*read)
        ctx.set_materialize_grads(False)
        dense = (t if r is None else r.contiguous() for t, r in zip(operands, read, strict=True))
        form = Form._make(dense)
        found = _passes(backend_for(form.src, backend), form, pattern, wanted)
        return tuple(found[name] for name in wanted)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (pattern, wanted, backend), needs = ctx.call, awaited(ctx, ctx.names)
        form, totals = Form._make(ctx.saved_tensors), dict[str, Tensor]()
        for name, grad in zip(wanted, grads, strict=True):
            if grad is None:
                continue
            others = [each for each in needs if each != name]
            found = derivatives(form._replace(**{name: grad}), pattern, others, backend)
            for other, term in found.items():
                totals[other] = totals[other] + term if other in totals else term
        return None, None, None, *map(totals.get, Form._fields)


def _passes(
    backend: Backend, form: Form, pattern: Pattern, wanted: Collection[str]
) -> dict[str, Tensor]:
    """A pass for each end that is wanted. What belongs to the edges comes from the first."""
    rest, result = [name for name in wanted if name not in ("src", "dst")], dict[str, Tensor]()
    with torch.autocast(form.src.device.type, enabled=False):
        for end in [name for name in ("src", "dst") if name in wanted] or ["dst"]:
            own, other = (form.src, form.dst) if end == "src" else (form.dst, form.src)
            csr = prepare_pattern(backend, pattern, end == "src", True)
            needs = ["own"] * (end in wanted) + rest
            if (basis := form.basis) is None and backend.HAS_KERNELS:
                found = _unfiltered(backend, csr, own, other, form.weight, needs)
            else:
                basis = torch.ones(csr.num_ids, 1, device=own.device) if basis is None else basis
                inputs = Filtered(own, other, basis, form.matrix, form.weight)
                found = backend.filter_pass(csr, inputs, needs)
            result |= {name: getattr(found, name) for name in rest}
            if found.own is not None:
                result[end] = cast(found.own, own.dtype)
            rest = []
    return result


def _unfiltered(
    backend: Backend,
    csr: Csr,
    own: Tensor,
    other: Tensor,
    weight: Tensor | None,
    needs: Collection[str],
) -> FilterGrads:
    sums = dots = None
    if "own" in needs:
        sums = backend.messages(csr, Messages(other, weight=weight), own.dtype)[0]
    if "weight" in needs:
        dots = backend.messages_backward(csr, False, Messages(other), own, None, ["weight"]).weight
    return FilterGrads(sums, None, None, dots)
