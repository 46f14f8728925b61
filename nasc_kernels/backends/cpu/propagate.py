"""Calls into csrc/vector/propagate.cpp."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import Csr, wide_dtype
from nasc_kernels.backends.memory import empty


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
    width = x.size(1)
    out = empty((csr.num_rows, width), x, out_dtype) if reuse is None else reuse
    launch("propagate", csr, values, x, width, scale, bias, addend, addend_scale, out)
    return out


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
    h = empty(x_dst.shape, x)
    skip = empty(x_dst.shape, x) if with_skip else None
    logits = None if gate is None else empty((csr.num_rows,), gate)
    launch(
        "propagate_mix", csr, values, x, x.size(1), x_dst, gate, x_share, h_share, h, skip, logits
    )
    return h, skip, logits


def edge_dot(csr: Csr, by_row: Tensor, by_col: Tensor) -> Tensor:
    out = empty(csr.col.shape, by_row, wide_dtype(by_row.dtype))
    launch("edge_dot", csr, by_row, by_col, by_row.size(1), out)
    return out
