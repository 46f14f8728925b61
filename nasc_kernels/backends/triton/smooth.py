"""`act(z) + shift`, or its first or second derivative, times up to two factors.

A program owns a run of elements. The formulas are those of csrc/vector/smooth.cpp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface.filters import SOFTPLUS_IS_LINEAR_FROM, Smooth
from nasc_kernels.backends.triton.activations import activate, exp_of_minus_abs
from nasc_kernels.backends.triton.launch import launch
from nasc_kernels.backends.triton.tiles import ceil_div, tile_for

_ROW = 128  # The elements have no rows; a tile only needs a shape.


@triton.jit
def _smooth_kernel(
    z_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    ACT: tl.constexpr,
    ORDER: tl.constexpr,
    LINEAR_FROM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = TILE.block_rows * TILE.block_channels
    at = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    live = at < count
    z = tl.load(z_ptr + at, live, 0.0)
    if ORDER < 2:
        value = activate(z, 1.0, LINEAR_FROM, ACT)[ORDER]
        if ORDER == 0:
            value += shift
    else:
        small = exp_of_minus_abs(z)
        high = tl.div_rn(tl.full(z.shape, 1.0, tl.float32), 1.0 + small)
        value = small * high * high
        if ACT == "silu":
            value *= 2.0 - tl.abs(z) * (high - small * high)
        else:
            value = tl.where(z > LINEAR_FROM, 0.0, value)
    if first_ptr is not None:
        value *= tl.load(first_ptr + at, live, 0.0)
    if second_ptr is not None:
        value *= tl.load(second_ptr + at, live, 0.0)
    tl.store(out_ptr + at, value, live)


def smooth(
    z: Tensor,
    function: Smooth,
    order: int,
    first: Tensor | None,
    second: Tensor | None,
    reuse: Tensor | None = None,
) -> Tensor:
    out = torch.empty_like(z) if reuse is None else reuse
    tile = tile_for("smooth", z.dtype, 1, _ROW, True)
    programs = ceil_div(z.numel(), tile.block_rows * tile.block_channels)
    options = float(function.shift), function.act, order, SOFTPLUS_IS_LINEAR_FROM
    launch(_smooth_kernel, programs, tile, z, first, second, out, z.numel(), *options)
    return out
