"""The attention score and its softmax weight's gradient, to the same bits in every pass.

One unit in the last place of a score near 1e4 moves its weight by 0.1%, so the passes must agree
exactly. The compiler is free to order a `tl.sum` by each kernel's own layout and to fuse a product
into whichever sum it likes. The functions here leave it neither choice.
"""

from typing import Any

import triton
import triton.language as tl

from nasc_kernels.backends.interface import Attention
from nasc_kernels.backends.triton.blocks import load
from nasc_kernels.backends.triton.dropout import dropout_arguments, kept
from nasc_kernels.graph import Csr


def score_arguments(csr: Csr, inputs: Attention, by_id: bool) -> tuple[Any, ...]:
    """The arguments from `col_ptr` to `RANK` that every pass starts with.

    `by_id` says that the pass itself reads or writes something by edge id.
    """
    by_id = by_id or inputs.dropout is not None or inputs.edge_attr is not None
    return (
        csr.col,
        csr.ids if by_id else None,
        inputs.x_src,
        inputs.key_src,
        inputs.key_dst,
        inputs.att,
        inputs.edge_attr,
        inputs.edge_proj,
        float(inputs.slope),
        *dropout_arguments(inputs.dropout),
        0 if inputs.edge_proj is None else inputs.edge_proj.size(0),
    )


@triton.jit
def _rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a b`, rounded now: a fused multiply-add cannot be fused again."""
    return tl.fma(a, b, 0.0)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The dot product of each head, as a fixed tree of sums of two.

    The tree first folds halves down to what one warp loads at once and then adds neighbours, which
    in the usual layout does all it can within a thread before it exchanges anything.
    """
    WARP_SPAN: tl.constexpr = 32 * min(TILE.channels & -TILE.channels, 8)
    terms = _rounded_product(a, b)
    for level in tl.static_range(1, 21):  # A block holds at most 2^20 elements.
        if TILE.block_channels >> level >= WARP_SPAN:
            terms = tl.sum(
                terms.reshape(
                    TILE.edges, TILE.items, TILE.block_heads, 2, TILE.block_channels >> level
                ),
                3,
            )
        elif TILE.block_channels >> level >= 1:
            terms = tl.sum(
                terms.reshape(
                    TILE.edges, TILE.items, TILE.block_heads, TILE.block_channels >> level, 2
                ),
                4,
            )
    return terms


@triton.jit
def key_columns(att_ptr: tl.tensor, columns: tuple, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The offsets within a row of keys, their mask and the row's width: GATv2's or GAT's."""
    head, in_heads, column, in_row = columns
    if att_ptr is not None:
        key, in_key, width = column, in_row, TILE.width
    else:
        key, in_key, width = head, in_heads, TILE.heads
    return key, in_key, width


@triton.jit
def edge_scores(
    z: tl.tensor,
    ids: tl.tensor,
    live: tl.tensor,
    keys: tuple,
    att: tl.tensor,
    edge_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    slope: tl.tensor,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From the sum `z` of the two keys: LeakyReLU's argument, and the score or -inf if masked."""
    key, in_key, key_width = keys
    if proj_ptr is not None:
        for k in tl.static_range(RANK):
            feature = load(edge_ptr + ids * RANK + k, live)
            z = tl.fma(feature, load(proj_ptr + k * key_width + key, in_key), z)
        z = tl.where(in_key, z, 0.0)
    elif edge_ptr is not None:
        z += load(edge_ptr + ids * key_width + key, live & in_key)
    score = tl.where(z > 0, z, _rounded_product(z, slope))
    if att is not None:
        score = _dot(score, att, TILE)
    return z, tl.where(live, score, float("-inf"))


@triton.jit
def weight_gradients(
    grad_out: tl.tensor,
    x_src: tl.tensor,
    ids: tl.tensor,
    live: tl.tensor,
    columns: tuple,
    grad_weights_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient dp of each softmax weight, and the factor m that dropout gave that weight."""
    head, in_heads, _, _ = columns
    dp = _dot(grad_out, x_src, TILE)
    if grad_weights_ptr is not None:
        dp += load(grad_weights_ptr + ids * TILE.heads + head, live & in_heads)
    m = 1.0
    if seed_ptr is not None:
        m = tl.where(kept(seed_ptr, threshold, ids, head), kept_scale, 0.0)
        dp = _rounded_product(dp, m)
    return tl.where(live, dp, 0.0), m
