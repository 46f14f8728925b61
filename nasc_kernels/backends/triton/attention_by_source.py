"""Attention's backward by source: every gradient but that of `key_dst`.

    ds = p (dp - D)        dz = ds leaky'(z)        d x_src = sum of m p g + att dz
    d att = sum of dz z    d e = att dz             d edge_proj = sum of edge_attr (att dz)

GAT has no `att`, and its dz goes to `key_src`. A program owns every so-many-th tile of work items
and a block of whole heads, and leaves partial sums for `att` and `edge_proj`.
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
    load,
    load_items,
    load_row,
    look_up,
    next_edges,
    tile_columns,
    tile_items,
)
from nasc_kernels.backends.triton.launch import launch, schedule_of, summing_programs
from nasc_kernels.backends.triton.propagate import sum_pieces
from nasc_kernels.backends.triton.score import (
    attention_tile,
    edge_score,
    key_columns,
    one_column,
    score_arguments,
    weight_gradient,
)
from nasc_kernels.backends.triton.tiles import ceil_div


@triton.jit
def _project_back(
    dz: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
    columns: tl.tuple,
    edge_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    grad_edge_ptr: tl.tensor,
    grad_proj: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Store these heads' share of an edge's gradient, and add the edge's term to `grad_proj`."""
    RANK: tl.constexpr = len(grad_proj)
    head, _, column, in_row = columns
    dz = tl.where(in_row, dz, 0.0)
    share_ptrs = grad_edge_ptr + (edge * TILE.blocks + tl.program_id(1)) * RANK
    is_first = head % TILE.block_heads == 0
    updated: tl.tuple = ()
    for k in tl.static_range(RANK):
        updated += (grad_proj[k] + dz * load(edge_ptr + edge * RANK + k, live),)
        by_head = tl.sum(dz * load(proj_ptr + k * TILE.width + column, in_row), 1)
        by_head = tl.reshape(by_head, (TILE.items, TILE.block_heads))
        share = tl.broadcast_to(tl.sum(by_head, 1, keep_dims=True), by_head.shape)
        tl.store(share_ptrs + k, tl.reshape(share, head.shape), mask=live & is_first)
    return updated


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
    TILE: tl.constexpr,
) -> None:
    columns = tile_columns(TILE)
    head, in_heads, column, in_row = columns
    KEY_WIDTH: tl.constexpr = TILE.heads if att_ptr is None else TILE.width
    keys = key_columns(att_ptr, columns)
    key, in_key = keys
    att = load(att_ptr + column, in_row) if att_ptr is not None else None
    zeros = tl.full(column.shape, 0.0, tl.float32)
    grad_att, grad_proj = zeros, (zeros,) * RANK

    index = tl.program_id(0).to(tl.int64)
    while index < num_tiles:
        start, length, row, slot, longest = load_items(table_ptr, index, TILE)
        x = load_row(x_ptr, row, length > 0, TILE)
        key_src = load(key_src_ptr + row * TILE.heads + head, length > 0) if att is None else x
        grad_x, grad_key = zeros, tl.full(head.shape, 0.0, tl.float32)
        done = 0
        while done < longest:
            entries, live = next_edges(start, length, done, TILE)
            targets, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            if att is None:
                key_dst = gather(key_dst_ptr + key, in_key, targets, live, KEY_WIDTH)
            else:
                key_dst = gather_rows(key_dst_ptr, targets, live, TILE)
            grad_out = gather_rows(grad_out_ptr, targets, live, TILE)
            largest = gather(softmax_ptr + 4 * head, in_heads, targets, live, 4 * TILE.heads)
            inverse = gather(softmax_ptr + 4 * head + 1, in_heads, targets, live, 4 * TILE.heads)
            pivot = gather(softmax_ptr + 4 * head + 2, in_heads, targets, live, 4 * TILE.heads)
            mean_dp = gather(softmax_ptr + 4 * head + 3, in_heads, targets, live, 4 * TILE.heads)
            for e in tl.static_range(len(live)):
                if done + e < longest:
                    z = key_src + key_dst[e]
                    z, score = edge_score(
                        z, ids[e], live[e], keys, att, edge_ptr, proj_ptr, slope, RANK, TILE
                    )
                    dp, m = weight_gradient(
                        grad_out[e], x, ids[e], head, live[e], grad_weights_ptr,
                        seed_ptr, threshold, kept_scale, TILE,
                    )  # fmt: skip
                    p = tl.exp(score - largest[e]) * inverse[e]
                    ds = p * ((one_column(dp) if att is None else dp) - pivot[e] - mean_dp[e])
                    dz = tl.where(z > 0, ds, ds * slope)
                    grad_x += m * p * grad_out[e]
                    if att is None:
                        grad_key += dz
                    else:
                        grad_att += dz * z
                        dz *= att
                        grad_x += dz
                    if proj_ptr is not None:
                        grad_proj = _project_back(
                            dz, ids[e], live[e], columns, edge_ptr, proj_ptr, grad_edge_ptr,
                            grad_proj, TILE,
                        )  # fmt: skip
                    elif edge_ptr is not None:
                        tl.store(grad_edge_ptr + ids[e] * KEY_WIDTH + key, dz, live[e] & in_key)
            done += TILE.edges

        if has_pieces(table_ptr, index, TILE):
            tl.store(x_pieces_ptr + slot * TILE.width + column, grad_x, mask=(slot >= 0) & in_row)
        is_whole = (row >= 0) & (slot < 0)
        tl.store(grad_x_ptr + row * TILE.width + column, grad_x, mask=is_whole & in_row)
        if att is None:
            tl.store(key_pieces_ptr + slot * TILE.heads + head, grad_key, mask=slot >= 0)
            tl.store(grad_key_ptr + row * TILE.heads + head, grad_key, mask=is_whole)
        index += tl.num_programs(0)

    if att is not None:
        position = tile_items(tl.program_id(0), TILE)
        sum_ptrs = sums_ptr + position * ((1 + RANK) * TILE.width) + column
        tl.store(sum_ptrs, grad_att, mask=in_row)
        for k in tl.static_range(RANK):
            tl.store(sum_ptrs + (1 + k) * TILE.width, grad_proj[k], mask=in_row)


