"""Calls of dot attention's back-end functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench.gpu.kernels.cases import Call, Results, randn
from nasc_kernels.backends.interface import Csr
from nasc_kernels.backends.interface.dot_attention import DotAttention, DotAttentionGrads


def _both_ways(
    backend: Any, graph: Sequence[Csr], inputs: Any, grad_out: Tensor, grad_sums: Tensor | None
) -> Results:
    out, edge_sums, scores, stats = backend.dot_attention(graph[0], inputs, grad_out.dtype, True)
    needs = DotAttentionGrads._fields
    grads = backend.dot_attention_backward(
        *graph, inputs, scores, stats, grad_out, grad_sums, needs
    )
    stats = torch.where(graph[0].rowptr.diff()[:, None, None] > 0, stats, 0)
    return out, edge_sums, scores, *stats.unbind(2), *grads


def dot_attention(
    graph: Sequence[Csr],
    heads: int,
    channels: int,
    dtype: torch.dtype = torch.float32,
    edge: int | str | None = None,
    value: tuple[int, int | str | None] | None = None,
    extras: bool = False,
) -> Call:
    """`edge` is "full" or a narrow operand's width, and `extras` are `bias` and `keep`.

    `value` gives that side channels and an operand of its own. The graph has no unused ids.
    """
    csr, (value_channels, value_edge) = graph[0], value or (channels, edge)

    def operand(kind: int | str | None, channels: int) -> Tensor | None:
        shape = (kind,) if isinstance(kind, int) else (heads, channels)
        return None if kind is None else randn(csr.num_ids, *shape, dtype=dtype)

    def by_target(kind: int | str | None) -> Tensor | None:
        return randn(csr.num_rows, heads, kind) / kind**0.5 if isinstance(kind, int) else None

    inputs = DotAttention(
        randn(csr.num_rows, heads, channels, dtype=dtype),
        randn(csr.num_cols, heads, channels, dtype=dtype),
        randn(csr.num_cols, heads, value_channels, dtype=dtype),
        operand(edge, channels),
        operand(value_edge, value_channels) if value else None,
        randn(csr.num_ids, heads) if extras else None,
        by_target(edge),
        (randn(csr.num_ids, heads) > -1).float() * 1.25 if extras else None,
        channels**-0.5,
        edge is not None and value is None,
    )
    grad_out = randn(csr.num_rows, heads, value_channels, dtype=dtype)
    return Call(_both_ways, (graph, inputs, grad_out, by_target(value_edge)))
