"""Attention's backward by target: the gradient of `key_dst`, and D = sum of p dp.

With w = exp(score - largest), a program sums `total` = w and `moment` = w dp over each item's
edges, apart for those with z > 0 (up) and the others (down). LeakyReLU has two slopes and the
softmax's gradient sums to zero, so

    d key_dst = att (1 - slope) (moment_up total_down - moment_down total_up) / total^2

which is exactly zero when all edges share a sign. An offset in the features multiplies whatever
rounding leaves of the softmax's zero sum, so dp and D are taken relative to a pivot: the weighted
mean of dp so far. For the pass by source it leaves the largest score, 1 / total, the pivot and D
of each target and head, side by side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Attention, Csr
from nasc_kernels.backends.triton.blocks import (
    gather,
    gather_rows,
    has_pieces,
    is_padding,
    load,
    load_items,
    load_row,
    look_up,
    next_edges,
    tile_columns,
)
from nasc_kernels.backends.triton.launch import launch_rows, schedule_of
from nasc_kernels.backends.triton.score import (
    attention_tile,
    edge_score,
    key_columns,
    load_key,
    one_column,
    score_arguments,
    weight_gradient,
)

_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit
def follow_mean(
    total: tl.tensor, pivot: tl.tensor, w: tl.tensor, dp: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sum of weights and the mean of dp after one more edge, and by how much that fell."""
    grown = total + w
    share = tl.minimum(total, w) / tl.maximum(grown, _TINY)
    moved = tl.where(w > total, dp + share * (pivot - dp), pivot + share * (dp - pivot))
    return grown, moved, pivot - moved


