"""`Σ left[e] ⊗ right[e]` for each row, and the product of a row's matrix with each edge's vector.

A program owns one work item and a block of its matrix, which stays in registers. The tile's heads
and channels are the matrix's two axes; a product sums over all the channels. Nothing is kept.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr
from nasc_kernels.backends.triton.blocks import gather, load, look_up, next_edges
from nasc_kernels.backends.triton.launch import launch_items, schedule_of
from nasc_kernels.backends.triton.propagate import sum_pieces
from nasc_kernels.backends.triton.tiles import tile_for


@triton.jit
def _own_item(table_ptr: tl.tensor) -> tuple[tl.tensor, ...]:
    ptr = table_ptr + 4 * tl.program_id(0).to(tl.int64)
    return tl.load(ptr), tl.load(ptr + 1).to(tl.int32), tl.load(ptr + 2), tl.load(ptr + 3)


@triton.jit
def _own_block(TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A column of heads and a row of channels."""
    head = tl.program_id(1) // TILE.channel_blocks * TILE.block_heads
    channel = tl.program_id(1) % TILE.channel_blocks * TILE.block_channels
    heads, channels = tl.arange(0, TILE.block_heads), tl.arange(0, TILE.block_channels)
    return head + heads[:, None], channel + channels[None, :]


@triton.jit
def _next_rows(
    ids_ptr: tl.tensor,
    index_ptr: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    done: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tuple, ...]:
    """The next edges' ids and indices. Their masks are blocks, as the interpreter needs them."""
    entries, live = next_edges(start, length, done, TILE)
    _, masks = next_edges(start, tl.full((1, 1), 0, tl.int32) + length, done, TILE)
    return look_up(ids_ptr, entries, live), look_up(index_ptr, entries, live), masks


@triton.jit
def _outer_sum_kernel(
    table_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    index_ptr: tl.tensor,
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    start, length, row, slot = _own_item(table_ptr)
    if row < 0:
        return
    head, channel = _own_block(TILE)
    in_heads, in_channels = head < TILE.heads, channel < TILE.channels
    total = tl.full((TILE.block_heads, TILE.block_channels), 0.0, tl.float32)
    done = 0
    while done < length:
        ids, others, live = _next_rows(ids_ptr, index_ptr, start, length, done, TILE)
        left = gather(left_ptr + head, in_heads, ids, live, TILE.heads)
        right = gather(right_ptr + channel, in_channels, others, live, TILE.channels)
        for e in tl.static_range(len(live)):
            if done + e < length:
                total += left[e] * right[e]
        done += TILE.edges
    offsets, mask = head * TILE.channels + channel, in_heads & in_channels
    if slot < 0:
        tl.store(out_ptr + row * TILE.width + offsets, total, mask=mask)
    else:
        tl.store(pieces_ptr + slot * TILE.width + offsets, total, mask=mask)


@triton.jit
def _matrix_product_kernel(
    table_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    index_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    start, length, row, _ = _own_item(table_ptr)
    if length <= 0:
        return
    head, channel = _own_block(TILE)
    in_heads, in_channels = head < TILE.heads, channel < TILE.channels
    if matrices_ptr is not None:
        ptrs = matrices_ptr + row * TILE.width + (head * TILE.channels + channel)
    else:
        ptrs = transposed_ptr + row * TILE.width + (channel * TILE.heads + head)
    matrix = load(ptrs, in_heads & in_channels)
    done = 0
    while done < length:
        ids, others, live = _next_rows(ids_ptr, index_ptr, start, length, done, TILE)
        x = gather(x_ptr + channel, in_channels, others, live, TILE.channels)
        for e in tl.static_range(len(live)):
            if done + e < length:
                dots = tl.sum(matrix * x[e], 1, keep_dims=True)
                tl.store(out_ptr + ids[e] * TILE.heads + head, dots, mask=in_heads)
        done += TILE.edges


def outer_sum(csr: Csr, left: Tensor, right: Tensor, by_col: bool) -> Tensor:
    schedule, shape = schedule_of(csr), (left.size(1), right.size(1))
    tile = tile_for("outer_sum", left.dtype, *shape, False)._replace(items=1)
    out, pieces = (
        left.new_empty(csr.num_rows, *shape, dtype=torch.float32),
        schedule.scratch(tile.width),
    )
    index = csr.col if by_col else csr.ids
    launch_items(_outer_sum_kernel, schedule, tile, csr.ids, index, left, right, pieces, out)
    sum_pieces(schedule, pieces, out)
    return out


def product_left(csr: Csr, matrices: Tensor, right: Tensor, by_col: bool) -> Tensor:
    return _product(csr, csr.col if by_col else csr.ids, (matrices, None), right, matrices.size(1))


def product_right(csr: Csr, matrices: Tensor, left: Tensor) -> Tensor:
    return _product(csr, csr.ids, (None, matrices), left, matrices.size(2))


def _product(
    csr: Csr, index: Tensor | None, matrices: tuple[Tensor | None, ...], x: Tensor, width: int
) -> Tensor:
    tile = tile_for("matrix_product", x.dtype, width, x.size(1), True)._replace(items=1)
    out = x.new_empty(csr.num_ids, width, dtype=torch.float32)
    launch_items(_matrix_product_kernel, schedule_of(csr), tile, csr.ids, index, *matrices, x, out)
    return out
