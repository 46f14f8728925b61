"""What a `Graph` keeps of its preparation, with the constant edge weights that it has met."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Csr, Form
from nasc_kernels.runtime.compat import outside_modes, version_of
from nasc_kernels.runtime.replay import backend_for

MAX_WEIGHTS = 4  # Vectors a graph, so that layers with different weights do not evict each other.


def view_of(tensor: Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class Derived(Protocol):
    @property
    def nbytes(self) -> int: ...


class Weights:
    """A private copy of a constant vector of edge weights or types, and what is made of it.

    The memory and version of the user's tensor only say which copy is worth comparing it with.
    Many writes leave them as they were, such as those of a fused optimizer.
    """

    def __init__(self, weight: Tensor) -> None:
        self._storage = weakref.ref(weight.untyped_storage())
        self._view = view_of(weight)
        self.version = version_of(weight)
        self.forms: dict[Hashable, Form] = {}
        self.derived: dict[Hashable, Sequence[Derived]] = {}
        with outside_modes():
            self.copy = weight.clone(memory_format=torch.contiguous_format)

    def is_of(self, weight: Tensor) -> bool:
        """Whether it was taken of this memory, whatever that holds now."""
        return self._storage() is weight.untyped_storage() and self._view == view_of(weight)

    def is_orphan(self) -> bool:
        return self._storage() is None


class Store:
    """A graph's preparation. Only weights are ever dropped, and no CUDA graph reads those.

    Attributes:
        patterns: The sorted edges, by direction and treatment of loops.
        forms: The patterns as a back end has completed them, with values that need no weights.
        weights: The latest constant weights, the most recently used last.
        streams: The CUDA streams that have used the graph, the latest last.
        stream_handle: The latest one's, which is quicker to compare.
    """

    __slots__ = ("forms", "patterns", "stream_handle", "streams", "weights")

    def __init__(self) -> None:
        self.patterns: dict[Hashable, Csr] = {}
        self.forms: dict[Hashable, Form] = {}
        self.weights: list[Weights] = []
        self.streams: list[torch.cuda.Stream] = []
        self.stream_handle: object = None

    def weights_for(self, weight: Tensor) -> Weights | None:
        """The kept weights that are known to equal this tensor, without a wait for its device.

        On the CPU it is compared with each, and kept if it is new. Elsewhere only a private copy,
        such as the cache hands out, is known again.
        """
        for kept in self.weights:
            if kept.copy is weight:
                return kept
        if not weight.is_cpu:
            return None
        same_contents = backend_for(weight).same_contents
        for kept in self.weights[::-1]:
            if kept.copy.dtype == weight.dtype and same_contents([(weight, kept.copy)])[0]:
                return self.keep(weight, kept)
        return self.keep(weight, None)

    def likely_weights(self, weight: Tensor) -> Weights | None:
        """The kept weights that this tensor equals, unless it was written behind torch's back."""
        for kept in self.weights:
            if kept.is_of(weight) and kept.version == version_of(weight):
                return kept
        return None

    def keep(self, weight: Tensor, equal: Weights | None) -> Weights:
        """Note the use of weights that have been found `equal`, or else keep a new copy."""
        if equal is not None:
            others = [other for other in self.weights if other is not equal]
        else:
            equal = Weights(weight)
            others = [each for each in self.weights if not (each.is_orphan() or each.is_of(weight))]
        self.weights = [*others, equal][-MAX_WEIGHTS:]
        return equal

    def count_bytes(self) -> int:
        tensors: list[Derived | None] = []
        for csr in list(self.patterns.values()):
            tensors += [csr.rowptr, csr.col, csr.ids, *(csr.schedule or ())[:2]]
        tensors += [form.values for form in list(self.forms.values())]
        for kept in self.weights:
            tensors += [kept.copy, *(form.values for form in list(kept.forms.values()))]
            tensors += [each for parts in list(kept.derived.values()) for each in parts]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)
