"""Buffers for results. A large one on the CPU costs more in page faults than in arithmetic."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20

_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None
if _madvise is not None:
    _madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty(shape)`, on huge pages where the system has them."""
    # Torch parses separate sizes in half the time of a sequence.
    tensor = like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and _madvise is not None:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def nothing(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A tensor without elements, for a kernel's argument that it will not use."""
    return torch.empty(0, device=device, dtype=dtype)
