"""`act(src[j] + dst[i] + edge) gate weight`, summed over each target's edges or at its extreme.

A program owns a tile of work items and a block of whole heads. For an extreme it keeps the value
and how many edges have it. Backward recomputes the messages and compares, so these kernels are
compiled without fused multiply-adds, which the compiler could place differently in each.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Messages
from nasc_kernels.backends.triton.blocks import (
    gather,
    has_pieces,
    is_padding,
    load,
    load_items,
    look_up,
    next_edges,
    tile_columns,
)
from nasc_kernels.backends.triton.launch import launch_rows, schedule_of
from nasc_kernels.backends.triton.tiles import Tile, tile_for


def message_tile(kernel: str, inputs: Messages) -> Tile:
    _, heads, channels = inputs.src.shape
    tile = tile_for(kernel, inputs.src.dtype, heads, channels, True)
    edges = tile.edges if inputs.proj is None else 1  # A projection is unrolled too.
    return tile._replace(edges=edges, has_options=True, is_exact=True)


def message_arguments(csr: Csr, inputs: Messages) -> tuple[Any, ...]:
    """The arguments from `col_ptr` to `EXTREME` that both kernels start with."""
    rank = 0 if inputs.proj is None else inputs.proj.size(0)
    options = float(inputs.slope), inputs.gate_of_source, rank, inputs.act, inputs.extreme
    return csr.col, csr.ids, *inputs[:6], *options


@triton.jit
def end_rows(
    ptr: tl.tensor,
    own: tl.tensor,
    others: tl.tuple,
    live: tl.tuple,
    columns: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tuple:
    """One block an edge of a tensor by node: `own` if that is given, else the other ends' rows."""
    if own is None:
        rows = gather(ptr + columns[2], columns[3], others, live, TILE.width)
    else:
        rows = (own,) * len(live)
    return rows


@triton.jit
def edge_term(
    z: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
    columns: tl.tuple,
    edge_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    _, _, column, in_row = columns
    if proj_ptr is not None:
        for k in tl.static_range(RANK):
            feature = load(edge_ptr + edge * RANK + k, live)
            z = tl.fma(feature, load(proj_ptr + k * TILE.width + column, in_row), z)
    elif edge_ptr is not None:
        z += load(edge_ptr + edge * TILE.width + column, live & in_row)
    return z


@triton.jit
def activate(z: tl.tensor, slope: tl.tensor, ACT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative."""
    act, derivative = z, tl.full(z.shape, 1.0, tl.float32)
    if ACT == "relu":
        act, derivative = tl.where(z <= 0, 0.0, z), tl.where(z <= 0, 0.0, derivative)
    elif ACT == "leaky_relu":
        derivative = tl.where(z > 0, derivative, slope)
        act = z * derivative
    elif ACT == "sigmoid":
        act = tl.sigmoid(z)
        derivative = act * tl.sigmoid(-z)
    elif ACT == "silu":
        act, derivative = z * tl.sigmoid(z), tl.sigmoid(z) * (1.0 + z * tl.sigmoid(-z))
    elif ACT == "tanh":
        up, down, s = tl.sigmoid(z + z), tl.sigmoid(-z - z), z * z
        series = z * (1.0 - s * (1 / 3 - s * (2 / 15 - s * (17 / 315))))
        act, derivative = tl.where(s < 0.04, series, up - down), 4.0 * up * down
    return act, derivative


@triton.jit
def _messages_kernel(
    table_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    src_ptr: tl.tensor,
    dst_ptr: tl.tensor,
    edge_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    slope: tl.tensor,
    GATE_OF_SOURCE: tl.constexpr,
    RANK: tl.constexpr,
    ACT: tl.constexpr,
    EXTREME: tl.constexpr,
    pieces_ptr: tl.tensor,
    out_ptr: tl.tensor,
    best_ptr: tl.tensor,
    ties_ptr: tl.tensor,
    MERGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    start, length, row, slot, longest = load_items(table_ptr, tl.program_id(0), TILE)
    columns = tile_columns(TILE)
    head, in_heads, column, in_row = columns
    offsets, is_read = row * TILE.width + column, (length > 0) & in_row
    dst = load(dst_ptr + offsets, is_read) if dst_ptr is not None and not MERGE else None
    own_gate = None
    if gate_ptr is not None and not GATE_OF_SOURCE:
        own_gate = load(gate_ptr + offsets, is_read)
    total = tl.full(column.shape, 0.0 if EXTREME == 0 else float("-inf"), tl.float32)
    ties = tl.full(column.shape, 0.0, tl.float32)
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        if MERGE:
            src = gather(pieces_ptr + column, in_row, entries, live, 2 * TILE.width)
        else:
            sources, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            src = gather(src_ptr + column, in_row, sources, live, TILE.width)
            if gate_ptr is not None:
                gates = end_rows(gate_ptr, own_gate, sources, live, columns, TILE)
            if weight_ptr is not None:
                weights = gather(weight_ptr + head, in_heads, ids, live, TILE.heads)
        for e in tl.static_range(len(live)):
            if done + e < longest:
                value, count = src[e], 1.0
                if not MERGE:
                    if dst is not None:
                        value += dst
                    value = edge_term(
                        value, ids[e], live[e], columns, edge_ptr, proj_ptr, RANK, TILE
                    )
                    value, _slope = activate(value, slope, ACT)
                    if gate_ptr is not None:
                        value *= gates[e]
                    if weight_ptr is not None:
                        value *= weights[e]
                    if EXTREME < 0:
                        value = -value
                elif EXTREME != 0:
                    count = load(
                        pieces_ptr + (2 * entries[e] + 1) * TILE.width + column, live[e] & in_row
                    )
                if EXTREME == 0:
                    total += tl.where(live[e], value, 0.0)
                else:
                    wins = live[e] & ((value > total) | (value != value))  # NaN wins, and stays.
                    ties = tl.where(
                        wins, count, tl.where(live[e] & (value == total), ties + count, ties)
                    )
                    total = tl.where(wins, value, total)
        done += TILE.edges
    if not MERGE and has_pieces(table_ptr, tl.program_id(0), TILE):
        slot_ptrs, in_slot = pieces_ptr + 2 * slot * TILE.width + column, (slot >= 0) & in_row
        tl.store(slot_ptrs, total, mask=in_slot)
        if EXTREME != 0:
            tl.store(slot_ptrs + TILE.width, ties, mask=in_slot)
    mask = (row >= 0) & (slot < 0) & in_row
    if EXTREME != 0:
        total = tl.where(ties > 0, total * EXTREME, 0.0)
        tl.store(best_ptr + offsets, total, mask=mask)
        tl.store(ties_ptr + offsets, tl.where(total == 0, ties + 1.0, ties), mask=mask)
    tl.store(out_ptr + offsets, total, mask=mask)


def messages(
    csr: Csr, inputs: Messages, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    schedule, best, ties = schedule_of(csr), None, None
    out = inputs.src.new_empty((csr.num_rows, *inputs.src.shape[1:]), dtype=out_dtype)
    if inputs.extreme:
        best, ties = (torch.empty_like(out, dtype=torch.float32) for _ in range(2))
    args = (*message_arguments(csr, inputs), schedule.scratch(2, *out.shape[1:]), out, best, ties)
    tile, merge_tile = message_tile("messages", inputs), message_tile("merge", inputs)
    launch_rows(_messages_kernel, schedule, tile, merge_tile, *args)
    return out, best, ties
