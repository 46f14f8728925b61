"""A whole NASC layer, `dropout(relu(h Wᵀ + x W_rootᵀ + bias)) + α x + (1 − α) h`, as one op.

Because it owns every intermediate, it works in place and never stores the skip term. It saves x,
h, the gate's logits and one bit an element.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from nasc_kernels.backends.interface import Backend, Mix, wide_dtype
from nasc_kernels.backends.memory import empty
from nasc_kernels.ops import checks
from nasc_kernels.ops.dropout import draw_seed, dropout_of
from nasc_kernels.ops.epilogue import fake_bits, masked_grad
from nasc_kernels.ops.op import Grads, Op, Tensors
from nasc_kernels.ops.products import product
from nasc_kernels.ops.registration import register
from nasc_kernels.ops.skip import (
    RowGrads,
    SkipArgs,
    fake_logits,
    grad_buffers,
    mix_backward,
    propagate_and_gate,
    propagate_back,
    targets_of,
)

# Backward takes the targets in blocks, so that its temporaries stay small and, on a CPU, in cache.
_BLOCK_BYTES = {True: 2 << 20, False: 128 << 20}  # By `is_cpu`.
_MIN_ROWS = 4096

_OWN_FIELDS = {
    "weight": "Tensor",
    "root_weight": "Tensor | None",
    "bias": "Tensor | None",
    "seed": "Tensor | None",
    "p": "float",
    "relu": "bool",
}
_make_tuple: Any = NamedTuple
_Args = _make_tuple("_Args", [*SkipArgs.__annotations__.items(), *_OWN_FIELDS.items()])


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
        y = product(x_dst, a.root_weight.T, y, out=y)
    if _has_skip(a):
        uses_h = a.gate is not None or a.h_share != 0
        mix = Mix(x_dst, h if uses_h else None, logits, a.x_share, a.h_share)
    out, bits = backend.epilogue(y, a.bias, a.relu, dropout_of(a.p, a.seed), mix, y.dtype, y)
    return out, h, logits, bits


def _fake(a: Any) -> Tensors:
    shape = (a.num_targets, a.weight.size(0))
    bits = fake_bits(a.x, *shape) if _has_bits(a) else None
    return a.x.new_empty(shape), a.x.new_empty(a.num_targets, a.x.size(1)), fake_logits(a), bits


def _rows(start: int, end: int, tensor: Tensor) -> Tensor:
    return tensor if start == 0 and end >= tensor.size(0) else tensor[start:end]


def _backward(
    backend: Backend, a: Any, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (grad,), (h, logits, bits) = grads, outputs
    assert grad is not None and h is not None
    x_dst, wide = targets_of(a), wide_dtype(grad.dtype)
    logits = None if a.gate is None else logits
    goes_on = not set(needs) <= {"weight", "root_weight", "bias"}
    if goes_on:
        grad_h, buffers = empty(h.shape, h), grad_buffers(a)
    sums: Grads = {}

    def add(name: str, term: Tensor) -> None:
        total = sums.get(name)
        sums[name] = term.to(wide) if total is None else total.add_(term)

    # Whether the targets' gradient is only a share of `grad`, which then needs no copy.
    passes_through = a.gate is None and a.root_weight is None
    block = max(_BLOCK_BYTES[h.is_cpu] // (max(h.size(1), grad.size(1)) * h.itemsize), _MIN_ROWS)
    for start in range(0, max(a.num_targets, 1), block):
        rows = partial(_rows, start, start + block)
        grad_y = grad_out = rows(grad)
        if bits is not None and _has_bits(a):
            grad_y = masked_grad(backend, grad_y, rows(bits), dropout_of(a.p, a.seed), grad.dtype)
        if "weight" in needs:
            add("weight", product(grad_y.T, rows(h)))
        if "root_weight" in needs:
            add("root_weight", product(grad_y.T, rows(x_dst)))
        if "bias" in needs:
            add("bias", grad_y.sum(0, dtype=wide))
        if not goes_on:
            continue
        to_h, to_x = product(grad_y, a.weight, out=rows(grad_h)), rows(buffers[1])
        mix = Mix(rows(x_dst), rows(h), None if logits is None else rows(logits))
        found = mix_backward(backend, a, mix, grad_out, to_h, to_h, to_x)
        to_h.copy_(found.h)  # Free where the back end has reused the buffer.
        if found.gate is not None:
            add("gate", found.gate)
        if a.root_weight is not None:
            product(grad_y, a.root_weight, found.direct, found.share, out=to_x)
        elif found.direct is not None and not passes_through:
            to_x.copy_(found.direct)

    result = {name: t.to(getattr(a, name).dtype) for name, t in sums.items() if t is not None}
    if not goes_on:
        return dict(result)
    direct, share = (grad if a.x_share else None, a.x_share) if passes_through else (buffers[1], 1)
    row_grads = RowGrads(grad_h, direct, share, result.get("gate"))
    return propagate_back(backend, a, needs, row_grads, buffers) | result


_op = register(
    Op(
        "nasc_layer",
        _Args,
        forward=_forward,
        fake=_fake,
        backward=_backward,
        differentiable=1,
        saved_outputs=[1, 2, 3],
    )
)
