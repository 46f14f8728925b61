"""Dot attention: score, online softmax and the weighted sum in one pass.

A program owns a tile of work items and a block of whole heads. It keeps each edge's score, and the
largest score and the sum of exponentials of each target and head. In the merge, a piece counts as
one edge whose score is the piece's largest.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr
from nasc_kernels.backends.interface.dot_attention import Attended, DotAttention
from nasc_kernels.backends.triton.blocks import (
    gather,
    has_pieces,
    is_padding,
    load_items,
    look_up,
    next_edges,
    tile_columns,
)
from nasc_kernels.backends.triton.dot_attention_blocks import (
    add_side,
    dot_tile,
    gather_operand,
    gather_side,
    joined,
    load_side,
    scale_side,
    side_dot,
    store_side,
    widths_of,
    zero_side,
)
from nasc_kernels.backends.triton.launch import launch_rows, schedule_of

# Finite, so that a score of -inf has the weight 0 and not NaN.
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _dot_softmax_kernel(
    table_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    query_ptr: tl.tensor,
    edge_query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    key_edge_ptr: tl.tensor,
    value_ptr: tl.tensor,
    value_edge_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    scale: tl.tensor,
    pieces_ptr: tl.tensor,
    narrow_pieces_ptr: tl.tensor,
    piece_stats_ptr: tl.tensor,
    out_ptr: tl.tensor,
    edge_sums_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    IS_SHARED: tl.constexpr,
    MERGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    start, length, row, slot, longest = load_items(table_ptr, tl.program_id(0), TILE)
    head, in_heads, _, _ = tile_columns(TILE)
    own = row * TILE.heads + head
    if not MERGE:
        query = load_side(query_ptr, edge_query_ptr, own, length > 0, KEY, TILE)

    largest = tl.full(head.shape, _LOWEST, tl.float32)
    total = tl.full(head.shape, 0.0, tl.float32)
    sums = zero_side(VALUE, TILE)
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        if MERGE:
            values = gather_side(pieces_ptr, narrow_pieces_ptr, entries, head, live, VALUE, TILE)
            tops = gather(piece_stats_ptr + 2 * head, in_heads, entries, live, 2 * TILE.heads)
            counts = gather(piece_stats_ptr + 2 * head + 1, in_heads, entries, live, 2 * TILE.heads)
        else:
            sources, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            keys = gather_side(key_ptr, None, sources, head, live, KEY, TILE)
            values = gather_side(value_ptr, None, sources, head, live, VALUE, TILE)
            key_edges = gather_operand(key_edge_ptr, ids, head, live, KEY, TILE)
            value_edges = key_edges
            if not IS_SHARED:
                value_edges = gather_operand(value_edge_ptr, ids, head, live, VALUE, TILE)
            if bias_ptr is not None:
                biases = gather(bias_ptr + head, in_heads, ids, live, TILE.heads)
            if keep_ptr is not None:
                keeps = gather(keep_ptr + head, in_heads, ids, live, TILE.heads)
        scores: tl.tuple = ()
        raised = largest
        for e in tl.static_range(len(live)):
            score = tl.full(head.shape, float("-inf"), tl.float32)
            if MERGE:
                score = tl.where(live[e], tops[e], score)
            elif done + e < longest:
                product = scale * side_dot(query, joined(keys[e], key_edges[e], key_edge_ptr, KEY))
                if bias_ptr is not None:
                    product += biases[e]
                score = tl.where(live[e], product, score)
                if scores_ptr is not None:
                    tl.store(scores_ptr + entries[e] * TILE.heads + head, score, live[e])
            scores += (score,)
            raised = tl.maximum(raised, score)
        rescale = tl.exp(largest - raised)
        sums = scale_side(sums, rescale)
        step_total = tl.full(head.shape, 0.0, tl.float32)
        for e in tl.static_range(len(live)):
            if done + e < longest:
                weight = tl.exp(scores[e] - raised)
                if MERGE:
                    step_total += weight * counts[e]
                    sums = add_side(sums, weight, values[e])
                else:
                    step_total += weight
                    if keep_ptr is not None:
                        weight *= keeps[e]
                    value = joined(values[e], value_edges[e], value_edge_ptr, VALUE)
                    sums = add_side(sums, weight, value)
        largest, total = raised, tl.fma(total, rescale, step_total)
        done += TILE.edges
    if not MERGE and has_pieces(table_ptr, tl.program_id(0), TILE):
        piece = slot * TILE.heads + head
        store_side(pieces_ptr, narrow_pieces_ptr, piece, slot >= 0, sums, VALUE, TILE)
        tl.store(piece_stats_ptr + 2 * piece, largest, slot >= 0)
        tl.store(piece_stats_ptr + 2 * piece + 1, total, slot >= 0)

    is_whole = (row >= 0) & (slot < 0)
    tl.store(stats_ptr + 2 * own, largest, is_whole)
    tl.store(stats_ptr + 2 * own + 1, total, is_whole)
    means = scale_side(sums, 1.0 / tl.where(length > 0, total, 1.0))
    store_side(out_ptr, edge_sums_ptr, own, is_whole, means, VALUE, TILE)


def new_empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def dot_attention(
    csr: Csr, inputs: DotAttention, out_dtype: torch.dtype, with_scores: bool
) -> Attended:
    schedule, (key, value), heads = schedule_of(csr), widths_of(inputs), inputs.query.size(1)
    results = inputs.empty_results(csr, out_dtype, with_scores, new_empty)
    launch_rows(
        _dot_softmax_kernel,
        schedule,
        dot_tile("dot_attention", inputs, key, value),
        dot_tile("merge", inputs, value),
        *(csr.col, csr.ids if inputs.reads_by_edge else None, inputs.query, inputs.edge_query),
        *(inputs.key, inputs.key_edge, inputs.value, inputs.edge_of_value),
        *(inputs.bias, inputs.keep, inputs.scale),
        schedule.scratch(heads, value.channels),
        schedule.scratch(heads, value.narrow) if value.narrow else None,
        schedule.scratch(heads, 2),
        *results,
        *(key, value, inputs.is_shared),
    )
    return results
