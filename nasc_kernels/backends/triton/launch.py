"""Kernel launches. A kernel on features takes a `Tile` as `TILE`, and one on indices `RUN`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Schedule
from nasc_kernels.backends.triton.tiles import Tile, ceil_div, compiler_options

RUN_LENGTH = 256

_SUMMING_WARPS = 2**14  # Several times what a GPU holds at once, which evens out the load.
_PARTIAL_SUM_ELEMENTS = 2**22
_FEWEST_PROGRAMS = 256


def launch(kernel: Any, programs: int, tile: Tile, first: Tensor, *args: Any, **flags: Any) -> None:
    """Run `programs` x `tile.blocks` programs on the current stream of `first`'s device."""
    _launch(
        kernel,
        (programs, tile.blocks),
        first,
        args,
        flags | {"TILE": tile} | compiler_options(tile),
        tile.warps,
    )


def launch_runs(kernel: Any, threads: int, first: Tensor, *args: Any, **flags: Any) -> None:
    """Run a kernel whose programs each take a run of `RUN` positions."""
    grid = (ceil_div(threads, RUN_LENGTH), 1)
    _launch(kernel, grid, first, args, flags | {"RUN": RUN_LENGTH}, RUN_LENGTH // 32)


def _launch(
    kernel: Any,
    grid: tuple[int, int],
    first: Tensor,
    args: tuple[Any, ...],
    flags: dict[str, Any],
    warps: int,
) -> None:
    if grid[0] == 0:
        return
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            return _launch(kernel, grid, first, args, flags, warps)
    kernel[grid](first, *args, num_warps=warps, **flags)


def schedule_of(csr: Csr) -> Schedule:
    assert csr.schedule is not None, "this back end's `build` must have seen the pattern"
    return csr.schedule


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
