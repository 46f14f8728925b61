"""A case's floor: its matrix products, plus its gathered bytes at the bandwidth measured now."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels import backends
from nasc_kernels.bench.cases.case import Case
from nasc_kernels.bench.harness.timing import timed
from nasc_kernels.ops.products import product

_COPY_BYTES = 1 << 28  # Far more than any cache holds.


def measure_floor(case: Case) -> dict[str, Any]:
    """The floor in seconds and the measurements behind it."""
    device, x = case.shape.device, case.x.detach()
    nodes, channels = x.shape
    gathered = case.graph.num_edges * channels * x.element_size()

    # torch's fastest bare gather, in fp32 words so that every dtype moves its own bytes.
    words = torch.ones(nodes, max(1, channels * x.element_size() // 4), device=device)
    rows, order = case.edge_index[0].sort(stable=True)
    neighbours = case.edge_index[1, order]
    offsets = torch.searchsorted(rows, torch.arange(nodes, device=device))
    seconds = _best(
        lambda: functional.embedding_bag(neighbours, words, offsets, mode="sum"), device
    )
    gather_bandwidth = gathered / seconds
    bandwidth = max(gather_bandwidth, copy_bandwidth(device))

    products = case.products * _product_seconds(x, case.grad_out) if case.products else 0.0
    return {
        "seconds": products + case.gathers * gathered / bandwidth,
        "product_seconds": products,
        "gathered_bytes": case.gathers * gathered,
        "gather_bytes_per_second": gather_bandwidth,
        "copy_bytes_per_second": copy_bandwidth(device),
    }


@torch.no_grad()
def _product_seconds(x: Tensor, grad: Tensor) -> float:
    """A square weight's product and its two gradients, by torch or as the layers take them."""
    weight, out = x.new_ones(x.size(1), x.size(1)), torch.empty_like(x)
    backend = backends.select(backends.chosen(), x.device.type, x.dtype)

    def all_three(multiply: Callable[..., Tensor]) -> None:
        multiply(x, weight.t(), out=out)
        multiply(grad, weight, out=out)
        multiply(grad.t(), x)

    ways = torch.mm, functools.partial(product, backend)
    return min(_best(functools.partial(all_three, way), x.device) for way in ways)


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in a large copy."""
    source = torch.ones(_COPY_BYTES // 4, device=device)
    target = torch.empty_like(source)
    return 2 * _COPY_BYTES / _best(lambda: target.copy_(source), device)


def _best(action: Any, device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < 10 and sum(times) < 0.3):
        times.append(timed(action, device)[1])
    return min(times)
