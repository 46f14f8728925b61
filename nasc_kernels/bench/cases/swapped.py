"""A layer of the zoo on a new graph at every call, stock beside what `fuse` makes of it."""

import copy
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

import nasc_kernels as nk
from nasc_kernels.bench.cases import zoo
from nasc_kernels.bench.cases.case import FUSED, PYG, Shape
from nasc_kernels.bench.cases.graphs import Workload
from nasc_kernels.bench.harness.contest import Entry, compare, race
from nasc_kernels.bench.harness.own_product import with_torchs_product
from nasc_kernels.bench.harness.report import TORCHS_PRODUCT, Row


def measure(name: str, graph: Workload, shape: Shape, budget: float, weighs: bool = True) -> Row:
    """Both contenders' records, and the route that the fused one took."""
    torch.manual_seed(0)
    device, channels = shape.device, shape.channels
    stock = zoo.make_layer(name, channels).to(device, shape.dtype)
    with warnings.catch_warnings(action="ignore"):  # The row says when nothing is fused.
        fused = nk.fuse(copy.deepcopy(stock))
    x = torch.randn(graph.num_nodes, channels, device=device).to(shape.dtype).requires_grad_()
    inputs = zoo.make_inputs(name, x, graph.edge_index.to(device))
    entries, results = {PYG: Entry(ours=False), FUSED: Entry(ours=True)}, []
    with nk.record_calls() as calls:
        for entry, layer in zip(entries.values(), (stock, fused), strict=True):
            leaves = [_first(inputs[0]), *layer.parameters()]
            entry.step = step = partial(_step, layer, inputs, leaves)
            results.append(entry.run(step))
    expected, found = results
    if expected is not None and found is not None and shape.dtype == torch.float32:
        compare(f"{name} on {graph.name}", entries[FUSED], _joined(found), _joined(expected))
    del results, expected, found
    for entry in entries.values():
        if entry.step is not None and weighs:
            entry.weigh(entry.step, device)
    row: Row = {
        "graph": graph.describe(),
        "channels": channels,
        "kernel_calls": calls.fused,
        "reason": calls.fallbacks[0].partition(": ")[2] if calls.fallbacks else None,
        "contenders": {key: entry.record for key, entry in entries.items()},
    }
    rows = max(graph.num_nodes, graph.num_edges)
    if other := with_torchs_product(entries[FUSED], device, rows, 2 * channels):
        entries[TORCHS_PRODUCT], row[TORCHS_PRODUCT] = other, other.record
    race(entries, device, budget)
    return row


def _step(layer: torch.nn.Module, inputs: Any, leaves: list[Tensor]) -> tuple[Tensor, ...]:
    out = _first(layer(*map(_anew, inputs)))
    if not out.requires_grad:
        return (out.float(),)
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach(), materialize_grads=True)


def _anew(value: Any) -> Any:
    """Indices that nobody has seen, as a loader hands them over."""
    if isinstance(value, dict):
        return {key: _anew(each) for key, each in value.items()}
    return value if value.is_floating_point() else value.clone()


def _first(value: Tensor | dict[str, Tensor]) -> Tensor:
    return next(iter(value.values())) if isinstance(value, dict) else value


def _joined(results: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """The gradients as one vector, since some cancel exactly and have no scale of their own."""
    out, *grads = results
    return out, torch.cat([grad.flatten() for grad in grads or [out]])
