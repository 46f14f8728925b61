"""One pass of the messages' backward, over the targets (side 0), the sources (1) or the kinds (2).

    g = grad_out[i], times 0 if m is not the extreme     dz = g weight gate act'(z)
    d own = sum of dz       d gate = sum of g weight act(z)       d weight = g . act(z) gate

Under a softmax, g is multiplied by p (1 + t (m - out)), and d t = sum of g p (m - out)^2.
`d edge` is dz, or its product with the projection. A program owns every so-many-th tile of work
items and a block of whole heads, and leaves partial sums for the projection. Without `src` it does
not recompute z: the slope is then 1, or follows from forward's signs.
"""

from collections.abc import Collection

import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr, MessageGrads, Messages
from nasc_kernels.backends.triton.activations import activate, exp_of_minus_abs, through_activation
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
from nasc_kernels.backends.triton.message_terms import (
    edge_term,
    end_rows,
    head_signs,
    message_arguments,
    message_tile,
    new_empty,
    within_registers,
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
    column: tl.tensor,
    in_row: tl.tensor,
    STRIDE: tl.constexpr,
) -> None:
    if out_ptr is not None:
        tl.store(pieces_ptr + slot * STRIDE + column, total, mask=(slot >= 0) & in_row)
        tl.store(out_ptr + row * STRIDE + column, total, mask=(row >= 0) & (slot < 0) & in_row)


