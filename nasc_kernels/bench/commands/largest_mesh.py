"""`nasc-bench scaling --parts mesh`: the largest mesh that trains within a memory limit."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

import nasc_kernels as nk
from nasc_kernels.bench.cases import published
from nasc_kernels.bench.cases.case import FUSED, Shape
from nasc_kernels.bench.cases.published.meshes import ReturnsMessages
from nasc_kernels.bench.cases.training import still_adam
from nasc_kernels.bench.commands import edges
from nasc_kernels.bench.harness.report import Row
from nasc_kernels.graph import cache
from nasc_kernels.runtime.measure import peak_memory

_DEGREE, _TRIALS, _SLACK = 12, 8, 0.02
_OPTIONS = {edges.STOCK: None, FUSED: False, "fused, recompute=True": True}


def run(args: Namespace, shape: Shape) -> Iterator[Row]:
    limit, depth, width, start = (2**22, 2, 32, 40) if args.quick else (2**31, 15, 128, 500)
    for case in ("mesh", "mesh-recompute"):  # A wrong result ends the run here.
        with edges.at_any_size(args):
            edges.enter(case, published.build(case, args.quick).to(shape.device, shape.dtype))

    def train(recompute: bool | None, nodes: int) -> None:
        """Everything is made here, so that it counts."""
        torch.manual_seed(0)
        model = nn.ModuleList(ReturnsMessages(width, nn.ReLU) for _ in range(depth))
        model.to(shape.device, shape.dtype)
        if recompute is not None:
            nk.fuse(model, recompute=recompute)
        optimizer = still_adam(model)
        edge_index = published.nearby(nodes, nodes, _DEGREE).to(shape.device)
        random = partial(torch.randn, device=shape.device, dtype=shape.dtype)
        x, e = random(nodes, width), random(nodes * _DEGREE, width)
        for layer in model:
            x, e = layer(x, edge_index, e)
        x.float().square().mean().backward()
        optimizer.step()

    def peak(recompute: bool | None, nodes: int) -> int:
        cache.clear_cache()
        with edges.at_any_size(args):
            return peak_memory(partial(train, recompute, nodes), shape.device)

    for name, recompute in _OPTIONS.items():
        nodes, used = largest(partial(peak, recompute), limit, start)
        sizes = {"nodes": nodes, "edges": nodes * _DEGREE, "peak_bytes": used}
        yield {"contender": name, "limit_bytes": limit, "depth": depth, "channels": width, **sizes}


def largest(peak: Callable[[int], int], limit: int, size: int) -> tuple[int, int]:
    """The largest size that was seen to fit, with its peak, or zeros if none did.

    Each trial aims just under the limit, along the line through the last two. One that goes
    over is not stopped, so sizes grow at most eightfold.
    """
    fitting, last = [(0, 0)], (0, 0)
    for _ in range(_TRIALS):
        used = peak(size)
        if used <= limit:
            fitting.append((size, used))
            if used >= (1 - _SLACK) * limit:
                break
        slope = (used - last[1]) / (size - last[0])
        step = ((1 - _SLACK / 2) * limit - used) / (slope if slope > 0 else used / size)
        last, size = (size, used), min(max(int(size + step), 1), 8 * size)
        if size == last[0]:
            break
    return max(fitting)
