"""What the passes of dot attention share.

A *side* is a key or a value with its edge operand. Its `Widths` are its channels and those of a
narrow operand. A program holds a side as a tuple of blocks of one shape: the channels, and then up
to four blocks of the narrow operand, which each head's block row reads for itself. So products and
sums run over the tuple in one register layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nasc_kernels.backends.interface.dot_attention import DotAttention
from nasc_kernels.backends.triton.blocks import load
from nasc_kernels.backends.triton.tiles import Tile, ceil_div, power_of_two, tile_for

_MAX_NARROW_BLOCKS = 4


class Widths(NamedTuple):
    channels: int
    narrow: int  # 0 without a narrow operand.


def widths_of(inputs: DotAttention) -> tuple[Widths, Widths]:
    """Those of the key and of the value."""
    key, value = inputs.narrow_widths
    return Widths(inputs.key.size(2), key), Widths(inputs.value.size(2), value)


def dot_tile(kernel: str, inputs: DotAttention, *sides: Widths) -> Tile:
    """A tile for these sides. Nothing in it is fused unasked, so a saved score is the one used."""
    channels, narrow = map(max, zip(*sides, strict=True))
    least = power_of_two(max(ceil_div(narrow, _MAX_NARROW_BLOCKS), 1))
    tile = tile_for(kernel, inputs.key.dtype, inputs.key.size(1), channels, True, least)
    has_terms = inputs.key_edge is not None or inputs.value_edge is not None
    blocks = max(ceil_div(narrow, tile.block_channels), has_terms)
    edges = max(tile.edges // power_of_two(1 + blocks // 2), 1)  # An edge has that many registers.
    has_options = inputs.reads_by_edge or sides[0] != sides[-1]
    return tile._replace(edges=edges, has_options=has_options, is_exact=True)


@triton.jit
def _blocks(ptrs: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The `WIDTH` numbers from each block row's pointer on."""
    COUNT: tl.constexpr = (WIDTH + TILE.block_channels - 1) // TILE.block_channels
    blocks: tl.tuple = ()
    for k in tl.static_range(COUNT):
        channel = k * TILE.block_channels + tl.arange(0, TILE.block_channels)[None, :]
        blocks += (load(ptrs + channel, live & (channel < WIDTH)),)
    return blocks


@triton.jit
def zero_side(SIDE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    COUNT: tl.constexpr = 1 + (SIDE.narrow + TILE.block_channels - 1) // TILE.block_channels
    blocks: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        blocks += (tl.full((TILE.block_rows, TILE.block_channels), 0.0, tl.float32),)
    return blocks


@triton.jit
def load_side(
    ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    SIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Head number `at`, counted through all rows, of a tensor and of its narrow companion."""
    blocks = _blocks(ptr + at * SIDE.channels, live, SIDE.channels, TILE)
    if narrow_ptr is not None:
        blocks += _blocks(narrow_ptr + at * SIDE.narrow, live, SIDE.narrow, TILE)
    return blocks


@triton.jit
def store_side(
    ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    blocks: tl.tuple,
    SIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    channel = tl.arange(0, TILE.block_channels)[None, :]
    tl.store(ptr + at * SIDE.channels + channel, blocks[0], live & (channel < SIDE.channels))
    for k in tl.static_range(1, len(blocks)):
        column = (k - 1) * TILE.block_channels + channel
        tl.store(narrow_ptr + at * SIDE.narrow + column, blocks[k], live & (column < SIDE.narrow))


@triton.jit
def gather_side(
    ptr: tl.tensor,
    narrow_ptr: tl.tensor,
    rows: tl.tuple,
    head: tl.tensor,
    live: tl.tuple,
    SIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """`load_side` for each edge of a step."""
    found: tl.tuple = ()
    for e in tl.static_range(len(rows)):
        found += (load_side(ptr, narrow_ptr, rows[e] * TILE.heads + head, live[e], SIDE, TILE),)
    return found


@triton.jit
def gather_operand(
    ptr: tl.tensor,
    ids: tl.tuple,
    head: tl.tensor,
    live: tl.tuple,
    SIDE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The blocks of each edge's operand, of either kind. Without one, the ids stand in."""
    found = ids
    if SIDE.narrow > 0:
        found = ()
        for e in tl.static_range(len(ids)):
            found += (_blocks(ptr + ids[e] * SIDE.narrow, live[e], SIDE.narrow, TILE),)
    elif ptr is not None:
        found = gather_side(ptr, None, ids, head, live, SIDE, TILE)
    return found


@triton.jit
def joined(node: tl.tuple, operand: tl.tuple, ptr: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """An edge's whole side. `ptr` is the operand's."""
    side = node
    if SIDE.narrow > 0:
        side = node + operand
    elif ptr is not None:
        side = (node[0] + operand[0],)
    return side


@triton.jit
def side_dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Each block row's product, as one column."""
    products = a[0] * b[0]
    for k in tl.static_range(1, len(a)):
        products = tl.fma(a[k], b[k], products)
    return tl.sum(products, 1, keep_dims=True)


@triton.jit
def add_side(sums: tl.tuple, factor: tl.tensor, side: tl.tuple) -> tl.tuple:
    blocks: tl.tuple = ()
    for k in tl.static_range(len(sums)):
        blocks += (tl.fma(factor, side[k], sums[k]),)
    return blocks


@triton.jit
def add_rounded_side(sums: tl.tuple, factor: tl.tensor, side: tl.tuple) -> tl.tuple:
    """`add_side` with each product rounded, so that opposite factors of one row leave nothing."""
    blocks: tl.tuple = ()
    for k in tl.static_range(len(sums)):
        blocks += (sums[k] + factor * side[k],)
    return blocks


@triton.jit
def scale_side(side: tl.tuple, factor: tl.tensor) -> tl.tuple:
    blocks: tl.tuple = ()
    for k in tl.static_range(len(side)):
        blocks += (side[k] * factor,)
    return blocks
