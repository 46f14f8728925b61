"""Calls into csrc/vector/messages.cpp."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import ACTIVATIONS, Csr, MessageGrads, Messages
from nasc_kernels.backends.memory import empty


def messages(
    csr: Csr, inputs: Messages, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    out, kept, counts, signs = inputs.empty_results(csr, out_dtype, empty)
    launch("messages", csr, _fields(inputs, (), signs), out, kept, counts)
    return out, kept if signs is None else signs, counts


def messages_backward(
    csr: Csr,
    side: int,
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
    launch("messages_backward", csr, fields, int(side), grad_out, best, *grads)
    return grads


def _fields(inputs: Messages, unread: Collection[str], signs: Tensor | None) -> tuple[object, ...]:
    second = inputs.second
    return (
        *inputs.operands(unread),
        *inputs.src.shape[1:],
        *(inputs.third, inputs.gate_side, inputs.is_gate_inside, inputs.edge_of_kind),
        *(second is not None, inputs.is_semi_grad),
        (ACTIVATIONS.index(inputs.act), inputs.slope, inputs.threshold),
        second and (ACTIVATIONS.index(second.name), *second[1:]),
        *(inputs.shift, inputs.extreme, signs),
    )
