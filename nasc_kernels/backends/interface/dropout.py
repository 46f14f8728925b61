"""What a kernel needs in order to drop elements."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Dropout(NamedTuple):
    """Counter-based dropout; `reference/dropout.py` defines the hash."""

    p: float
    seed: Tensor  # One int64, on the features' device.

    @property
    def threshold(self) -> int:
        """An element is kept when the top 24 bits of its hash are at least this."""
        return round(self.p * 2**24)

    @property
    def scale(self) -> float:
        return 1.0 / (1.0 - self.p) if self.p < 1.0 else 0.0
