"""Dot attention: score, softmax over each target's edges, and the weighted sum."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Csr, wide_dtype
from nasc_kernels.backends.interface.dot_attention import Attended, DotAttention, DotAttentionGrads
from nasc_kernels.backends.reference.csr import entry_rows
from nasc_kernels.backends.reference.propagate import sum_by


def dot_attention(
    csr: Csr, inputs: DotAttention, out_dtype: torch.dtype, with_scores: bool
) -> Attended:
    rows = entry_rows(csr)
    keys = _side(csr, inputs.key, inputs.key_edge)
    scores = inputs.scale * _dots(rows, inputs.query, inputs.edge_query, *keys)
    if inputs.bias is not None:
        scores = scores + inputs.bias[csr.ids]
    largest = scores.new_full((csr.num_rows, scores.size(1)), torch.finfo(scores.dtype).min)
    index = rows[:, None].expand_as(scores)
    largest = largest.detach().scatter_reduce(0, index, scores.detach(), "amax")
    weights = (scores - largest[rows]).exp()
    total = sum_by(rows, weights, csr.num_rows)
    weights = _kept(csr, inputs, weights / total[rows])
    out, edge_sums = _sums(csr, rows, weights, *_side(csr, inputs.value, inputs.edge_of_value))
    stats = torch.stack([largest, total], dim=2)
    return Attended(out.to(out_dtype), edge_sums, scores if with_scores else None, stats)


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
    csr, rows = by_target, entry_rows(by_target)
    assert csr.ids is not None
    p = (scores - stats[rows, :, 0]).exp() / stats[rows, :, 1]
    values = _side(csr, inputs.value, inputs.edge_of_value)
    dp = _kept(csr, inputs, _dots(rows, grad_out, grad_sums, *values))
    for _ in range(2):  # The second takes out what rounding left of the mean.
        dp = dp - sum_by(rows, p * dp, csr.num_rows)[rows]
    ds, weights = inputs.scale * (p * dp), _kept(csr, inputs, p)
    to_key, to_value = ds[:, :, None] * inputs.query[rows], weights[:, :, None] * grad_out[rows]
    found = {"key": sum_by(csr.col, to_key, csr.num_cols)}
    found["value"] = sum_by(csr.col, to_value, csr.num_cols)
    found["query"], edge_query = _sums(csr, rows, ds, *_side(csr, inputs.key, inputs.key_edge))
    if edge_query is not None:
        found["edge_query"] = edge_query
    if inputs.edge_query is not None:
        to_key = (ds[:, :, None] * inputs.edge_query[rows]).sum(1)
    if grad_sums is not None:
        to_value = (weights[:, :, None] * grad_sums[rows]).sum(1)
    if inputs.is_shared and "key_edge" in needs:
        to_key = to_key + to_value
    for name, by_entry in (("key_edge", to_key), ("value_edge", to_value), ("bias", p * dp)):
        if name in needs:
            found[name] = sum_by(csr.ids, by_entry, csr.num_ids)
    grads = inputs.empty_grads(needs, lambda shape, like, dtype: like.new_empty(shape, dtype=dtype))
    return DotAttentionGrads._make(
        None if grad is None else grad.copy_(found[name]) for name, grad in grads._asdict().items()
    )


def _side(csr: Csr, nodes: Tensor, edge: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Each entry's key or value `[entries, H, C]`, and its narrow operand `[entries, 1, D]`."""
    wide = wide_dtype(nodes.dtype)
    gathered = nodes.to(wide)[csr.col]
    if edge is None:
        return gathered, None
    edge = edge.to(wide)[csr.ids]
    return (gathered + edge, None) if edge.dim() == 3 else (gathered, edge[:, None])


def _dots(
    rows: Tensor, own: Tensor, own_narrow: Tensor | None, gathered: Tensor, narrow: Tensor | None
) -> Tensor:
    dots = (own.to(gathered.dtype)[rows] * gathered).sum(2)
    if own_narrow is None or narrow is None:
        return dots
    return dots + (own_narrow[rows] * narrow).sum(2)


def _sums(
    csr: Csr, rows: Tensor, weights: Tensor, gathered: Tensor, narrow: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    sums = sum_by(rows, weights[:, :, None] * gathered, csr.num_rows)
    if narrow is None:
        return sums, None
    return sums, sum_by(rows, weights[:, :, None] * narrow, csr.num_rows)


def _kept(csr: Csr, inputs: DotAttention, by_entry: Tensor) -> Tensor:
    return by_entry if inputs.keep is None else by_entry * inputs.keep[csr.ids]
