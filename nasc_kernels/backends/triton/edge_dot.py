"""`by_row[row] . by_col[col]` for each entry. A program owns a tile of work items."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Csr
from nasc_kernels.backends.triton.blocks import (
    gather_rows,
    is_padding,
    load,
    load_items,
    look_up,
    next_edges,
    tile_columns,
)
from nasc_kernels.backends.triton.launch import launch_items, schedule_of
from nasc_kernels.backends.triton.padding import padded, with_padding
from nasc_kernels.backends.triton.tiles import tile_for


@triton.jit
def _edge_dot_kernel(
    table_ptr: tl.tensor,
    col_ptr: tl.tensor,
    by_row_ptr: tl.tensor,
    by_col_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    if is_padding(table_ptr, TILE):
        return
    start, length, row, _, longest = load_items(table_ptr, tl.program_id(0), TILE)
    _, _, column, in_row = tile_columns(TILE)
    by_row = load(by_row_ptr + row * TILE.width + column, (length > 0) & in_row)
    done = 0
    while done < longest:
        entries, live = next_edges(start, length, done, TILE)
        cols = look_up(col_ptr, entries, live)
        by_col = gather_rows(by_col_ptr, cols, live, TILE)
        for e in tl.static_range(len(live)):
            if done + e < longest:
                dot = tl.sum(by_row * by_col[e], 1, keep_dims=True)
                tl.store(out_ptr + entries[e], dot, mask=live[e])
        done += TILE.edges


def edge_dot(csr: Csr, by_row: Tensor, by_col: Tensor) -> Tensor:
    out = by_row.new_empty(csr.col.numel(), dtype=torch.float32)
    tile = with_padding(tile_for("edge_dot", by_col.dtype, 1, by_col.size(1), True), csr, by_col)
    launch_items(
        _edge_dot_kernel, schedule_of(csr), tile, csr.col, by_row, padded(by_col, tile), out
    )
    return out
