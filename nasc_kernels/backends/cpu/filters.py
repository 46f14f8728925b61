"""Calls into csrc/vector/filters.cpp and smooth.cpp."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.interface import Csr
from nasc_kernels.backends.interface.filters import (
    SMOOTH_ACTIVATIONS,
    Filtered,
    FilterGrads,
    Smooth,
)
from nasc_kernels.backends.memory import empty

_PART_ENTRIES, _MAX_PARTS = 1024, 256


def filter_pass(csr: Csr, inputs: Filtered, needs: Collection[str]) -> FilterGrads:
    # The parts depend on the sizes alone, so that the sums do not depend on the threads.
    parts = min(-(-csr.num_ids // _PART_ENTRIES), _MAX_PARTS)
    grads = inputs.empty_grads(needs, empty)
    if grads.own is not None:
        grads.own.zero_()
    if inputs.matrix is not None and "matrix" in needs:
        grads = grads._replace(matrix=empty((parts, *inputs.matrix.shape), inputs.matrix))
    launch("filter_pass", csr, *inputs.operands(needs), *inputs.sizes, parts, *grads)
    return grads if grads.matrix is None else grads._replace(matrix=grads.matrix.sum(0))


def smooth(
    z: Tensor,
    function: Smooth,
    order: int,
    first: Tensor | None,
    second: Tensor | None,
    reuse: Tensor | None = None,
) -> Tensor:
    out = empty(z.shape, z) if reuse is None else reuse
    act = SMOOTH_ACTIVATIONS.index(function.act)
    launch("smooth", z, first, second, act, order, function.shift, out)
    return out
