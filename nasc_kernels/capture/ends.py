"""`Ends`: the index vectors of one forward pass, and the graphs that pairs of them make."""

from __future__ import annotations

from collections.abc import Hashable
from typing import cast

import torch
from torch import Tensor

from nasc_kernels.capture.memory import Watch, is_plain, storage_of
from nasc_kernels.edges.expression import Index
from nasc_kernels.graph.lending import lender_of
from nasc_kernels.graph.pattern import Pattern, read_edges, without_size
from nasc_kernels.runtime.compat import in_capture


class Ends:
    """Each vector is checked once, and each pair is looked up once.

    Attributes:
        lent: The tensors that stand for a `Graph`, which has checked and prepared its edges.
        has_kernels: Whether there are kernels for all that has been gathered.
    """

    def __init__(self, watch: Watch) -> None:
        self._watch, self.lent, self.has_kernels = watch, list[Tensor](), True
        self._indices: dict[Hashable, Index | None] = {}
        self._patterns: dict[tuple[Index, Index], Pattern] = {}

    def index(self, tensor: Tensor, count: int, is_checked: bool = False) -> Index | None:
        """The vector as an index into `count` nodes, unless it holds anything else."""
        if not is_plain(tensor) or tensor.dim() != 1 or len(tensor) < 2:
            return None
        key = _place(tensor), count
        if key not in self._indices:
            if tensor.dtype not in (torch.int32, torch.int64):
                return None
            if not (is_checked or self._is_lent(tensor, count)):
                if in_capture(tensor):
                    return None
                lowest, highest = torch.stack(tensor.aminmax()).tolist()
                if lowest < 0 or highest >= count:
                    return None
            self._indices[key] = self._watch.add(Index(tensor, count))
        return self._indices[key]

    def connect(self, source: Index, target: Index, pattern: Pattern) -> None:
        """The caller has read these edges."""
        edges, sources, targets, flip, loops = self._patterns[source, target] = pattern
        self._patterns[target, source] = Pattern(edges, targets, sources, not flip, loops)

    def pattern(self, source: Index | None, target: Index) -> Pattern | None:
        """The edges for a kernel. Without a source, any that lead to the target will do."""
        if not self.has_kernels:
            return None
        source = source or next((a for a, b in self._patterns if b is target), target)
        if (source, target) not in self._patterns:
            edges, flip = _as_matrix(source.tensor, target.tensor)
            sizes = (target.count, source.count) if flip else (source.count, target.count)
            lenders = (lender_of(t) for t in self.lent if _place(t) == _place(edges))
            graph = next(
                (g for g in lenders if g and (g.num_sources, g.num_targets) == sizes), None
            )
            x_src, x_dst = [
                edges.new_empty(end.count, 0, dtype=torch.float32) for end in (source, target)
            ]
            self.connect(source, target, read_edges(graph or edges, x_src, x_dst, flip=flip)[0])
        return self._patterns[source, target]

    def forget(self) -> None:
        """A write is coming, after which the same memory may be another index."""
        self._indices.clear()

    def _is_lent(self, tensor: Tensor, count: int) -> bool:
        for edges in self.lent:
            for side, row in enumerate(_plain(edges)):
                if _place(row) == _place(tensor) and (graph := lender_of(edges)) is not None:
                    return (graph.num_sources, graph.num_targets)[side] <= count
        return False


def _plain(tensor: Tensor) -> Tensor:
    return cast(Tensor, without_size(tensor))


def _place(tensor: Tensor) -> Hashable:
    plain = _plain(tensor)
    return storage_of(plain), plain.storage_offset(), plain.shape, plain.stride(), plain.dtype


def _as_matrix(source: Tensor, target: Tensor) -> tuple[Tensor, bool]:
    """`[2, edges]`, and whether the target is its first row. The cache knows the user's own."""
    layouts = [(storage_of(t), t.stride(), t.dtype) for t in (source, target)]
    if layouts[0] != layouts[1]:
        return torch.stack([source, target.to(source.dtype)]), False
    first, second = int(source.storage_offset()), int(target.storage_offset())
    strides = abs(second - first), source.stride(0)
    return source.as_strided((2, len(source)), strides, min(first, second)), second < first
