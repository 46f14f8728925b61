"""Index arithmetic on rows of unequal length, for sparse features and for the sampler."""

from __future__ import annotations

import torch
from torch import Tensor


def spans(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Lay the ranges `[starts[i], starts[i] + counts[i])` end to end.

    Returns:
        The `[rows + 1]` pointers into the result, and the result: the positions in the ranges.
    """
    rowptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    total = int(rowptr[-1])
    positions = torch.repeat_interleave(starts - rowptr[:-1], counts, output_size=total)
    return rowptr, positions.add_(torch.arange(total, device=starts.device))
