"""Graph preparation around torch's sort: one launch for a pattern and one for its values.

The first kernel's threads each own a sorted edge, which they put in its place, and a row, whose
ends they find by bisection. The second's each own an entry. Nothing waits for the device.

A small graph goes to `small.py` instead.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from nasc_kernels.backends.interface import Csr, Form, Sorting, Weighting
from nasc_kernels.backends.triton import small
from nasc_kernels.backends.triton.blocks import count_below, run_positions
from nasc_kernels.backends.triton.launch import launch_runs
from nasc_kernels.backends.triton.schedule import (
    empty_row_items,
    make_schedule,
    plan_cuts,
    store_item,
)
from nasc_kernels.backends.triton.small import inverse_root

_SIZES = ["num_edges", "side", "num_rows", "added_loops", "num_items"]


@triton.jit
def _sorted_edge(
    edges_ptr: tl.tensor, order_ptr: tl.tensor, at: tl.tensor, num_edges: tl.tensor, side: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The id, row and column of the edges at these sorted positions."""
    edge, live = at, at < num_edges
    if order_ptr is not None:
        edge = tl.load(order_ptr + at, live, 0)
    row = tl.load(edges_ptr + edge + side * num_edges, live, 0)
    return edge, row, tl.load(edges_ptr + edge + (1 - side) * num_edges, live, 0)


