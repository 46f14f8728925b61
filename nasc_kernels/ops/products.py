"""Dense matrix products, which stay with torch.

On a CPU without half-precision instructions torch multiplies bf16 and fp16 several times slower
than fp32, so there the factors are widened first. Both ways accumulate in fp32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.memory import empty
from nasc_kernels.ops.modes import emulated_cpu_dtypes, in_autocast, in_transform, is_traced

_EMULATED = emulated_cpu_dtypes()


def product(
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    share: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """`left @ right + share addend` inside an op. `out` may be `addend`.

    Under autograd, which only an op's forward meets, `out` is not used.
    """
    dtype, widen = left.dtype, left.dtype in _EMULATED and left.is_cpu
    watched = torch.is_grad_enabled() or in_transform()
    if widen:
        left, right, addend = (
            left.float(),
            right.float(),
            addend if addend is None else addend.float(),
        )
    if out is None and not (widen or watched):
        out = empty((left.size(0), right.size(1)), left)
    into = None if widen or watched else out
    if addend is None:
        result = torch.mm(left, right, out=into)
    else:
        result = torch.addmm(addend, left, right, beta=share, out=into)
    if not widen:
        return result
    return result.to(dtype) if out is None or watched else out.copy_(result)


def is_emulated(x: Tensor) -> bool:
    """Whether `linear` would widen these features."""
    eligible = x.dtype in _EMULATED and x.is_cpu and x.layout == torch.strided and x.dim() == 2
    return eligible and not (is_traced(x) or in_autocast() or in_transform())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if is_emulated(x) and weight.dtype == x.dtype:
        return _WideLinear.apply(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


class _WideLinear(torch.autograd.Function):
    """Saves the narrow factors, where plain autograd would save their wide copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(grad, weight) if needs[0] else None,
            product(grad.T, x) if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )
