"""One pass of the messages' backward, over the targets or over the sources.

    g = grad_out[i], times 0 if m is not the extreme     dz = g weight gate act'(z)
    d own = sum of dz       d gate = sum of g weight act(z)       d weight = g . act(z) gate

`d edge` is dz, or its product with the projection. A program owns every so-many-th tile of work
items and a block of whole heads, and leaves partial sums for the projection. Without `src` it does
not recompute z: the slope is then 1, or follows from forward's signs.
"""

from collections.abc import Collection

import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr, MessageGrads, Messages
from nasc_kernels.backends.triton.blocks import (
    gather,
    load,
    load_items,
    look_up,
    next_edges,
    tile_columns,
    tile_items,
)
from nasc_kernels.backends.triton.launch import launch, schedule_of, summing_programs
from nasc_kernels.backends.triton.messages import (
    activate,
    edge_term,
    end_rows,
    head_signs,
    message_arguments,
    message_tile,
)
from nasc_kernels.backends.triton.propagate import sum_pieces
from nasc_kernels.backends.triton.tiles import ceil_div


@triton.jit
def _store_sum(
    out_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    total: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    columns: tl.tuple,
    TILE: tl.constexpr,
) -> None:
    _, _, column, in_row = columns
    if out_ptr is not None:
        tl.store(pieces_ptr + slot * TILE.width + column, total, mask=(slot >= 0) & in_row)
        tl.store(out_ptr + row * TILE.width + column, total, mask=(row >= 0) & (slot < 0) & in_row)


