"""Sparse propagation, `h = A x`, with its row epilogues."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Mix, wide_dtype
from nasc_kernels.backends.reference.csr import entry_rows
from nasc_kernels.backends.reference.epilogue import skip_term


def sum_by(index: Tensor, terms: Tensor, size: int) -> Tensor:
    """Not by `index_add`, which ONNX gets wrong where an index repeats."""
    return terms.new_zeros((size, *terms.shape[1:])).scatter_add(0, _spread(index, terms), terms)


def extreme_by(index: Tensor, terms: Tensor, size: int, largest: bool) -> Tensor:
    """The largest or the smallest of each row's terms, or 0 if it has none."""
    how, places = "amax" if largest else "amin", _spread(index, terms)
    start = terms.new_zeros((size, *terms.shape[1:]))
    if not torch.onnx.is_in_onnx_export():
        return start.scatter_reduce(0, places, terms, how, include_self=False)
    # ONNX always includes the start, so that is made one of the row's terms.
    return start.scatter(0, places, terms).scatter_reduce(0, places, terms, how)


def _spread(index: Tensor, terms: Tensor) -> Tensor:
    return index.long().view(-1, *[1] * (terms.dim() - 1)).expand_as(terms)


def propagate(
    csr: Csr,
    values: Tensor | None,
    x: Tensor,
    out_dtype: torch.dtype,
    scale: float = 1.0,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
    reuse: Tensor | None = None,
) -> Tensor:
    messages = x.to(wide_dtype(x.dtype)).index_select(0, csr.col)
    if values is not None:
        messages = messages * values[:, None]
    out = scale * sum_by(entry_rows(csr), messages, csr.num_rows)
    if bias is not None:
        out = out + bias
    if addend is not None:
        padding = (0, 0, 0, csr.num_rows - addend.size(0))
        out = out + addend_scale * torch.nn.functional.pad(addend.to(out.dtype), padding)
    return out.to(out_dtype)


def propagate_mix(
    csr: Csr,
    values: Tensor | None,
    x: Tensor,
    x_dst: Tensor,
    gate: Tensor | None,
    x_share: float,
    h_share: float,
    with_skip: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    h = propagate(csr, values, x, wide_dtype(x.dtype))
    logits = None if gate is None else torch.cat([x_dst.to(h.dtype), h], dim=1) @ gate
    skip = skip_term(Mix(x_dst, h, logits, x_share, h_share)).to(x.dtype) if with_skip else None
    return h.to(x.dtype), skip, logits


def edge_dot(csr: Csr, by_row: Tensor, by_col: Tensor) -> Tensor:
    wide = wide_dtype(by_row.dtype)
    return (by_row.to(wide)[entry_rows(csr)] * by_col.to(wide)[csr.col]).sum(1)
