"""Sparse propagation, `h = A x`, with its row epilogues.

A program owns a tile of work items and a block of channels: all of them if there is a gate. It
keeps the gate's logits for backward.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Schedule
from nasc_kernels.backends.triton.blocks import (
    gather,
    gather_rows,
    has_pieces,
    is_padding,
    load,
    load_items,
    look_up,
    next_edges,
    tile_columns,
)
from nasc_kernels.backends.triton.launch import launch_hubs, launch_rows, schedule_of
from nasc_kernels.backends.triton.padding import padded, with_padding
from nasc_kernels.backends.triton.tiles import tile_for


class _Tail(NamedTuple):
    """The kernel's arguments for the row epilogue, in order. The defaults do nothing."""

    scale: float = 1.0
    bias: Tensor | None = None
    addend: Tensor | None = None
    addend_rows: int = 0
    addend_scale: float = 1.0
    x_dst: Tensor | None = None
    gate: Tensor | None = None
    logits: Tensor | None = None
    skip: Tensor | None = None
    x_share: float = 1.0
    h_share: float = 0.0


@triton.jit(do_not_specialize=["addend_rows"])
def _propagate_kernel(
    table_ptr: tl.tensor,
    col_ptr: tl.tensor,
    values_ptr: tl.tensor,
    x_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    bias_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    addend_rows: tl.tensor,
    addend_scale: tl.tensor,
    x_dst_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    x_share: tl.tensor,
    h_share: tl.tensor,
    MERGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    start, length, row, slot, longest = load_items(table_ptr, tl.program_id(0), TILE)
    _, _, column, in_row = tile_columns(TILE)

    h = tl.full(column.shape, 0.0, tl.float32)
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        if MERGE:
            x = gather(pieces_ptr + column, in_row, entries, live, TILE.width)
        else:
            x = gather_rows(x_ptr, look_up(col_ptr, entries, live), live, TILE)
            if values_ptr is not None:
                values = gather(values_ptr, live[0], entries, live, 1)
        step = tl.full(column.shape, 0.0, tl.float32)
        for e in tl.static_range(len(live)):
            if done + e < longest:
                step += x[e] if MERGE or values_ptr is None else x[e] * values[e]
        h += step
        done += TILE.edges
    if not MERGE and has_pieces(table_ptr, tl.program_id(0), TILE):
        tl.store(pieces_ptr + slot * TILE.width + column, h, mask=(slot >= 0) & in_row)

    is_whole = (row >= 0) & (slot < 0)
    offsets, mask = row * TILE.width + column, is_whole & in_row
    out = h * scale
    if bias_ptr is not None:
        out += load(bias_ptr + column, in_row)
    if addend_ptr is not None:
        out += addend_scale * load(addend_ptr + offsets, mask & (row < addend_rows))
    tl.store(out_ptr + offsets, out, mask=mask)
    if x_dst_ptr is not None:
        x_dst = load(x_dst_ptr + offsets, mask)
        if gate_ptr is not None:
            gate_x = load(gate_ptr + column, in_row)
            gate_h = load(gate_ptr + TILE.width + column, in_row)
            products = tl.where(in_row, x_dst * gate_x + h * gate_h, 0.0)
            logit = tl.sum(products, 1, keep_dims=True)
            tl.store(logits_ptr + row, logit, mask=is_whole)
            x_share, h_share = tl.sigmoid(logit), tl.sigmoid(-logit)
        if skip_ptr is not None:
            tl.store(skip_ptr + offsets, x_share * x_dst + h_share * h, mask=mask)


def _run(csr: Csr, values: Tensor | None, x: Tensor, out: Tensor, tail: _Tail) -> None:
    schedule, width = schedule_of(csr), x.size(1)
    shape = (x.dtype, 1, width, tail.gate is not None)
    tile = with_padding(tile_for("propagate", *shape), csr, x)
    args = (csr.col, values, padded(x, tile), schedule.scratch(width), out, *tail)
    launch_rows(_propagate_kernel, schedule, tile, tile_for("merge", *shape), *args)


def sum_pieces(schedule: Schedule, pieces: Tensor, out: Tensor) -> None:
    """Set each hub's row of `out` to the sum of its slots in `pieces`."""
    if schedule.max_hubs:
        tile = tile_for("merge", out.dtype, 1, pieces.size(1), False)
        launch_hubs(_propagate_kernel, schedule, tile, None, None, None, pieces, out, *_Tail())


def propagate(
    csr: Csr,
    values: Tensor | None,
    x: Tensor,
    out_dtype: torch.dtype,
    scale: float = 1.0,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
    reuse: Tensor | None = None,
) -> Tensor:
    out = x.new_empty(csr.num_rows, x.size(1), dtype=out_dtype) if reuse is None else reuse
    addend_rows = 0 if addend is None else addend.size(0)
    _run(csr, values, x, out, _Tail(float(scale), bias, addend, addend_rows, float(addend_scale)))
    return out


def propagate_mix(
    csr: Csr,
    values: Tensor | None,
    x: Tensor,
    x_dst: Tensor,
    gate: Tensor | None,
    x_share: float,
    h_share: float,
    with_skip: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    h = x.new_empty(csr.num_rows, x.size(1))
    skip = torch.empty_like(h) if with_skip else None
    logits = None if gate is None else gate.new_empty(csr.num_rows)
    tail = _Tail(1.0, None, None, 0, 1.0, x_dst, gate, logits, skip, float(x_share), float(h_share))
    _run(csr, values, x, h, tail)
    return h, skip, logits