def pass_by_source(
    csr: Csr,
    inputs: Attention,
    gathered: Attention,
    softmax: Tensor,
    grad_out: Tensor,
    grad_weights: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `x_src`, `key_src`, `att`, `edge_attr` and `edge_proj`."""
    x, schedule = inputs.x_src, schedule_of(csr)
    _, heads, channels = x.shape
    rank = 0 if inputs.edge_proj is None else inputs.edge_proj.size(0)
    tile = attention_tile("attention_by_source", csr, inputs)
    programs = num_tiles = ceil_div(schedule.max_items, tile.items)
    grad_x, x_pieces = torch.empty_like(x), schedule.scratch(tile.width)
    grad_key = key_pieces = grad_edge = sums = grad_att = grad_proj = None
    if inputs.key_src is not None:
        grad_key, key_pieces = torch.empty_like(inputs.key_src), schedule.scratch(heads)
    else:
        programs = summing_programs(num_tiles, tile, tile.items * (1 + rank) * tile.width)
        sums = softmax.new_empty(programs * tile.items, 1 + rank, tile.width)
    if inputs.edge_proj is not None:  # Each block of heads has its own share.
        grad_edge = softmax.new_zeros((csr.num_ids, tile.blocks, rank))
    elif inputs.edge_attr is not None:
        grad_edge = torch.zeros_like(inputs.edge_attr)

    args = score_arguments(csr, gathered, grad_weights is not None)
    args += (softmax, grad_out, grad_weights, x_pieces, key_pieces)
    args += (grad_x, grad_key, grad_edge, sums, num_tiles)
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
