"""`act(src[j] + dst[i] + edge) gate weight`, summed over each target's edges or at its extreme.

A program owns a tile of work items and a block of whole heads. For an extreme it keeps the value
and how many edges have it. Backward recomputes the messages and compares, so these kernels are
compiled without fused multiply-adds, which the compiler could place differently in each.
"""

from collections.abc import Collection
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
    # A projection's rows take registers as fp32, so they would overfill a tile meant for 16 bits.
    dtype = inputs.src.dtype if inputs.proj is None else inputs.proj.dtype
    tile = tile_for(kernel, dtype, heads, channels, True, 8 if inputs.with_signs else 1)
    edges = tile.edges if inputs.proj is None else 1  # A projection is unrolled too.
    return tile._replace(edges=edges, has_options=True, is_exact=True)


def message_arguments(
    csr: Csr, inputs: Messages, unread: Collection[str], signs: Tensor | None
) -> tuple[Any, ...]:
    """The arguments from `col_ptr` to `EXTREME` that both kernels start with."""
    rank = 0 if inputs.proj is None else inputs.proj.size(0)
    options = float(inputs.slope), inputs.gate_of_source, rank, inputs.act, inputs.extreme
    return csr.col, csr.ids, *inputs.operands(unread), signs, *options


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
    if proj_ptr is not None:  # Summed apart, or each product would be rounded at the size of z.
        term = tl.full(z.shape, 0.0, tl.float32)
        for k in tl.static_range(RANK):
            feature = load(edge_ptr + edge * RANK + k, live)
            term = tl.fma(feature, load(proj_ptr + k * TILE.width + column, in_row), term)
        z += term
    elif edge_ptr is not None:
        z += load(edge_ptr + edge * TILE.width + column, live & in_row)
    return z


@triton.jit
def head_signs(
    signs_ptr: tl.tensor, edge: tl.tensor, head: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    return signs_ptr + (edge * TILE.heads + head) * ((TILE.channels + 7) // 8)


@triton.jit
def _store_signs(ptrs: tl.tensor, passes: tl.tensor, live: tl.tensor, TILE: tl.constexpr) -> None:
    bits = passes.to(tl.int32) << (tl.arange(0, TILE.block_channels)[None, :] & 7)
    octets = tl.sum(tl.reshape(bits, (TILE.block_rows, TILE.block_channels // 8, 8)), 2)
    octet = tl.arange(0, TILE.block_channels // 8)[None, :]
    tl.store(ptrs + octet, octets.to(tl.uint8), mask=live & (8 * octet < TILE.channels))


@triton.jit
def _sigmoids(z: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """sigmoid(z), sigmoid(-z) and the lesser of them, each accurate where it is small.

    A GPU's quick exponential loses a digit for each of its argument's, so it gets only a remainder.
    """
    x = tl.where(tl.abs(z) > 200.0, -200.0, -tl.abs(z))
    n = tl.floor(x * 1.44269504 + 0.5)
    small = tl.exp2(n) * tl.exp(x - n * 0.693359375 + n * 2.12194440e-4)
    high = tl.div_rn(tl.full(z.shape, 1.0, tl.float32), 1.0 + small)
    low = small * high
    return tl.where(z < 0, low, high), tl.where(z < 0, high, low), low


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
        act, down, low = _sigmoids(z)
        derivative = low * (1.0 - low)
    elif ACT == "silu":
        up, down, low = _sigmoids(z)
        act, derivative = z * up, up * (1.0 + z * down)
    elif ACT == "tanh":
        up, down, low = _sigmoids(z + z)
        s = z * z  # Near 0 the sigmoids would cancel. The fit is that of messages.cpp.
        series = -0.0537245666 + s * (0.020588653 - s * 0.0056474593)
        series = z + z * s * (-0.333332753 + s * (0.133312635 + s * series))
        act = tl.where(s < 0.4, series, tl.where(z < 0, 2.0 * up - 1.0, 1.0 - 2.0 * down))
        derivative = tl.where(s < 0.4, 1.0 - act * act, 4.0 * low * (1.0 - low))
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
    signs_ptr: tl.tensor,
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
                    value, derivative = activate(value, slope, ACT)
                    if signs_ptr is not None:
                        sign_ptrs = head_signs(signs_ptr, ids[e], head, TILE)
                        _store_signs(sign_ptrs, derivative == 1.0, live[e], TILE)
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
        ties = tl.where(total != total, 0.0, tl.where(total == 0, ties + 1.0, ties))
        tl.store(ties_ptr + offsets, ties, mask=mask)
    tl.store(out_ptr + offsets, total, mask=mask)


def messages(
    csr: Csr, inputs: Messages, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    schedule, best, ties, signs = schedule_of(csr), None, None, None
    out = inputs.src.new_empty((csr.num_rows, *inputs.src.shape[1:]), dtype=out_dtype)
    if inputs.extreme:
        best, ties = (torch.empty_like(out, dtype=torch.float32) for _ in range(2))
    if inputs.with_signs:
        signs = out.new_empty(inputs.shape_of_signs(csr.num_ids), dtype=torch.uint8)
    pieces = schedule.scratch(2, *out.shape[1:])
    args = (*message_arguments(csr, inputs, (), signs), pieces, out, best, ties)
    tile, merge_tile = message_tile("messages", inputs), message_tile("merge", inputs)
    launch_rows(_messages_kernel, schedule, tile, merge_tile, *args)
    return out, best if signs is None else signs, ties
