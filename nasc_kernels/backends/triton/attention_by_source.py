"""Attention's backward by source: every gradient but that of `key_dst`.

    ds = p (dp - D)        dz = ds leaky'(z)        d x_src = sum of m p g + att dz
    d att = sum of dz z    d e = att dz             d edge_proj = sum of edge_attr (att dz)

GAT has no `att`, and its dz goes to `key_src`. A program owns every so-many-th tile of work items
and a block of whole heads, and leaves one partial sum for `att` and `edge_proj`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Attention
from nasc_kernels.backends.triton.blocks import (
    load,
    load_items,
    next_edges,
    sum_edges,
    tile_columns,
)
from nasc_kernels.backends.triton.launch import launch, summing_programs
from nasc_kernels.backends.triton.propagate import sum_pieces
from nasc_kernels.backends.triton.schedule import schedule_for
from nasc_kernels.backends.triton.score import (
    edge_scores,
    key_columns,
    score_arguments,
    weight_gradients,
)
from nasc_kernels.backends.triton.tiles import ceil_div, power_of_two, tile_for
from nasc_kernels.graph import Csr


@triton.jit(do_not_specialize=["threshold", "num_tiles"])
def _by_source_kernel(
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
    softmax_ptr: tl.tensor,
    grad_out_ptr: tl.tensor,
    grad_weights_ptr: tl.tensor,
    x_pieces_ptr: tl.tensor,
    key_pieces_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_key_ptr: tl.tensor,
    grad_edge_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    num_tiles: tl.tensor,
    BLOCK_RANK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    columns = tile_columns(TILE)
    head, in_heads, column, in_row = columns
    keys = key_columns(att_ptr, columns, TILE)
    key, in_key, key_width = keys
    att = load(att_ptr + column, in_row) if att_ptr is not None else None
    zeros = tl.full((1, TILE.items, TILE.block_heads, TILE.block_channels), 0.0, tl.float32)
    rank = tl.arange(0, BLOCK_RANK)[:, None, None, None]
    grad_att, grad_proj = zeros, tl.broadcast(zeros, rank)[0]

    index = tl.program_id(0).to(tl.int64)
    while index < num_tiles:
        start, length, row, slot, longest = load_items(table_ptr, index, TILE)
        x = load(x_ptr + row * TILE.width + column, (length > 0) & in_row)
        if att_ptr is not None:
            key_src = x
        else:
            key_src = load(key_src_ptr + row * TILE.heads + head, (length > 0) & in_heads)
        grad_x = zeros
        grad_key = tl.full((1, TILE.items, TILE.block_heads, 1), 0.0, tl.float32)
        done = 0
        while done < longest:
            entry, live = next_edges(start, length, done, TILE)
            target = tl.load(col_ptr + entry, mask=live, other=0).to(tl.int64)
            ids = tl.load(ids_ptr + entry, mask=live, other=0) if ids_ptr is not None else None
            z = key_src + load(key_dst_ptr + target * key_width + key, live & in_key)
            grad_out = load(grad_out_ptr + target * TILE.width + column, live & in_row)
            softmax_ptrs, mask = softmax_ptr + (target * TILE.heads + head) * 4, live & in_heads
            largest, inverse = load(softmax_ptrs, mask), load(softmax_ptrs + 1, mask)
            mean_dp = load(softmax_ptrs + 2, mask)

            z, score = edge_scores(z, ids, live, keys, att, edge_ptr, proj_ptr, slope, RANK, TILE)
            dropout = (seed_ptr, threshold, kept_scale)
            dp, m = weight_gradients(
                grad_out, x, ids, live, columns, grad_weights_ptr, *dropout, TILE
            )
            p = tl.exp(score - largest) * inverse
            ds = p * (dp - mean_dp)
            dz = tl.where(z > 0, ds, ds * slope)
            to_x = m * p * grad_out
            if att_ptr is not None:
                grad_att += sum_edges(dz * z)
                dz *= att
                to_x += dz
            else:
                grad_key += sum_edges(dz)
            grad_x += sum_edges(to_x)

            if proj_ptr is not None:
                dz = tl.where(in_row, dz, 0.0)
                share_ptrs = grad_edge_ptr + (ids * TILE.blocks + tl.program_id(1)) * RANK
                for k in tl.static_range(RANK):
                    term = sum_edges(dz * load(edge_ptr + ids * RANK + k, live))
                    grad_proj = tl.where(rank == k, grad_proj + term, grad_proj)
                    share = dz * load(proj_ptr + k * TILE.width + column, in_row)
                    share = tl.sum(tl.sum(share, 3, keep_dims=True), 2, keep_dims=True)
                    tl.store(share_ptrs + k, share, mask=live)
            elif edge_ptr is not None:
                tl.store(grad_edge_ptr + ids * key_width + key, dz, mask=live & in_key)
            done += TILE.edges

        is_piece, is_whole = slot >= 0, (row >= 0) & (slot < 0)
        tl.store(x_pieces_ptr + slot * TILE.width + column, grad_x, mask=is_piece & in_row)
        tl.store(grad_x_ptr + row * TILE.width + column, grad_x, mask=is_whole & in_row)
        if att_ptr is None:
            tl.store(key_pieces_ptr + slot * TILE.heads + head, grad_key, mask=is_piece & in_heads)
            tl.store(grad_key_ptr + row * TILE.heads + head, grad_key, mask=is_whole & in_heads)
        index += tl.num_programs(0)

    if att_ptr is not None:
        sum_ptrs = sums_ptr + tl.program_id(0).to(tl.int64) * ((1 + RANK) * TILE.width) + column
        tl.store(sum_ptrs, tl.sum(grad_att, 1, keep_dims=True), mask=in_row)
        if proj_ptr is not None:
            proj_ptrs = sum_ptrs + (1 + rank) * TILE.width
            tl.store(proj_ptrs, tl.sum(grad_proj, 1, keep_dims=True), mask=(rank < RANK) & in_row)


def pass_by_source(
    csr: Csr, inputs: Attention, softmax: Tensor, grad_out: Tensor, grad_weights: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `x_src`, `key_src`, `att`, `edge_attr` and `edge_proj`."""
    x, schedule = inputs.x_src, schedule_for(csr)
    _, heads, channels = x.shape
    rank = 0 if inputs.edge_proj is None else inputs.edge_proj.size(0)
    tile = tile_for("attention_by_source", x.dtype, heads, channels, True)
    programs = num_tiles = ceil_div(schedule.max_items, tile.items)
    grad_x, x_pieces = torch.empty_like(x), schedule.scratch(tile.width)
    grad_key = key_pieces = grad_edge = sums = grad_att = grad_proj = None
    if inputs.key_src is not None:
        grad_key, key_pieces = torch.empty_like(inputs.key_src), schedule.scratch(heads)
    else:
        programs = summing_programs(num_tiles, (1 + rank) * tile.width)
        sums = softmax.new_empty((programs, 1 + rank, tile.width))
    if inputs.edge_proj is not None:  # Each block of heads has its own share.
        grad_edge = softmax.new_zeros((csr.num_ids, tile.blocks, rank))
    elif inputs.edge_attr is not None:
        grad_edge = torch.zeros_like(inputs.edge_attr)

    args = score_arguments(csr, inputs, grad_weights is not None)
    args += (softmax, grad_out, grad_weights, x_pieces, key_pieces)
    args += (grad_x, grad_key, grad_edge, sums, num_tiles, power_of_two(max(rank, 1)))
    launch(_by_source_kernel, programs, tile, schedule.items, *args)
    sum_pieces(schedule, x_pieces, grad_x)
    if key_pieces is not None and grad_key is not None:
        sum_pieces(schedule, key_pieces, grad_key)
    if sums is not None:
        sums = sums.sum(0)
        grad_att = sums[0].view(heads, channels)
        if inputs.edge_proj is not None and grad_edge is not None:
            grad_att, grad_proj = grad_att.clone(), sums[1:].clone()  # Results may not alias.
            grad_edge = grad_edge.sum(1) if tile.blocks > 1 else grad_edge.squeeze(1)
    return grad_x, grad_key, grad_att, grad_edge, grad_proj
