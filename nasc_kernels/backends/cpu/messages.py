"""Calls into csrc/vector/messages.cpp."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import ACTIVATIONS, Csr, MessageGrads, Messages, wide_dtype
from nasc_kernels.backends.memory import empty


def messages(
    csr: Csr, inputs: Messages, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    src, best, ties, signs = inputs.src, None, None, None
    out = empty((csr.num_rows, *src.shape[1:]), src, out_dtype)
    if inputs.extreme:
        best, ties = (empty(out.shape, src, wide_dtype(src.dtype)) for _ in range(2))
    if inputs.with_signs:
        signs = empty(inputs.shape_of_signs(csr.num_ids), src, torch.uint8)
    launch("messages", csr, _fields(inputs, (), signs), out, best, ties)
    return out, best if signs is None else signs, ties


def messages_backward(
    csr: Csr,
    by_source: bool,
    inputs: Messages,
    grad_out: Tensor,
    kept: Tensor | None,
    needs: Collection[str],
) -> MessageGrads:
    grads = inputs.empty_grads(csr, needs, empty)
    if grads.proj is not None:
        grads.proj.zero_()
    best, signs = (None, kept) if inputs.with_signs else (kept, None)
    fields = _fields(inputs, inputs.unread(needs), signs)
    launch("messages_backward", csr, fields, by_source, grad_out, best, *grads)
    return grads


def _fields(inputs: Messages, unread: Collection[str], signs: Tensor | None) -> tuple[object, ...]:
    options = inputs.gate_of_source, ACTIVATIONS.index(inputs.act), inputs.slope, inputs.extreme
    return *inputs.operands(unread), *inputs.src.shape[1:], *options, signs
