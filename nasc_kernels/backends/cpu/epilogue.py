"""Calls into csrc/vector/epilogue.cpp."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import Dropout, Mix
from nasc_kernels.backends.memory import empty


def epilogue(
    y: Tensor,
    bias: Tensor | None,
    relu: bool,
    dropout: Dropout | None,
    mix: Mix | None,
    out_dtype: torch.dtype,
    reuse: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    rows, width = y.shape
    out = empty(y.shape, y, out_dtype) if reuse is None else reuse
    bits = empty((rows, (width + 7) // 8), y, torch.uint8) if relu or dropout else None
    launch("epilogue", y, width, bias, relu, dropout, mix, out, bits)
    return out, bits


def epilogue_backward(
    grad_out: Tensor, bits: Tensor, scale: float, out_dtype: torch.dtype
) -> Tensor:
    grad_y = empty(grad_out.shape, grad_out, out_dtype)
    launch("epilogue_backward", grad_out, grad_out.size(1), bits, scale, grad_y)
    return grad_y


def gate_backward(
    grad_skip: Tensor,
    grad_h: Tensor | None,
    mix: Mix,
    gate: Tensor | None,
    reuse_h: Tensor | None = None,
    reuse_x: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    assert mix.h is not None and mix.logits is not None
    to_h = empty(mix.h.shape, mix.h) if reuse_h is None else reuse_h
    to_x = empty(mix.x.shape, mix.x) if reuse_x is None else reuse_x
    to_gate = empty(mix.logits.shape, mix.logits) if gate is None else torch.zeros_like(gate)
    launch("gate_backward", grad_skip, grad_skip.size(1), grad_h, mix, gate, to_h, to_x, to_gate)
    return to_h, to_x, to_gate
