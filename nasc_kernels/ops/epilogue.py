"""`dropout(relu(y)) + addend` in one pass. Backward keeps one bit an element."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, Dropout, Mix
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors
from nasc_kernels.runtime.registration import register
from nasc_kernels.runtime.seeds import check_seed, draw_seed, dropout_of


def epilogue(
    y: Tensor, *, relu: bool = False, dropout: float = 0.0, addend: Tensor | None = None
) -> Tensor:
    """ReLU if asked for, dropout at the given rate, then the sum, on `[nodes, channels]`."""
    checks.check_features("y", y)
    if addend is not None:
        checks.check_beside("addend", addend, y, y.shape)
    seed = draw_seed(dropout, y.device)
    if not relu and seed is None:
        return y if addend is None else y + addend
    out = _op(_Args(y, addend, seed, float(dropout), relu, backends.chosen()))[0]
    assert out is not None
    return out


def bits_output(rows: int, width: int) -> Output:
    return Output((rows, (width + 7) // 8), torch.uint8)


def masked_grad(
    backend: Backend, grad: Tensor, bits: Tensor, dropout: Dropout | None, dtype: torch.dtype
) -> Tensor:
    return backend.epilogue_backward(grad, bits, 1.0 if dropout is None else dropout.scale, dtype)


class _Args(NamedTuple):
    y: Tensor
    addend: Tensor | None
    seed: Tensor | None
    p: float
    relu: bool
    backend: str


def _out_dtype(a: _Args) -> torch.dtype:
    return a.y.dtype if a.addend is None else torch.promote_types(a.y.dtype, a.addend.dtype)


def _check(a: _Args) -> None:
    checks.check_features("y", a.y)
    checks.check_optional("addend", a.addend, a.y, a.y.shape)
    check_seed(a.p, a.seed, a.y)
    if not a.relu and a.seed is None:
        raise ValueError("epilogue needs relu or a seed, or it has no bits to return")


def _forward(backend: Backend, a: _Args) -> Tensors:
    mix = None if a.addend is None else Mix(a.addend)
    return backend.epilogue(a.y, None, a.relu, dropout_of(a.p, a.seed), mix, _out_dtype(a))


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (grad,), (bits,) = grads, outputs
    assert grad is not None and bits is not None
    result: Grads = {"addend": None if a.addend is None else grad.to(a.addend.dtype)}
    if "y" in needs:
        result["y"] = masked_grad(backend, grad, bits, dropout_of(a.p, a.seed), a.y.dtype)
    return result


_op = register(
    Op(
        "epilogue",
        _Args,
        check=_check,
        outputs=lambda a: [Output(a.y.shape, _out_dtype(a)), bits_output(*a.y.shape)],
        forward=_forward,
        backward=_backward,
        differentiable=1,
        saved_outputs=[1],
        unsaved=lambda a, needs: ("y", "addend"),
        is_layer=False,
        piecewise_linear=True,
    )
)
