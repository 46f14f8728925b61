"""The attention score and its softmax weight's gradient, to the same bits in every pass.

One unit in the last place of a score near 1e4 moves its weight by 0.1%, so the passes must agree
exactly. The compiler is free to order a `tl.sum` by each kernel's own layout and to fuse a product
into whichever sum it likes. The functions here leave it neither choice.
"""

from typing import Any

import triton
import triton.language as tl

from nasc_kernels.backends.interface import Attention, Csr
from nasc_kernels.backends.triton.blocks import load, load_row
from nasc_kernels.backends.triton.dropout import dropout_arguments, kept
from nasc_kernels.backends.triton.padding import padded, with_padding
from nasc_kernels.backends.triton.tiles import Tile, tile_for


def attention_tile(kernel: str, csr: Csr, inputs: Attention) -> Tile:
    _, heads, channels = inputs.x_src.shape
    tile = tile_for(kernel, inputs.x_src.dtype, heads, channels, True)
    tile = tile if kernel == "merge" else with_padding(tile, csr, inputs.x_src)
    if inputs.att is None or inputs.edge_attr is not None or inputs.dropout is not None:
        tile = tile._replace(has_options=True)
    # A projection is unrolled too, and gives one edge enough work.
    return tile if inputs.edge_proj is None else tile._replace(edges=1)


def padded_inputs(csr: Csr, inputs: Attention) -> tuple[Attention, Tile]:
    """The inputs as every pass reads them, and a tile that says how they are padded."""
    tile = attention_tile("attention", csr, inputs)
    if tile.stored == tile.channels:
        return inputs, tile
    key_dst = inputs.key_dst if inputs.att is None else padded(inputs.key_dst, tile)
    return inputs._replace(x_src=padded(inputs.x_src, tile), key_dst=key_dst), tile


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
    """Each block row's dot product, in all its channels, by a fixed tree of sums of two.

    The tree folds halves down to what one warp loads at once and then adds neighbours. In the usual
    layout that does all it can within a thread before it exchanges anything.
    """
    WARP_SPAN: tl.constexpr = 32 * ((TILE.stored | 8) & -(TILE.stored | 8))
    HALVINGS: tl.constexpr = TILE.halvings
    cube = tl.reshape(_rounded_product(a, b), [TILE.block_rows] + [2] * HALVINGS)
    sums = cube
    for axis in tl.static_range(1, HALVINGS + 1):
        if a.shape[1] >> axis >= WARP_SPAN:
            sums = tl.sum(sums, axis, keep_dims=True)
    for axis in tl.static_range(HALVINGS, 0, -1):
        if a.shape[1] >> axis < WARP_SPAN:
            sums = tl.sum(sums, axis, keep_dims=True)
    # A reshape to one column would forget which threads hold which channels.
    return tl.reshape(tl.broadcast_to(sums, cube.shape), a.shape)


@triton.jit
def one_column(block: tl.tensor) -> tl.tensor:
    """The value that all channels of a block row share."""
    return tl.max(block, 1, keep_dims=True)


@triton.jit
def key_columns(att_ptr: tl.tensor, columns: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The offsets within a row of keys, and their mask: by channel for GATv2, by head for GAT."""
    key, in_key, column, in_row = columns
    if att_ptr is not None:
        key, in_key = column, in_row
    return key, in_key


@triton.jit
def load_key(
    key_ptr: tl.tensor,
    att_ptr: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """A target's key: its features for GATv2, and its score for GAT."""
    if att_ptr is None:
        key = load(key_ptr + row * TILE.heads + head, live)
    else:
        key = load_row(key_ptr, row, live, TILE)
    return key


@triton.jit
def edge_score(
    z: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
    keys: tl.tuple,
    att: tl.tensor,
    edge_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    slope: tl.tensor,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """From the sum `z` of the two keys: LeakyReLU's argument, and the score or -inf if masked."""
    key, in_key = keys
    KEY_WIDTH: tl.constexpr = TILE.heads if att is None else TILE.width
    if proj_ptr is not None:
        for k in tl.static_range(RANK):
            feature = load(edge_ptr + edge * RANK + k, live)
            z = tl.fma(feature, load(proj_ptr + k * KEY_WIDTH + key, in_key), z)
        z = tl.where(in_key, z, 0.0)
    elif edge_ptr is not None:
        z += load(edge_ptr + edge * KEY_WIDTH + key, live & in_key)
    score = tl.where(z > 0, z, _rounded_product(z, slope))
    if att is not None:
        score = _dot(score, att, TILE)
    return z, tl.where(live, score, float("-inf"))


@triton.jit
def weight_gradient(
    grad_out: tl.tensor,
    x_src: tl.tensor,
    edge: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    grad_weights_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient dp of a softmax weight, and the factor m that dropout gave that weight."""
    dp = _dot(grad_out, x_src, TILE)
    if grad_weights_ptr is not None:
        dp += load(grad_weights_ptr + edge * TILE.heads + head, live)
    m = 1.0
    if seed_ptr is not None:
        m = tl.where(kept(seed_ptr, threshold, edge, head), kept_scale, 0.0)
        dp = _rounded_product(dp, m)
    return tl.where(live, dp, 0.0), m
