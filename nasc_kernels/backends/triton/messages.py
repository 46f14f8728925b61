"""`act(src[j] + dst[i] + edge) gate weight`, reduced over each target's edges.

A program owns a tile of work items and a block of whole heads. For an extreme it keeps the value
and how many edges have it. For a softmax it keeps the message that leads, and the sums of the
exponentials, of those times m, and of those times m - lead. Backward recomputes the messages and
compares, so these kernels are compiled without fused multiply-adds, which the compiler could place
differently in each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Messages
from nasc_kernels.backends.triton.activations import activate, exp_of_minus_abs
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
from nasc_kernels.backends.triton.message_terms import (
    edge_term,
    end_rows,
    head_signs,
    message_arguments,
    message_tile,
    new_empty,
    within_registers,
)


@triton.jit
def _store_signs(ptrs: tl.tensor, passes: tl.tensor, live: tl.tensor, TILE: tl.constexpr) -> None:
    bits = passes.to(tl.int32) << (tl.arange(0, TILE.block_channels)[None, :] & 7)
    octets = tl.sum(tl.reshape(bits, (TILE.block_rows, TILE.block_channels // 8, 8)), 2)
    octet = tl.arange(0, TILE.block_channels // 8)[None, :]
    tl.store(ptrs + octet, octets.to(tl.uint8), mask=live & (8 * octet < TILE.channels))


@triton.jit
def _joined(own: tl.tuple, later: tl.tuple, temperature: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The state of a softmax over two runs of edges. Each is (total, sum, lead, drift)."""
    total, count, lead, drift = own
    gap = later[2] - tl.where(count == 0, later[2], lead)
    score = gap * temperature
    small, wins = exp_of_minus_abs(score), (score > 0) | (count == 0)
    mine, theirs = tl.where(wins, small, 1.0), tl.where(wins, 1.0, small)
    moved = tl.where(wins, -count, later[1]) * small * gap
    return (
        tl.where(live, total * mine + later[0] * theirs, total),
        tl.where(live, count * mine + later[1] * theirs, count),
        tl.where(live & wins, later[2], lead),
        tl.where(live, drift * mine + later[3] * theirs + moved, drift),
    )


