"""Calls into csrc/vector/product.cpp."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import INSTRUCTION_SET, PRODUCT_IS_FASTER, launch
from nasc_kernels.backends.memory import empty

_MIN_WIDTH = 32
# Below the first two, copying the factors costs more than the kernel saves.
_MIN_NODES, _MIN_MULTIPLICATIONS, _MAX_WIDTH = (
    (512, 1 << 21, 2048) if INSTRUCTION_SET == "avx512" else (1024, 1 << 25, 512)
)
_MAX_WEIGHTS = 1 << 20  # Each thread has a copy.
_PART_NODES, _MAX_PARTS = 1024, 128


@dataclass
class _Switch:
    is_on: bool


OWN_PRODUCT = _Switch(PRODUCT_IS_FASTER)  # The benchmarks turn it off, to show what it gives.


def product_pays(left: Tensor, cols: int) -> bool:
    if not OWN_PRODUCT.is_on or left.numel() * cols < _MIN_MULTIPLICATIONS:
        return False
    nodes, width = left.shape[::-1] if _is_over_nodes(left) else left.shape
    fits = min(width, cols) >= _MIN_WIDTH and max(width, cols) <= _MAX_WIDTH
    return fits and nodes >= _MIN_NODES and width * cols <= _MAX_WEIGHTS and 1 in left.stride()


def product(
    left: Tensor, right: Tensor, addend: Tensor | None, share: float, reuse: Tensor | None
) -> Tensor:
    (rows, inner), cols = left.shape, right.size(1)
    factors = _matrix(left), _matrix(right), rows, inner, cols
    if _is_over_nodes(left):
        # The parts depend on the sizes alone, so that the sum does not depend on the threads.
        parts = min(4 * max(inner // (4 * _PART_NODES), 1), _MAX_PARTS, inner)
        sums = empty((parts, rows, cols), left)
        launch("product", *factors, None, 0.0, sums, parts)
        if addend is None:
            return torch.sum(sums, 0, out=reuse)
        return torch.add(sums.sum(0), addend, alpha=share, out=reuse)
    out = empty((rows, cols), left) if reuse is None else reuse
    addend = None if addend is None else addend.contiguous()
    by_row = None if addend is None else (addend, cols if addend.dim() == 2 else 0, 1)
    launch("product", *factors, by_row, share, out, 0)
    return out


def _is_over_nodes(left: Tensor) -> bool:
    return left.stride(0) == 1 and left.size(1) > left.size(0)


def _matrix(tensor: Tensor) -> tuple[Any, ...]:
    return tensor, *tensor.stride()