@triton.jit(do_not_specialize=["num_edges"])
def _mark_kernel(
    edges_ptr: tl.tensor,
    order_ptr: tl.tensor,
    marks_ptr: tl.tensor,
    num_edges: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    at = run_positions(tl.program_id(0), RUN)
    _, row, col = _sorted_edge(edges_ptr, order_ptr, at, num_edges, 0)
    tl.store(marks_ptr + at, (row == col).to(tl.int64), mask=at < num_edges)


@triton.jit
def _place(
    at: tl.tensor, row: tl.tensor, dropped_ptr: tl.tensor, added_loops: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Where a sorted position lands: up by the loops added before it, down by those dropped."""
    place = at + tl.minimum(row, added_loops)
    if dropped_ptr is not None:
        place -= tl.load(dropped_ptr + at - 1, live & (at > 0), 0)
    return place


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["sorted_rows_ptr"])
def _pattern_kernel(
    edges_ptr: tl.tensor,
    sorted_rows_ptr: tl.tensor,
    order_ptr: tl.tensor,
    dropped_ptr: tl.tensor,
    rowptr_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    items_ptr: tl.tensor,
    num_edges: tl.tensor,
    side: tl.tensor,
    num_rows: tl.tensor,
    added_loops: tl.tensor,
    num_items: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    at = run_positions(tl.program_id(0), RUN)
    edge, row, col = _sorted_edge(edges_ptr, order_ptr, at, num_edges, side)
    stays = at < num_edges
    if dropped_ptr is not None:
        stays &= row != col
    place = _place(at, row, dropped_ptr, added_loops, stays)
    tl.store(col_ptr + place, col, mask=stays)
    if ids_ptr is not None:
        tl.store(ids_ptr + place, edge, mask=stays)

    if tl.program_id(0).to(tl.int64) * RUN <= tl.maximum(num_rows, num_items):
        is_end = at <= num_rows
        start = count_below(sorted_rows_ptr, num_edges, at, is_end)
        start = _place(start, at, dropped_ptr, added_loops, is_end)
        tl.store(rowptr_ptr + at, start, mask=is_end)
        follows_loop = (at > 0) & (at <= added_loops)
        tl.store(col_ptr + start - 1, (at - 1).to(tl.int32), mask=follows_loop)
        if ids_ptr is not None:
            tl.store(ids_ptr + start - 1, num_edges + at - 1, mask=follows_loop)
        if items_ptr is not None:
            is_row = at < num_rows
            stop = count_below(sorted_rows_ptr, num_edges, at + 1, is_row)
            length = _place(stop, at + 1, dropped_ptr, added_loops, is_row) - start
            store_item(items_ptr, at, num_items, is_row, start, length, at, -1)


@triton.jit
def _count(rowptr_ptr: tl.tensor, node: tl.tensor, live: tl.tensor) -> tl.tensor:
    count = tl.load(rowptr_ptr + node + 1, live, 0) - tl.load(rowptr_ptr + node, live, 0)
    return count.to(tl.float32)


@triton.jit
def _root(
    root_ptr: tl.tensor, counted_ptr: tl.tensor, node: tl.tensor, live: tl.tensor
) -> tl.tensor:
    if root_ptr is not None:
        root = tl.load(root_ptr + node, live, 0.0)
    else:
        root = inverse_root(_count(counted_ptr, node, live))
    return root


@triton.jit(do_not_specialize=["num_entries", "num_rows", "num_targets"])
def _values_kernel(
    rowptr_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    root_ptr: tl.tensor,
    target_rowptr_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_entries: tl.tensor,
    num_rows: tl.tensor,
    num_targets: tl.tensor,
    lone: tl.tensor,
    SYM: tl.constexpr,
    MEAN: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    entry = run_positions(tl.program_id(0), RUN)
    live = entry < num_entries
    value = tl.full(entry.shape, 1.0, tl.float32)
    if SYM or MEAN:
        target = count_below(rowptr_ptr + 1, num_rows, entry + 1, live)
        source = tl.load(col_ptr + entry, live, 0).to(tl.int64)
        counted_ptr = rowptr_ptr
        if target_rowptr_ptr is not None:
            target, source, counted_ptr = source, target, target_rowptr_ptr
        if SYM:
            value = _root(root_ptr, counted_ptr, target, live)
        if MEAN:
            value *= tl.div_rn(1.0, tl.maximum(_count(counted_ptr, target, live), 1.0))
        if SYM:
            is_target = live & (source < num_targets)
            of_source = tl.where(is_target, _root(root_ptr, counted_ptr, source, is_target), lone)
    if weight_ptr is not None:
        value *= tl.load(weight_ptr + tl.load(ids_ptr + entry, live, 0), live, 0.0)
    if SYM:
        value *= of_source
    tl.store(out_ptr + entry, value, mask=live)


def build(sorting: Sorting, weighting: Weighting | None) -> Form:
    if sorting.known is not None:
        csr, values = sorting.answer(lambda asked: _sort(asked, None).csr), None
    else:
        csr, values = _sort(sorting, weighting)
    if csr.schedule is None:
        csr = replace(csr, schedule=make_schedule(csr, plan_cuts(sorting)))
    if weighting is None or values is not None:
        return Form(csr, values)
    dtype, weight, sym, mean, root, lone, target_rowptr = weighting
    col, num_rows = csr.col, sorting.num_rows
    values = torch.empty_like(col, dtype=dtype)
    num_entries, num_targets = col.numel(), num_rows if target_rowptr is None else csr.num_cols
    tensors = (csr.rowptr, col, None if weight is None else csr.ids, weight, root, target_rowptr)
    sizes = (num_entries, num_rows, num_targets)
    launch_runs(_values_kernel, num_entries, *tensors, values, *sizes, float(lone), sym, mean)
    return Form(csr, values)


def _sort(sorting: Sorting, weighting: Weighting | None) -> Form:
    """The pattern, and its values only if they come in the same launch."""
    survey, side, num_rows, num_cols, drop_loops, added_loops, with_ids, known = sorting
    edges, values = survey.edges, None
    num_edges, dropped_loops = edges.size(1), survey.num_loops if drop_loops else 0
    num_entries = num_edges + added_loops - dropped_loops
    rowptr, col = edges.new_empty(num_rows + 1, dtype=torch.int64), edges.new_empty(num_entries)
    ids = rowptr.new_empty(num_entries) if with_ids else None
    schedule = empty_row_items(rowptr) if known is None and plan_cuts(sorting) is None else None
    items, num_items = (None, 0) if schedule is None else (schedule.items, schedule.items.size(0))
    args = (rowptr, col, ids, items, num_edges, side, num_rows, added_loops, num_items)
    places = max(num_edges, num_rows + 1, num_items)
    if places <= small.MAX_PLACES:
        values = small.fill(edges, args, places, dropped_loops, num_cols, weighting)
    else:
        rows, order, dropped = edges[side], None, None
        if not survey.is_sorted[side]:
            rows, order = rows.sort(stable=True)
        if dropped_loops:
            marks = rowptr.new_empty(num_edges)
            launch_runs(_mark_kernel, num_edges, edges, order, marks, num_edges)
            dropped = marks.cumsum(0)
        launch_runs(_pattern_kernel, places, edges, rows, order, dropped, *args)
    return Form(Csr(rowptr, col, ids, num_cols, num_edges + added_loops, schedule), values)
