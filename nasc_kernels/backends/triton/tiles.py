"""Tile sizes, from the table in `tiles.json`, which `python -m bench.gpu` rewrites.

An entry is named for a kernel and the bits of its features. It gives the `edges` that a program
takes from each work item in one step, the `lanes` (items x channels) it covers, and its `warps`.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

PATH = Path(__file__).with_name("tiles.json")
MAX_ITEMS = 128
SHORT_ROW = 32  # Rows up to this long are neither cut nor worth sorting by length.
_WARPS_IN_FLIGHT, _MAX_CUTS = 2**12, 2**16
_MAX_WARPS = 8
_LANE_FACTOR = 2 if torch.version.hip else 1  # The table is for warps of 32 threads; AMD's have 64.

_table: dict[str, Any] = json.loads(PATH.read_text())


class Tile(NamedTuple):
    """What one program holds, and the shape of the rows that it is cut from."""

    edges: int
    items: int
    block_heads: int
    block_channels: int
    block_rows: int  # items * block_heads
    halvings: int  # log2(block_channels)
    heads: int
    channels: int
    width: int  # heads * channels
    channel_blocks: int  # Programs that share a head.
    blocks: int  # Programs that share a row: axis 1 of the grid.
    warps: int
    stored: int  # The channels of a head in the rows that edges gather; see `padding.py`.
    has_options: bool = False  # Whether the kernel does more than its plainest form.
    is_exact: bool = False  # Whether products and sums must be rounded as they are written.


def hub_limit(num_edges: int) -> int:
    """The most edges in one work item.

    One warp takes an item's edges in turn, so a small graph, which leaves most of a GPU idle, gets
    short items. On a huge one they grow instead of outnumbering the scratch memory's bound.
    """
    to_fill_a_gpu = max(num_edges // _WARPS_IN_FLIGHT, SHORT_ROW)
    return max(min(to_fill_a_gpu, _table["hub_limit"]), ceil_div(num_edges, _MAX_CUTS))


def compiler_options(tile: Tile) -> dict[str, int]:
    """Left alone, NVIDIA's assembler spills a few bytes of irregular tiles to gain occupancy."""
    is_regular = (
        8 <= tile.channels == power_of_two(tile.channels)
        and tile.edges > 1
        and not tile.has_options
    )
    room = {} if is_regular or _LANE_FACTOR != 1 else {"maxnreg": 255}
    return room | {"num_warps": tile.warps, "enable_fp_fusion": not tile.is_exact}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


@functools.cache
def tile_for(
    kernel: str, dtype: torch.dtype, heads: int, channels: int, whole_heads: bool, least: int = 1
) -> Tile:
    """Fit a table entry to rows of `heads` x `channels`.

    A kernel that sums over channels needs `whole_heads`; `least` is its narrowest block.
    """
    entry = _table["tiles"][f"{kernel}/{8 * dtype.itemsize}"]
    edges, lanes, warps = entry["edges"], entry["lanes"] * _LANE_FACTOR, entry["warps"]
    block_channels = max(power_of_two(channels), least)
    if not whole_heads:
        block_channels = min(block_channels, lanes)
    # With as many block rows as threads, the indices would get a layout of their own.
    block_rows = min(max(lanes // block_channels, 1), max(16 * warps, lanes // 16))
    block_heads = min(power_of_two(heads), block_rows)
    if block_channels > lanes:  # Keep a thread's registers: more warps, then fewer edges.
        wanted = warps * block_channels // lanes
        warps = max(warps, min(wanted, _MAX_WARPS))
        edges = max(edges * warps // wanted, 1)
    items = min(block_rows // block_heads, MAX_ITEMS)
    channel_blocks = ceil_div(channels, block_channels)
    blocks = ceil_div(heads, block_heads) * channel_blocks
    halvings = block_channels.bit_length() - 1
    shape = (edges, items, block_heads, block_channels, items * block_heads, halvings)
    return Tile(*shape, heads, channels, heads * channels, channel_blocks, blocks, warps, channels)


@contextmanager
def use_table(table: dict[str, Any]) -> Iterator[None]:
    """Run on another table, in every thread."""
    global _table
    previous, _table = _table, table
    tile_for.cache_clear()
    try:
        yield
    finally:
        _table = previous
        tile_for.cache_clear()


def changed(hub_limit: int | None = None, only: str | None = None, **sizes: int) -> dict[str, Any]:
    """The table in use with another hub limit, or other `sizes` in every entry or `only` one."""
    tiles = {
        name: entry | sizes if only in (None, name) else entry
        for name, entry in _table["tiles"].items()
    }
    return _table | {"hub_limit": hub_limit or _table["hub_limit"], "tiles": tiles}
