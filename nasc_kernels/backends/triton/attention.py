"""Edge attention: score, online softmax, dropout and the weighted sum in one pass.

A program owns a tile of work items and a block of whole heads. It keeps the largest score and the
sum of exponentials of each target and head. In the merge, a piece counts as one edge whose score is
the piece's largest.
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
from nasc_kernels.backends.triton.dropout import dropout_arguments, kept
from nasc_kernels.backends.triton.launch import launch_items, launch_rows
from nasc_kernels.backends.triton.schedule import schedule_for
from nasc_kernels.backends.triton.score import edge_scores, key_columns, score_arguments
from nasc_kernels.backends.triton.tiles import tile_for
from nasc_kernels.graph import Csr

# Finite, so that a score of -inf has the weight 0 and not NaN.
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit(do_not_specialize=["threshold"])
def _attention_kernel(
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
    bias_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    piece_stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    MERGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    start, length, row, slot, longest = load_items(table_ptr, tl.program_id(0), TILE)
    columns = tile_columns(TILE)
    head, in_heads, column, in_row = columns
    if not MERGE:
        keys = key_columns(att_ptr, columns, TILE)
        key, in_key, key_width = keys
        key_dst = load(key_dst_ptr + row * key_width + key, (length > 0) & in_key)
        att = load(att_ptr + column, in_row) if att_ptr is not None else None

    largest = tl.full((1, TILE.items, TILE.block_heads, 1), _LOWEST, tl.float32)
    total = tl.full(largest.shape, 0.0, tl.float32)
    out = tl.full((1, TILE.items, TILE.block_heads, TILE.block_channels), 0.0, tl.float32)
    done = 0
    while done < longest:
        entry, live = next_edges(start, length, done, TILE)
        if MERGE:
            x = load(pieces_ptr + entry * TILE.width + column, live & in_row)
            pair_ptrs = piece_stats_ptr + (entry * TILE.heads + head) * 2
            score = tl.where(live, load(pair_ptrs, live & in_heads), float("-inf"))
        else:
            source = tl.load(col_ptr + entry, mask=live, other=0).to(tl.int64)
            ids = tl.load(ids_ptr + entry, mask=live, other=0) if ids_ptr is not None else None
            x = load(x_ptr + source * TILE.width + column, live & in_row)
            if att_ptr is not None:
                z = x + key_dst
            else:
                z = load(key_src_ptr + source * TILE.heads + head, live & in_heads) + key_dst
            z, score = edge_scores(z, ids, live, keys, att, edge_ptr, proj_ptr, slope, RANK, TILE)
            if scores_ptr is not None:
                tl.store(scores_ptr + ids * TILE.heads + head, score, mask=live & in_heads)
        raised = tl.maximum(largest, tl.max(score, 0, keep_dims=True))
        weight, rescale = tl.exp(score - raised), tl.exp(largest - raised)
        if MERGE:
            total = total * rescale + sum_edges(weight * load(pair_ptrs + 1, live & in_heads))
        else:
            total = total * rescale + sum_edges(weight)
            if seed_ptr is not None:
                weight *= tl.where(kept(seed_ptr, threshold, ids, head), kept_scale, 0.0)
        out = out * rescale + sum_edges(weight * x)
        largest = raised
        done += TILE.edges
    if not MERGE:
        tl.store(pieces_ptr + slot * TILE.width + column, out, mask=(slot >= 0) & in_row)
        _store_pair(piece_stats_ptr, slot, slot >= 0, columns, largest, total, TILE)

    is_whole = (row >= 0) & (slot < 0)
    _store_pair(stats_ptr, row, is_whole, columns, largest, total, TILE)
    offsets, mask = row * TILE.width + column, is_whole & in_row
    out *= 1.0 / tl.where(length > 0, total, 1.0)
    if bias_ptr is not None:
        out += load(bias_ptr + column, in_row)
    if addend_ptr is not None:
        out += load(addend_ptr + offsets, mask)
    tl.store(out_ptr + offsets, out, mask=mask)


@triton.jit
def _store_pair(
    pairs_ptr: tl.tensor,
    row: tl.tensor,
    in_rows: tl.tensor,
    columns: tuple,
    first: tl.tensor,
    second: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    head, in_heads, _, _ = columns
    pair_ptrs = pairs_ptr + (row * TILE.heads + head) * 2
    tl.store(pair_ptrs, first, mask=in_rows & in_heads)
    tl.store(pair_ptrs + 1, second, mask=in_rows & in_heads)


@triton.jit(do_not_specialize=["threshold"])
def _weights_kernel(
    table_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    start, length, row, _, longest = load_items(table_ptr, tl.program_id(0), TILE)
    head, in_heads, _, _ = tile_columns(TILE)
    pair_ptrs, has_edges = stats_ptr + (row * TILE.heads + head) * 2, (length > 0) & in_heads
    largest, total = load(pair_ptrs, has_edges), tl.load(pair_ptrs + 1, mask=has_edges, other=1.0)
    done = 0
    while done < longest:
        entry, live = next_edges(start, length, done, TILE)
        ids = tl.load(ids_ptr + entry, mask=live, other=0)
        offsets, mask = ids * TILE.heads + head, live & in_heads
        score = tl.load(scores_ptr + offsets, mask=mask, other=float("-inf"))
        weight = tl.exp(score - largest) / total
        if seed_ptr is not None:
            weight *= tl.where(kept(seed_ptr, threshold, ids, head), kept_scale, 0.0)
        tl.store(weights_ptr + offsets, weight, mask=mask)
        done += TILE.edges


def attention(
    csr: Csr,
    inputs: Attention,
    bias: Tensor | None,
    addend: Tensor | None,
    out_dtype: torch.dtype,
    with_weights: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    x, schedule = inputs.x_src, schedule_for(csr)
    _, heads, channels = x.shape
    out = x.new_empty((csr.num_rows, heads, channels), dtype=out_dtype)
    stats = x.new_empty((csr.num_rows, heads, 2), dtype=torch.float32)
    scores = stats.new_empty((csr.num_ids, heads)) if with_weights else None
    pieces = (schedule.scratch(heads, channels), schedule.scratch(heads, 2))
    args = (*score_arguments(csr, inputs, with_weights), bias, addend, *pieces, out, stats, scores)
    launch_rows(_attention_kernel, "attention", schedule, (x.dtype, heads, channels, True), *args)
    if scores is None:
        return out, stats, None
    weights = torch.zeros_like(scores)
    tile = tile_for("attention", torch.float32, heads, 1, True)
    args = (csr.ids, stats, scores, weights, *dropout_arguments(inputs.dropout))
    launch_items(_weights_kernel, schedule, tile, *args)
    return out, stats, weights
