"""NASC's gate and sum for a y and an h from anywhere. A gate saves x, h and its logits."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, Mix
from nasc_kernels.ops.epilogue import bits_output, masked_grad
from nasc_kernels.ops.nasc_propagate import shares_of
from nasc_kernels.ops.skip import (
    Shares,
    as_gate,
    check_gate,
    gate_logits,
    gate_output,
    mix_backward,
)
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors
from nasc_kernels.runtime.registration import register
from nasc_kernels.runtime.seeds import check_seed, draw_seed, dropout_of


def skip_mix(y: Tensor, x: Tensor, h: Tensor, alpha: Tensor | float | None = None) -> Tensor:
    """Return `y + α x + (1 − α) h`.

    Args:
        y: A layer's output, `[nodes, channels]`.
        x: Its input, of the same shape.
        h: The aggregate of each node's neighbours, of the same shape and of `x`'s dtype.
        alpha: As in `nasc_propagate`: a number, None for `y + x + h`, or a gate's weight.

    Returns:
        `[nodes, channels]`, in the wider of the dtypes of `y` and `x`.
    """
    return mix(y, x, h, shares_of(alpha))


def mix(
    y: Tensor, x: Tensor, h: Tensor, shares: Shares, *, relu: bool = False, dropout: float = 0.0
) -> Tensor:
    """`skip_mix`, with a ReLU and dropout on `y` in the same pass."""
    _check_rows(y, x, h)
    seed = draw_seed(dropout, y.device)
    out = _op(_Args(y, x, h, *as_gate(shares, x), seed, float(dropout), relu, backends.chosen()))[0]
    assert out is not None
    return out


class _Args(NamedTuple):
    y: Tensor
    x: Tensor
    h: Tensor
    gate: Tensor | None
    x_share: float
    h_share: float
    seed: Tensor | None
    p: float
    relu: bool
    backend: str


def _check_rows(y: Tensor, x: Tensor, h: Tensor) -> None:
    checks.check_features("y", y)
    checks.check_beside("x", x, y, y.shape)
    checks.check_beside("h", h, x, y.shape, (x.dtype,))


def _check(a: _Args) -> None:
    _check_rows(a.y, a.x, a.h)
    check_gate(a, a.x)
    check_seed(a.p, a.seed, a.y)


def _has_bits(a: _Args) -> bool:
    return a.relu or a.seed is not None


def _out_dtype(a: _Args) -> torch.dtype:
    return torch.promote_types(a.y.dtype, a.x.dtype)


def _outputs(a: _Args) -> list[Output | None]:
    bits = bits_output(*a.y.shape) if _has_bits(a) else None
    return [Output(a.y.shape, _out_dtype(a)), gate_output(a.gate, a.y.size(0)), bits]


def _forward(backend: Backend, a: _Args) -> Tensors:
    logits = None if a.gate is None else gate_logits(backend, a.gate, a.x, a.h)
    term, dropout = Mix(a.x, a.h, logits, a.x_share, a.h_share), dropout_of(a.p, a.seed)
    out, bits = backend.epilogue(a.y, None, a.relu, dropout, term, _out_dtype(a))
    return out, logits, bits


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (grad,), (logits, bits) = grads, outputs
    assert grad is not None
    result: Grads = {"y": grad.to(a.y.dtype)}
    if "y" in needs and bits is not None and _has_bits(a):
        result["y"] = masked_grad(backend, grad, bits, dropout_of(a.p, a.seed), a.y.dtype)
    if a.gate is None:
        grad = grad.to(a.x.dtype)
        return result | {"x": grad * a.x_share, "h": grad * a.h_share}
    rows = mix_backward(backend, a, Mix(a.x, a.h, logits), grad, None, None, None)
    return result | {"x": rows.direct, "h": rows.h, "gate": rows.gate}


_op = register(
    Op(
        "skip_mix",
        _Args,
        check=_check,
        outputs=_outputs,
        forward=_forward,
        backward=_backward,
        differentiable=1,
        saved_outputs=[1, 2],
        unsaved=lambda a, needs: ("y", "x", "h") if a.gate is None else ("y",),
    )
)
