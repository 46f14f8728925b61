"""What a `Graph` keeps of its preparation, and how it knows a user's tensor again."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Form
from nasc_kernels.runtime.compat import outside_modes, version_of
from nasc_kernels.runtime.replay import backend_for

MAX_WEIGHTS = 4  # Vectors a graph, so that layers with different weights do not evict each other.


class Snapshot:
    """A private copy of a tensor, which can tell later whether the tensor is still the same.

    On the CPU the contents are compared. On a GPU that would wait for the device, so the tensor's
    memory and version counter stand in, unless it has no counter or `by_contents` distrusts it.
    """

    def __init__(self, tensor: Tensor, copy: Tensor | None = None) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._view = view_of(tensor)
        self._version = version_of(tensor)
        self.copy = tensor.clone(memory_format=torch.contiguous_format) if copy is None else copy

    def is_of(self, tensor: Tensor) -> bool:
        """Whether it was taken of this memory, whatever that holds now."""
        return self._storage() is tensor.untyped_storage() and self._view == view_of(tensor)

    def is_orphan(self) -> bool:
        return self._storage() is None

    def matches(self, tensor: Tensor, by_contents: bool = False) -> bool:
        if not (tensor.is_cpu or by_contents):
            if not self.is_of(tensor):
                return False
            if self._version is not None:
                return self._version == version_of(tensor)
        if tensor.shape != self.copy.shape:
            return False
        return backend_for(tensor).same_contents(tensor, self.copy)


def view_of(tensor: Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@dataclass(eq=False)
class Weights:
    """A constant vector of edge weights, and the matrices that have been made of it."""

    snapshot: Snapshot
    forms: dict[Hashable, Form] = field(default_factory=dict)


@dataclass(eq=False)
class Store:
    """A graph's preparation. Only weights are ever dropped, and no CUDA graph reads those.

    Attributes:
        patterns: The sorted edges, by direction and treatment of loops.
        forms: The patterns as a back end has completed them, with values that need no weights.
        weights: The latest constant weights, the most recently used last.
        streams: The CUDA streams that have used the graph, the latest last.
    """

    patterns: dict[Hashable, Csr] = field(default_factory=dict)
    forms: dict[Hashable, Form] = field(default_factory=dict)
    weights: list[Weights] = field(default_factory=list)
    streams: list[torch.cuda.Stream] = field(default_factory=list)

    def weights_for(self, weight: Tensor) -> Weights:
        """The kept weights that equal this tensor, which are made if there are none."""
        for kept in self.weights:
            if kept.snapshot.copy is weight:
                return kept
        for kept in self.weights[::-1]:
            if kept.snapshot.copy.dtype == weight.dtype and kept.snapshot.matches(weight):
                others = [other for other in self.weights if other is not kept]
                break
        else:
            with outside_modes():
                kept = Weights(Snapshot(weight))
            others = [
                other
                for other in self.weights
                if not (other.snapshot.is_orphan() or other.snapshot.is_of(weight))
            ]
        self.weights = [*others, kept][-MAX_WEIGHTS:]
        return kept

    def count_bytes(self) -> int:
        tensors: list[Tensor | None] = []
        for csr in list(self.patterns.values()):
            tensors += [csr.rowptr, csr.col, csr.ids, *(csr.schedule or ())[:2]]
        tensors += [form.values for form in list(self.forms.values())]
        for kept in self.weights:
            tensors += [kept.snapshot.copy, *(form.values for form in list(kept.forms.values()))]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)
