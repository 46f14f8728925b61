"""Graphs, back ends and comparisons that the tests share."""

import copy
import importlib.util
import math
import os
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.typing import SparseTensor

import nasc_kernels as nk
from bench.gpu.kernels.support import INTERPRETED, TRITON_DEVICE

HAS_GPU = torch.cuda.is_available()
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
KERNELS = [
    "cpu",
    pytest.param("triton", marks=[needs_triton, *[pytest.mark.sampled] * INTERPRETED]),
]
BACKENDS = [*KERNELS, "reference"]
on_kernels = pytest.mark.parametrize("backend", KERNELS)
on_backends = pytest.mark.parametrize("backend", BACKENDS)

# Multiplies the examples drawn. `make test-slow` sets it to 1.
THOROUGHNESS = float(os.environ.get("NASC_THOROUGHNESS", "0.25"))
WIDTHS = st.sampled_from([1, 3, 8, 13, 16, 47, 64, 100])
SEEDS = st.integers(0, 2**31)


def device_of(backend):
    return TRITON_DEVICE if backend == "triton" else "cpu"


@contextmanager
def running(backend, split_hubs=True):
    """Use a back end, and prove that its kernels ran."""
    with using(backend, split_hubs) as record:
        yield record
    if backend != "reference":
        assert record.fused > 0 and record.fallbacks == [], record


@contextmanager
def using(backend, split_hubs=True):
    """Use a back end, and record the calls. Triton splits rows of over 8 edges."""
    with nk.use_backend(backend), nk.record_calls() as record, np.errstate(all="ignore"):
        if backend == "triton":
            from nasc_kernels.backends.triton import launch, small, tiles

            # The interpreter's time goes by the program, so its programs are made larger.
            lanes, run = ({"lanes": 4096}, 2048) if INTERPRETED else ({}, launch.RUN_LENGTH)
            with (
                tiles.use_table(tiles.changed(hub_limit=8 if split_hubs else None, **lanes)),
                patch.object(small, "fill", patch.object(launch, "RUN_LENGTH", run)(small.fill)),
            ):
                yield record
        else:
            yield record


