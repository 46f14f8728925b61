"""Calls into csrc/csr.cpp: the survey, a counting sort, edge values, and comparing contents."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import Csr, Form, Sorting, Survey, Weighting
from nasc_kernels.backends.memory import empty


def survey(edge_index: Tensor, sizes: tuple[int, int] | None) -> Survey:
    edges, is_int64 = empty(edge_index.shape, edge_index, torch.int32), edge_index.itemsize == 8
    return Survey(edges, *launch("survey", edge_index.contiguous(), is_int64, edges.size(1), edges))


def build(sorting: Sorting, weighting: Weighting | None) -> Form:
    csr = sorting.answer(_sort)
    if weighting is None:
        return Form(csr, None)
    values, sizes = empty(csr.col.shape, csr.col, weighting.dtype), (csr.num_cols, csr.num_rows)
    sources, targets = sizes if weighting.target_rowptr is None else sizes[::-1]
    launch("edge_values", csr, sources, targets, *weighting[1:], values)
    return Form(csr, values)


def same_contents(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
    return list(starmap(_is_same, pairs))


def _is_same(tensor: Tensor, copy: Tensor) -> bool:
    if tensor.is_contiguous() and tensor.dtype == copy.dtype:
        return launch("same_bytes", tensor, copy, tensor.nbytes)
    if tensor.is_contiguous() and (tensor.dtype, copy.dtype) == (torch.int64, torch.int32):
        return launch("same_indices", tensor, copy, tensor.numel())
    return torch.equal(tensor, copy)


def _sort(sorting: Sorting) -> Csr:
    edges, entries = sorting.survey.edges, sorting.num_entries
    rowptr, col = empty((sorting.num_rows + 1,), edges, torch.int64), empty((entries,), edges)
    ids = empty((entries,), rowptr) if sorting.with_ids else None
    shape = edges.size(1), sorting.side, sorting.num_rows
    launch("sort_edges", edges, *shape, sorting.drop_loops, sorting.added_loops, rowptr, col, ids)
    return Csr(rowptr, col, ids, sorting.num_cols, sorting.num_ids)
