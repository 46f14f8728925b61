"""Kernel launches. Every kernel takes its `Tile` as the compile-time argument `TILE`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.triton.schedule import Schedule
from nasc_kernels.backends.triton.tiles import Tile, ceil_div, tile_for

_PARTIAL_SUM_ELEMENTS = 2**20
_FEWEST_PROGRAMS = 256


def launch(kernel: Any, programs: int, tile: Tile, first: Tensor, *args: Any, **flags: Any) -> None:
    """Run `programs` x `tile.blocks` programs on the current stream of `first`'s device."""
    if programs == 0:
        return
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            return launch(kernel, programs, tile, first, *args, **flags)
    kernel[programs, tile.blocks](
        first, *args, TILE=tile, num_warps=tile.warps, enable_fp_fusion=True, **flags
    )


def launch_items(kernel: Any, schedule: Schedule, tile: Tile, *args: Any, **flags: Any) -> None:
    """Run a kernel whose first argument is a table over the work items."""
    launch(kernel, ceil_div(schedule.max_items, tile.items), tile, schedule.items, *args, **flags)


def launch_hubs(kernel: Any, schedule: Schedule, tile: Tile, *args: Any) -> None:
    """Run such a kernel with `MERGE` over the hubs, to finish the rows that were cut."""
    launch(kernel, ceil_div(schedule.max_hubs, tile.items), tile, schedule.hubs, *args, MERGE=True)


def launch_rows(
    kernel: Any,
    entry: str,
    schedule: Schedule,
    shape: tuple[torch.dtype, int, int, bool],
    *args: Any,
) -> None:
    """Compute every row: items, then hubs. `shape` is the rest of `tile_for`'s arguments."""
    launch_items(kernel, schedule, tile_for(entry, *shape), *args, MERGE=False)
    launch_hubs(kernel, schedule, tile_for("merge", *shape), *args)


def summing_programs(num_tiles: int, width: int) -> int:
    """How many programs share the tiles when each leaves a partial sum of `width` elements.

    It depends on the sizes alone, so the order of summation is the same in every run.
    """
    return min(num_tiles, max(_PARTIAL_SUM_ELEMENTS // width, _FEWEST_PROGRAMS))
