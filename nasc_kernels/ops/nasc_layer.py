"""A whole NASC layer, `dropout(relu(h Wᵀ + x W_rootᵀ + bias)) + α x + (1 − α) h`, as one op.

Because it owns every intermediate, it works in place and never stores the skip term. It saves x,
h, the gate's logits and one bit an element.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from nasc_kernels.backends.interface import Backend, Mix, wide_dtype
from nasc_kernels.ops import checks
from nasc_kernels.ops.dropout import draw_seed, dropout_of
from nasc_kernels.ops.epilogue import fake_bits, masked_grad
from nasc_kernels.ops.registration import Grads, Tensors, define
from nasc_kernels.ops.skip import (
    SkipArgs,
    fake_logits,
    product,
    propagate_and_gate,
    skip_backward,
    targets_of,
)

_OWN_FIELDS = {
    "weight": "Tensor",
    "root_weight": "Tensor | None",
    "bias": "Tensor | None",
    "seed": "Tensor | None",
    "p": "float",
    "relu": "bool",
}
_Args: Any = NamedTuple("_Args", [*SkipArgs.__annotations__.items(), *_OWN_FIELDS.items()])  # type: ignore[misc]


def nasc_layer(
    args: SkipArgs,
    weight: Tensor,
    root_weight: Tensor | None,
    bias: Tensor | None,
    relu: bool,
    dropout: float,
) -> Tensor:
    """Run the layer. With a skip term the weights must be square."""
    x, width = args.x, args.x.size(1)
    checks.check_beside(
        "lin.weight", weight, x, (width if _has_skip(args) else None, width), (x.dtype,)
    )
    if root_weight is not None:
        checks.check_beside("lin_root.weight", root_weight, x, weight.shape, (x.dtype,))
    if bias is not None:
        checks.check_beside("lin.bias", bias, x, weight.shape[:1])
        bias = bias.to(wide_dtype(x.dtype))
    seed = draw_seed(dropout, x.device)
    out = _op(_Args(*args, weight, root_weight, bias, seed, float(dropout), relu))[0]
    assert out is not None
    return out


def _has_skip(a: Any) -> bool:
    return a.gate is not None or a.x_share != 0 or a.h_share != 0


def _has_bits(a: Any) -> bool:
    return a.relu or a.seed is not None


def _forward(backend: Backend, a: Any) -> Tensors:
    h, _, logits = propagate_and_gate(backend, a, with_skip=False)
    x_dst, mix = targets_of(a), None
    y = product(h, a.weight.T)
    if a.root_weight is not None:
        y.addmm_(x_dst, a.root_weight.T)
    if _has_skip(a):
        uses_h = a.gate is not None or a.h_share != 0
        mix = Mix(x_dst, h if uses_h else None, logits, a.x_share, a.h_share)
    out, bits = backend.epilogue(y, a.bias, a.relu, dropout_of(a.p, a.seed), mix, y.dtype, y)
    return out, h, logits, bits


def _fake(a: Any) -> Tensors:
    shape = (a.num_targets, a.weight.size(0))
    bits = fake_bits(a.x, *shape) if _has_bits(a) else None
    return a.x.new_empty(shape), a.x.new_empty(a.num_targets, a.x.size(1)), fake_logits(a), bits


def _backward(
    backend: Backend, a: Any, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (grad,), (h, logits, bits) = grads, outputs
    assert grad is not None and h is not None
    grad_y = grad
    if bits is not None and _has_bits(a):
        grad_y = masked_grad(backend, grad, bits, dropout_of(a.p, a.seed), grad.dtype)
    result: Grads = {}
    if "weight" in needs:
        result["weight"] = grad_y.T @ h
    if "root_weight" in needs:
        result["root_weight"] = grad_y.T @ targets_of(a)
    if "bias" in needs:
        result["bias"] = grad_y.sum(0, dtype=wide_dtype(grad.dtype))
    if len(result) < len(needs):
        grad_h = product(grad_y, a.weight)
        root = None if a.root_weight is None else (grad_y, a.root_weight)
        del grad_y
        grad_skip = grad if _has_skip(a) else None
        result |= skip_backward(backend, a, needs, h, logits, grad_skip, grad_h, True, root)
    return result


_op = define(
    "nasc_layer",
    _Args,
    forward=_forward,
    fake=_fake,
    backward=_backward,
    differentiable=1,
    saved_outputs=[1, 2, 3],
)
