"""Graph preparation in tensor operations. On a GPU none of them waits for the device."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Edges


def entry_rows(csr: Csr) -> Tensor:
    """The row of each entry."""
    return torch.repeat_interleave(csr.rowptr.diff(), output_size=csr.col.numel())


def build_csr(edges: Edges, with_ids: bool) -> Csr:
    row, col = edges.row, edges.col
    num_edges, device = row.numel(), row.device
    if edges.drop_loops and edges.num_loops != 0:
        kept = row != col
        count = int(kept.sum()) if edges.num_loops is None else num_edges - edges.num_loops
        ids = torch.nonzero_static(kept, size=count).view(-1)
        row, col = row[ids], col[ids]
    else:
        ids = torch.arange(num_edges, device=device)
    if not edges.is_sorted:
        row, order = row.sort(stable=True)
        col, ids = col[order], ids[order]
    nodes = torch.arange(edges.num_rows + 1, dtype=torch.int32, device=device)
    rowptr = torch.searchsorted(row, nodes)
    if loops := edges.added_loops:
        # Each loop ends its row, so an entry moves up by the number of loops in the rows before.
        rowptr = rowptr + nodes.clamp(max=loops)
        moved = torch.arange(row.numel(), device=device) + row.clamp(max=loops)
        slots = torch.cat([moved, rowptr[1 : loops + 1] - 1])
        col = torch.cat([col, nodes[:loops]])
        ids = torch.cat([ids, nodes[:loops].long() + num_edges])
        col = torch.empty_like(col).index_copy_(0, slots, col)
        ids = torch.empty_like(ids).index_copy_(0, slots, ids)
    return Csr(rowptr, col, ids if with_ids else None, edges.num_cols, num_edges + loops)


def edge_values(
    csr: Csr, weight: Tensor | None, row_scale: Tensor | None, col_scale: Tensor | None
) -> Tensor:
    factors = [] if weight is None else [weight[csr.ids]]
    if row_scale is not None:
        factors.append(row_scale[entry_rows(csr)])
    if col_scale is not None:
        factors.append(col_scale[csr.col])
    values = factors[0]
    for factor in factors[1:]:
        values = values * factor
    return values


def degree_scale(csr: Csr, root: bool, dtype: torch.dtype) -> Tensor:
    degree = csr.rowptr.diff().to(dtype)
    return (degree.rsqrt() if root else degree.reciprocal()).masked_fill(degree == 0, 0)
