"""What the messages' two kernels share: their first arguments, and how they make an edge's sum.

A pair's tile has one head. Its second sum lies `TILE.width` further along each row of terms.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Messages
from nasc_kernels.backends.triton.blocks import gather, load
from nasc_kernels.backends.triton.tiles import Tile, tile_for

# Backward holds a projection's gradient in registers. A softmax and a pair leave less room.
_MOST_ROWS, _MOST_ROWS_IN_SOFTMAX, _MOST_ROWS_IN_PAIR = 17, 17, 8


def new_empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def message_tile(kernel: str, inputs: Messages) -> Tile:
    # A projection's rows take registers as fp32, so they would overfill a tile meant for 16 bits.
    dtype = inputs.src.dtype if inputs.proj is None else inputs.proj.dtype
    if kernel != "merge" and (inputs.second or inputs.temperature is not None):
        kernel = f"heavy_{kernel}"
    tile = tile_for(kernel, dtype, *inputs.shape, True, 8 if inputs.with_signs else 1)
    edges = tile.edges if inputs.proj is None else 1  # A projection is unrolled too.
    return tile._replace(edges=edges, has_options=True, is_exact=True)


def within_registers(inputs: Messages) -> Messages:
    """The same messages. A projection with too many rows is left to torch, for this pass alone."""
    edge, proj, is_softmax = inputs.edge, inputs.proj, inputs.temperature is not None
    most = _MOST_ROWS_IN_SOFTMAX if is_softmax else _MOST_ROWS
    if edge is None or proj is None or len(proj) <= (_MOST_ROWS_IN_PAIR if inputs.second else most):
        return inputs
    return inputs._replace(edge=(edge @ proj).view(-1, *inputs.src.shape[1:]), proj=None)


def message_arguments(
    csr: Csr, inputs: Messages, unread: Collection[str], signs: Tensor | None
) -> tuple[Any, ...]:
    """The arguments from `col_ptr` to `EXTREME` that both kernels start with."""
    rank, second = 0 if inputs.proj is None else inputs.proj.size(0), inputs.second
    return (
        *(csr.col, csr.ids, inputs.third, *inputs.operands(unread), signs),
        *(float(inputs.slope), float(inputs.threshold)),
        *((None, None) if second is None else (float(second.slope), float(second.threshold))),
        float(inputs.shift) or None,
        *(inputs.gate_side, inputs.is_gate_inside, inputs.edge_of_kind, rank),
        *(inputs.act, second and second.name, inputs.extreme),
    )


@triton.jit
def end_rows(
    ptr: tl.tensor,
    own: tl.tensor,
    others: tl.tuple,
    live: tl.tuple,
    columns: tl.tuple,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """One block an edge of a tensor by node: `own` if that is given, else the other ends' rows."""
    if own is None:
        rows = gather(ptr + columns[2], columns[3], others, live, STRIDE)
    else:
        rows = (own,) * len(live)
    return rows


@triton.jit
def edge_term(
    z: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    in_row: tl.tensor,
    edge_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    RANK: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """z plus the term in row `edge`."""
    if proj_ptr is not None:  # Summed apart, or each product would be rounded at the size of z.
        term = tl.full(z.shape, 0.0, tl.float32)
        for k in tl.static_range(RANK):
            feature = load(edge_ptr + edge * RANK + k, live)
            term = tl.fma(feature, load(proj_ptr + k * STRIDE + column, in_row), term)
        z += term
    elif edge_ptr is not None:
        z += load(edge_ptr + edge * STRIDE + column, live & in_row)
    return z


@triton.jit
def head_signs(
    signs_ptr: tl.tensor, edge: tl.tensor, head: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    return signs_ptr + (edge * TILE.heads + head) * ((TILE.channels + 7) // 8)
