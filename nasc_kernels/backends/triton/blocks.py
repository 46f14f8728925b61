"""Device functions that the kernels share.

Every block is `[items x heads, channels]`, or one column of that. Blocks of one shape get one
register layout, so nothing goes through shared memory. A third axis for edges would lose that,
since Triton's versions spread it over threads differently: the edges of a step are a tuple of
blocks. Features become fp32 as they are loaded, and masked lanes load zero.

A step gathers all its edges, then works on each under `if done + e < longest`. Besides saving work,
the branch keeps the loads in flight together: in straight code NVIDIA's assembler moves each down
to its first use, and the edges wait for memory one after another.
"""

import triton
import triton.language as tl


@triton.jit
def tile_items(index: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The int64 position of each block row's item, or matrix row, in tile number `index`."""
    within = tl.arange(0, TILE.block_rows)[:, None] // TILE.block_heads
    return index.to(tl.int64) * TILE.items + within


@triton.jit
def _tile_heads(TILE: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, TILE.block_rows)[:, None] % TILE.block_heads
    return tl.program_id(1) // TILE.channel_blocks * TILE.block_heads + within


@triton.jit
def tile_columns(TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's heads and their mask, and its offsets within a row and their mask."""
    head = _tile_heads(TILE)
    first = tl.program_id(1) % TILE.channel_blocks * TILE.block_channels
    channel = first + tl.arange(0, TILE.block_channels)[None, :]
    in_heads = head < TILE.heads
    return head, in_heads, head * TILE.channels + channel, in_heads & (channel < TILE.channels)


@triton.jit
def gathered_columns(TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """As the last two of `tile_columns`, for the rows that edges gather, which may be padded."""
    head = _tile_heads(TILE)
    first = tl.program_id(1) % TILE.channel_blocks * TILE.block_channels
    channel = first + tl.arange(0, TILE.block_channels)[None, :]
    return head * TILE.stored + channel, (head < TILE.heads) & (channel < TILE.stored)


@triton.jit
def gather_rows(ptr: tl.tensor, rows: tl.tuple, live: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """This program's block of each edge's row of features."""
    column, in_row = gathered_columns(TILE)
    return gather(ptr + column, in_row, rows, live, TILE.heads * TILE.stored)


@triton.jit
def load_row(ptr: tl.tensor, row: tl.tensor, live: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The same for an item's own row, of a tensor that is padded like the gathered ones."""
    return gather_rows(ptr, (row,), (live,), TILE)[0]


@triton.jit
def run_positions(run: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    return run.to(tl.int64) * RUN + tl.arange(0, RUN)


@triton.jit
def count_below(
    sorted_ptr: tl.tensor, size: tl.tensor, bound: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """How many of `size` ascending values lie below each `bound`, by bisection."""
    count, span = tl.zeros(bound.shape, tl.int64), size.to(tl.int64)
    while span > 0:
        half = (span + 1) // 2
        is_inside = live & (count + half <= size)
        is_below = tl.load(sorted_ptr + count + half - 1, is_inside, 0) < bound
        count = tl.where(is_inside & is_below, count + half, count)
        span -= half
    return count


@triton.jit
def is_padding(table_ptr: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Whether this program's tile lies wholly past the end of the work."""
    return tl.load(table_ptr + tl.program_id(0).to(tl.int64) * (4 * TILE.items) + 2) < 0


@triton.jit
def has_pieces(table_ptr: tl.tensor, index: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Whether a tile holds any piece of a hub. Pieces come first, so its first item tells."""
    return tl.load(table_ptr + index.to(tl.int64) * (4 * TILE.items) + 3) >= 0


@triton.jit
def load_items(table_ptr: tl.tensor, index: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The start, length, row and slot of each item of a tile, and the greatest length.

    A block row past the last head has the fields of padding.
    """
    ptrs, mask = table_ptr + 4 * tile_items(index, TILE), _tile_heads(TILE) < TILE.heads
    start, length = tl.load(ptrs, mask, -1), tl.load(ptrs + 1, mask, -1).to(tl.int32)
    return start, length, tl.load(ptrs + 2, mask, -1), tl.load(ptrs + 3, mask, -1), tl.max(length)


@triton.jit
def next_edges(
    start: tl.tensor, length: tl.tensor, done: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Each item's next entries after the first `done`, and which of them exist."""
    EDGES: tl.constexpr = TILE.edges
    entries: tl.tuple = ()
    live: tl.tuple = ()
    for e in tl.static_range(EDGES):
        entries += (start + done + e,)
        live += (e < length - done,)
    return entries, live


@triton.jit
def look_up(index_ptr: tl.tensor, entries: tl.tuple, live: tl.tuple) -> tl.tuple:
    """The entries' columns or ids as int64. Without an array, the entries themselves."""
    found = entries
    if index_ptr is not None:
        found = ()
        for e in tl.static_range(len(entries)):
            found += (tl.load(index_ptr + entries[e], live[e], 0).to(tl.int64),)
    return found


@triton.jit
def gather(
    ptrs: tl.tensor, mask: tl.tensor, rows: tl.tuple, live: tl.tuple, STRIDE: tl.constexpr
) -> tl.tuple:
    """One block an edge, where `ptrs` and `mask` are row 0's."""
    blocks: tl.tuple = ()
    for e in tl.static_range(len(rows)):
        blocks += (tl.load(ptrs + rows[e] * STRIDE, mask & live[e], 0.0).to(tl.float32),)
    return blocks


@triton.jit
def load(ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(ptrs, mask, 0.0).to(tl.float32)
