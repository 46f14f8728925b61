"""Derivatives of `Σ own other filter weight`, whose filters are `basis` or `basis @ matrix`.

    t = Σ own other weight, over the heads      d basis = t matrixᵀ, or t      d matrix = Σ basisᵀ t
    d own = Σ other filter weight               d weight = own . other filter

In the first kernel a program owns a tile of work items and all channels, and each row of the matrix
that it loads serves a step's edges. In the second, which gives `d matrix`, it owns every so-many-th
tile, a block of channels and a run of the matrix's rows, and leaves partial sums.
"""

from collections.abc import Collection

import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Schedule, wide_dtype
from nasc_kernels.backends.interface.filters import Filtered, FilterGrads
from nasc_kernels.backends.triton.blocks import (
    gather,
    is_padding,
    load,
    load_items,
    look_up,
    next_edges,
    tile_columns,
    tile_items,
)
from nasc_kernels.backends.triton.launch import launch, launch_items, schedule_of, summing_programs
from nasc_kernels.backends.triton.propagate import sum_pieces
from nasc_kernels.backends.triton.tiles import Tile, ceil_div, tile_for

_MAX_RUN = 13  # The rows of `d matrix` that a program holds in registers.


@triton.jit
def _heads_of(
    ptr: tl.tensor, row: tl.tensor, live: tl.tensor, HEADS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """One block a head of a node's row."""
    _, _, column, in_row = tile_columns(TILE)
    blocks: tl.tuple = ()
    for h in tl.static_range(HEADS):
        blocks += (load(ptr + (row * HEADS + h) * TILE.width + column, live & in_row),)
    return blocks


@triton.jit
def _filters(
    basis_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    ids: tl.tuple,
    live: tl.tuple,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    _, _, column, in_row = tile_columns(TILE)
    if RANK == 0:
        filters = gather(basis_ptr + column, in_row, ids, live, TILE.width)
    else:
        filters = (tl.full(column.shape, 0.0, tl.float32),) * len(live)
        k = 0
        while k < RANK:
            of_matrix = load(matrix_ptr + k * TILE.width + column, in_row)
            sums: tl.tuple = ()
            for e in tl.static_range(len(live)):
                value = load(basis_ptr + ids[e] * RANK + k, live[e])
                sums += (filters[e] + value * of_matrix,)
            filters = sums
            k += 1
    return filters


@triton.jit
def _weighted(block: tl.tensor, weight_ptr: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    if weight_ptr is not None:
        block *= load(weight_ptr + at, live)
    return block


@triton.jit
def _to_filter(
    own: tl.tuple,
    other: tl.tuple,
    weight_ptr: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    t = tl.full(own[0].shape, 0.0, tl.float32)
    for h in tl.static_range(HEADS):
        t += _weighted(
            own[h % len(own)] * other[h % len(other)], weight_ptr, edge * HEADS + h, live
        )
    return tl.where(live, t, 0.0)


@triton.jit
def _filter_kernel(
    table_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    own_ptr: tl.tensor,
    other_ptr: tl.tensor,
    basis_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    OWN_HEADS: tl.constexpr,
    OTHER_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    pieces_ptr: tl.tensor,
    to_own_ptr: tl.tensor,
    to_basis_ptr: tl.tensor,
    to_weight_ptr: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    start, length, row, slot, longest = load_items(table_ptr, tl.program_id(0), TILE)
    _, _, column, in_row = tile_columns(TILE)
    if own_ptr is not None:
        own = _heads_of(own_ptr, row, length > 0, OWN_HEADS, TILE)
    to_own = (tl.full(column.shape, 0.0, tl.float32),) * OWN_HEADS
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        cols, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
        others: tl.tuple = ()
        for e in tl.static_range(len(live)):
            others += (_heads_of(other_ptr, cols[e], live[e], OTHER_HEADS, TILE),)
        if basis_ptr is not None:
            filters = _filters(basis_ptr, matrix_ptr, ids, live, RANK, TILE)
        to_filters: tl.tuple = ()
        for e in tl.static_range(len(live)):
            other = others[e]
            if to_own_ptr is not None:
                sums: tl.tuple = ()
                for h in tl.static_range(HEADS):
                    factor = _weighted(filters[e], weight_ptr, ids[e] * HEADS + h, live[e])
                    term = tl.where(live[e], other[h % OTHER_HEADS] * factor, 0.0)
                    if h < OWN_HEADS:
                        sums += (to_own[h] + term,)
                    else:
                        sums = (sums[0] + term,)
                to_own = sums
            if to_weight_ptr is not None:
                for h in tl.static_range(HEADS):
                    terms = own[h % OWN_HEADS] * other[h % OTHER_HEADS] * filters[e]
                    dot = tl.sum(tl.where(in_row, terms, 0.0), 1, keep_dims=True)
                    tl.store(to_weight_ptr + ids[e] * HEADS + h, dot, live[e])
            if to_basis_ptr is not None:
                to_filters += (_to_filter(own, other, weight_ptr, ids[e], live[e], HEADS),)
        if to_basis_ptr is not None:
            _store_to_basis(to_basis_ptr, matrix_ptr, to_filters, ids, live, RANK, TILE)
        done += TILE.edges
    if to_own_ptr is not None:
        for h in tl.static_range(OWN_HEADS):
            in_slot = pieces_ptr + (slot * OWN_HEADS + h) * TILE.width + column
            tl.store(in_slot, to_own[h], mask=(slot >= 0) & in_row)
            in_out = to_own_ptr + (row * OWN_HEADS + h) * TILE.width + column
            tl.store(in_out, to_own[h], mask=(row >= 0) & (slot < 0) & in_row)


@triton.jit
def _store_to_basis(
    to_basis_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    to_filters: tl.tuple,
    ids: tl.tuple,
    live: tl.tuple,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    _, _, column, in_row = tile_columns(TILE)
    if RANK == 0:
        for e in tl.static_range(len(live)):
            tl.store(to_basis_ptr + ids[e] * TILE.width + column, to_filters[e], live[e] & in_row)
    else:
        k = 0
        while k < RANK:
            of_matrix = load(matrix_ptr + k * TILE.width + column, in_row)
            for e in tl.static_range(len(live)):
                dot = tl.sum(tl.where(in_row, to_filters[e] * of_matrix, 0.0), 1, keep_dims=True)
                tl.store(to_basis_ptr + ids[e] * RANK + k, dot, live[e])
            k += 1


@triton.jit(do_not_specialize=["num_tiles"])
def _filter_total_kernel(
    table_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    own_ptr: tl.tensor,
    other_ptr: tl.tensor,
    basis_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    OWN_HEADS: tl.constexpr,
    OTHER_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    RUNS: tl.constexpr,
    sums_ptr: tl.tensor,
    num_tiles: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    LENGTH: tl.constexpr = (RANK + RUNS - 1) // RUNS
    part, new = tl.program_id(0) // RUNS, tl.program_id(0) % RUNS * LENGTH
    first = tl.minimum(new, RANK - LENGTH)  # The last run may begin inside the one before it.
    _, _, column, in_row = tile_columns(TILE)
    totals = (tl.full(column.shape, 0.0, tl.float32),) * LENGTH
    index = part.to(tl.int64)
    while index < num_tiles:
        start, length, row, _slot, longest = load_items(table_ptr, index, TILE)
        own = _heads_of(own_ptr, row, length > 0, OWN_HEADS, TILE)
        done = 0
        while done < longest:
            entries, live = next_edges(start, length, done, TILE)
            cols, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            others: tl.tuple = ()
            for e in tl.static_range(len(live)):
                others += (_heads_of(other_ptr, cols[e], live[e], OTHER_HEADS, TILE),)
            for e in tl.static_range(len(live)):
                if done + e < longest:
                    t = _to_filter(own, others[e], weight_ptr, ids[e], live[e], HEADS)
                    sums: tl.tuple = ()
                    for k in tl.static_range(LENGTH):
                        sums += (
                            totals[k] + t * load(basis_ptr + ids[e] * RANK + first + k, live[e]),
                        )
                    totals = sums
            done += TILE.edges
        index += tl.num_programs(0) // RUNS
    sum_ptrs = sums_ptr + (tile_items(part, TILE) * RANK + first) * TILE.width + column
    for k in tl.static_range(LENGTH):
        if first + k >= new:
            tl.store(sum_ptrs + k * TILE.width, totals[k], mask=in_row)


def filter_pass(csr: Csr, inputs: Filtered, needs: Collection[str]) -> FilterGrads:
    schedule, (*heads, channels, rank) = schedule_of(csr), inputs.sizes
    grads = inputs.empty_grads(needs, lambda shape, like, dtype: like.new_empty(shape, dtype=dtype))
    if rest := [name for name in needs if name != "matrix"]:
        pieces = None if grads.own is None else schedule.scratch(heads[0] * channels)
        args = *inputs.operands(rest), *heads, rank, pieces, grads.own, grads.basis, grads.weight
        launch_items(_filter_kernel, schedule, _tile("filter", inputs), csr.col, csr.ids, *args)
        if pieces is not None and grads.own is not None:
            sum_pieces(schedule, pieces, grads.own)
    return grads._replace(matrix=_total(csr, schedule, inputs)) if "matrix" in needs else grads


def _total(csr: Csr, schedule: Schedule, inputs: Filtered) -> Tensor:
    tile, (*heads, channels, rank) = _tile("filter_total", inputs), inputs.sizes
    num_tiles, runs = ceil_div(schedule.max_items, tile.items), ceil_div(rank, _MAX_RUN)
    parts = summing_programs(num_tiles, tile, tile.items * rank * channels)
    sums = inputs.basis.new_empty((parts * tile.items, rank, channels))
    args = csr.col, csr.ids, *inputs[:3], inputs.weight, *heads, rank, runs, sums, num_tiles
    launch(_filter_total_kernel, parts * runs, tile, schedule.items, *args)
    return sums.sum(0)


def _tile(kernel: str, inputs: Filtered) -> Tile:
    """The sums are fp32, so its entry serves 16 bits too. Each head of an edge takes registers."""
    _, _, heads, channels, _ = inputs.sizes
    wide = wide_dtype(inputs.other.dtype)
    tile = tile_for(kernel, wide, 1, channels, whole_heads=kernel == "filter")
    return tile._replace(edges=max(tile.edges // ceil_div(heads, 2), 1), has_options=True)
