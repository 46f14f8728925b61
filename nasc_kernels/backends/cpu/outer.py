"""Calls into csrc/vector/outer.cpp."""

from __future__ import annotations

from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import Csr, wide_dtype
from nasc_kernels.backends.memory import empty


def outer_sum(csr: Csr, left: Tensor, right: Tensor, by_col: bool) -> Tensor:
    out = empty((csr.num_rows, left.size(1), right.size(1)), left, wide_dtype(left.dtype))
    launch("outer_sum", csr, out, left, right, *out.shape[1:], by_col)
    return out


def product_left(csr: Csr, matrices: Tensor, right: Tensor, by_col: bool) -> Tensor:
    out = empty((csr.num_ids, matrices.size(1)), matrices)
    launch("product_left", csr, matrices, out, right, *matrices.shape[1:], by_col)
    return out


def product_right(csr: Csr, matrices: Tensor, left: Tensor) -> Tensor:
    out = empty((csr.num_ids, matrices.size(2)), matrices)
    launch("product_right", csr, matrices, left, out, *matrices.shape[1:], False)
    return out