def has_gained(record):
    """Whether a call ran on a kernel or in blocks, or was rewritten. Being recorded is no gain."""
    return record.fused > 0 or any(program.rewrites for program in record.programs)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def explore(backend, check, examples=60):
    """Run `check(draw)` on seeded Hypothesis examples; fewer where a GPU is only emulated."""
    emulated = backend == "triton" and TRITON_DEVICE == "cpu"

    @settings(max_examples=math.ceil(THOROUGHNESS * (examples // 6 if emulated else examples)))
    @given(st.data())
    def run(data):
        torch.manual_seed(data.draw(SEEDS))
        check(data.draw)

    run()


class Edges(NamedTuple):
    index: torch.Tensor
    sources: int
    targets: int


@st.composite
def graphs(draw, backend, square=False):
    """Graphs with duplicates, loops, isolated nodes, no edges, and hubs that get split."""
    sources = draw(st.sampled_from([17, 1, 2, 5, 40]))
    targets = sources if square or draw(st.booleans()) else draw(st.sampled_from([9, 1, 30]))
    generator = torch.Generator().manual_seed(draw(SEEDS))

    def random(count):
        ends = [torch.randint(n, (count,), generator=generator) for n in (sources, targets)]
        return torch.stack(ends)

    parts = [random(draw(st.sampled_from([60, 0, 3, 150])))]
    for side in (0, 1):
        if (targets, sources)[side] > 5 and draw(st.booleans()):  # A hub has many neighbours.
            parts.append(random(1100 if backend == "cpu" else 30))
            parts[-1][side] = 0
    index = torch.cat(parts, dim=1)
    return Edges(index[:, torch.randperm(index.size(1), generator=generator)], sources, targets)


def small_graph(nodes=12, edges=50, device="cpu"):
    """A fixed graph with a loop, a duplicate and an isolated last node."""
    index = torch.randint(nodes - 1, (2, edges), generator=torch.Generator().manual_seed(nodes))
    index = index[:, index[0] != index[1]]
    return torch.cat([index, index[:, :1], torch.tensor([[2], [2]])], dim=1).to(device)


def leaves_of(value):
    if isinstance(value, torch.Tensor):
        return [value] if value.is_floating_point() else []
    return (
        [leaf for item in value for leaf in leaves_of(item)]
        if isinstance(value, (tuple, list))
        else []
    )


def results(function, tensors, dtype=None, device="cpu", create_graph=False):
    """A function's outputs, then its gradients for a fixed upstream gradient, in fp64."""
    inputs = [t.detach().to(device, dtype or t.dtype).requires_grad_() for t in tensors]
    torch.manual_seed(1)
    return with_gradients(leaves_of(function(*inputs)), inputs, create_graph)


def with_gradients(outputs, inputs, create_graph=False):
    generator = torch.Generator().manual_seed(2)
    # Exact in every dtype.
    upstream = [(torch.randn(t.shape, generator=generator) * 8).round().to(t) / 8 for t in outputs]
    pairs = [(t, g) for t, g in zip(outputs, upstream, strict=True) if t.requires_grad]
    roots, upstream = zip(*pairs, strict=True)
    grads = torch.autograd.grad(
        roots, inputs, upstream, create_graph=create_graph, materialize_grads=True
    )
    return [t.detach().to_dense().cpu().double() for t in (*outputs, *grads)]


def largest(tensor):
    return float(tensor.detach().abs().max()) if tensor.numel() else 0.0


def assert_accurate(found, exact, rounded=None, bound=1e-5):
    """Errors relative to the largest entry are under `bound`, or 4 times those of `rounded`.

    A tensor that is zero in exact arithmetic has no scale of its own, and takes the others'.
    """
    overall = max(map(largest, exact))
    for i, (mine, truth) in enumerate(zip(found, exact, strict=True)):
        assert mine.shape == truth.shape
        scale = largest(truth) if largest(truth) > 1e-12 * overall else overall
        allowed = max(bound * scale, 0 if rounded is None else 4 * largest(rounded[i] - truth))
        error = largest(mine - truth)
        assert error <= allowed, (
            f"result {i} is off by {error:.2g} of {scale:.2g}, over {allowed:.2g}"
        )


def assert_parity(backend, fused, plain, tensors):
    """Against `plain` in fp64: the kernels in fp32, and every back end that has fp64 in that."""
    exact, rounded = results(plain, tensors, torch.float64), results(plain, tensors, torch.float32)
    with running(backend):
        if backend != "reference":
            found = results(fused, tensors, torch.float32, device_of(backend))
            assert_accurate(found, exact, rounded)
        if backend != "triton":
            assert_accurate(results(fused, tensors, torch.float64), exact, bound=1e-9)


def converted(value, dtype, device):
    """Arguments of a layer, as new leaves of another dtype and device."""
    if isinstance(value, (tuple, list)):
        return tuple(converted(item, dtype, device) for item in value)
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().to(device, dtype).requires_grad_(value.layout == torch.strided)
    if isinstance(value, SparseTensor):
        return value.to(device).type(dtype)
    return value.to(device) if hasattr(value, "to") else value


def layer_results(layer, args, keywords=None, dtype=torch.float32, device="cpu"):
    """As `results`, for a copy of a layer and over its parameters too."""
    layer, args = copy.deepcopy(layer).to(device, dtype), converted(args, dtype, device)
    outputs = leaves_of(layer(*args, **(keywords or {})))
    inputs = [t for t in (*leaves_of(args), *layer.parameters()) if t.requires_grad]
    return with_gradients(outputs, inputs)


def assert_layers_agree(backend, fused, stock, *args, fused_args=None, **keywords):
    exact = layer_results(stock, args, keywords, torch.float64)
    rounded = layer_results(stock, args, keywords)
    with running(backend):
        found = layer_results(fused, fused_args or args, keywords, device=device_of(backend))
    assert_accurate(found, exact, rounded)


def randomised(layer):
    """No parameter is left at zero, where a mistake could hide."""
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return layer


def twins(name, *args, **keywords):
    """Our layer and PyG's, with one `state_dict`."""
    stock = randomised(getattr(pyg, name)(*args, **keywords))
    fused = getattr(nk.nn, name)(*args, **keywords)
    fused.load_state_dict(stock.state_dict())
    return fused, stock


DROP_INS = ["GCNConv", "SAGEConv", "GCN2Conv", "GATConv", "GATv2Conv"]
LAYERS = [*DROP_INS, "NASCConv"]


class Square(torch.nn.Module):
    """Any layer, called as `layer(x, edge_index)` at one width."""

    def __init__(self, name, width=6, **keywords):
        super().__init__()
        args = (width, 0.25, 0.5, 2) if name == "GCN2Conv" else (width, width)
        if name.startswith("GAT") and width % 2 == 0:
            args = (width, width // 2, 2)
        self.conv = randomised(getattr(nk.nn, name)(*args, **keywords))
        self.takes_x0 = name == "GCN2Conv"

    def forward(self, x, *rest):
        return self.conv(x, x, *rest) if self.takes_x0 else self.conv(x, *rest)

    def stock(self):
        """A copy on PyG's path, which a hook forces on the layers that PyG does not have."""
        other = nk.unfuse(copy.deepcopy(self))
        if isinstance(other.conv, nk.nn.NASCConv):
            other.conv.register_propagate_forward_pre_hook(lambda *_: None)
        return other
