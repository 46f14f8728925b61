"""Calls into csrc/vector/attention*.cpp."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import VECTOR_BYTES, launch
from nasc_kernels.backends.interface import Attention, AttentionGrads, Csr, cast, wide_dtype
from nasc_kernels.backends.memory import empty

_PAD_FROM_DEGREE = 8
_INTERLEAVE_FROM_DEGREE, _INTERLEAVE_UP_TO_BYTES = 16, 32 << 20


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
    results = bias, addend, out, stats, weights
    if _interleaves(csr, inputs):
        launch(
            "attention_interleaved", csr, _fields(inputs, 0), *results, empty(x_src.shape, x_src)
        )
    else:
        launch("attention", csr, _fields(inputs, _padding(csr, x_src)), *results, None)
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
    interleaves = _interleaves(by_target, inputs)
    records = empty((*stats.shape[:2], 4 + 2 * x_src.size(2) * interleaves), stats)
    padding = 0 if interleaves else _padding(by_target, x_src)
    grad_out = cast(grad_out, x_src.dtype) if interleaves else grad_out
    launch(
        "attention_interleaved_backward" if interleaves else "attention_backward",
        *(by_target, by_source, _fields(inputs, padding), stats),
        *(_padded(grad_out, padding), grad_weights, records),
        *(grad_x, grad_key_src, grad_key_dst, grad_edge, sums),
    )
    grad_att = grad_proj = None
    if att is not None and sums is not None:
        if edge_proj is not None:
            grad_proj = (sums[1:] * att).flatten(1)
            sums[1:] *= edge_proj.view_as(sums[1:])
        grad_att = sums.view(att.shape[::-1]).T.contiguous() if interleaves else sums.sum(0)
    return AttentionGrads(grad_x, grad_key_src, grad_key_dst, grad_att, grad_edge, grad_proj)


def _interleaves(by_target: Csr, inputs: Attention) -> bool:
    """Whether attention_interleaved.cpp takes the call. Both passes must get the same answer.

    Rows that outgrow the cache are bound by memory, and its copies would only add to the peak.
    """
    x_src = inputs.x_src
    if by_target.col.numel() < _INTERLEAVE_FROM_DEGREE * max(by_target.num_rows, len(x_src), 1):
        return False
    if inputs.att is None or inputs.edge_attr is not None or x_src.dtype != torch.float32:
        return False
    _, heads, width = x_src.shape
    fits = heads in (4, 8) and heads * x_src.itemsize <= VECTOR_BYTES and width % 4 == 0
    return fits and max(x_src.nbytes, inputs.key_dst.nbytes) <= _INTERLEAVE_UP_TO_BYTES


def _padding(csr: Csr, x_src: Tensor) -> int:
    """The zeros that make a head whole vectors, if edges are many. Else the kernel pads by edge."""
    if csr.col.numel() < _PAD_FROM_DEGREE * max(csr.num_rows, csr.num_cols):
        return 0
    return -x_src.size(2) % (VECTOR_BYTES // wide_dtype(x_src.dtype).itemsize)


def _padded(features: Tensor, padding: int) -> Tensor:
    return torch.nn.functional.pad(features, (0, padding)) if padding else features


def _fields(inputs: Attention, padding: int) -> tuple[Any, ...]:
    x_src, key_src, key_dst, att, edge_attr, edge_proj, slope, dropout = inputs
    _, heads, width = x_src.shape
    key_dst = key_dst if att is None else _padded(key_dst, padding)
    tensors = _padded(x_src, padding), key_src, key_dst, att, edge_attr, edge_proj
    return *tensors, heads, width, width + padding, slope, dropout
