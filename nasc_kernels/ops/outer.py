"""Each target's sum of its edges' outer products, and each edge's product with its target's matrix.

Both are gradients of `Σ left[e] matrices[i] right[e]` over the edges e = j → i, which is linear in
each of its three factors. So their own gradients are too, and any order stays on the kernels.
Only edge programs call these, so there is no op for a compiler.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.graph.prepare import prepare_pattern
from nasc_kernels.runtime.compat import has_memory, is_awaited
from nasc_kernels.runtime.records import record_fallback, record_fused
from nasc_kernels.runtime.replay import as_in_forward

_MATRICES, _LEFT, _RIGHT = range(3)


def outer_sum(left: Tensor, right: Tensor, pattern: Pattern, of_sources: bool) -> Tensor:
    """`[targets, P, Q]`, in the accumulation dtype, of checked `[edges, P]` and `[edges, Q]`.

    With `of_sources`, `right` is `[sources, Q]`. The op saves its arguments as they are.
    """
    return _partial(_form(pattern, of_sources, left), _MATRICES, left, right)


def mapped_outer_sum(
    left: Tensor, right: Tensor, weight: Tensor, pattern: Pattern, of_sources: bool
) -> Tensor:
    """`outer_sum(...).flatten(1) @ weight`. Backward makes the sums again, so they are not kept."""
    return _Mapped.apply(_form(pattern, of_sources, left), left, right, weight)


def times_matrix(left: Tensor, matrices: Tensor, pattern: Pattern) -> Tensor:
    """`[edges, Q]`, of checked `[edges, P]` and `[targets, P, Q]` in the accumulation dtype."""
    return _partial(_form(pattern, False, left), _RIGHT, matrices, left)


class _Form(NamedTuple):
    backend: Backend
    pattern: Pattern
    of_sources: bool


def _form(pattern: Pattern, of_sources: bool, x: Tensor) -> _Form:
    backend = backends.for_features(x, as_in_forward("backend", None, backends.chosen()))
    if backend.HAS_KERNELS:
        record_fused()
    else:
        record_fallback("outer: on the reference back end")
    return _Form(backend, pattern, of_sources)


def _partial(form: _Form, factor: int, first: Tensor, second: Tensor) -> Tensor:
    """The gradient by one factor, given the other two in their order."""
    if has_memory(first) and has_memory(second):
        return _Partial.apply(form, factor, first, second)
    return _computed(form._replace(backend=backends.plain()), factor, first, second)


def _computed(form: _Form, factor: int, first: Tensor, second: Tensor) -> Tensor:
    backend, pattern, of_sources = form
    csr = prepare_pattern(backend, pattern, False, True)
    if factor == _MATRICES:
        return backend.outer_sum(csr, first, second, of_sources)
    if factor == _LEFT:
        return backend.product_left(csr, first, second, of_sources)
    rows = backend.product_right(csr, first, second)
    if not of_sources:
        return rows
    csr = prepare_pattern(backend, pattern, True, True)
    assert csr.ids is not None
    by_edge = replace(csr, col=csr.ids.int(), num_cols=csr.num_ids)
    return backend.propagate(by_edge, None, rows, rows.dtype)


class _Partial(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _Form, factor: int, first: Tensor, second: Tensor) -> Tensor:
        ctx.form, ctx.factor, needs = form, factor, ctx.needs_input_grad
        ctx.save_for_backward(first if needs[3] else None, second if needs[2] else None)
        return _computed(form, factor, first.contiguous(), second.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        given = list(ctx.saved_tensors)
        given.insert(ctx.factor, grad)
        others = [factor for factor in range(3) if factor != ctx.factor]
        grads = (
            _partial(ctx.form, factor, *given[:factor], *given[factor + 1 :]) if is_needed else None
            for factor, is_needed in zip(others, ctx.needs_input_grad[2:], strict=True)
        )
        return None, None, *grads


class _Mapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _Form, left: Tensor, right: Tensor, weight: Tensor) -> Tensor:
        ctx.form = form
        ctx.save_for_backward(left, right, weight)
        return _product(_partial(form, _MATRICES, left, right).flatten(1), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right, weight), form = ctx.saved_tensors, ctx.form
        # Forces need no gradient of the weight.
        needs = [is_awaited(node) for node, _ in ctx.next_functions]
        to_left = to_right = to_weight = None
        if needs[2]:
            to_weight = _product(grad.T, _partial(form, _MATRICES, left, right).flatten(1)).T
        if needs[0] or needs[1]:
            to_sums = _product(grad, weight.T).view(len(grad), left.size(1), right.size(1))
            to_left = _partial(form, _LEFT, to_sums, right) if needs[0] else None
            to_right = _partial(form, _RIGHT, to_sums, left) if needs[1] else None
        return None, to_left, to_right, to_weight


def _product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right
