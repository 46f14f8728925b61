"""Kernel launches. Every kernel takes its `Tile` as the compile-time argument `TILE`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.triton.schedule import Schedule
from nasc_kernels.backends.triton.tiles import Tile, ceil_div

_SUMMING_WARPS = 2**14  # Several times what a GPU holds at once, which evens out the load.
_PARTIAL_SUM_ELEMENTS = 2**22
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


def launch_rows(kernel: Any, schedule: Schedule, tile: Tile, merge_tile: Tile, *args: Any) -> None:
    """Compute every row: the items, then the hubs."""
    launch_items(kernel, schedule, tile, *args, MERGE=False)
    launch_hubs(kernel, schedule, merge_tile, *args)


def summing_programs(num_tiles: int, tile: Tile, size: int) -> int:
    """How many programs share the tiles when each leaves a partial sum of `size` elements.

    It depends on the sizes alone, so the order of summation is the same in every run.
    """
    affordable = max(_PARTIAL_SUM_ELEMENTS // size, _FEWEST_PROGRAMS)
    return min(num_tiles, _SUMMING_WARPS // tile.warps, affordable)
