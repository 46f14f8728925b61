"""Calls of the filters' kernels, shared by the parity tests, the compilation and the sweep."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench.gpu.kernels.cases import Call, Results, randn
from nasc_kernels.backends.interface import Csr
from nasc_kernels.backends.interface.filters import Filtered, Smooth


def _passes(backend: Any, csr: Csr, inputs: Filtered, passes: Sequence[Sequence[str]]) -> Results:
    def spoiled(needs: Sequence[str]) -> Filtered:
        """A derivative by one operand alone must not read that."""
        unread = needs if len(needs) == 1 else ()
        return inputs._replace(**{name: getattr(inputs, name) * torch.nan for name in unread})

    found = (backend.filter_pass(csr, spoiled(needs), needs) for needs in passes)
    return tuple(grad for grads in found for grad in grads)


def filter_pass(
    graph: Sequence[Csr],
    channels: int,
    rank: int,
    dtype: torch.dtype = torch.float32,
    heads: tuple[int, int, int] = (1, 1, 1),
    each: bool = False,
) -> Call:
    """All derivatives in one pass, and with `each` one by one too.

    `heads` are those of `own`, of `other` and of the weight, or 0 for none. A `rank` of 0 is a
    whole filter.
    """
    csr = graph[0]
    inputs = Filtered(
        randn(csr.num_rows, heads[0], channels, dtype=dtype),
        randn(csr.num_cols, heads[1], channels, dtype=dtype),
        randn(csr.num_ids, rank) if rank else randn(csr.num_ids, channels, dtype=dtype),
        randn(rank, channels) if rank else None,
        randn(csr.num_ids, heads[2]) if heads[2] else None,
    )
    names = ["own", "basis", *["matrix"] * bool(rank), *["weight"] * bool(heads[2])]
    return Call(_passes, (csr, inputs, [names, *([name] for name in names if each)]))


def _orders(backend: Any, z: Tensor, function: Smooth, first: Tensor, second: Tensor) -> Results:
    spare = first.clone()
    return (
        backend.smooth(z, function, 0, None, None),
        backend.smooth(z, function, 1, spare, None, spare),
        backend.smooth(z, function, 2, first, second),
    )


def smooth(rows: int, width: int, act: str = "softplus") -> Call:
    z, first, second = (randn(rows, width) for _ in range(3))
    return Call(_orders, (z * z * z, Smooth(act, -0.7), first, second))