@triton.jit(do_not_specialize=["threshold"])
def _by_target_kernel(
    table_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    x_ptr: tl.tensor,
    key_src_ptr: tl.tensor,
    key_dst_ptr: tl.tensor,
    att_ptr: tl.tensor,
    edge_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    slope: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    RANK: tl.constexpr,
    stats_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    grad_weights_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    grad_key_ptr: tl.tensor,
    softmax_ptr: tl.tensor,
    MERGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    start, length, row, slot, longest = load_items(table_ptr, tl.program_id(0), TILE)
    columns = tile_columns(TILE)
    head, in_heads, column, in_row = columns
    KEY_WIDTH: tl.constexpr = TILE.heads if att_ptr is None else TILE.width
    keys = key_columns(att_ptr, columns)
    key, in_key = keys
    has_edges = length > 0
    att = load(att_ptr + column, in_row) if att_ptr is not None else None
    largest = load(stats_ptr + (row * TILE.heads + head) * 2, has_edges)
    if not MERGE:
        key_dst = load_key(key_dst_ptr, att_ptr, row, has_edges, head, TILE)
        grad_out = load_row(grad_out_ptr, row, has_edges, TILE)

    zeros = tl.full(key.shape, 0.0, tl.float32)
    total_up, total_down, moment_up, moment_down = zeros, zeros, zeros, zeros
    total, pivot = zeros, zeros
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        if MERGE:
            for e in tl.static_range(len(live)):
                ptrs, mask = pieces_ptr + entries[e] * (6 * KEY_WIDTH) + key, live[e] & in_key
                up, down = load(ptrs, mask), load(ptrs + KEY_WIDTH, mask)
                w, dp = load(ptrs + 4 * KEY_WIDTH, mask), load(ptrs + 5 * KEY_WIDTH, mask)
                total, pivot, step = follow_mean(total, pivot, w, dp)
                moment_up += step * total_up + (dp - pivot) * up + load(ptrs + 2 * KEY_WIDTH, mask)
                moment_down += step * total_down + (dp - pivot) * down
                moment_down += load(ptrs + 3 * KEY_WIDTH, mask)
                total_up += up
                total_down += down
        else:
            sources, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            x = gather_rows(x_ptr, sources, live, TILE)
            key_src = x
            if att_ptr is None:
                key_src = gather(key_src_ptr + head, in_heads, sources, live, TILE.heads)
            for e in tl.static_range(len(live)):
                if done + e < longest:
                    z = key_src[e] + key_dst
                    z, score = edge_score(
                        z, ids[e], live[e], keys, att, edge_ptr, proj_ptr, slope, RANK, TILE
                    )
                    dp, _m = weight_gradient(
                        grad_out, x[e], ids[e], head, live[e], grad_weights_ptr,
                        seed_ptr, threshold, kept_scale, TILE,
                    )  # fmt: skip
                    w = tl.exp(score - largest)
                    dp = one_column(dp) if att_ptr is None else dp
                    total, pivot, step = follow_mean(total, pivot, w, dp)
                    moment_up += step * total_up
                    moment_down += step * total_down
                    w_dp = w * (dp - pivot)
                    is_up = z > 0
                    total_up = tl.where(is_up, total_up + w, total_up)
                    total_down = tl.where(is_up, total_down, total_down + w)
                    moment_up = tl.where(is_up, moment_up + w_dp, moment_up)
                    moment_down = tl.where(is_up, moment_down, moment_down + w_dp)
        done += TILE.edges
    if not MERGE and has_pieces(table_ptr, tl.program_id(0), TILE):
        slot_ptrs, in_slot = pieces_ptr + slot * (6 * KEY_WIDTH) + key, (slot >= 0) & in_key
        tl.store(slot_ptrs, total_up, mask=in_slot)
        tl.store(slot_ptrs + KEY_WIDTH, total_down, mask=in_slot)
        tl.store(slot_ptrs + 2 * KEY_WIDTH, moment_up, mask=in_slot)
        tl.store(slot_ptrs + 3 * KEY_WIDTH, moment_down, mask=in_slot)
        tl.store(slot_ptrs + 4 * KEY_WIDTH, total, mask=in_slot)
        tl.store(slot_ptrs + 5 * KEY_WIDTH, pivot, mask=in_slot)

    is_whole = (row >= 0) & (slot < 0)
    inverse = 1.0 / tl.where(has_edges, one_column(total), 1.0)
    grad_key = (moment_up * total_down - moment_down * total_up) * inverse * inverse * (1.0 - slope)
    if att_ptr is not None:
        grad_key *= tl.where(has_edges, att, 0.0)
    tl.store(grad_key_ptr + row * KEY_WIDTH + key, grad_key, mask=is_whole & in_key)
    moment = one_column(tl.where(in_key, moment_up + moment_down, float("-inf")))
    softmax_ptrs = softmax_ptr + (row * TILE.heads + head) * 4
    tl.store(softmax_ptrs, largest, mask=is_whole)
    tl.store(softmax_ptrs + 1, inverse, mask=is_whole)
    tl.store(softmax_ptrs + 2, one_column(tl.where(in_key, pivot, float("-inf"))), mask=is_whole)
    tl.store(softmax_ptrs + 3, moment * inverse, mask=is_whole)


def pass_by_target(
    csr: Csr,
    inputs: Attention,
    gathered: Attention,
    stats: Tensor,
    grad_out: Tensor,
    grad_weights: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gradient of `key_dst`, and fp32 `[T, H, 4]` for the pass by source."""
    schedule = schedule_of(csr)
    grad_key = torch.empty_like(inputs.key_dst)
    softmax = stats.new_empty(csr.num_rows, inputs.x_src.size(1), 4)
    pieces = schedule.scratch(6, *grad_key.shape[1:])
    tile = attention_tile("attention_by_target", csr, inputs)
    args = score_arguments(csr, gathered, grad_weights is not None)
    args += (stats, grad_out, grad_weights, pieces, grad_key, softmax)
    launch_rows(_by_target_kernel, schedule, tile, attention_tile("merge", csr, inputs), *args)
    return grad_key, softmax
