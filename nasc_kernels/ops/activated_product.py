"""`linear(act(z))`, which saves only `z`. Torch saves the activation's result beside it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.ops.products import linear

Activation = Callable[[Tensor], Tensor]


def activated_product(act: Activation, z: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For `[..., width]` and weights of one dtype, outside autocast."""
    out: Tensor = _ActivatedProduct.apply(act, z.flatten(0, -2), weight, bias)
    return out if z.dim() == 2 else out.view(*z.shape[:-1], weight.size(0))


class _ActivatedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, act: Activation, z: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.act = act
        ctx.save_for_backward(z, weight)
        ctx.set_materialize_grads(False)
        return linear(act(z), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (z, weight), needs, again = ctx.saved_tensors, ctx.needs_input_grad, torch.is_grad_enabled()
        with torch.enable_grad():
            z = z.view_as(z)
            hidden = ctx.act(z)
        to_weight = linear(grad.T, hidden.T) if needs[2] else None
        to_z = None
        if needs[1]:
            (to_z,) = torch.autograd.grad(hidden, z, linear(grad, weight.T), create_graph=again)
        return None, to_z, to_weight, grad.sum(0) if needs[3] else None
