"""Calls of the kernels for a matrix on each edge."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench.gpu.kernels.cases import Call, Results, randn
from nasc_kernels.backends.interface import Csr


def _all_three(backend: Any, csr: Csr, left: Tensor, right: Tensor, by_col: bool) -> Results:
    sums = backend.outer_sum(csr, left, right, by_col)
    to_left = backend.product_left(csr, sums, right, by_col)
    return sums, to_left, backend.product_right(csr, sums, left)


def outer(
    graph: Sequence[Csr],
    height: int,
    width: int,
    dtype: torch.dtype = torch.float32,
    by_col: bool = True,
) -> Call:
    """The graph must use all its ids."""
    csr = graph[0]
    left = randn(csr.num_ids, height, dtype=dtype)
    right = randn(csr.num_cols if by_col else csr.num_ids, width, dtype=dtype)
    return Call(_all_three, (csr, left, right, by_col))
