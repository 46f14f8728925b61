"""Sums whose messages are a row times a filter, and the activations of the filters' networks."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels.backends.interface import Csr, wide_dtype
from nasc_kernels.backends.interface.filters import (
    SOFTPLUS_IS_LINEAR_FROM,
    Filtered,
    FilterGrads,
    Smooth,
)
from nasc_kernels.backends.reference.csr import entry_rows
from nasc_kernels.backends.reference.propagate import sum_by


def filter_pass(csr: Csr, inputs: Filtered, needs: Collection[str]) -> FilterGrads:
    assert csr.ids is not None
    rows, ids, wide = entry_rows(csr), csr.ids, wide_dtype(inputs.other.dtype)
    matrix, heads = inputs.matrix, inputs.sizes[2]
    other = inputs.other.to(wide)[csr.col].expand(-1, heads, -1)
    is_weighted = inputs.weight is not None and set(needs) != {"weight"}
    weight = inputs.weight[ids].unsqueeze(2) if inputs.weight is not None and is_weighted else 1.0

    def filters() -> Tensor:
        basis = inputs.basis.to(wide)[ids]
        return (basis if matrix is None else basis @ matrix).unsqueeze(1)

    def ends() -> Tensor:
        return inputs.own.to(wide)[rows] * other

    to_own = to_basis = to_matrix = to_weight = None
    if "own" in needs:
        to_own = sum_by(rows, other * (filters() * weight), csr.num_rows)
        to_own = to_own.sum(1, keepdim=True) if inputs.own.size(1) < heads else to_own
    if "weight" in needs:
        to_weight = sum_by(ids, (ends() * filters()).sum(2), csr.num_ids)
    if "basis" in needs or "matrix" in needs:
        to_filters = sum_by(ids, (ends() * weight).sum(1), csr.num_ids)
        if "basis" in needs:
            to_basis = to_filters.to(inputs.basis) if matrix is None else to_filters @ matrix.T
        if "matrix" in needs:
            to_matrix = inputs.basis.T @ to_filters
    return FilterGrads(to_own, to_basis, to_matrix, to_weight)


def smooth(
    z: Tensor,
    function: Smooth,
    order: int,
    first: Tensor | None,
    second: Tensor | None,
    reuse: Tensor | None = None,
) -> Tensor:
    out: Tensor
    if order == 0:
        out = getattr(functional, function.act)(z) + function.shift
    elif function.act == "softplus":
        slope = z.sigmoid() if order == 1 else z.sigmoid() * (-z).sigmoid()
        out = torch.where(z > SOFTPLUS_IS_LINEAR_FROM, 2.0 - order, slope)
    else:
        p, q = z.sigmoid(), (-z).sigmoid()
        out = p * (1 + z * q) if order == 1 else p * q * (2 + z * (q - p))
    for factor in (first, second):
        out = out if factor is None else out * factor
    return out
