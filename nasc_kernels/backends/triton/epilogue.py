"""`dropout(relu(y + bias)) + a x + b h` and the backward of its first term.

A program owns a tile of rows and a block of channels. It keeps one bit an element for backward.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Dropout, Mix
from nasc_kernels.backends.triton.blocks import load, tile_columns, tile_items
from nasc_kernels.backends.triton.dropout import dropout_arguments, kept
from nasc_kernels.backends.triton.launch import launch
from nasc_kernels.backends.triton.tiles import Tile, ceil_div, tile_for


@triton.jit
def _octets(row: tl.tensor, rows: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of this program's bytes of bits, `[items, channels / 8]`, and a mask."""
    PER_BLOCK: tl.constexpr = TILE.block_channels // 8
    PER_ROW: tl.constexpr = (TILE.width + 7) // 8
    octet = tl.program_id(1) * PER_BLOCK + tl.arange(0, PER_BLOCK)[None, :]
    return row * PER_ROW + octet, (row < rows) & (octet < PER_ROW)


@triton.jit(do_not_specialize=["rows", "threshold"])
def _epilogue_kernel(
    y_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    rows: tl.tensor,
    bias_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    x_ptr: tl.tensor,
    h_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    RELU: tl.constexpr,
    GATE_A_NODE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tile_items(tl.program_id(0), TILE)
    _, _, column, in_row = tile_columns(TILE)
    offsets, mask = row * TILE.width + column, (row < rows) & in_row
    out = load(y_ptr + offsets, mask)
    if bias_ptr is not None:
        out += load(bias_ptr + column, in_row)
    if bits_ptr is not None:
        passes = mask
        if RELU:
            passes &= ~(out <= 0)
        if seed_ptr is not None:
            passes &= kept(seed_ptr, threshold, row, column)
        out = tl.where(passes, out * kept_scale, 0.0)
        bits = passes.to(tl.int32) << (column & 7)
        bits = tl.reshape(bits, (TILE.items, TILE.block_channels // 8, 8))
        octet, in_bits = _octets(row, rows, TILE)
        tl.store(bits_ptr + octet, tl.sum(bits, 2).to(tl.uint8), mask=in_bits)
    if logits_ptr is not None:
        if GATE_A_NODE:
            logit = load(logits_ptr + row, row < rows)
        else:
            logit = load(logits_ptr + offsets, mask)
        a, b = tl.sigmoid(logit), tl.sigmoid(-logit)
    if x_ptr is not None:
        out += a * load(x_ptr + offsets, mask)
    if h_ptr is not None:
        out += b * load(h_ptr + offsets, mask)
    tl.debug_barrier()  # Warps that share a small tile must all read what is overwritten.
    tl.store(out_ptr + offsets, out, mask=mask)


@triton.jit(do_not_specialize=["rows"])
def _epilogue_backward_kernel(
    grad_out_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row = tile_items(tl.program_id(0), TILE)
    _, _, column, in_row = tile_columns(TILE)
    offsets, mask = row * TILE.width + column, (row < rows) & in_row
    octet, in_bits = _octets(row, rows, TILE)
    bits = tl.load(bits_ptr + octet, mask=in_bits, other=0).to(tl.int32)
    bits = (bits[:, :, None] >> tl.arange(0, 8)[None, None, :]) & 1
    passes = tl.reshape(bits, column.shape) != 0
    grad = tl.where(passes, load(grad_out_ptr + offsets, mask) * scale, 0.0)
    tl.store(grad_y_ptr + offsets, grad, mask=mask)


def _programs(features: Tensor) -> tuple[int, Tile]:
    tile = tile_for("epilogue", features.dtype, 1, features.size(1), False, 8)
    return ceil_div(features.size(0), tile.items), tile


def epilogue(
    y: Tensor,
    bias: Tensor | None,
    relu: bool,
    dropout: Dropout | None,
    mix: Mix | None,
    out_dtype: torch.dtype,
    reuse: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    rows, width = y.shape
    out = y.new_empty(*y.shape, dtype=out_dtype) if reuse is None else reuse
    bits = None
    if relu or dropout is not None:
        bits = y.new_empty(rows, ceil_div(width, 8), dtype=torch.uint8)
    x, h, logits, a, b = mix or (None, None, None, 1.0, 0.0)
    args = (out, bits, rows, bias, *dropout_arguments(dropout), x, h, logits, float(a), float(b))
    gate_a_node = logits is not None and logits.dim() == 1
    launch(_epilogue_kernel, *_programs(y), y, *args, relu, gate_a_node)
    return out, bits


def epilogue_backward(
    grad_out: Tensor, bits: Tensor, scale: float, out_dtype: torch.dtype
) -> Tensor:
    grad_y = grad_out.new_empty(*grad_out.shape, dtype=out_dtype)
    args = (grad_out, bits, grad_y, grad_out.size(0), float(scale))
    launch(_epilogue_backward_kernel, *_programs(grad_out), *args)
    return grad_y
