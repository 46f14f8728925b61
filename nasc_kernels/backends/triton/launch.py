"""Kernel launches. A kernel on features ends in a `Tile` as `TILE`, and one on indices in `RUN`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nasc_kernels.backends.interface import Csr, Schedule
from nasc_kernels.backends.triton.compat import Launcher
from nasc_kernels.backends.triton.tiles import Tile, ceil_div, compiler_options

RUN_LENGTH = 256

_SUMMING_WARPS = 2**14  # Several times what a GPU holds at once, which evens out the load.
_PARTIAL_SUM_ELEMENTS = 2**22
_FEWEST_PROGRAMS = 256

_launchers: dict[int, Launcher] = {}  # By id, since a kernel's own hash takes a lock.


def launch(kernel: Any, programs: int, tile: Tile, *args: Any) -> None:
    """Run `programs` x `tile.blocks` programs on the current stream of the first argument's GPU."""
    _launch(kernel, programs, tile.blocks, args, (tile,), compiler_options)


def launch_runs(kernel: Any, threads: int, *args: Any) -> None:
    """Run a kernel whose programs each take a run of `RUN` positions."""
    _launch(kernel, -(-threads // RUN_LENGTH), 1, args, (RUN_LENGTH,), _run_options)


def _run_options(run: int) -> dict[str, Any]:
    return {"num_warps": run // 32, "enable_fp_fusion": True}


def _launch(
    kernel: Any,
    programs: int,
    blocks: int,
    args: tuple[Any, ...],
    constants: tuple[Any, ...],
    options: Callable[[Any], dict[str, Any]],
) -> None:
    if programs == 0:
        return
    if (launcher := _launchers.get(id(kernel))) is None:
        launcher = _launchers[id(kernel)] = Launcher(kernel)
    first = args[0]
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            launcher(programs, blocks, args, constants, options)
    else:
        launcher(programs, blocks, args, constants, options)


def schedule_of(csr: Csr) -> Schedule:
    assert csr.schedule is not None, "this back end's `build` must have seen the pattern"
    return csr.schedule


def launch_items(kernel: Any, schedule: Schedule, tile: Tile, *args: Any) -> None:
    """Run a kernel whose first argument is a table over the work items."""
    launch(kernel, ceil_div(schedule.max_items, tile.items), tile, schedule.items, *args)


def launch_hubs(kernel: Any, schedule: Schedule, tile: Tile, *args: Any) -> None:
    """Run such a kernel with `MERGE` over the hubs, to finish the rows that were cut."""
    programs, args = ceil_div(schedule.max_hubs, tile.items), (schedule.hubs, *args)
    _launch(kernel, programs, tile.blocks, args, (True, tile), compiler_options)


def launch_rows(kernel: Any, schedule: Schedule, tile: Tile, merge_tile: Tile, *args: Any) -> None:
    """Compute every row: the items, then the hubs."""
    programs = -(-schedule.max_items // tile.items)
    _launch(kernel, programs, tile.blocks, (schedule.items, *args), (False, tile), compiler_options)
    if schedule.max_hubs:
        launch_hubs(kernel, schedule, merge_tile, *args)


def summing_programs(num_tiles: int, tile: Tile, size: int) -> int:
    """How many programs share the tiles when each leaves a partial sum of `size` elements.

    It depends on the sizes alone, so the order of summation is the same in every run.
    """
    affordable = max(_PARTIAL_SUM_ELEMENTS // size, _FEWEST_PROGRAMS)
    return min(num_tiles, _SUMMING_WARPS // tile.warps, affordable)
