"""Graph preparation in tensor operations. On a GPU `build` does not wait for the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Form, Sorting, Survey, Weighting


@dataclass(frozen=True, eq=False, kw_only=True)
class Unsorted(Csr):
    """A pattern for a traced program, whose entries stay in the order of their ids.

    Only this back end takes it, and only in the forward functions. Its sizes may be symbols.
    """

    rows: Tensor
    counts: Tensor

    @property
    def num_rows(self) -> int:
        return self.counts.size(0)

    def lengths(self) -> Tensor:
        return self.counts.clone()


def unsorted(
    row: Tensor, col: Tensor, num_rows: int, num_cols: int, drop_loops: bool, added_loops: int
) -> Unsorted:
    """What `build` would make of unchecked edges, without a sort and with no branch on a size."""
    row, col, num_edges = row.long(), col.long(), row.size(0)
    ids, nodes = (torch.arange(count, device=row.device) for count in (num_edges, added_loops))
    if drop_loops:
        is_kept = row != col
        row, col, ids = row[is_kept], col[is_kept], ids[is_kept]
    row, col = torch.cat([row, nodes]), torch.cat([col, nodes])
    counts = row.new_zeros((num_rows,)).scatter_add(0, row, torch.ones_like(row))
    rowptr = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    ids, num_ids = torch.cat([ids, nodes + num_edges]), num_edges + added_loops
    return Unsorted(rowptr, col, ids, num_cols, num_ids, rows=row, counts=counts)


def entry_rows(csr: Csr) -> Tensor:
    """The row of each entry."""
    if isinstance(csr, Unsorted):
        return csr.rows
    return torch.repeat_interleave(csr.rowptr.diff(), output_size=csr.col.numel())


def survey(edge_index: Tensor, sizes: tuple[int, int] | None) -> Survey:
    edges = edge_index.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    if edge_index.size(1) == 0:
        return Survey(edges, (0, 0), (-1, -1), 0, (True, True))
    loops = (edge_index[0] == edge_index[1]).sum(0, keepdim=True)
    ascending = (edge_index[:, 1:] >= edge_index[:, :-1]).all(1)
    found = torch.cat([edge_index.amin(1), edge_index.amax(1), loops, ascending]).tolist()
    is_sorted = bool(found[5]), bool(found[6])
    return Survey(edges, (found[0], found[1]), (found[2], found[3]), found[4], is_sorted)


def build(sorting: Sorting, weighting: Weighting | None) -> Form:
    return with_values(sorting.answer(_sort), weighting)


def with_values(csr: Csr, weighting: Weighting | None) -> Form:
    return Form(csr, None if weighting is None else _values(csr, weighting))


def same_contents(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
    return torch.stack([(tensor == copy).all() for tensor, copy in pairs]).tolist()


def _sort(sorting: Sorting) -> Csr:
    found, side = sorting.survey, sorting.side
    row, col = found.edges[side], found.edges[1 - side]
    num_edges, device = row.numel(), row.device
    if sorting.drop_loops and found.num_loops:
        ids = torch.nonzero_static(row != col, size=num_edges - found.num_loops).view(-1)
        row, col = row[ids], col[ids]
    else:
        ids = torch.arange(num_edges, device=device)
    if not found.is_sorted[side]:
        row, order = row.sort(stable=True)
        col, ids = col[order], ids[order]
    nodes = torch.arange(sorting.num_rows + 1, dtype=torch.int32, device=device)
    rowptr = torch.searchsorted(row, nodes)
    if loops := sorting.added_loops:
        # Each loop ends its row, so an entry moves up by the number of loops in the rows before.
        rowptr = rowptr + nodes.clamp(max=loops)
        moved = torch.arange(row.numel(), device=device) + row.clamp(max=loops)
        slots = torch.cat([moved, rowptr[1 : loops + 1] - 1])
        col = torch.cat([col, nodes[:loops]])
        ids = torch.cat([ids, nodes[:loops].long() + num_edges])
        col = torch.empty_like(col).index_copy_(0, slots, col)
        ids = torch.empty_like(ids).index_copy_(0, slots, ids)
    return Csr(rowptr, col, ids if sorting.with_ids else None, sorting.num_cols, sorting.num_ids)


def _values(csr: Csr, weighting: Weighting) -> Tensor:
    dtype, weight, sym, mean, root, lone, target_rowptr = weighting
    by_entry = None if weight is None else weight[csr.ids]
    if by_entry is not None and not (sym or mean):
        return by_entry
    targets, sources, num_sources = entry_rows(csr), csr.col, csr.num_cols
    if target_rowptr is not None:
        targets, sources, num_sources = sources, targets, csr.num_rows
    counts = (csr.lengths() if target_rowptr is None else target_rowptr.diff()).to(dtype)
    of_target = counts.reciprocal().masked_fill(counts == 0, 0) if mean else torch.ones_like(counts)
    own = 1 if by_entry is None else by_entry
    if not sym:
        return own * of_target[targets]
    root = counts.rsqrt().masked_fill(counts == 0, 0) if root is None else root
    of_source = torch.cat([root, root.new_full((num_sources,), lone)])
    return own * (root * of_target)[targets] * of_source[sources]
