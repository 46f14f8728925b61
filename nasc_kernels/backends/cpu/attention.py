"""Calls into csrc/vector/attention.cpp and attention_backward.cpp."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import Attention, AttentionGrads, wide_dtype
from nasc_kernels.backends.memory import empty
from nasc_kernels.graph import Csr


def attention(
    csr: Csr,
    inputs: Attention,
    bias: Tensor | None,
    addend: Tensor | None,
    out_dtype: torch.dtype,
    with_weights: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    x_src = inputs.x_src
    _, heads, width = x_src.shape
    out = empty((csr.num_rows, heads, width), x_src, out_dtype)
    stats = empty((csr.num_rows, heads, 2), x_src, wide_dtype(x_src.dtype))
    weights = stats.new_zeros(csr.num_ids, heads) if with_weights else None
    launch("attention", csr, _fields(inputs), bias, addend, out, stats, weights)
    return out, stats, weights


def attention_backward(
    by_target: Csr,
    by_source: Csr,
    inputs: Attention,
    stats: Tensor,
    grad_out: Tensor,
    grad_weights: Tensor | None,
) -> AttentionGrads:
    x_src, key_src, key_dst, att, edge_attr, edge_proj, _, _ = inputs
    grad_x, grad_key_dst = empty(x_src.shape, x_src), empty(key_dst.shape, key_dst)
    grad_key_src = None if key_src is None else empty(key_src.shape, key_src)
    grad_edge = None if edge_attr is None else torch.zeros_like(edge_attr)
    edge_sums = 0 if edge_attr is None else 1 if edge_proj is None else edge_proj.size(0)
    sums = None if att is None else att.new_zeros(1 + edge_sums, *att.shape)
    records = empty((*stats.shape[:2], 4), stats)
    launch(
        "attention_backward",
        *(by_target, by_source, _fields(inputs), stats, grad_out, grad_weights, records),
        *(grad_x, grad_key_src, grad_key_dst, grad_edge, sums),
    )
    grad_att = grad_proj = None
    if att is not None and sums is not None:
        if edge_proj is not None:
            grad_proj = (sums[1:] * att).flatten(1)
            sums[1:] *= edge_proj.view_as(sums[1:])
        grad_att = sums.sum(0)
    return AttentionGrads(grad_x, grad_key_src, grad_key_dst, grad_att, grad_edge, grad_proj)


def _fields(inputs: Attention) -> tuple[Any, ...]:
    return *inputs[:6], *inputs.x_src.shape[1:], inputs.slope, inputs.dropout
