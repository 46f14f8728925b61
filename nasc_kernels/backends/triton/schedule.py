"""The work schedule of a pattern: its rows as items of bounded length.

If all rows are short, they are the items as they stand. Otherwise the longest come first, and a row
longer than the hub limit is cut into even pieces. Each piece leaves its result in a slot of a
scratch buffer, and a second launch merges a hub's slots in order. The host knows only upper bounds
on the numbers of pieces and hubs, so the tables end in padding, whose fields are all -1.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Schedule, Sorting
from nasc_kernels.backends.memory import nothing
from nasc_kernels.backends.triton import tiles
from nasc_kernels.backends.triton.blocks import count_below, run_positions
from nasc_kernels.backends.triton.launch import launch_runs


class Cutting(NamedTuple):
    limit: int  # The most edges in one item.
    max_cuts: int  # At least the number of items beyond one a row.


@triton.jit
def store_item(
    table_ptr: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    is_real: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
) -> None:
    ptrs, mask = table_ptr + 4 * at, at < size
    tl.store(ptrs, tl.where(is_real, start, -1), mask=mask)
    tl.store(ptrs + 1, tl.where(is_real, length, -1), mask=mask)
    tl.store(ptrs + 2, tl.where(is_real, row, -1), mask=mask)
    tl.store(ptrs + 3, tl.where(is_real, slot, -1), mask=mask)


@triton.jit
def _pieces(ends_ptr: tl.tensor, rank: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first item and the number of items of the row that is `rank`-th in length."""
    first, count = rank, tl.full(rank.shape, 1, tl.int64)
    if ends_ptr is not None:
        first = tl.load(ends_ptr + rank - 1, live & (rank > 0), 0)
        count = tl.maximum(tl.load(ends_ptr + rank, live, 0) - first, 1)
    return first, count


@triton.jit(do_not_specialize=["num_rows", "limit"])
def _count_pieces_kernel(
    degree_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    num_rows: tl.tensor,
    limit: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    at = run_positions(tl.program_id(0), RUN)
    degree = tl.load(degree_ptr + at, at < num_rows, 0)
    tl.store(pieces_ptr + at, tl.maximum((degree + limit - 1) // limit, 1), mask=at < num_rows)


@triton.jit(do_not_specialize=["num_rows", "num_items", "num_hubs"])
def _schedule_kernel(
    rowptr_ptr: tl.tensor,
    order_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    items_ptr: tl.tensor,
    hubs_ptr: tl.tensor,
    num_rows: tl.tensor,
    num_items: tl.tensor,
    num_hubs: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    at = run_positions(tl.program_id(0), RUN)
    rank = at
    if ends_ptr is not None:
        rank = count_below(ends_ptr, num_rows, at + 1, at < num_items)
    is_real = (rank < num_rows) & (at < num_items)
    row = rank
    if order_ptr is not None:
        row = tl.load(order_ptr + rank, is_real, 0)
    begin = tl.load(rowptr_ptr + row, is_real, 0)
    size = tl.load(rowptr_ptr + row + 1, is_real, 0) - begin
    first, count = _pieces(ends_ptr, rank, is_real)
    start, stop = size * (at - first) // count, size * (at - first + 1) // count
    slot = tl.where(count > 1, at, -1)  # Hubs come first, so a piece's position serves as its slot.
    store_item(items_ptr, at, num_items, is_real, begin + start, stop - start, row, slot)
    if ends_ptr is not None:
        is_row = (at < num_rows) & (at < num_hubs)
        first, count = _pieces(ends_ptr, at, is_row)
        row = tl.load(order_ptr + at, is_row, 0)
        store_item(hubs_ptr, at, num_hubs, is_row & (count > 1), first, count, row, -1)


def plan_cuts(sorting: Sorting) -> Cutting | None:
    """How the rows are to be cut, from what the survey knows. None if all are short."""
    survey, side, entries = sorting.survey, sorting.side, sorting.num_entries
    longest = entries
    if survey.longest is not None:
        longest = min(survey.longest[side] + (sorting.added_loops > 0), entries)
    limit = tiles.hub_limit(survey.edges.size(1))
    if longest <= min(limit, tiles.SHORT_ROW):
        return None
    if longest <= limit:
        return Cutting(limit, 0)
    is_counted = survey.cuts is not None and survey.cuts.limit == limit
    return Cutting(
        limit, survey.cuts.by_side[side] if survey.cuts and is_counted else entries // limit
    )


def empty_row_items(rowptr: Tensor) -> Schedule:
    """A schedule without hubs, for the caller to fill."""
    return _empty(rowptr, 0)


def make_schedule(csr: Csr, cutting: Cutting | None) -> Schedule:
    rows, order, ends = csr.num_rows, None, None
    schedule = _empty(csr.rowptr, 0 if cutting is None else cutting.max_cuts)
    if cutting is not None:
        degree, order = csr.rowptr.diff().sort(descending=True, stable=True)
        if cutting.max_cuts:
            launch_runs(_count_pieces_kernel, rows, degree, degree, rows, cutting.limit)
            ends = degree.cumsum(0)
    items, hubs = schedule.items, schedule.hubs
    args = (csr.rowptr, order, ends, items, hubs, rows, items.size(0), hubs.size(0))
    launch_runs(_schedule_kernel, items.size(0), *args)
    return schedule


def _empty(rowptr: Tensor, max_cuts: int) -> Schedule:
    rows = rowptr.numel() - 1
    max_items, max_hubs = rows + max_cuts, min(rows, max_cuts)
    items = _table(rowptr, max_items)
    hubs = _table(rowptr, max_hubs) if max_hubs else nothing(rowptr.device, rowptr.dtype)
    return Schedule(items, hubs, max_items, max_hubs, max_cuts + max_hubs)


def _table(rowptr: Tensor, count: int) -> Tensor:
    return rowptr.new_empty(count + -count % tiles.MAX_ITEMS, 4)
