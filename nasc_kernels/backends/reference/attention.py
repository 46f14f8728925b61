"""Edge attention: score, softmax over each target's edges, dropout and the weighted sum."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from nasc_kernels.backends.interface import Attention, AttentionGrads, Csr, wide_dtype
from nasc_kernels.backends.reference.csr import entry_rows
from nasc_kernels.backends.reference.dropout import kept
from nasc_kernels.backends.reference.propagate import sum_by


def _score(csr: Csr, rows: Tensor, inputs: Attention) -> tuple[Tensor, Tensor]:
    """Each entry's argument of LeakyReLU, and its score `[entries, H]`."""
    wide = wide_dtype(inputs.x_src.dtype)
    key_src = inputs.x_src if inputs.key_src is None else inputs.key_src
    z = key_src.to(wide).index_select(0, csr.col) + inputs.key_dst.to(wide).index_select(0, rows)
    if inputs.edge_attr is not None:
        edge = inputs.edge_attr[csr.ids]
        z = z + (edge if inputs.edge_proj is None else edge @ inputs.edge_proj).view(z.shape)
    score = leaky_relu(z, inputs.slope)
    return z, score if inputs.att is None else (score * inputs.att).sum(2)


def _gathered(x: Tensor, col: Tensor, dtype: torch.dtype) -> Tensor:
    """Autograd sums a source's gradient in fp64, since sorted runs of like terms round one way."""
    is_exported = torch.jit.is_tracing() or torch.compiler.is_compiling()
    widens = x.is_cpu and x.requires_grad and torch.is_grad_enabled() and not is_exported
    return x.to(torch.float64 if widens else dtype).index_select(0, col).to(dtype)


def _dropout_scale(csr: Csr, inputs: Attention, like: Tensor) -> Tensor | float:
    if inputs.dropout is None:
        return 1.0
    assert csr.ids is not None
    return kept(inputs.dropout, csr.ids, like.size(1)).to(like.dtype) * inputs.dropout.scale


def _by_id(csr: Csr, by_entry: Tensor) -> Tensor:
    assert csr.ids is not None
    return sum_by(csr.ids, by_entry, csr.num_ids)


def attention(
    csr: Csr,
    inputs: Attention,
    bias: Tensor | None,
    addend: Tensor | None,
    out_dtype: torch.dtype,
    with_weights: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows = entry_rows(csr)
    _, score = _score(csr, rows, inputs)
    largest = score.new_full((csr.num_rows, score.size(1)), torch.finfo(score.dtype).min).detach()
    largest = largest.scatter_reduce(0, rows[:, None].expand_as(score), score.detach(), "amax")
    weights = (score - largest[rows]).exp()
    total = sum_by(rows, weights, csr.num_rows)
    weights = weights / total[rows] * _dropout_scale(csr, inputs, score)
    x_j = _gathered(inputs.x_src, csr.col, score.dtype)
    out = sum_by(rows, weights[:, :, None] * x_j, csr.num_rows)
    if bias is not None:
        out = out + bias.view(out.shape[1:])
    if addend is not None:
        out = out + addend
    stats = torch.stack([largest, total], dim=2)
    return out.to(out_dtype), stats, _by_id(csr, weights) if with_weights else None


def attention_backward(
    by_target: Csr,
    by_source: Csr,
    inputs: Attention,
    stats: Tensor,
    grad_out: Tensor,
    grad_weights: Tensor | None,
) -> AttentionGrads:
    csr, rows = by_target, entry_rows(by_target)
    z, score = _score(csr, rows, inputs)
    p = (score - stats[rows, :, 0]).exp() / stats[rows, :, 1]
    m = _dropout_scale(csr, inputs, score)
    grad = grad_out.to(score.dtype)[rows]
    dp = (grad * inputs.x_src[csr.col]).sum(2)
    dp = m * (dp if grad_weights is None else dp + grad_weights[csr.ids])
    for _ in range(2):  # The second takes out what rounding left of the mean.
        dp = dp - sum_by(rows, p * dp, csr.num_rows)[rows]
    ds = p * dp
    to_x = (m * p)[:, :, None] * grad

    grad_key_src = grad_att = grad_edge = grad_proj = None
    if inputs.att is None:
        dz = torch.where(z > 0, ds, ds * inputs.slope)
        grad_key_src = sum_by(csr.col, dz, csr.num_cols)
    else:
        ds = torch.where(z > 0, ds[:, :, None], ds[:, :, None] * inputs.slope)
        grad_att, dz = (ds * z).sum(0), ds * inputs.att
        to_x = to_x + dz
    if inputs.edge_attr is not None:
        to_edge = dz.flatten(1)
        if inputs.edge_proj is not None:
            grad_proj = inputs.edge_attr[csr.ids].T @ to_edge
            to_edge = to_edge @ inputs.edge_proj.T
        grad_edge = _by_id(csr, to_edge)
    grad_x = sum_by(csr.col, to_x, csr.num_cols).to(inputs.x_src.dtype)
    grad_key_dst = sum_by(rows, dz, csr.num_rows).to(inputs.key_dst.dtype)
    return AttentionGrads(grad_x, grad_key_src, grad_key_dst, grad_att, grad_edge, grad_proj)
