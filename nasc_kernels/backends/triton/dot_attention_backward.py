"""Backward of dot attention. For the edge j -> i with softmax weight p, and the gradient g:

    dp = keep g[i] . value[j]        D[i] = sum_j p dp        ds = p (dp - D[i]), which is d bias

A first pass by target reads the values, and leaves dp and D. An offset in the keys multiplies
whatever rounding leaves of the zero sum of ds, so D is a pivot and the mean of what that leaves.
A second reads the keys for `d query = sum_j scale ds key[j]`, and leaves each edge's two factors,
`scale ds` and `keep p`. With those the keys' and values' gradients are weighted sums by source.
A program owns a tile of work items and a block of whole heads.
"""

from collections.abc import Collection

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Messages
from nasc_kernels.backends.interface.dot_attention import DotAttention, DotAttentionGrads
from nasc_kernels.backends.triton.attention_by_target import follow_mean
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
from nasc_kernels.backends.triton.dot_attention import new_empty
from nasc_kernels.backends.triton.dot_attention_blocks import (
    add_rounded_side,
    add_side,
    dot_tile,
    gather_operand,
    gather_side,
    joined,
    load_side,
    side_dot,
    store_side,
    widths_of,
    zero_side,
)
from nasc_kernels.backends.triton.launch import launch_items, launch_rows, schedule_of
from nasc_kernels.backends.triton.messages import messages
from nasc_kernels.backends.triton.tiles import tile_for

_ENTRY = "dot_attention_backward"