@triton.jit
def _load_signs(ptrs: tl.tensor, mask: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, TILE.block_channels)[None, :]
    return ((tl.load(ptrs + channel // 8, mask, 0).to(tl.int32) >> (channel & 7)) & 1) != 0


@triton.jit(do_not_specialize=["num_tiles"])
def _messages_backward_kernel(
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
    BY_SOURCE: tl.constexpr,
    grad_ptr: tl.tensor,
    best_ptr: tl.tensor,
    own_pieces_ptr: tl.tensor,
    gate_pieces_ptr: tl.tensor,
    to_own_ptr: tl.tensor,
    to_gate_ptr: tl.tensor,
    to_edge_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    to_weight_ptr: tl.tensor,
    num_tiles: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    columns = tile_columns(TILE)
    head, in_heads, column, in_row = columns
    zeros = tl.full(column.shape, 0.0, tl.float32)
    to_proj = (zeros,) * RANK
    index = tl.program_id(0).to(tl.int64)
    while index < num_tiles:
        start, length, row, slot, longest = load_items(table_ptr, index, TILE)
        offsets, is_read = row * TILE.width + column, (length > 0) & in_row
        own_src = load(src_ptr + offsets, is_read) if BY_SOURCE and src_ptr is not None else None
        own_grad = None if BY_SOURCE else load(grad_ptr + offsets, is_read)
        own_dst = None if BY_SOURCE or dst_ptr is None else load(dst_ptr + offsets, is_read)
        own_best = None if BY_SOURCE or EXTREME == 0 else load(best_ptr + offsets, is_read)
        own_gate = (
            None
            if gate_ptr is None or GATE_OF_SOURCE != BY_SOURCE
            else load(gate_ptr + offsets, is_read)
        )
        to_own, to_gate = zeros, zeros
        done = 0
        while done < longest:
            entries, live = next_edges(start, length, done, TILE)
            others, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            if src_ptr is not None:
                src = end_rows(src_ptr, own_src, others, live, columns, TILE)
            grad = end_rows(grad_ptr, own_grad, others, live, columns, TILE)
            if dst_ptr is not None:
                dst = end_rows(dst_ptr, own_dst, others, live, columns, TILE)
            if gate_ptr is not None:
                gates = end_rows(gate_ptr, own_gate, others, live, columns, TILE)
            if EXTREME != 0:
                best = end_rows(best_ptr, own_best, others, live, columns, TILE)
            if weight_ptr is not None:
                weights = gather(weight_ptr + head, in_heads, ids, live, TILE.heads)
            for e in tl.static_range(len(live)):
                if done + e < longest:
                    g, is_real = grad[e], live[e] & in_row
                    if src_ptr is not None:
                        z = src[e] if dst_ptr is None else src[e] + dst[e]
                        z = edge_term(z, ids[e], live[e], columns, edge_ptr, proj_ptr, RANK, TILE)
                        act, derivative = activate(z, slope, ACT)
                        value = act if gate_ptr is None else act * gates[e]
                    elif signs_ptr is not None:
                        sign_ptrs = head_signs(signs_ptr, ids[e], head, TILE)
                        passes = _load_signs(sign_ptrs, is_real, TILE)
                        derivative = tl.where(passes, 1.0, 0.0 if ACT == "relu" else slope)
                    if EXTREME != 0:
                        message = value if weight_ptr is None else value * weights[e]
                        g *= tl.where(message == best[e], 1.0, 0.0)
                    if to_weight_ptr is not None:
                        dot = tl.sum(tl.where(is_real, g * value, 0.0), 1, keep_dims=True)
                        tl.store(
                            to_weight_ptr + ids[e] * TILE.heads + head, dot, live[e] & in_heads
                        )
                    if weight_ptr is not None:
                        g *= weights[e]
                    if gate_ptr is not None:
                        to_gate += tl.where(is_real, g * act, 0.0)
                        g *= gates[e]
                    if ACT == "relu":  # It stops even an infinite gradient.
                        g = tl.where(derivative != 0, g, 0.0)
                    elif ACT != "identity":
                        g *= derivative
                    dz = tl.where(is_real, g, 0.0)
                    to_own += dz
                    if proj_ptr is not None:
                        updated: tl.tuple = ()
                        for k in tl.static_range(RANK):
                            updated += (
                                to_proj[k] + dz * load(edge_ptr + ids[e] * RANK + k, live[e]),
                            )
                            if to_edge_ptr is not None:
                                of_row = dz * load(proj_ptr + k * TILE.width + column, in_row)
                                dot = tl.sum(of_row, 1, keep_dims=True)
                                tl.store(to_edge_ptr + ids[e] * RANK + k, dot, live[e])
                        to_proj = updated
                    elif to_edge_ptr is not None:
                        tl.store(to_edge_ptr + ids[e] * TILE.width + column, dz, is_real)
            done += TILE.edges
        _store_sum(to_own_ptr, own_pieces_ptr, to_own, row, slot, columns, TILE)
        _store_sum(to_gate_ptr, gate_pieces_ptr, to_gate, row, slot, columns, TILE)
        index += tl.num_programs(0)
    if sums_ptr is not None:
        sum_ptrs = sums_ptr + tile_items(tl.program_id(0), TILE) * (RANK * TILE.width) + column
        for k in tl.static_range(RANK):
            tl.store(sum_ptrs + k * TILE.width, to_proj[k], mask=in_row)


def messages_backward(
    csr: Csr,
    by_source: bool,
    inputs: Messages,
    grad_out: Tensor,
    kept: Tensor | None,
    needs: Collection[str],
) -> MessageGrads:
    schedule, tile = schedule_of(csr), message_tile("messages_backward", inputs)
    grads = inputs.empty_grads(
        csr, needs, lambda shape, like, dtype: like.new_empty(shape, dtype=dtype)
    )
    programs = num_tiles = ceil_div(schedule.max_items, tile.items)
    sums = None
    if grads.proj is not None:
        programs = summing_programs(num_tiles, tile, tile.items * grads.proj.numel())
        sums = grads.proj.new_empty((programs * tile.items, *grads.proj.shape))
    pieces = [None if grad is None else schedule.scratch(tile.width) for grad in grads[:2]]
    best, signs = (None, kept) if inputs.with_signs else (kept, None)
    shared = message_arguments(csr, inputs, inputs.unread(needs), signs)
    args = (*shared, by_source, grad_out, best, *pieces, *grads[:3], sums)
    launch(
        _messages_backward_kernel, programs, tile, schedule.items, *args, grads.weight, num_tiles
    )
    for scratch, grad in zip(pieces, grads, strict=False):
        if scratch is not None and grad is not None:
            sum_pieces(schedule, scratch, grad)
    return grads if sums is None else grads._replace(proj=sums.sum(0))
