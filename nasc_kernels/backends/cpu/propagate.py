"""Calls into csrc/vector/propagate.cpp."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import Csr, wide_dtype
from nasc_kernels.backends.memory import empty

_MAX_SCATTERED = 192  # edges and nodes
_PANEL = 32  # channels
_MIN_WIDTH, _MIN_WIDTH_APART = 128, 192  # The second is for a pass that could have been fused.
_MIN_DEGREE, _MIN_ELEMENTS, _MAX_ROWS = 40, 5 << 18, 1 << 17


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
    is_fp32 = out_dtype == torch.float32 and (addend is None or addend.dtype == out_dtype)
    panel = empty((x.size(0), _PANEL), x) if is_fp32 and _panels_pay(csr, x, _MIN_WIDTH) else None
    launch("propagate", csr, values, x, width, scale, bias, addend, addend_scale, out, panel)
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
    csr, h, has_h = start_mixing(csr, values, x)
    skip = empty(x_dst.shape, x) if with_skip else None
    logits = None if gate is None else empty((csr.num_rows,), gate)
    mixing = x_dst, gate, x_share, h_share
    launch("propagate_mix", csr, values, x, x.size(1), *mixing, h, skip, logits, has_h)
    return h, skip, logits


def start_mixing(csr: Csr, values: Tensor | None, x: Tensor) -> tuple[Csr, Tensor, bool]:
    """For a kernel that needs whole rows of h: the pattern left to it, h, and whether h is done."""
    if not _panels_pay(csr, x, _MIN_WIDTH_APART):
        return csr, empty((csr.num_rows, x.size(1)), x), False
    nothing = Csr(torch.zeros_like(csr.rowptr), csr.col[:0], None, csr.num_cols, 0)
    return nothing, propagate(csr, values, x, x.dtype), True


def _panels_pay(csr: Csr, x: Tensor, least_width: int) -> bool:
    """Whether x outgrows a core's cache, a panel of it fits, and its rows are read many times."""
    rows, width = x.shape
    if csr.col.numel() < _MIN_DEGREE * max(rows, csr.num_rows) or x.dtype != torch.float32:
        return False
    return width >= least_width and x.numel() >= _MIN_ELEMENTS and rows <= _MAX_ROWS


def scatter_pays(edges: int, x: Tensor) -> bool:
    return edges + x.size(0) <= _MAX_SCATTERED and x.dtype == torch.float32


def scatter(csr: Csr, values: Tensor | None, x: Tensor, scale: float) -> Tensor:
    out = x.new_empty(csr.num_cols, x.size(1))
    launch("scatter", csr, values, x, x.size(1), scale, out)
    return out


def edge_dot(csr: Csr, by_row: Tensor, by_col: Tensor) -> Tensor:
    out = empty(csr.col.shape, by_row, wide_dtype(by_row.dtype))
    launch("edge_dot", csr, by_row, by_col, by_row.size(1), out)
    return out
