"""Finds the `Graph` for a plain `edge_index` or CSR pattern, so that layers share one preparation.

An entry is filed under the memory and view of the user's tensor, and a hit still needs a
`Snapshot`'s proof that the contents are unchanged. The entry for a whole tensor goes with its
memory, so that `edges.T` is found again at each step. One for a part goes with that view.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from nasc_kernels.graph.graph import Graph
from nasc_kernels.graph.store import Snapshot, view_of
from nasc_kernels.runtime.compat import in_capture, outside_modes

MAX_ENTRIES = 64
MAX_BYTES = 1 << 30  # Beside the entry that was used last, which may have any size.
MAX_VIEWS_FACTOR = 8  # The same bound for the views of one tensor, in multiples of its size.

_NEGLIGIBLE_BYTES = 1 << 20  # Entries below this are bounded well enough by their number.


@dataclass(eq=False)
class _Entry:
    graph: Graph
    snapshots: Sequence[Snapshot]
    storage_bytes: int
    watchers: Sequence[object]


# Only single dict operations touch this, so threads and forks need no lock. A race builds twice.
_entries: dict[tuple[int, Hashable], _Entry] = {}


def clear_cache() -> None:
    """Drop the preparation that is kept for plain edge tensors. A `Graph` keeps its own."""
    _entries.clear()


def graph_for_edge_index(
    edge_index: Tensor, sizes: tuple[int, int], by_contents: bool = False
) -> Graph:
    def build() -> tuple[Graph, list[Snapshot]]:
        graph = Graph(edge_index, sizes)
        return graph, [Snapshot(edge_index, graph._edges)]

    return _look_up(edge_index, [edge_index], sizes, build, by_contents)


def graph_for_csr(owner: object, rowptr: Tensor, col: Tensor, num_sources: int) -> Graph:
    """`owner` is the sparse matrix, which hands out new views of its parts on every call."""

    def build() -> tuple[Graph, list[Snapshot]]:
        graph = Graph.from_csr(rowptr, col, num_sources)
        return graph, [Snapshot(col, graph._edges[0]), Snapshot(rowptr)]

    return _look_up(owner, [col, rowptr], (num_sources, rowptr.numel() - 1), build, False)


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


def _look_up(
    owner: object,
    tensors: Sequence[Tensor],
    sizes: tuple[int, int],
    build: Callable[[], tuple[Graph, list[Snapshot]]],
    by_contents: bool,
) -> Graph:
    indices = tensors[0]
    if in_capture(indices):
        raise RuntimeError(
            "edge_index must be a nasc_kernels.Graph while a CUDA graph is captured: a replay "
            "would neither see changes to a tensor nor keep its preparation alive"
        )
    storage = indices.untyped_storage()
    key = (id(storage), (view_of(indices), sizes))
    if (entry := _entries.pop(key, None)) is not None:
        for snapshot, tensor in zip(entry.snapshots, tensors, strict=True):
            if not snapshot.matches(tensor, by_contents):
                break
        else:
            _entries[key] = entry
            return entry.graph
    del entry  # Its memory goes before the new one's comes.
    forget, stored = _entries.pop, storage.nbytes()
    watched = [storage] if indices.nbytes >= stored else [storage, owner]
    with outside_modes():
        graph, snapshots = build()
    watchers = [weakref.ref(each, lambda _: forget(key, None)) for each in watched]
    for oldest in list(_entries)[: 1 - MAX_ENTRIES]:
        forget(oldest, None)
    _entries[key] = _Entry(graph, snapshots, stored, watchers)
    note_growth(graph._edges.nbytes)
    return graph
