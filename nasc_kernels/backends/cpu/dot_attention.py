"""Calls into csrc/vector/dot_attention*.cpp."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import Csr
from nasc_kernels.backends.interface.dot_attention import Attended, DotAttention, DotAttentionGrads
from nasc_kernels.backends.memory import empty


def dot_attention(
    csr: Csr, inputs: DotAttention, out_dtype: torch.dtype, with_scores: bool
) -> Attended:
    results = inputs.empty_results(csr, out_dtype, with_scores, empty)
    launch("dot_attention", csr, _fields(inputs), *results)
    return results


def dot_attention_backward(
    by_target: Csr,
    by_source: Csr,
    inputs: DotAttention,
    scores: Tensor,
    stats: Tensor,
    grad_out: Tensor,
    grad_sums: Tensor | None,
    needs: Collection[str],
) -> DotAttentionGrads:
    grads = inputs.empty_grads(needs, empty)
    centres, factors = empty(stats.shape, stats), empty((2, *scores.shape), scores)
    launch(
        "dot_attention_backward",
        *(by_target, by_source, _fields(inputs), inputs.is_shared),
        *(scores, stats, grad_out, grad_sums, centres, factors, grads),
    )
    return grads


def _fields(inputs: DotAttention) -> tuple[object, ...]:
    query, key, value, key_edge, _, bias, edge_query, keep, scale, _ = inputs
    key_width, value_width = inputs.narrow_widths
    keys = key, key_edge, key.size(2), key_width
    values = value, inputs.edge_of_value, value.size(2), value_width
    return query, edge_query, keys, values, bias, keep, query.size(1), scale
