"""Backward of NASC's mix `a x + b h`, with a = sigmoid(logit) and b = sigmoid(-logit).

    t = a b g_skip (x - h)        dh = g_h + b g_skip + t w_h        dx = a g_skip + t w_x

A gate a node sums t over the row and has dw = sum of t [x, h]; for a gate a channel, t is the
logits' gradient and the terms in w are the caller's. A program owns every so-many-th tile of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Mix
from nasc_kernels.backends.triton.blocks import load, tile_columns, tile_items
from nasc_kernels.backends.triton.launch import launch, summing_programs
from nasc_kernels.backends.triton.tiles import ceil_div, tile_for


@triton.jit(do_not_specialize=["rows", "num_tiles"])
def _gate_backward_kernel(
    grad_skip_ptr: tl.tensor,
    grad_h_ptr: tl.tensor,
    x_ptr: tl.tensor,
    h_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    to_h_ptr: tl.tensor,
    to_x_ptr: tl.tensor,
    to_gate_ptr: tl.tensor,
    rows: tl.tensor,
    num_tiles: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    _, _, column, in_row = tile_columns(TILE)
    if gate_ptr is not None:
        gate_x = load(gate_ptr + column, in_row)
        gate_h = load(gate_ptr + TILE.width + column, in_row)
        to_gate_x = tl.full(column.shape, 0.0, tl.float32)
        to_gate_h = to_gate_x
    index = tl.program_id(0).to(tl.int64)
    while index < num_tiles:
        row = tile_items(index, TILE)
        offsets, mask = row * TILE.width + column, (row < rows) & in_row
        grad = load(grad_skip_ptr + offsets, mask)
        x, h = load(x_ptr + offsets, mask), load(h_ptr + offsets, mask)
        if gate_ptr is not None:
            logit = load(logits_ptr + row, row < rows)
        else:
            logit = load(logits_ptr + offsets, mask)
        a, b = tl.sigmoid(logit), tl.sigmoid(-logit)
        to_x, to_h = a * grad, b * grad
        if grad_h_ptr is not None:
            to_h += load(grad_h_ptr + offsets, mask)
        if gate_ptr is not None:
            t = a * b * tl.sum(grad * (x - h), 1, keep_dims=True)
            to_x += t * gate_x
            to_h += t * gate_h
            to_gate_x += t * x
            to_gate_h += t * h
        else:
            tl.store(to_gate_ptr + offsets, a * b * grad * (x - h), mask=mask)
        tl.debug_barrier()  # Warps that share a small tile must all read what is overwritten.
        tl.store(to_h_ptr + offsets, to_h, mask=mask)
        tl.store(to_x_ptr + offsets, to_x, mask=mask)
        index += tl.num_programs(0)
    if gate_ptr is not None:
        channel = tl.arange(0, TILE.block_channels)
        sum_ptrs = to_gate_ptr + tl.program_id(0).to(tl.int64) * (2 * TILE.width) + channel
        tl.store(sum_ptrs, tl.sum(to_gate_x, 0), mask=channel < TILE.width)
        tl.store(sum_ptrs + TILE.width, tl.sum(to_gate_h, 0), mask=channel < TILE.width)


def gate_backward(
    grad_skip: Tensor,
    grad_h: Tensor | None,
    mix: Mix,
    gate: Tensor | None,
    reuse_h: Tensor | None = None,
    reuse_x: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    assert mix.h is not None and mix.logits is not None
    rows, width = mix.x.shape
    to_h = torch.empty_like(mix.h) if reuse_h is None else reuse_h
    to_x = torch.empty_like(mix.x) if reuse_x is None else reuse_x
    tile = tile_for("gate", mix.x.dtype, 1, width, gate is not None)
    num_tiles = ceil_div(rows, tile.items)
    if gate is None:
        programs, to_gate = num_tiles, torch.empty_like(mix.logits)
    else:
        programs = summing_programs(num_tiles, tile, 2 * width)
        to_gate = gate.new_empty(programs, 2 * width)
    args = (grad_skip, grad_h, mix.x, mix.h, mix.logits, gate, to_h, to_x, to_gate, rows, num_tiles)
    launch(_gate_backward_kernel, programs, tile, *args)
    return to_h, to_x, to_gate if gate is None else to_gate.sum(0)
