"""Weighted sums of neighbours, and the edge dot that is their gradient."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.interface.patterns import (
    Csr,
)


class SumKernels(Protocol):
    def propagate(
        self,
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
        """`scale A x + bias + addend_scale addend`, as `[rows, C]`.

        `values` is wide `[entries]`, or None for ones; `bias` is wide `[C]`. `addend` is features
        with at most `rows` rows, and counts as zero below them. `reuse` may start with `addend`.
        """

    def propagate_mix(
        self,
        csr: Csr,
        values: Tensor | None,
        x: Tensor,
        x_dst: Tensor,
        gate: Tensor | None,
        x_share: float,
        h_share: float,
        with_skip: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`h = A x`, the skip term of `x_dst` and h if asked for, and the gate's logits.

        `gate` is wide `[2 C]`, giving wide logits `[x_dst, h] . gate` of shape `[rows]`; without
        it the mix has the constant shares. h and the skip term have `x`'s dtype.
        """

    def edge_dot(self, csr: Csr, by_row: Tensor, by_col: Tensor) -> Tensor:
        """`by_row[row] . by_col[col]` of two feature matrices, as wide `[entries]`."""

    def scatter_pays(self, edges: int, x: Tensor) -> bool:
        """Whether `scatter` on so few edges beats sorting them by source."""

    def scatter(self, csr: Csr, values: Tensor | None, x: Tensor, scale: float) -> Tensor:
        """`scale Aᵀ x` in fp32, from the pattern and values of A itself."""
