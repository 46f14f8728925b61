"""Device functions that the kernels share.

Every block has the four axes `[edges, items, heads, channels]`, with size 1 on those it does not
vary along. Triton spreads the last axes over threads first, so a sum over edges stays in a
thread's registers. Features become fp32 as they are loaded, and masked lanes load zero.
"""

import triton
import triton.language as tl


@triton.jit
def tile_items(index: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The int64 positions of the items, or rows, of tile number `index`."""
    return index.to(tl.int64) * TILE.items + tl.arange(0, TILE.items)[None, :, None, None]


@triton.jit
def tile_columns(TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's heads and their mask, and its offsets within a row and their mask."""
    block = tl.program_id(1)
    head = block // TILE.channel_blocks * TILE.block_heads + tl.arange(0, TILE.block_heads)
    channel = block % TILE.channel_blocks * TILE.block_channels + tl.arange(0, TILE.block_channels)
    head, channel = head[None, None, :, None], channel[None, None, None, :]
    in_heads = head < TILE.heads
    return head, in_heads, head * TILE.channels + channel, in_heads & (channel < TILE.channels)


@triton.jit
def is_padding(table_ptr: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Whether this program's tile lies wholly past the end of the work."""
    return tl.load(table_ptr + tl.program_id(0).to(tl.int64) * (4 * TILE.items) + 2) < 0


@triton.jit
def load_items(table_ptr: tl.tensor, index: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The start, length, row and slot of each item of a tile, and the greatest length."""
    item_ptrs = table_ptr + 4 * tile_items(index, TILE)
    length = tl.load(item_ptrs + 1).to(tl.int32)
    longest = tl.max(tl.max(length, 1))
    return tl.load(item_ptrs), length, tl.load(item_ptrs + 2), tl.load(item_ptrs + 3), longest


@triton.jit
def next_edges(
    start: tl.tensor, length: tl.tensor, done: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each item's next entries after the first `done`, and which of them exist."""
    step = done + tl.arange(0, TILE.edges)[:, None, None, None]
    return start + step, step < length


@triton.jit
def load(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def sum_edges(block: tl.tensor) -> tl.tensor:
    return tl.sum(block, 0, keep_dims=True)
