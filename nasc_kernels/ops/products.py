"""Dense matrix products. They stay with torch, but for two cases on a CPU where it is slow.

Without half-precision instructions it multiplies bf16 and fp16 several times slower than fp32, so
there the factors are widened first; both ways accumulate in fp32. And where the C++ back end's
fp32 product is the faster one, that runs.
"""

from __future__ import annotations

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, cast, wide_dtype
from nasc_kernels.backends.memory import empty
from nasc_kernels.runtime.compat import (
    emulated_cpu_dtypes,
    has_memory,
    in_autocast,
    in_transform,
    is_traced,
)
from nasc_kernels.runtime.op import Context

_EMULATED = emulated_cpu_dtypes()
_OWN_BACKWARD_FROM_VALUES = 1 << 14


def product(
    backend: Backend,
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    share: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """`left @ right + share addend` inside an op. `out` may be `addend`.

    Under autograd, which only an op's forward meets, `out` is not used.
    """
    dtype, watched = left.dtype, torch.is_grad_enabled() or in_transform()
    if dtype in _EMULATED and left.is_cpu:
        addend = None if addend is None else addend.float()
        result = product(backend, left.float(), right.float(), addend, share)
        return result.to(dtype) if out is None or watched else out.copy_(result)
    if watched:
        out = None
    elif dtype == torch.float32 and backend.product_pays(left, right.size(1)):
        return backend.product(left, right, addend, share, out)
    elif out is None:
        out = empty((left.size(0), right.size(1)), left)
    if addend is None:
        return torch.mm(left, right, out=out)
    return torch.addmm(addend, left, right, beta=share, out=out)


def _beats_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `linear` has a faster way than torch's. Unfit operands get torch's error."""
    if is_traced(x) or not x.is_cpu or x.layout != torch.strided or x.dim() != 2:
        return False
    has_kernel = x.dtype == torch.float32 and _backend_for(x).product_pays(x, weight.size(0))
    if not (has_kernel or x.dtype in _EMULATED) or in_autocast(x) or in_transform():
        return False
    fits = _fits(weight, x, (weight.size(0), x.size(1)))
    return fits and (bias is None or _fits(bias, x, weight.shape[:1]))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if _beats_torch(x, weight, bias):
        return _Linear.apply(x, weight.T, bias)
    return torch.nn.functional.linear(x, weight, bias)


def identity_mapped(x: Tensor, weight: Tensor, beta: float, share: float = 1.0) -> Tensor:
    """`share x ((1 − β) I + β W)`.

    The identity is not folded into W: its large term would round away digits of all the small ones.
    """
    of_x, of_product = share * (1 - beta), share * beta
    is_plain = not (is_traced(x) or in_autocast(x) or in_transform()) and x.dim() == 2
    if is_plain and x.numel() >= _OWN_BACKWARD_FROM_VALUES and _fits(x, x, x.shape):
        has_way = x.dtype == torch.float32 or x.dtype in _EMULATED
        if has_way and _fits(weight, x, (x.size(1), x.size(1))):
            return _IdentityMapped.apply(x, weight, of_x, of_product)
    return torch.addmm(x, x, weight, beta=of_x, alpha=of_product)


def _fits(tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> bool:
    plain = tensor.is_cpu and tensor.layout == torch.strided and not is_traced(tensor)
    return plain and tensor.dtype == x.dtype and tensor.shape == shape


def _backend_for(x: Tensor) -> Backend:
    return backends.select(backends.chosen(), "cpu", x.dtype)


class _Context(Context, Protocol):
    backend: Backend
    order: int
    shares: tuple[float, float]


class _Linear(torch.autograd.Function):
    """It saves just what torch's `linear` does, so either may stand in for the other."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, transposed: Tensor, bias: Tensor | None) -> Tensor:
        ctx.backend, needs = _backend_for(x), ctx.needs_input_grad
        ctx.order = -1 if bias is None else 1  # `mm` saves its factors in reverse, `addmm` not.
        factors = x if needs[1] else None, transposed if needs[0] else None
        ctx.save_for_backward(*factors[:: ctx.order])
        return product(ctx.backend, x, transposed, bias)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, transposed), needs = ctx.saved_tensors[:: ctx.order], ctx.needs_input_grad
        multiply = partial(product, ctx.backend) if has_memory(grad) else torch.mm
        return (
            multiply(grad, transposed.T) if needs[0] else None,
            multiply(grad.T, x).T if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )


class _IdentityMapped(torch.autograd.Function):
    """`a x + b x W` with one pass a product. It saves just what torch's `addmm` does."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor, weight: Tensor, a: float, b: float) -> Tensor:
        ctx.backend, ctx.shares, needs = _backend_for(x), (a, b), ctx.needs_input_grad
        ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)
        return product(ctx.backend, x, b * cast(weight, wide_dtype(x.dtype)), x, a)

    @staticmethod
    def backward(ctx: _Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (a, b), needs = ctx.saved_tensors, ctx.shares, ctx.needs_input_grad
        is_readable, grad_x, grad_weight = has_memory(grad), None, None
        if needs[0] and is_readable:
            grad_x = product(ctx.backend, grad, b * cast(weight, wide_dtype(grad.dtype)).T, grad, a)
        elif needs[0]:
            grad_x = torch.addmm(grad, grad, weight.T, beta=a, alpha=b)
        if needs[1]:
            grad_weight = b * (product(ctx.backend, x.T, grad) if is_readable else x.T @ grad)
        return grad_x, grad_weight, None, None