@triton.jit
def _dot_centre_kernel(
    table_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    dp_ptr: tl.tensor,
    centres_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_sums_ptr: tl.tensor,
    value_ptr: tl.tensor,
    value_edge_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    VALUE: tl.constexpr,
    MERGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    start, length, row, slot, longest = load_items(table_ptr, tl.program_id(0), TILE)
    head, in_heads, _, _ = tile_columns(TILE)
    own = row * TILE.heads + head
    if not MERGE:
        largest = load(stats_ptr + 2 * own, length > 0)
        grad = load_side(grad_ptr, grad_sums_ptr, own, length > 0, VALUE, TILE)

    total = tl.full(head.shape, 0.0, tl.float32)
    pivot, moment = total, total
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        if MERGE:
            weights = gather(pieces_ptr + 3 * head, in_heads, entries, live, 3 * TILE.heads)
            pivots = gather(pieces_ptr + 3 * head + 1, in_heads, entries, live, 3 * TILE.heads)
            moments = gather(pieces_ptr + 3 * head + 2, in_heads, entries, live, 3 * TILE.heads)
        else:
            sources, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            values = gather_side(value_ptr, None, sources, head, live, VALUE, TILE)
            edges = gather_operand(value_edge_ptr, ids, head, live, VALUE, TILE)
            scores = gather(scores_ptr + head, in_heads, entries, live, TILE.heads)
            if keep_ptr is not None:
                keeps = gather(keep_ptr + head, in_heads, ids, live, TILE.heads)
        for e in tl.static_range(len(live)):
            if done + e < longest:
                if MERGE:
                    w, dp = weights[e], pivots[e]
                    moment += moments[e]
                else:
                    dp = side_dot(grad, joined(values[e], edges[e], value_edge_ptr, VALUE))
                    if keep_ptr is not None:
                        dp *= keeps[e]
                    tl.store(dp_ptr + entries[e] * TILE.heads + head, dp, live[e])
                    w = tl.where(live[e], tl.exp(scores[e] - largest), 0.0)
                    dp = tl.where(live[e], dp, 0.0)
                grown, pivot, step = follow_mean(total, pivot, w, dp)
                moment += tl.fma(step, total, w * (dp - pivot))
                total = grown
        done += TILE.edges
    if not MERGE and has_pieces(table_ptr, tl.program_id(0), TILE):
        piece_ptrs = pieces_ptr + 3 * (slot * TILE.heads + head)
        tl.store(piece_ptrs, total, slot >= 0)
        tl.store(piece_ptrs + 1, pivot, slot >= 0)
        tl.store(piece_ptrs + 2, moment, slot >= 0)

    is_whole = (row >= 0) & (slot < 0)
    tl.store(centres_ptr + 2 * own, pivot, is_whole)
    tl.store(centres_ptr + 2 * own + 1, moment / total, is_whole)


@triton.jit
def _dot_factors_kernel(
    table_ptr: tl.tensor,
    col_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    dp_ptr: tl.tensor,
    centres_ptr: tl.tensor,
    key_ptr: tl.tensor,
    key_edge_ptr: tl.tensor,
    scale: tl.tensor,
    pieces_ptr: tl.tensor,
    narrow_pieces_ptr: tl.tensor,
    grad_query_ptr: tl.tensor,
    grad_edge_query_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    of_key_ptr: tl.tensor,
    of_value_ptr: tl.tensor,
    KEY: tl.constexpr,
    MERGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    start, length, row, slot, longest = load_items(table_ptr, tl.program_id(0), TILE)
    head, in_heads, _, _ = tile_columns(TILE)
    own, has_edges = row * TILE.heads + head, length > 0
    if not MERGE:
        largest = load(stats_ptr + 2 * own, has_edges)
        inverse = 1.0 / load(stats_ptr + 2 * own + 1, has_edges)
        pivot = load(centres_ptr + 2 * own, has_edges)
        rest = load(centres_ptr + 2 * own + 1, has_edges)

    sums = zero_side(KEY, TILE)
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        if MERGE:
            keys = gather_side(pieces_ptr, narrow_pieces_ptr, entries, head, live, KEY, TILE)
        else:
            sources, ids = look_up(col_ptr, entries, live), look_up(ids_ptr, entries, live)
            keys = gather_side(key_ptr, None, sources, head, live, KEY, TILE)
            edges = gather_operand(key_edge_ptr, ids, head, live, KEY, TILE)
            scores = gather(scores_ptr + head, in_heads, entries, live, TILE.heads)
            dps = gather(dp_ptr + head, in_heads, entries, live, TILE.heads)
            if keep_ptr is not None:
                keeps = gather(keep_ptr + head, in_heads, ids, live, TILE.heads)
        for e in tl.static_range(len(live)):
            if done + e < longest:
                if MERGE:
                    sums = add_side(sums, 1.0, keys[e])
                else:
                    at = ids[e] * TILE.heads + head
                    p = tl.exp(scores[e] - largest) * inverse
                    ds = tl.where(live[e], p * (dps[e] - pivot - rest), 0.0)
                    if grad_bias_ptr is not None:
                        tl.store(grad_bias_ptr + at, ds, live[e])
                    if keep_ptr is not None:
                        p *= keeps[e]
                    ds *= scale
                    tl.store(of_key_ptr + at, ds, live[e])
                    tl.store(of_value_ptr + at, p, live[e])
                    key = joined(keys[e], edges[e], key_edge_ptr, KEY)
                    sums = add_rounded_side(sums, ds, key)
        done += TILE.edges
    if grad_query_ptr is not None:  # Else the keys' loads are dead code.
        if not MERGE and has_pieces(table_ptr, tl.program_id(0), TILE):
            piece = slot * TILE.heads + head
            store_side(pieces_ptr, narrow_pieces_ptr, piece, slot >= 0, sums, KEY, TILE)
        is_whole = (row >= 0) & (slot < 0)
        store_side(grad_query_ptr, grad_edge_query_ptr, own, is_whole, sums, KEY, TILE)


@triton.jit(do_not_specialize=["summed"])
def _dot_operand_kernel(
    table_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    own_ptr: tl.tensor,
    other_factors_ptr: tl.tensor,
    other_own_ptr: tl.tensor,
    summed: tl.tensor,
    SUMMED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """An edge operand's gradient: the edge's factors times its target's row, for one or two sides.

    A narrow operand has one head in the tile, and sums over `SUMMED` heads of the rows.
    """
    if is_padding(table_ptr, TILE):
        return
    start, length, row, _, longest = load_items(table_ptr, tl.program_id(0), TILE)
    head, in_heads, column, in_row = tile_columns(TILE)
    HEADS: tl.constexpr = SUMMED * TILE.heads
    own_columns, is_own = row * (SUMMED * TILE.width) + column, in_row & (length > 0)
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        ids = look_up(ids_ptr, entries, live)
        sums: tl.tuple = ()
        for _e in tl.static_range(len(live)):
            sums += (tl.full(column.shape, 0.0, tl.float32),)
        h = 0
        while h < summed:  # With a constant, every head's row would be kept in registers.
            at = own_columns + h * TILE.width
            factors = gather(factors_ptr + h + head, in_heads, ids, live, HEADS)
            sums = add_side(sums, load(own_ptr + at, is_own), factors)
            if other_own_ptr is not None:
                factors = gather(other_factors_ptr + h + head, in_heads, ids, live, HEADS)
                sums = add_side(sums, load(other_own_ptr + at, is_own), factors)
            h += 1
        for e in tl.static_range(len(live)):
            tl.store(out_ptr + ids[e] * TILE.width + column, sums[e], live[e] & in_row)
        done += TILE.edges


def dot_attention_backward(
    by_target: Csr,
    by_source: Csr,
    inputs: DotAttention,
    scores: Tensor,
    stats: Tensor,
    grad_out: Tensor,
    grad_sums: Tensor | None,
    needs: Collection[str],
) -> DotAttentionGrads:
    schedule, (key, value), heads = schedule_of(by_target), widths_of(inputs), scores.size(1)
    grads = inputs.empty_grads(set(needs) - {"key", "value"}, new_empty)
    dp, of_key, of_value = (torch.empty_like(scores) for _ in range(3))
    softmax = scores, stats, inputs.keep, dp, torch.empty_like(stats)
    launch_rows(
        _dot_centre_kernel,
        schedule,
        dot_tile(_ENTRY, inputs, value),
        tile_for("merge", torch.float32, heads, 1, True),
        *(by_target.col, by_target.ids, *softmax, grad_out, grad_sums),
        *(inputs.value, inputs.edge_of_value, schedule.scratch(heads, 3), value),
    )
    launch_rows(
        _dot_factors_kernel,
        schedule,
        dot_tile(_ENTRY, inputs, key),
        dot_tile("merge", inputs, key),
        *(by_target.col, by_target.ids, *softmax, inputs.key, inputs.key_edge, inputs.scale),
        schedule.scratch(heads, key.channels),
        schedule.scratch(heads, key.narrow) if key.narrow else None,
        *(grads.query, grads.edge_query, grads.bias, of_key, of_value, key),
    )
    through_key = of_key, inputs.edge_query if key.narrow else inputs.query
    through_value = of_value, grad_sums if value.narrow else grad_out
    if grads.key_edge is not None:
        other = through_value if inputs.is_shared else (None, None)
        _fill_operand(by_target, grads.key_edge, heads, *through_key, *other)
    if grads.value_edge is not None:
        _fill_operand(by_target, grads.value_edge, heads, *through_value, None, None)

    def by_sources(name: str, rows: Tensor, factors: Tensor, like: Tensor) -> Tensor | None:
        if name not in needs:
            return None
        return messages(by_source, Messages(rows, weight=factors), like.dtype)[0]

    return grads._replace(
        key=by_sources("key", inputs.query, of_key, inputs.key),
        value=by_sources("value", grad_out, of_value, inputs.value),
    )


def _fill_operand(csr: Csr, grad: Tensor, heads: int, *sides: Tensor | None) -> None:
    summed = heads if grad.dim() == 2 else 1
    tile = tile_for(_ENTRY, grad.dtype, heads // summed, grad.size(-1), False)
    tile = tile._replace(edges=max(tile.edges // 2, 1), has_options=True)  # The loop gets unrolled.
    launch_items(_dot_operand_kernel, schedule_of(csr), tile, csr.ids, grad, *sides, summed, summed)
