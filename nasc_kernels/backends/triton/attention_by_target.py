"""Attention's backward by target: the gradient of `key_dst`, and D = sum of p dp.

With w = exp(score - largest), a program sums over each item's edges

    total = sum of w        moment = sum of w dp

and the same two again over the edges with z > 0 only. LeakyReLU has two slopes and the softmax's
gradient sums to zero, so with + for those edges and - for the others

    d key_dst = att (1 - slope) (moment+ total- - moment- total+) / total^2

which is exactly zero when all edges share a sign. For the pass by source it leaves the largest
score, 1 / total and D of each target and head, side by side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Attention
from nasc_kernels.backends.triton.blocks import (
    is_padding,
    load,
    load_items,
    next_edges,
    sum_edges,
    tile_columns,
)
from nasc_kernels.backends.triton.launch import launch_rows
from nasc_kernels.backends.triton.schedule import schedule_for
from nasc_kernels.backends.triton.score import (
    edge_scores,
    key_columns,
    score_arguments,
    weight_gradients,
)
from nasc_kernels.graph import Csr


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
    head_pieces_ptr: tl.tensor,
    key_pieces_ptr: tl.tensor,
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
    keys = key_columns(att_ptr, columns, TILE)
    key, in_key, key_width = keys
    has_edges = length > 0
    att = load(att_ptr + column, in_row) if att_ptr is not None else None
    largest = load(stats_ptr + (row * TILE.heads + head) * 2, has_edges & in_heads)
    if not MERGE:
        key_dst = load(key_dst_ptr + row * key_width + key, has_edges & in_key)
        grad_out = load(grad_out_ptr + row * TILE.width + column, has_edges & in_row)

    total = tl.full((1, TILE.items, TILE.block_heads, 1), 0.0, tl.float32)
    total_above = tl.full((1, TILE.items, TILE.block_heads, key.shape[3]), 0.0, tl.float32)
    moment, moment_above = total, total_above
    done = 0
    while done < longest:
        entry, live = next_edges(start, length, done, TILE)
        if MERGE:
            head_ptrs = head_pieces_ptr + entry * (2 * TILE.heads) + head
            key_ptrs = key_pieces_ptr + entry * (2 * key_width) + key
            w = load(head_ptrs, live & in_heads)
            w_dp = load(head_ptrs + TILE.heads, live & in_heads)
            w_above = load(key_ptrs, live & in_key)
            w_dp_above = load(key_ptrs + key_width, live & in_key)
        else:
            source = tl.load(col_ptr + entry, mask=live, other=0).to(tl.int64)
            ids = tl.load(ids_ptr + entry, mask=live, other=0) if ids_ptr is not None else None
            x = load(x_ptr + source * TILE.width + column, live & in_row)
            if att_ptr is not None:
                z = x + key_dst
            else:
                z = load(key_src_ptr + source * TILE.heads + head, live & in_heads) + key_dst
            z, score = edge_scores(z, ids, live, keys, att, edge_ptr, proj_ptr, slope, RANK, TILE)
            dropout = (seed_ptr, threshold, kept_scale)
            dp = weight_gradients(
                grad_out, x, ids, live, columns, grad_weights_ptr, *dropout, TILE
            )[0]
            w = tl.exp(score - largest)
            w_dp = w * dp
            w_above, w_dp_above = tl.where(z > 0, w, 0.0), tl.where(z > 0, w_dp, 0.0)
        total += sum_edges(w)
        moment += sum_edges(w_dp)
        total_above += sum_edges(w_above)
        moment_above += sum_edges(w_dp_above)
        done += TILE.edges
    if not MERGE:
        is_piece = slot >= 0
        head_slots = head_pieces_ptr + slot * (2 * TILE.heads) + head
        key_slots = key_pieces_ptr + slot * (2 * key_width) + key
        tl.store(head_slots, total, mask=is_piece & in_heads)
        tl.store(head_slots + TILE.heads, moment, mask=is_piece & in_heads)
        tl.store(key_slots, total_above, mask=is_piece & in_key)
        tl.store(key_slots + key_width, moment_above, mask=is_piece & in_key)

    is_whole = (row >= 0) & (slot < 0)
    inverse = 1.0 / tl.where(has_edges, total, 1.0)
    grad_key = moment_above * (total - total_above) - (moment - moment_above) * total_above
    grad_key *= (1.0 - slope) * inverse * inverse
    if att_ptr is not None:
        grad_key *= tl.where(has_edges, att, 0.0)
    tl.store(grad_key_ptr + row * key_width + key, grad_key, mask=is_whole & in_key)
    softmax_ptrs, mask = softmax_ptr + (row * TILE.heads + head) * 4, is_whole & in_heads
    tl.store(softmax_ptrs, largest, mask=mask)
    tl.store(softmax_ptrs + 1, inverse, mask=mask)
    tl.store(softmax_ptrs + 2, moment * inverse, mask=mask)


def pass_by_target(
    csr: Csr, inputs: Attention, stats: Tensor, grad_out: Tensor, grad_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradient of `key_dst`, and fp32 `[T, H, 4]` for the pass by source; one is a spacer."""
    x, schedule = inputs.x_src, schedule_for(csr)
    _, heads, channels = x.shape
    grad_key = torch.empty_like(inputs.key_dst)
    softmax = stats.new_empty((csr.num_rows, heads, 4))
    pieces = (schedule.scratch(2, heads), schedule.scratch(2, *grad_key.shape[1:]))
    args = score_arguments(csr, inputs, grad_weights is not None)
    args += (stats, grad_out, grad_weights, *pieces, grad_key, softmax)
    shape = (x.dtype, heads, channels, True)
    launch_rows(_by_target_kernel, "attention_by_target", schedule, shape, *args)
    return grad_key, softmax
