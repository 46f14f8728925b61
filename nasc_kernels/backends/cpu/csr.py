"""Graph preparation: a counting sort, edge values, and the cache's comparison of contents."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import Csr, Edges
from nasc_kernels.backends.memory import empty


def build_csr(edges: Edges, with_ids: bool) -> Csr:
    num_ids = edges.row.numel() + edges.added_loops
    rowptr = empty((edges.num_rows + 1,), edges.row, torch.int64)
    col = empty((num_ids,), edges.row)
    ids = empty((num_ids,), rowptr) if with_ids else None
    sizes = edges.row.numel(), edges.num_rows
    launch("build_csr", *edges[:2], *sizes, edges.drop_loops, edges.added_loops, rowptr, col, ids)
    if edges.drop_loops and (entries := int(rowptr[-1])) < num_ids:
        col, ids = col[:entries], None if ids is None else ids[:entries]
    return Csr(rowptr, col, ids, edges.num_cols, num_ids)


def edge_values(
    csr: Csr, weight: Tensor | None, row_scale: Tensor | None, col_scale: Tensor | None
) -> Tensor:
    factors = (weight, row_scale, col_scale)
    out = empty(csr.col.shape, next(factor for factor in factors if factor is not None))
    launch("edge_values", csr, *factors, out)
    return out


def degree_scale(csr: Csr, root: bool, dtype: torch.dtype) -> Tensor:
    out = empty((csr.num_rows,), csr.rowptr, dtype)
    launch("degree_scale", csr, root, out)
    return out


def same_contents(tensor: Tensor, copy: Tensor) -> bool:
    """Compare contiguous tensors of one shape: bit for bit, or int64 with its int32 copy."""
    if tensor.dtype == copy.dtype:
        return launch("same_bytes", tensor, copy, tensor.nbytes)
    narrowed = (tensor.dtype, copy.dtype) == (torch.int64, torch.int32)
    return narrowed and launch("same_indices", tensor, copy, tensor.numel())
