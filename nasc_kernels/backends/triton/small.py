"""A small graph's pattern and normalised values in one launch, without a sort.

Such a graph costs what its launches cost. A program owns a few positions, each of which is both an
edge and a row. It reads all the edges, and counts those that come before each, and those that end
at the nodes whose degrees it needs. The results are those of `csr.py`, bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import MAX_NODES, Weighting
from nasc_kernels.backends.triton.launch import launch_runs
from nasc_kernels.backends.triton.schedule import store_item

MAX_PLACES = 2**12  # Edges or rows. The work grows with the square.

_THREADS_A_PLACE = tl.constexpr(16)
_EDGES_A_STEP = tl.constexpr(64)
_NO_NODE = tl.constexpr(MAX_NODES)
_SIZES = ["num_edges", "side", "num_rows", "added_loops", "num_items", "drop_loops", "num_targets"]


@triton.jit
def _ends(
    edges_ptr: tl.tensor,
    edge: tl.tensor,
    num_edges: tl.tensor,
    side: tl.tensor,
    drop_loops: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of each edge. One that is absent or dropped has no node for either."""
    row = tl.load(edges_ptr + edge + side * num_edges, edge < num_edges, _NO_NODE)
    col = tl.load(edges_ptr + edge + (1 - side) * num_edges, edge < num_edges, _NO_NODE)
    stays = (row != col) | (drop_loops == 0)
    return tl.where(stays, row, _NO_NODE), tl.where(stays, col, _NO_NODE)


@triton.jit
def _degree(matches: tl.tensor, node: tl.tensor, added_loops: tl.tensor) -> tl.tensor:
    return tl.sum(matches, 1) + (node < added_loops).to(tl.int32)


@triton.jit
def inverse_root(count: tl.tensor) -> tl.tensor:
    return tl.where(count > 0, tl.div_rn(1.0, tl.sqrt_rn(tl.maximum(count, 1.0))), 0.0)


@triton.jit
def _value(
    degree: tl.tensor, source_root: tl.tensor, SYM: tl.constexpr, MEAN: tl.constexpr
) -> tl.tensor:
    count = degree.to(tl.float32)
    value = inverse_root(count) if SYM else tl.full(count.shape, 1.0, tl.float32)
    if MEAN:
        value *= tl.div_rn(1.0, tl.maximum(count, 1.0))
    return value * source_root if SYM else value


@triton.jit(do_not_specialize=_SIZES)
def _small_kernel(
    edges_ptr: tl.tensor,
    rowptr_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    items_ptr: tl.tensor,
    num_edges: tl.tensor,
    side: tl.tensor,
    num_rows: tl.tensor,
    added_loops: tl.tensor,
    num_items: tl.tensor,
    drop_loops: tl.tensor,
    values_ptr: tl.tensor,
    num_targets: tl.tensor,
    lone: tl.tensor,
    BY_TARGET: tl.constexpr,
    SYM: tl.constexpr,
    MEAN: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    PLACES: tl.constexpr = RUN // _THREADS_A_PLACE
    at = tl.program_id(0) * PLACES + tl.arange(0, PLACES)
    row, col = _ends(edges_ptr, at, num_edges, side, drop_loops)
    target = row if BY_TARGET else col
    source = col if BY_TARGET else row
    zeros = tl.zeros((PLACES, _EDGES_A_STEP), tl.int32)
    before_edge, before_row, within_row = zeros, zeros, zeros
    into_target, into_source, into_row = zeros, zeros, zeros
    done = 0
    while done < num_edges:
        other = done + tl.arange(0, _EDGES_A_STEP)[None, :]
        its_row, its_col = _ends(edges_ptr, other, num_edges, side, drop_loops)
        # An earlier edge of the same row comes before too, which makes the order stable.
        before_edge += (its_row - (other < at[:, None]).to(tl.int32) < row[:, None]).to(tl.int32)
        before_row += (its_row < at[:, None]).to(tl.int32)
        within_row += (its_row == at[:, None]).to(tl.int32)
        if values_ptr is not None:
            its_target = its_row if BY_TARGET else its_col
            into_target += (its_target == target[:, None]).to(tl.int32)
            if SYM:
                into_source += (its_target == source[:, None]).to(tl.int32)
            if not BY_TARGET:
                into_row += (its_target == at[:, None]).to(tl.int32)
        done += _EDGES_A_STEP

    stays, has_loop = row != _NO_NODE, at < added_loops
    place = tl.sum(before_edge, 1) + tl.minimum(row, added_loops)
    start = tl.sum(before_row, 1) + tl.minimum(at, added_loops)
    length = _degree(within_row, at, added_loops)
    loop_place = start + length - 1
    tl.store(rowptr_ptr + at, start, mask=at <= num_rows)
    tl.store(col_ptr + place, col, mask=stays)
    tl.store(col_ptr + loop_place, at, mask=has_loop)
    if ids_ptr is not None:
        tl.store(ids_ptr + place, at, mask=stays)
        tl.store(ids_ptr + loop_place, num_edges + at, mask=has_loop)
    if items_ptr is not None:
        store_item(items_ptr, at, num_items, at < num_rows, start, length, at, -1)
    if values_ptr is not None:
        root = inverse_root(_degree(into_source, source, added_loops).to(tl.float32))
        root = tl.where(source < num_targets, root, lone)
        value = _value(_degree(into_target, target, added_loops), root, SYM, MEAN)
        tl.store(values_ptr + place, value, mask=stays)
        degree = length if BY_TARGET else _degree(into_row, at, added_loops)
        value = _value(degree, inverse_root(degree.to(tl.float32)), SYM, MEAN)
        tl.store(values_ptr + loop_place, value, mask=has_loop)


def fill(
    edges: Tensor,
    pattern: tuple[Any, ...],
    places: int,
    dropped_loops: int,
    num_cols: int,
    weighting: Weighting | None,
) -> Tensor | None:
    """Fill a `pattern`: the kernel's arguments from `rowptr_ptr` to `num_items`.

    Give its values too, unless they need weights.
    """
    values, scaling = None, (0, 0.0, True, False, False)
    if weighting is not None and weighting.weight is None and weighting.root is None:
        _, col, _, _, _, _, num_rows, _, _ = pattern
        values, by_target = (
            torch.empty_like(col, dtype=weighting.dtype),
            weighting.target_rowptr is None,
        )
        num_targets = num_rows if by_target else num_cols
        scaling = (num_targets, float(weighting.lone), by_target, weighting.sym, weighting.mean)
    threads = places * _THREADS_A_PLACE.value
    launch_runs(_small_kernel, threads, edges, *pattern, dropped_loops, values, *scaling)
    return values
