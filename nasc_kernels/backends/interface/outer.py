"""The kernels that meet a row's matrix with two vectors of each of its edges.

They are the three gradients of `Σ left[id] matrices[row] right[id]` over the entries. `matrices` is
wide `[rows, P, Q]`, and `left` and `right` are features `[ids, P]` and `[ids, Q]`. With `by_col`,
`right` is `[cols, Q]` and is read by column. Results are wide. The pattern has `ids`, all in use.
"""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from nasc_kernels.backends.interface.patterns import Csr


class OuterKernels(Protocol):
    def outer_sum(self, csr: Csr, left: Tensor, right: Tensor, by_col: bool) -> Tensor:
        """Each row's sum of the outer products `left ⊗ right`, as `[rows, P, Q]`."""

    def product_left(self, csr: Csr, matrices: Tensor, right: Tensor, by_col: bool) -> Tensor:
        """`matrices[row] @ right` for each entry, as `[ids, P]`."""

    def product_right(self, csr: Csr, matrices: Tensor, left: Tensor) -> Tensor:
        """`left @ matrices[row]` for each entry, as `[ids, Q]`."""
