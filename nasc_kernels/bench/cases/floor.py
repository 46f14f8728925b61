"""A case's floor: the longer of its matrix products and its gathers, each at its best rate.

The rates are measured where nothing waits for memory, and the two are not added because they could
overlap. A layer must do all of both, so it cannot be faster.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels import backends
from nasc_kernels.bench.cases.case import Case
from nasc_kernels.graph import Graph
from nasc_kernels.ops import spmm
from nasc_kernels.ops.products import product
from nasc_kernels.runtime.timing import timed

_CACHED_SOURCES, _DEGREE, _WIDTH = 16, 256, 128  # The sources fit a first-level cache.


def measure_floor(case: Case) -> dict[str, Any]:
    """The floor in seconds and the measurements behind it."""
    device, dtype, (nodes, channels) = case.shape.device, case.shape.dtype, case.x.shape
    gathered = case.gathers * case.graph.num_edges * channels * dtype.itemsize
    bandwidth = _gather_rate(device, torch.get_num_threads())
    products = product_seconds(3 * case.products * nodes * channels**2, device, dtype)
    return {
        "seconds": max(products, gathered / bandwidth),
        "product_seconds": products,
        "gathered_bytes": gathered,
        "gather_bytes_per_second": bandwidth,
    }


def product_seconds(multiplications: int, device: torch.device, dtype: torch.dtype) -> float:
    """The least time for matrix products of so many multiplications."""
    return multiplications / _product_rate(device, dtype, torch.get_num_threads())


@functools.cache
@torch.no_grad()
def _product_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    """Multiplications a second, by torch's product or the layers' own, at its best shape."""
    backend, rates = backends.select(backends.chosen(), device.type, dtype), []
    for rows, width in [(8192, 4096)] if device.type == "cuda" else [(8192, 128), (2048, 512)]:
        for kind in {dtype, torch.float32}:
            x, weight = (torch.ones(n, width, device=device, dtype=kind) for n in (rows, width))
            multiply = functools.partial(product, backend)
            for way in (multiply, torch.mm) if kind == torch.float32 else (multiply,):
                step = functools.partial(way, x, weight, out=torch.empty_like(x))
                rates.append(rows * width**2 / _best(step, device))
    return max(rates)


@functools.cache
@torch.no_grad()
def _gather_rate(device: torch.device, threads: int) -> float:
    """Bytes a second, by torch's bare gather or by `spmm`, from sources that stay in the cache."""
    targets = 65_536 if device.type == "cuda" else 1024 * threads
    x = torch.ones(_CACHED_SOURCES, _WIDTH, device=device)
    col = torch.arange(targets * _DEGREE, device=device) % _CACHED_SOURCES
    rowptr = torch.arange(targets + 1, device=device) * _DEGREE
    ways: list[Callable[[], Tensor]] = [
        functools.partial(functional.embedding_bag, col, x, rowptr[:-1], mode="sum"),
        functools.partial(spmm, x, Graph.from_csr(rowptr, col, _CACHED_SOURCES)),
    ]
    return col.numel() * x[0].nbytes / min(_best(way, device) for way in ways)


def _best(action: Callable[[], Tensor], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < 30 and sum(times) < 0.2):
        times.append(timed(action, device)[1])
    return min(times)
