"""Copies of features whose heads are filled up with zeros to whole 128-bit vectors.

A row of 7 or 47 channels starts at any address, so it can be read only an element at a time. An
edge reads its row far more often than this copy writes it. A thread owns an element of the copy.
"""

import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr
from nasc_kernels.backends.triton.blocks import run_positions
from nasc_kernels.backends.triton.launch import launch_runs
from nasc_kernels.backends.triton.tiles import Tile, ceil_div, power_of_two

_FROM_ENTRIES = 2**13  # Below this the launch costs more than it saves.
_FROM_DEGREE = 2


@triton.jit(do_not_specialize=["size"])
def _pad_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    CHANNELS: tl.constexpr,
    STORED: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    at = run_positions(tl.program_id(0), RUN)
    channel = at % STORED
    value = tl.load(
        x_ptr + at // STORED * CHANNELS + channel, (at < size) & (channel < CHANNELS), 0
    )
    tl.store(out_ptr + at, value, mask=at < size)


def with_padding(tile: Tile, csr: Csr, x: Tensor) -> Tile:
    """The tile for gathering rows like `x`'s. A pattern and its transpose get the same answer."""
    if tile.channels % 8 == 0 or (entries := csr.col.numel()) < _FROM_ENTRIES:
        return tile
    if entries < _FROM_DEGREE * max(csr.num_rows, csr.num_cols):
        return tile
    vector = min(16 // x.itemsize, power_of_two(tile.channels))
    return tile._replace(stored=ceil_div(tile.channels, vector) * vector)


def padded(x: Tensor, tile: Tile) -> Tensor:
    """`x` with `tile.stored` channels on its last axis."""
    if tile.stored == tile.channels:
        return x
    out = x.new_empty(*x.shape[:-1], tile.stored)
    launch_runs(_pad_kernel, out.numel(), x, out, out.numel(), tile.channels, tile.stored)
    return out
