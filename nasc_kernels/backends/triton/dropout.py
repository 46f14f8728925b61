"""The dropout hash of `reference/dropout.py`, in uint32 arithmetic."""

import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Dropout


def dropout_arguments(dropout: Dropout | None) -> tuple[Tensor | None, int, float]:
    """A kernel's `seed_ptr`, `threshold` and `kept_scale`."""
    return (None, 0, 1.0) if dropout is None else (dropout.seed, dropout.threshold, dropout.scale)


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def kept(seed_ptr: tl.tensor, threshold: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """Whether the element at the int64 `row` and the int32 `col` survives."""
    seed = tl.load(seed_ptr)
    key = scramble((row ^ seed).to(tl.uint32)) + ((row >> 32) + (seed >> 32)).to(tl.uint32)
    bits = scramble(scramble(key) + col.to(tl.uint32) * 0x9E3779B9)
    return (bits >> 8).to(tl.int32) >= threshold
