"""Finds the `Graph` for a plain `edge_index` or CSR pattern, so that layers share one preparation.

An entry is filed under the memory and view of the user's tensor, and every hit is proved by
comparing the contents: `.data`, collectives, DLPack and compiled code all write without a trace in
the version counter. On a GPU that takes one launch and one wait, which constant weights share.

The entry for a whole tensor goes with its memory, so that `edges.T` is found again at each step.
One for a part goes with that view.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels.graph.graph import Graph, surveyed
from nasc_kernels.graph.store import view_of
from nasc_kernels.graph.streams import follow_last_use
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import PLAIN_TYPES, in_capture, outside_modes, version_of
from nasc_kernels.runtime.replay import backend_for

MAX_ENTRIES = 64
MAX_BYTES = 1 << 30  # Beside the entry that was used last, which may have any size.
MAX_VIEWS_FACTOR = 8  # The same bound for the views of one tensor, in multiples of its size.

_NEGLIGIBLE_BYTES = 1 << 20  # Entries below this are bounded well enough by their number.


class _Entry(NamedTuple):
    graph: Graph
    indices: Tensor  # The graph's copy of the `edge_index`, or of a CSR pattern's columns.
    rowptr: Tensor | None  # A copy.
    version: int | None  # Off the CPU. If it has moved, a comparison is not worth its wait.
    storage_bytes: int
    watchers: Sequence[object]


# Only single dict operations touch this, so threads and forks need no lock. A race builds twice.
_entries: dict[tuple[int, Hashable], _Entry] = {}


def clear_cache() -> None:
    """Drop the preparation that is kept for plain edge tensors. A `Graph` keeps its own."""
    _entries.clear()


def look_up(
    indices: Tensor,
    sizes: tuple[int, int],
    weight: Tensor | None = None,
    rowptr: Tensor | None = None,
    owner: object = None,
) -> tuple[Graph, Tensor | None]:
    """The graph of an `edge_index`, or with `rowptr` of a CSR pattern's columns. Either is checked.

    `weight` comes back too: as it is, or as the graph's private copy, which `make_matrix` knows
    again. `owner` is a sparse matrix, which hands out new views of its parts on every call.
    """
    if in_capture(indices):
        raise RuntimeError(
            "edge_index must be a nasc_kernels.Graph while a CUDA graph is captured: a replay "
            "would neither see changes to a tensor nor keep its preparation alive"
        )
    is_cpu = indices.is_cpu
    storage, version = indices.untyped_storage(), None if is_cpu else version_of(indices)
    key = (id(storage), (view_of(indices), sizes, rowptr is None))
    constant = None if is_cpu or weight is None else _if_constant(weight, indices)
    entry, kept = _entries.pop(key, None), None
    if entry is not None and entry.version == version:
        graph, pairs = entry.graph, [(indices, entry.indices)]
        if rowptr is not None and entry.rowptr is not None:
            pairs.append((rowptr, entry.rowptr))
        if constant is not None and (kept := graph._store.likely_weights(constant)) is not None:
            pairs.append((constant, kept.copy))
        if len(pairs) > 1 and indices.is_cuda:  # Nothing has waited for those copies.
            follow_last_use(graph)
        same = backend_for(indices).same_contents(pairs)
        kept = kept if kept is None or same.pop() else None
        if all(same):
            _entries[key] = entry
            return graph, weight if constant is None else graph._store.keep(constant, kept).copy
        del graph, pairs
    del entry, kept  # Their memory goes before the new one's comes.
    if rowptr is None:
        graph = surveyed(indices, sizes)
        copy = graph._edges
    else:
        with outside_modes():
            graph = Graph.from_csr(rowptr, indices, sizes[0])
            copy, rowptr = graph._edges[0], rowptr.clone(memory_format=torch.contiguous_format)
    forget, stored = _entries.pop, storage.nbytes()
    watchers: list[object] = [weakref.ref(storage, lambda _: forget(key, None))]
    if indices.nbytes < stored:
        view = indices if owner is None else owner
        watchers.append(weakref.ref(view, lambda _: forget(key, None)))
    if len(_entries) >= MAX_ENTRIES:
        for oldest in list(_entries)[: 1 - MAX_ENTRIES]:
            forget(oldest, None)
    _entries[key] = _Entry(graph, copy, rowptr, version, stored, watchers)
    note_growth(graph._edges.nbytes)
    return graph, weight if constant is None else graph._store.keep(constant, None).copy


def note_growth(added_bytes: int) -> None:
    """A graph has gained this much. Drop the least recently used entries that no longer fit."""
    if added_bytes < _NEGLIGIBLE_BYTES // 16:
        return
    total, by_storage = 0, Counter[int]()
    for key, entry in list(_entries.items())[-2::-1]:
        size = entry.graph._edges.nbytes + entry.graph._store.count_bytes()
        allowed = max(MAX_VIEWS_FACTOR * entry.storage_bytes, 16 * _NEGLIGIBLE_BYTES)
        crowded = by_storage[key[0]] and by_storage[key[0]] + size > allowed
        if crowded or total + size > MAX_BYTES:
            _entries.pop(key, None)
        else:
            total, by_storage[key[0]] = total + size, by_storage[key[0]] + size


def _if_constant(weight: Tensor, indices: Tensor) -> Tensor | None:
    """The weights, if they may be kept as they stand. `make_matrix` refuses bad ones."""
    is_vector = (
        type(weight) in PLAIN_TYPES
        and weight.layout == torch.strided
        and weight.dtype in FLOATS
        and weight.shape == indices.shape[-1:]
        and weight.device == indices.device
    )
    return weight if is_vector and not weight.requires_grad else None
