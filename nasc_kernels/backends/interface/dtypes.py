"""The dtypes that kernels add up in."""

from __future__ import annotations

import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` features are accumulated in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the call that a small graph would notice when it does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
