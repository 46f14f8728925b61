"""Finds the `Graph` for a plain `edge_index` or CSR pattern, so that layers share one preparation.

An entry is filed under the memory and view of the user's tensor and goes when that memory does.
A hit still needs proof that the contents are unchanged. On the CPU they are compared. On a GPU
that would wait for the device, so the version counter stands in, except in compiled code, whose
buffers change without counting.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.graph.graph import Graph
from nasc_kernels.runtime.compat import for_keeps, in_capture

MAX_ENTRIES = 64


class Snapshot:
    """Can tell later whether a tensor is the same as now, without keeping it alive."""

    def __init__(self, tensor: Tensor, copy: Tensor | None = None) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._view = _view_of(tensor)
        self._version = None if tensor.is_inference() else tensor._version
        self._copy = tensor.clone() if copy is None and tensor.is_cpu else copy

    def matches(self, tensor: Tensor, by_contents: bool = False) -> bool:
        if tensor.is_cpu or by_contents:
            return self._copy is not None and _same_contents(tensor, self._copy)
        return (
            self._storage() is tensor.untyped_storage()
            and self._view == _view_of(tensor)
            and not tensor.is_inference()
            and self._version == tensor._version
        )


class _Entry(NamedTuple):
    graph: Graph
    snapshots: Sequence[Snapshot]
    watcher: object


# Only single dict operations touch this, so threads and forks need no lock. A race builds twice.
_entries: dict[Hashable, _Entry] = {}


def graph_for_edge_index(
    edge_index: Tensor, sizes: tuple[int, int], by_contents: bool = False
) -> Graph:
    def build() -> tuple[Graph, list[Snapshot]]:
        graph = Graph(edge_index, sizes)
        return graph, [Snapshot(edge_index, graph._edges)]

    return _look_up([edge_index], sizes, build, by_contents)


def graph_for_csr(rowptr: Tensor, col: Tensor, num_sources: int) -> Graph:
    def build() -> tuple[Graph, list[Snapshot]]:
        graph = Graph.from_csr(rowptr, col, num_sources)
        return graph, [Snapshot(col, graph._edges[0]), Snapshot(rowptr)]

    return _look_up([col, rowptr], (num_sources, rowptr.numel() - 1), build, False)


def clear() -> None:
    _entries.clear()


def _look_up(
    tensors: Sequence[Tensor],
    sizes: tuple[int, int],
    build: Callable[[], tuple[Graph, list[Snapshot]]],
    by_contents: bool,
) -> Graph:
    if in_capture(tensors[0]):
        raise RuntimeError(
            "edge_index must be a nasc_kernels.Graph while a CUDA graph is captured: a replay "
            "would neither see changes to a tensor nor keep its preparation alive"
        )
    storage = tensors[0].untyped_storage()
    key = (id(storage), _view_of(tensors[0]), sizes)
    entry = _entries.pop(key, None)
    if entry is None or not all(
        snapshot.matches(tensor, by_contents)
        for snapshot, tensor in zip(entry.snapshots, tensors, strict=True)
    ):
        forget = _entries.pop
        with for_keeps():
            entry = _Entry(*build(), weakref.ref(storage, lambda _: forget(key, None)))
        for oldest in list(_entries)[: 1 - MAX_ENTRIES]:
            forget(oldest, None)
    _entries[key] = entry
    return entry.graph


def _view_of(tensor: Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _same_contents(tensor: Tensor, copy: Tensor) -> bool:
    if tensor.shape != copy.shape:
        return False
    if tensor.is_cpu and tensor.is_contiguous():
        backend = backends.select(backends.AUTO, "cpu", torch.float32)
        if backend.NAME == "cpu":
            return backend.same_contents(tensor, copy)  # type: ignore[attr-defined]
    return torch.equal(tensor, copy)