@triton.jit
def _load_signs(ptrs: tl.tensor, mask: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, TILE.block_channels)[None, :]
    return ((tl.load(ptrs + channel // 8, mask, 0).to(tl.int32) >> (channel & 7)) & 1) != 0


@triton.jit
def _projected_back(
    to_proj: tl.tuple,
    dz: tl.tuple,
    edge: tl.tensor,
    live: tl.tensor,
    columns: tl.tuple,
    edge_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    to_edge_ptr: tl.tensor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Stores an edge's gradient, and adds its share to the projection's. `dz` has each sum's."""
    _, _, column, in_row = columns
    updated: tl.tuple = ()
    for k in tl.static_range(RANK):
        feature = load(edge_ptr + edge * RANK + k, live)
        for part in tl.static_range(len(dz)):
            updated += (to_proj[k * len(dz) + part] + dz[part] * feature,)
        if to_edge_ptr is not None:
            ptrs = proj_ptr + k * len(dz) * WIDTH + column
            of_row = dz[0] * load(ptrs, in_row)
            if len(dz) == 2:
                of_row += dz[1] * load(ptrs + WIDTH, in_row)
            tl.store(to_edge_ptr + edge * RANK + k, tl.sum(of_row, 1, keep_dims=True), live)
    return updated


@triton.jit(do_not_specialize=["num_tiles"])
def _messages_backward_kernel(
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
    SIDE: tl.constexpr,
    SEMI_GRAD: tl.constexpr,
    grad_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    own_pieces_ptr: tl.tensor,
    gate_pieces_ptr: tl.tensor,
    temperature_pieces_ptr: tl.tensor,
    to_own_ptr: tl.tensor,
    to_gate_ptr: tl.tensor,
    to_temperature_ptr: tl.tensor,
    to_edge_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    to_weight_ptr: tl.tensor,
    num_tiles: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = TILE.width
    PARTS: tl.constexpr = 1 if SECOND is None else 2
    STRIDE: tl.constexpr = PARTS * WIDTH
    KEPT: tl.constexpr = WIDTH if temperature_ptr is None else 2 * WIDTH
    columns = tile_columns(TILE)
    head, in_heads, column, in_row = columns
    zeros = tl.full(column.shape, 0.0, tl.float32)
    if temperature_ptr is not None:
        temperature = load(temperature_ptr + column, in_row)
    to_proj = (zeros,) * (RANK * PARTS)
    index = tl.program_id(0).to(tl.int64)
    while index < num_tiles:
        start, length, row, slot, longest = load_items(table_ptr, index, TILE)
        offsets, is_read = row * WIDTH + column, (length > 0) & in_row
        own_src, own_second_src, own_dst, own_second_dst = None, None, None, None
        own_grad, own_kept, own_drift, own_gate = None, None, None, None
        if SIDE == 1 and src_ptr is not None:
            own_src = load(src_ptr + row * STRIDE + column, is_read)
            if SECOND is not None:
                own_second_src = load(src_ptr + row * STRIDE + WIDTH + column, is_read)
        if SIDE == 0:
            own_grad = load(grad_ptr + offsets, is_read)
            if dst_ptr is not None:
                own_dst = load(dst_ptr + row * STRIDE + column, is_read)
                if SECOND is not None:
                    own_second_dst = load(dst_ptr + row * STRIDE + WIDTH + column, is_read)
            if kept_ptr is not None:
                own_kept = load(kept_ptr + row * KEPT + column, is_read)
            if temperature_ptr is not None:
                own_drift = load(kept_ptr + row * KEPT + WIDTH + column, is_read)
        if gate_ptr is not None and GATE_SIDE == SIDE:
            own_gate = load(gate_ptr + offsets, is_read)
        to_own, to_second, to_gate, to_temperature = zeros, zeros, zeros, zeros
        done = 0
        while done < longest:
            entries, live = next_edges(start, length, done, TILE)
            others, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            thirds = look_up(third_ptr, ids, live)
            sources = thirds if SIDE == 2 else others
            if src_ptr is not None:
                src = end_rows(src_ptr, own_src, sources, live, columns, STRIDE)
            if SECOND is not None:
                second_src = end_rows(
                    src_ptr + WIDTH, own_second_src, sources, live, columns, STRIDE
                )
            grad = end_rows(grad_ptr, own_grad, others, live, columns, WIDTH)
            if dst_ptr is not None:
                dst = end_rows(dst_ptr, own_dst, others, live, columns, STRIDE)
                if SECOND is not None:
                    second_dst = end_rows(
                        dst_ptr + WIDTH, own_second_dst, others, live, columns, STRIDE
                    )
            if gate_ptr is not None:
                gate_rows = thirds if GATE_SIDE == 2 else sources if GATE_SIDE == 1 else others
                gates = end_rows(gate_ptr, own_gate, gate_rows, live, columns, WIDTH)
            if kept_ptr is not None:
                kept = end_rows(kept_ptr, own_kept, others, live, columns, KEPT)
            if temperature_ptr is not None:
                drift = end_rows(kept_ptr + WIDTH, own_drift, others, live, columns, KEPT)
            if weight_ptr is not None:
                weights = gather(weight_ptr + head, in_heads, ids, live, TILE.heads)
            for e in tl.static_range(len(live)):
                if done + e < longest:
                    g, is_real, derivative = grad[e], live[e] & in_row, zeros
                    edge = (row if SIDE == 2 else thirds[e]) if EDGE_OF_KIND else ids[e]
                    if src_ptr is not None:
                        z = src[e] * gates[e] if GATE_INSIDE else src[e]
                        if dst_ptr is not None:
                            z += dst[e]
                        z = edge_term(
                            z, edge, live[e], column, in_row, edge_ptr, proj_ptr, RANK, STRIDE
                        )
                        act, derivative = activate(z, slope, threshold, ACT)
                        value = act
                        if SECOND is not None:
                            z = second_src[e] if dst_ptr is None else second_src[e] + second_dst[e]
                            at = WIDTH + column
                            z = edge_term(
                                z, edge, live[e], at, in_row, edge_ptr, proj_ptr, RANK, STRIDE
                            )
                            factor, second_derivative = activate(
                                z, second_slope, second_threshold, SECOND
                            )
                            value *= factor
                        elif gate_ptr is not None and not GATE_INSIDE:
                            value *= gates[e]
                    elif signs_ptr is not None:
                        sign_ptrs = head_signs(signs_ptr, ids[e], head, TILE)
                        passes = _load_signs(sign_ptrs, is_real, TILE)
                        derivative = tl.where(passes, 1.0, 0.0 if ACT == "relu" else slope)
                    if kept_ptr is not None:
                        message = value if weight_ptr is None else value * weights[e]
                        if shift is not None:
                            message += shift
                        if EXTREME != 0:
                            g *= tl.where(message == kept[e], 1.0, 0.0)
                        else:
                            apart = message - kept[e]
                            g *= exp_of_minus_abs(apart * temperature)
                            apart -= drift[e]
                            to_temperature += tl.where(is_real, g * apart * apart, 0.0)
                            if not SEMI_GRAD:
                                g += g * apart * temperature
                    if to_weight_ptr is not None:
                        dot = tl.sum(tl.where(is_real, g * value, 0.0), 1, keep_dims=True)
                        tl.store(
                            to_weight_ptr + ids[e] * TILE.heads + head, dot, live[e] & in_heads
                        )
                    if weight_ptr is not None:
                        g *= weights[e]
                    if SECOND is not None:
                        second_dz = through_activation(g * act, second_derivative, SECOND)
                        second_dz = tl.where(is_real, second_dz, 0.0)
                        to_second += second_dz
                        g *= factor
                    elif gate_ptr is not None and not GATE_INSIDE:
                        to_gate += tl.where(is_real, g * act, 0.0)
                        g *= gates[e]
                    dz = tl.where(is_real, through_activation(g, derivative, ACT), 0.0)
                    if GATE_INSIDE:
                        to_gate += tl.where(is_real, dz * src[e], 0.0)
                    to_own += dz * gates[e] if GATE_INSIDE and SIDE == 1 else dz
                    if proj_ptr is not None:
                        of_sums = (dz,) if SECOND is None else (dz, second_dz)
                        to_proj = _projected_back(
                            to_proj,
                            of_sums,
                            ids[e],
                            live[e],
                            columns,
                            edge_ptr,
                            proj_ptr,
                            to_edge_ptr,
                            RANK,
                            WIDTH,
                        )
                    elif to_edge_ptr is not None:
                        tl.store(to_edge_ptr + ids[e] * STRIDE + column, dz, is_real)
                        if SECOND is not None:
                            tl.store(to_edge_ptr + ids[e] * STRIDE + at, second_dz, is_real)
            done += TILE.edges
        _store_sum(to_own_ptr, own_pieces_ptr, to_own, row, slot, column, in_row, STRIDE)
        if SECOND is not None:
            _store_sum(
                to_own_ptr, own_pieces_ptr, to_second, row, slot, WIDTH + column, in_row, STRIDE
            )
        _store_sum(to_gate_ptr, gate_pieces_ptr, to_gate, row, slot, column, in_row, WIDTH)
        _store_sum(
            to_temperature_ptr,
            temperature_pieces_ptr,
            to_temperature,
            row,
            slot,
            column,
            in_row,
            WIDTH,
        )
        index += tl.num_programs(0)
    if sums_ptr is not None:
        sum_ptrs = sums_ptr + tile_items(tl.program_id(0), TILE) * (RANK * STRIDE) + column
        for k in tl.static_range(RANK * PARTS):
            tl.store(sum_ptrs + k * WIDTH, to_proj[k], mask=in_row)


def messages_backward(
    csr: Csr,
    side: int,
    inputs: Messages,
    grad_out: Tensor,
    kept: Tensor | None,
    needs: Collection[str],
) -> MessageGrads:
    if (fitted := within_registers(inputs)) is inputs:
        return _one_pass(csr, side, inputs, grad_out, kept, needs)
    wanted = {"edge" if name == "proj" else name for name in needs}
    grads, edge, proj = _one_pass(csr, side, fitted, grad_out, kept, wanted), *inputs[2:4]
    if grads.edge is None or edge is None or proj is None:
        return grads
    dz = grads.edge.flatten(1)
    return grads._replace(
        edge=dz @ proj.T if "edge" in needs else None, proj=edge.T @ dz if "proj" in needs else None
    )


def _one_pass(
    csr: Csr,
    side: int,
    inputs: Messages,
    grad_out: Tensor,
    kept: Tensor | None,
    needs: Collection[str],
) -> MessageGrads:
    schedule, tile = schedule_of(csr), message_tile("messages_backward", inputs)
    grads = inputs.empty_grads(csr, needs, new_empty)
    programs = num_tiles = ceil_div(schedule.max_items, tile.items)
    sums = None
    if grads.proj is not None:
        programs = summing_programs(num_tiles, tile, tile.items * grads.proj.numel())
        sums = grads.proj.new_empty((programs * tile.items, *grads.proj.shape))
    by_row = grads.own, grads.gate, grads.temperature
    pieces = [None if grad is None else schedule.scratch(grad.shape[1:].numel()) for grad in by_row]
    best, signs = (None, kept) if inputs.with_signs else (kept, None)
    shared = message_arguments(csr, inputs, inputs.unread(needs), signs)
    args = (*shared, int(side), inputs.is_semi_grad, grad_out, best, *pieces, *by_row, grads.edge)
    launch(
        _messages_backward_kernel,
        programs,
        tile,
        schedule.items,
        *args,
        sums,
        grads.weight,
        num_tiles,
    )
    for scratch, grad in zip(pieces, by_row, strict=True):
        if scratch is not None and grad is not None:
            sum_pieces(schedule, scratch, grad)
    return grads if sums is None else grads._replace(proj=sums.sum(0))
