"""The matrix that propagation multiplies by: edge weights, their normalisation and its gradient."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nasc_kernels.backends.interface import Backend, Csr, wide_dtype
from nasc_kernels.graph.cache import Snapshot
from nasc_kernels.graph.prepare import COMPLETE, KEEP, Topology
from nasc_kernels.runtime.compat import for_keeps, in_capture, in_export, in_transform, is_traced


def may_keep(edge_weight: Tensor | None) -> bool:
    """Whether the normalised form of these weights may be kept for later calls."""
    if edge_weight is None:
        return True
    if edge_weight.requires_grad or in_transform():
        return False
    if not is_traced(edge_weight):
        return not in_capture(edge_weight)  # A replay may bring other weights in the same memory.
    # Only torch.compile traces again when the weights come to need a gradient. On a GPU its
    # buffers change without a trace in the version counter.
    guarded = torch.compiler.is_dynamo_compiling() and not in_export()
    return guarded and edge_weight.device.type == "cpu"


@dataclass
class _Factors:
    """An entry's value is `weight[id] * target_scale[target] * source_scale[source]`."""

    weight: Tensor | None = None
    target_scale: Tensor | None = None
    source_scale: Tensor | None = None
    inverse_root_degree: Tensor | None = None
    snapshot: Snapshot | None = None
    values: dict[bool, Tensor] = field(default_factory=dict)


class Adjacency(Topology):
    """A topology with values. `args` also has `x`, `edge_weight`, `keep`, `fill`, `sym` and `mean`.

    `sym` divides by the roots of both ends' weighted in-degrees, and `mean` by the target's number
    of edges. `fill` is the weight of an added loop when there are weights.
    """

    def __init__(self, backend: Backend, args: Any) -> None:
        super().__init__(backend, args)
        self._args, self._dtype = args, wide_dtype(args.x.dtype)
        weight = args.edge_weight
        if not args.keep:
            self._factors = self._factorise()
            return
        key: tuple[Any, ...] = (
            backend.NAME,
            self.flip,
            self.loops,
            args.sym,
            args.mean,
            self._dtype,
        )
        key += () if weight is None else (weight.dtype, args.fill)
        factors = self.graph._forms.get(key)
        if factors is None or (weight is not None and not factors.snapshot.matches(weight)):
            with for_keeps():
                factors = self._factorise()
                factors.snapshot = None if weight is None else Snapshot(weight)
            self.graph._forms[key] = factors
        self._factors = factors

    def matrix(self, transposed: bool = False) -> tuple[Csr, Tensor | None]:
        """The pattern and values of A, or of its transpose."""
        factors = self._factors
        csr = self.csr(transposed, with_ids=factors.weight is not None)
        if factors.weight is None and factors.target_scale is None:
            return csr, None
        if transposed not in factors.values:
            scales = (factors.target_scale, factors.source_scale)
            with for_keeps() if self._args.keep else nullcontext():
                factors.values[transposed] = self.backend.edge_values(
                    csr, factors.weight, *(scales[::-1] if transposed else scales)
                )
        return csr, factors.values[transposed]

    def weight_grad(self, grad_h: Tensor, x: Tensor) -> Tensor:
        """The gradient of `edge_weight`, given that of `h = A x`."""
        backend, factors = self.backend, self._factors
        csr = self.csr(False, with_ids=True)
        assert csr.ids is not None and factors.weight is not None
        grad = backend.edge_dot(csr, grad_h, x)
        if factors.target_scale is not None:
            grad = grad * backend.edge_values(csr, None, factors.target_scale, factors.source_scale)
        by_id = grad.new_zeros(csr.num_ids).index_copy_(0, csr.ids, grad)
        if factors.inverse_root_degree is not None:
            # A node's degree scales every entry of its row and of its column.
            terms = by_id * factors.weight
            as_source = _resized(self._row_sums(terms, by_source=True), self.num_targets)
            grad_degree = (self._row_sums(terms) + as_source) * factors.inverse_root_degree**2 / -2
            by_id.index_copy_(0, csr.ids, grad + backend.edge_values(csr, None, grad_degree, None))
        grad = by_id[: self.graph.num_edges]
        if self.loops == COMPLETE and self.num_loops:
            ends, other_ends = self.graph._edges
            of_loops = by_id[self.graph.num_edges :][ends.clamp(max=self.num_loops - 1)]
            grad = torch.where(ends == other_ends, of_loops, grad)
        return grad.to(self._args.edge_weight.dtype, copy=True)

    def _factorise(self) -> _Factors:
        args, factors = self._args, _Factors()
        if args.edge_weight is not None:
            factors.weight = self._weight_by_id()
        if args.sym:
            if factors.weight is None:
                root = self.backend.degree_scale(self.csr(False, False), True, self._dtype)
            else:
                degree = self._row_sums(factors.weight)
                isolated = degree == 0
                root = degree.masked_fill(isolated, 1).rsqrt().masked_fill(isolated, 0)
            # A source that is no target has at most its own loop, as in the square graph.
            lone = 0.0 if self.loops == KEEP else 1.0 if factors.weight is None else args.fill**-0.5
            factors.inverse_root_degree = factors.target_scale = root
            factors.source_scale = _resized(root, self.num_sources, lone)
        if args.mean:
            csr = self.csr(False, with_ids=factors.weight is not None)
            share = self.backend.degree_scale(csr, False, self._dtype)
            factors.target_scale = root * share if args.sym else share
        return factors

    def _weight_by_id(self) -> Tensor:
        weight = self._args.edge_weight.to(self._dtype)
        # One spare place takes the writes of the edges that are no loops.
        of_loops = weight.new_full((self.num_loops + 1,), self._args.fill)
        if self.loops == COMPLETE and self.graph._num_loops != 0:
            ends, other_ends = self.graph._edges
            of_loops = _last_wins(
                of_loops, torch.where(ends == other_ends, ends, self.num_loops).long(), weight
            )
        return torch.cat([weight, of_loops[:-1]])

    def _row_sums(self, by_id: Tensor, by_source: bool = False) -> Tensor:
        csr = self.csr(by_source, with_ids=True)
        values = self.backend.edge_values(csr, by_id, None, None)
        ones = torch.ones(csr.num_cols, 1, dtype=by_id.dtype, device=by_id.device)
        return self.backend.propagate(csr, values, ones, by_id.dtype).view(-1)


def _resized(vector: Tensor, size: int, fill: float = 0.0) -> Tensor:
    return vector if vector.numel() == size else pad(vector, (0, size - vector.numel()), value=fill)


def _last_wins(target: Tensor, index: Tensor, source: Tensor) -> Tensor:
    """`target[index] = source`, repeatably. As in PyG, each writer gets its place's gradient."""
    order = torch.arange(index.numel(), device=index.device)
    last = torch.zeros_like(target, dtype=torch.int64).scatter_reduce(0, index, order, "amax")
    agreed = source.detach()[last[index]]
    if source.requires_grad or in_transform():
        agreed = agreed + (source - source.detach())
    return target.index_put((index,), agreed)
