"""`nasc-bench coverage`: what `fuse` does for each of PyG's conv layers, on new graphs."""

import copy
import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import nasc_kernels as nk
from nasc_kernels.bench.cases import graphs, zoo
from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.cases.graphs import Workload
from nasc_kernels.bench.cases.sources import find_graph
from nasc_kernels.bench.harness.contest import Entry, compare, race
from nasc_kernels.bench.harness.report import Row
from nasc_kernels.messages.operations import mapped, tensors_in

# Some layers make a matrix for each edge, so the larger graph gets fewer channels.
_CHANNELS, _MOLECULE_CHANNELS = 32, 128


def run(args: Namespace) -> Iterator[Row]:
    large = find_graph(args.dataset or ("200x8" if args.quick else "2000x30"), args.root)
    small = graphs.molecules(2 if args.quick else 32)
    for name in tqdm(args.layers or zoo.names(), leave=False):
        sizes = {"large": (large, _CHANNELS), "small": (small, _MOLECULE_CHANNELS)}
        yield {"layer": name} | {key: _measure(name, *size, args) for key, size in sizes.items()}


def _measure(name: str, graph: Workload, channels: int, args: Namespace) -> Row:
    torch.manual_seed(0)
    stock = zoo.make_layer(name, channels).to(args.device, args.dtype).eval()
    with warnings.catch_warnings(action="ignore"):  # The row says when nothing is fused.
        fused = nk.fuse(copy.deepcopy(stock))
    x = torch.randn(graph.num_nodes, channels, device=args.device).to(args.dtype).requires_grad_()
    inputs = zoo.make_inputs(name, x, graph.edge_index.to(args.device))
    entries, results = {PYG: Entry(ours=False), FUSED: Entry(ours=True)}, []
    with nk.record_calls() as calls:
        for entry, layer in zip(entries.values(), (stock, fused), strict=True):
            entry.step = step = partial(_step, layer, inputs)
            results.append(entry.run(step))
    expected, found = results
    if expected is not None and found is not None and args.dtype == torch.float32:
        compare(f"{name} on {graph.name}", entries[FUSED], _joined(found), _joined(expected))
    for entry in entries.values():
        if entry.step is not None:
            entry.weigh(entry.step, args.device)
    race(entries, args.device, args.budget)
    return {
        "graph": graph.describe(),
        "channels": channels,
        "kernel_calls": calls.fused,
        "reason": calls.fallbacks[0].partition(": ")[2] if calls.fallbacks else None,
        "contenders": {key: entry.record for key, entry in entries.items()},
    }


def _step(layer: torch.nn.Module, inputs: Any) -> tuple[Tensor, ...]:
    fresh = mapped(inputs, Tensor, lambda t: t if t.is_floating_point() else t.clone())
    out = tensors_in(dict(out) if isinstance(out := layer(*fresh), dict) else out)[0]
    if not out.requires_grad:
        return (out.float(),)
    leaves = [t for t in (*tensors_in(inputs), *layer.parameters()) if t.requires_grad]
    return out.detach(), *torch.autograd.grad(out, leaves, out.detach(), materialize_grads=True)


def _joined(results: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """The gradients as one vector, since some cancel exactly and have no scale of their own."""
    out, *grads = results
    return out, torch.cat([grad.flatten() for grad in grads or [out]])
