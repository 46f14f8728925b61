"""Edge attention: score, online softmax, dropout and the weighted sum in one pass.

A program owns a tile of work items and a block of whole heads. It keeps the largest score and the
sum of exponentials of each target and head. In the merge, a piece counts as one edge whose score is
the piece's largest.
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
    look_up,
    next_edges,
    tile_columns,
)
from nasc_kernels.backends.triton.dropout import dropout_arguments, kept
from nasc_kernels.backends.triton.launch import launch_items, launch_rows, schedule_of
from nasc_kernels.backends.triton.score import (
    attention_tile,
    edge_score,
    key_columns,
    load_key,
    one_column,
    padded_inputs,
    score_arguments,
)
from nasc_kernels.backends.triton.tiles import tile_for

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
        keys = key_columns(att_ptr, columns)
        key_dst = load_key(key_dst_ptr, att_ptr, row, length > 0, head, TILE)
        att = load(att_ptr + column, in_row) if att_ptr is not None else None

    largest = tl.full(head.shape, _LOWEST, tl.float32)
    out = tl.full(column.shape, 0.0, tl.float32)
    total = tl.full(head.shape, 0.0, tl.float32) if MERGE or att_ptr is None else out
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        if MERGE:
            x = gather(pieces_ptr + column, in_row, entries, live, TILE.width)
            tops = gather(piece_stats_ptr + 2 * head, in_heads, entries, live, 2 * TILE.heads)
            counts = gather(piece_stats_ptr + 2 * head + 1, in_heads, entries, live, 2 * TILE.heads)
        else:
            sources, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            x = gather_rows(x_ptr, sources, live, TILE)
            key_src = x
            if att_ptr is None:
                key_src = gather(key_src_ptr + head, in_heads, sources, live, TILE.heads)
        scores: tl.tuple = ()
        raised = largest
        for e in tl.static_range(len(live)):
            score = tl.full(total.shape, float("-inf"), tl.float32)
            if MERGE:
                score = tl.where(live[e], tops[e], score)
            elif done + e < longest:
                z = key_src[e] + key_dst
                z, score = edge_score(
                    z, ids[e], live[e], keys, att, edge_ptr, proj_ptr, slope, RANK, TILE
                )
                if scores_ptr is not None:
                    tl.store(scores_ptr + ids[e] * TILE.heads + head, one_column(score), live[e])
            scores += (score,)
            raised = tl.maximum(raised, score)
        raised = one_column(raised)
        rescale = tl.exp(largest - raised)
        out *= rescale
        step_total = tl.full(total.shape, 0.0, tl.float32)
        for e in tl.static_range(len(live)):
            if done + e < longest:
                weight = tl.exp(scores[e] - raised)
                step_total += weight * counts[e] if MERGE else weight
                if seed_ptr is not None and not MERGE:
                    weight *= tl.where(kept(seed_ptr, threshold, ids[e], head), kept_scale, 0.0)
                out += weight * x[e]
        largest, total = raised, total * rescale + step_total
        done += TILE.edges
    total = one_column(total)
    if not MERGE and has_pieces(table_ptr, tl.program_id(0), TILE):
        tl.store(pieces_ptr + slot * TILE.width + column, out, mask=(slot >= 0) & in_row)
        tl.store(piece_stats_ptr + (slot * TILE.heads + head) * 2, largest, mask=slot >= 0)
        tl.store(piece_stats_ptr + (slot * TILE.heads + head) * 2 + 1, total, mask=slot >= 0)

    is_whole = (row >= 0) & (slot < 0)
    tl.store(stats_ptr + (row * TILE.heads + head) * 2, largest, mask=is_whole)
    tl.store(stats_ptr + (row * TILE.heads + head) * 2 + 1, total, mask=is_whole)
    offsets, mask = row * TILE.width + column, is_whole & in_row
    out *= 1.0 / tl.where(length > 0, total, 1.0)
    if bias_ptr is not None:
        out += load(bias_ptr + column, in_row)
    if addend_ptr is not None:
        out += load(addend_ptr + offsets, mask)
    tl.store(out_ptr + offsets, out, mask=mask)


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
    pair_ptrs = stats_ptr + (row * TILE.heads + head) * 2
    largest, total = load(pair_ptrs, length > 0), tl.load(pair_ptrs + 1, length > 0, 1.0)
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        ids = look_up(ids_ptr, entries, live)
        scores = gather(scores_ptr + head, in_heads, ids, live, TILE.heads)
        for e in tl.static_range(len(live)):
            weight = tl.exp(scores[e] - largest) / total
            if seed_ptr is not None:
                weight *= tl.where(kept(seed_ptr, threshold, ids[e], head), kept_scale, 0.0)
            tl.store(weights_ptr + ids[e] * TILE.heads + head, weight, live[e])
        done += TILE.edges


def attention(
    csr: Csr,
    inputs: Attention,
    bias: Tensor | None,
    addend: Tensor | None,
    out_dtype: torch.dtype,
    with_weights: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    x, schedule = inputs.x_src, schedule_of(csr)
    _, heads, channels = x.shape
    out = x.new_empty(csr.num_rows, heads, channels, dtype=out_dtype)
    stats = x.new_empty(csr.num_rows, heads, 2, dtype=torch.float32)
    scores = stats.new_empty(csr.num_ids, heads) if with_weights else None
    pieces = (schedule.scratch(heads, channels), schedule.scratch(heads, 2))
    gathered, tile = padded_inputs(csr, inputs)
    args = (
        *score_arguments(csr, gathered, with_weights),
        bias,
        addend,
        *pieces,
        out,
        stats,
        scores,
    )
    launch_rows(_attention_kernel, schedule, tile, attention_tile("merge", csr, inputs), *args)
    if scores is None:
        return out, stats, None
    weights = torch.zeros_like(scores)
    tile = tile_for("attention", x.dtype, heads, 1, True)
    args = (csr.ids, stats, scores, weights, *dropout_arguments(inputs.dropout))
    launch_items(_weights_kernel, schedule, tile, *args)
    return out, stats, weights