@triton.jit
def _messages_kernel(
    table_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    third_ptr: tl.tensor,
    src_ptr: tl.tensor,
    dst_ptr: tl.tensor,
    edge_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    signs_ptr: tl.tensor,
    slope: tl.tensor,
    threshold: tl.tensor,
    second_slope: tl.tensor,
    second_threshold: tl.tensor,
    shift: tl.tensor,
    GATE_SIDE: tl.constexpr,
    GATE_INSIDE: tl.constexpr,
    EDGE_OF_KIND: tl.constexpr,
    RANK: tl.constexpr,
    ACT: tl.constexpr,
    SECOND: tl.constexpr,
    EXTREME: tl.constexpr,
    pieces_ptr: tl.tensor,
    out_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    MERGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    WIDTH: tl.constexpr = TILE.width
    STRIDE: tl.constexpr = WIDTH if SECOND is None else 2 * WIDTH
    PIECE: tl.constexpr = 2 * WIDTH if temperature_ptr is None else 4 * WIDTH
    start, length, row, slot, longest = load_items(table_ptr, tl.program_id(0), TILE)
    columns = tile_columns(TILE)
    head, in_heads, column, in_row = columns
    offsets, is_read = row * WIDTH + column, (length > 0) & in_row
    if dst_ptr is not None and not MERGE:
        dst = load(dst_ptr + row * STRIDE + column, is_read)
        if SECOND is not None:
            second_dst = load(dst_ptr + row * STRIDE + WIDTH + column, is_read)
    own_gate = None
    if gate_ptr is not None and GATE_SIDE == 0:
        own_gate = load(gate_ptr + offsets, is_read)
    if temperature_ptr is not None:
        temperature = load(temperature_ptr + column, in_row)
    total = tl.full(column.shape, 0.0 if EXTREME == 0 else float("-inf"), tl.float32)
    counts = tl.full(column.shape, 0.0, tl.float32)
    lead, drift = counts, counts
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        if MERGE:
            src = gather(pieces_ptr + column, in_row, entries, live, PIECE)
        else:
            sources, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            kinds = look_up(third_ptr, ids, live)
            src = gather(src_ptr + column, in_row, sources, live, STRIDE)
            if SECOND is not None:
                second_src = gather(src_ptr + WIDTH + column, in_row, sources, live, STRIDE)
            if gate_ptr is not None:
                gate_rows = kinds if GATE_SIDE == 2 else sources
                gates = end_rows(gate_ptr, own_gate, gate_rows, live, columns, WIDTH)
            if weight_ptr is not None:
                weights = gather(weight_ptr + head, in_heads, ids, live, TILE.heads)
        for e in tl.static_range(len(live)):
            if done + e < longest:
                value, count = src[e], 1.0
                if not MERGE:
                    edge = kinds[e] if EDGE_OF_KIND else ids[e]
                    if GATE_INSIDE:
                        value *= gates[e]
                    if dst_ptr is not None:
                        value += dst
                    value = edge_term(
                        value, edge, live[e], column, in_row, edge_ptr, proj_ptr, RANK, STRIDE
                    )
                    value, derivative = activate(value, slope, threshold, ACT)
                    if signs_ptr is not None:
                        sign_ptrs = head_signs(signs_ptr, ids[e], head, TILE)
                        _store_signs(sign_ptrs, derivative == 1.0, live[e], TILE)
                    if SECOND is not None:
                        z = second_src[e] if dst_ptr is None else second_src[e] + second_dst
                        at = WIDTH + column
                        z = edge_term(
                            z, edge, live[e], at, in_row, edge_ptr, proj_ptr, RANK, STRIDE
                        )
                        value *= activate(z, second_slope, second_threshold, SECOND)[0]
                    elif gate_ptr is not None and not GATE_INSIDE:
                        value *= gates[e]
                    if weight_ptr is not None:
                        value *= weights[e]
                    if shift is not None:
                        value += shift
                    if EXTREME < 0:
                        value = -value
                elif counts_ptr is not None:
                    ptrs, is_real = pieces_ptr + entries[e] * PIECE + column, live[e] & in_row
                    count = load(ptrs + WIDTH, is_real)
                if temperature_ptr is not None:
                    if MERGE:
                        its_lead = load(ptrs + 2 * WIDTH, is_real)
                        later = value, count, its_lead, load(ptrs + 3 * WIDTH, is_real)
                    else:
                        zeros = tl.full(column.shape, 0.0, tl.float32)
                        later = value, zeros + 1.0, value, zeros
                    total, counts, lead, drift = _joined(
                        (total, counts, lead, drift), later, temperature, live[e]
                    )
                elif EXTREME == 0:
                    total += tl.where(live[e], value, 0.0)
                else:
                    wins = live[e] & ((value > total) | (value != value))  # NaN wins, and stays.
                    counts = tl.where(
                        wins, count, tl.where(live[e] & (value == total), counts + count, counts)
                    )
                    total = tl.where(wins, value, total)
        done += TILE.edges
    if not MERGE and has_pieces(table_ptr, tl.program_id(0), TILE):
        slot_ptrs, in_slot = pieces_ptr + slot * PIECE + column, (slot >= 0) & in_row
        tl.store(slot_ptrs, total, mask=in_slot)
        if counts_ptr is not None:
            tl.store(slot_ptrs + WIDTH, counts, mask=in_slot)
        if temperature_ptr is not None:
            tl.store(slot_ptrs + 2 * WIDTH, lead, mask=in_slot)
            tl.store(slot_ptrs + 3 * WIDTH, drift, mask=in_slot)
    mask = (row >= 0) & (slot < 0) & in_row
    if temperature_ptr is not None:
        divisor = tl.where(counts == 0, 1.0, counts)
        total = tl.div_rn(total, divisor)
        tl.store(kept_ptr + row * WIDTH + offsets, lead, mask=mask)
        tl.store(kept_ptr + (row + 1) * WIDTH + offsets, tl.div_rn(drift, divisor), mask=mask)
    elif EXTREME != 0:
        total = tl.where(counts > 0, total * EXTREME, 0.0)
        tl.store(kept_ptr + offsets, total, mask=mask)
        counts = tl.where(total != total, 0.0, tl.where(total == 0, counts + 1.0, counts))
    if counts_ptr is not None:
        tl.store(counts_ptr + offsets, counts, mask=mask)
    tl.store(out_ptr + offsets, total, mask=mask)


def messages(
    csr: Csr, inputs: Messages, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    schedule, inputs = schedule_of(csr), within_registers(inputs)
    out, kept, counts, signs = inputs.empty_results(csr, out_dtype, new_empty)
    pieces = schedule.scratch(2 if inputs.temperature is None else 4, *out.shape[1:])
    args = (*message_arguments(csr, inputs, (), signs), pieces, out, kept, counts)
    tile, merge_tile = message_tile("messages", inputs), message_tile("merge", inputs)
    launch_rows(_messages_kernel, schedule, tile, merge_tile, *args)
    return out, kept if signs is None else signs, counts
