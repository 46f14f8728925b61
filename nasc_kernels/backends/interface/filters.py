"""The kernels of sums whose messages are a row times a filter, and of the filters' networks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.interface.dtypes import wide_dtype
from nasc_kernels.backends.interface.patterns import Csr

SMOOTH_ACTIVATIONS = ("softplus", "silu")  # As in filters.h.
SOFTPLUS_IS_LINEAR_FROM = 20
MAX_FILTER_HEADS = 9  # A GPU holds each head's sum in registers.


class FilterGrads(NamedTuple):
    """Derivatives by the `Filtered` fields, in their shapes; None where not asked for."""

    own: Tensor | None  # wide
    basis: Tensor | None
    matrix: Tensor | None
    weight: Tensor | None


class Filtered(NamedTuple):
    """The number `Σ own[row, h, c] other[col, h, c] filter[id, c] weight[id, h]`.

    The sum is over the entries, H heads and C channels. The filter is `basis @ matrix`, or `basis`
    itself without `matrix`. The pattern has `ids`, and none of them is unused.
    """

    own: Tensor  # features [rows, 1 or H, C]
    other: Tensor  # features [cols, 1 or H, C]
    basis: Tensor  # wide [E, K], or without `matrix` features [E, C]
    matrix: Tensor | None = None  # wide [K, C]
    weight: Tensor | None = None  # wide [E, H]; an absent one counts as ones.

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """The heads of `own` and of `other`, H, C, and K or 0."""
        (_, own, channels), other = self.own.shape, self.other.size(1)
        heads = max(own, other) if self.weight is None else self.weight.size(1)
        return own, other, heads, channels, 0 if self.matrix is None else self.matrix.size(0)

    def operands(self, needs: Collection[str]) -> list[Tensor | None]:
        """The tensors in order. A derivative by one alone reads only its shape, so that is None."""
        unread = needs if len(needs) == 1 else ()
        return [None if name in unread else getattr(self, name) for name in self._fields]

    def empty_grads(
        self, needs: Collection[str], empty: Callable[[Sequence[int], Tensor, torch.dtype], Tensor]
    ) -> FilterGrads:
        """Room for what a pass is asked for, but for the matrix, whose sums come in parts."""
        like, wide = self.other, wide_dtype(self.other.dtype)
        return FilterGrads(
            empty(self.own.shape, like, wide) if "own" in needs else None,
            empty(self.basis.shape, like, self.basis.dtype) if "basis" in needs else None,
            None,
            empty((len(self.basis), self.sizes[2]), like, wide) if "weight" in needs else None,
        )


class Smooth(NamedTuple):
    """`act(z) + shift`, for one of `SMOOTH_ACTIVATIONS` with torch's default options."""

    act: str
    shift: float = 0.0


class FilterKernels(Protocol):
    def filter_pass(self, csr: Csr, inputs: Filtered, needs: Collection[str]) -> FilterGrads:
        """One or more derivatives, in one pass. That by `own` is each row's sum of its messages."""

    def smooth(
        self,
        z: Tensor,
        function: Smooth,
        order: int,
        first: Tensor | None,
        second: Tensor | None,
        reuse: Tensor | None = None,
    ) -> Tensor:
        """The function, or its first or second derivative, times the factors.

        All are wide and have one shape. `reuse` may be a factor.
        """
