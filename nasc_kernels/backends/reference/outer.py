"""Sums of outer products by row, and the products of a row's matrix with its edges' vectors."""

from __future__ import annotations

from torch import Tensor

from nasc_kernels.backends.interface import Csr, wide_dtype
from nasc_kernels.backends.reference.csr import entry_rows
from nasc_kernels.backends.reference.propagate import sum_by


def outer_sum(csr: Csr, left: Tensor, right: Tensor, by_col: bool) -> Tensor:
    products = _by_entry(csr, left).unsqueeze(2) * _by_entry(csr, right, by_col).unsqueeze(1)
    return sum_by(entry_rows(csr), products, csr.num_rows)


def product_left(csr: Csr, matrices: Tensor, right: Tensor, by_col: bool) -> Tensor:
    terms = matrices[entry_rows(csr)] * _by_entry(csr, right, by_col).unsqueeze(1)
    return _by_id(csr, terms.sum(2))


def product_right(csr: Csr, matrices: Tensor, left: Tensor) -> Tensor:
    return _by_id(csr, (_by_entry(csr, left).unsqueeze(2) * matrices[entry_rows(csr)]).sum(1))


def _by_entry(csr: Csr, x: Tensor, by_col: bool = False) -> Tensor:
    return x.to(wide_dtype(x.dtype))[csr.col if by_col else csr.ids]


def _by_id(csr: Csr, rows: Tensor) -> Tensor:
    assert csr.ids is not None
    return sum_by(csr.ids, rows, csr.num_ids)
