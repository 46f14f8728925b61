"""What calls cost under default routing, in saved bytes and in counts of torch's operations."""

import copy
from collections import Counter

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import nasc_kernels as nk
from nasc_kernels.bench.cases.published.meshes import Indexes
from nasc_kernels.runtime.measure import memory_use, saved_bytes
from nasc_kernels.runtime.records import Way
from python_tests.support import assert_accurate, with_gradients


@pytest.fixture
def any_size():
    """Here the costs choose."""


class Own(pyg.MessagePassing):
    """Its messages are `body(self, x_i, x_j, e)`."""

    def __init__(self, body, width=64, aggr="mean"):
        super().__init__(aggr)
        self.body, self.first = body, nn.Linear(3 * width, width)
        self.second = nn.Linear(width, width)

    def forward(self, x, edge_index, e=None):
        return self.propagate(edge_index, x=x, e=e)

    def message(self, x_i, x_j, e):
        return self.body(self, x_i, x_j, e)


def gated(s, i, j, e):
    return (i + j).sigmoid() * j


def inputs(nodes, edges, width):
    x, e = (torch.randn(count, width, requires_grad=True) for count in (nodes, edges))
    return x, torch.randint(nodes, (2, edges)), e


def beside_stock(measure, stock, *args):
    """The fused layer's figure, stock's, and the record of the fused call."""
    fused = nk.fuse(copy.deepcopy(stock))
    with nk.record_calls() as record:
        found = measure(lambda: fused(*args))
    return found, measure(lambda: stock(*args)), record


class Work(TorchDispatchMode):
    """Counts torch's operations, and the multiplications in its matrix products."""

    def __init__(self, call):
        super().__init__()
        self.calls, self.multiplications = Counter(), 0
        with self:
            call()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        self.calls[function] += 1
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.multiplications += out.numel() * len(args[-1])
        return out


def test_far_more_nodes_than_edges():
    found, stocks, _ = beside_stock(saved_bytes, Own(gated), *inputs(100_000, 17_000, 128)[:2])
    assert found <= stocks


@pytest.mark.parametrize("sizes", [(100, 2000, 64), (25_000, 500_000, 1)], ids=str)
def test_a_new_graph_that_is_small_or_narrow_is_not_prepared(sizes):
    found, stocks, record = beside_stock(Work, Own(gated, sizes[2]), *inputs(*sizes)[:2])
    assert not record.fused and found.calls == stocks.calls


class Splits(pyg.MessagePassing):
    def __init__(self):
        super().__init__()
        self.qkv, self.is_watched = nn.Linear(64, 3 * 64), None

    def forward(self, x, edge_index):
        self.is_watched = torch.overrides.has_torch_function([x])
        q, k, v = self.qkv(x).chunk(3, 1)
        return self.propagate(edge_index, q=q, k=k, v=v)

    def message(self, q_i, k_j, v_j):
        return (q_i + k_j).sigmoid() * v_j


@pytest.mark.parametrize(("edges", "gains"), [(6000, False), (20_000, True)])
def test_a_map_that_is_split_does_not_pass_for_wide_messages(edges, gains):
    layer = nk.fuse(Splits())
    with nk.record_calls() as record:
        layer(*inputs(300, edges, 64)[:2])
    assert layer.is_watched == bool(record.fused) == gains


def test_edge_conv_with_fewer_edges_than_nodes():
    layer = pyg.EdgeConv(nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 64)))
    args = inputs(10_000, 6000, 64)[:2]
    found, stocks, _ = beside_stock(saved_bytes, layer, *args)
    assert found <= stocks
    found, stocks, _ = beside_stock(Work, layer, *args)
    assert found.multiplications <= stocks.multiplications


def in_place(s, i, j, e):
    return s.second(s.first(torch.cat([i, j, e], 1)).relu_()).tanh()


def keeps(s, i, j, e):
    s.kept = s.first(torch.cat([i, j, e], 1))
    return s.second(s.kept.relu()).tanh()


@pytest.mark.parametrize("body", [in_place, keeps])
def test_each_linear_map_is_made_once(body):
    nodes, edges = 1500, 18_000
    found, _, record = beside_stock(Work, Own(body), *inputs(nodes, edges, 64))
    assert record.programs and found.multiplications == (2 * nodes + 2 * edges) * 64 * 64


@pytest.mark.parametrize("trains", [False, True])
def test_a_network_on_the_edges_takes_blocks_only_without_gradients(trains):
    layer = nk.fuse(Own(lambda s, i, j, e: s.second((j - i).relu()).tanh()))
    with torch.set_grad_enabled(trains), nk.record_calls() as record:
        layer(*inputs(1500, 18_000, 64))
    assert record.programs[0].ways == (Way.WHOLE if trains else Way.BLOCKS,)


def test_a_filter_whose_gradient_is_differentiated():
    x, _, e = args = inputs(1500, 18_000, 64)

    def with_forces(call):
        return saved_bytes(
            lambda: torch.autograd.grad(call().square().sum(), (x, e), create_graph=True)
        )

    found, stocks, record = beside_stock(with_forces, Own(lambda s, i, j, e: j * e), *args)
    assert record.fused and found <= stocks


def test_wide_features_on_two_edges_a_node():
    layer = pyg.GINEConv(nn.Identity())
    found, stocks, _ = beside_stock(saved_bytes, layer, *inputs(5000, 10_000, 304))
    assert found <= stocks


def test_residual_steps_before_torchscript_are_made_once():
    squash = torch.jit.CompilationUnit("def f(x):\n    return x.tanh()\n").f

    def body(s, i, j, e):
        h = j - i
        for _ in range(10):
            h = h + s.second(h)
        return squash(h)

    found, stocks, record = beside_stock(Work, Own(body), *inputs(1500, 18_000, 64))
    assert record.programs and found.multiplications <= 2 * stocks.multiplications


class Steps(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.steps = nn.ModuleList(Indexes(24, nn.Tanh) for _ in range(count))

    def forward(self, x, edge_index, e):
        for step in self.steps:
            x, e = step(x, edge_index, e)
        return x


def test_recomputing_a_whole_model_takes_work_in_step_with_its_depth():
    stock, args = Steps(12).double(), inputs(20, 400, 24)
    args = args[0].double(), args[1], args[2].double()
    fused = nk.fuse(copy.deepcopy(stock), include=Steps, recompute=True)
    found, stocks = (Work(lambda m=m: m(*args).sum().backward()) for m in (fused, stock))
    assert found.multiplications < 2 * stocks.multiplications
    assert_accurate(*([p.grad for p in m.parameters()] for m in (fused, stock)), bound=1e-9)


@pytest.mark.parametrize("aggr", ["sum", "mean"])
def test_recomputed_forces_keep_no_messages_of_a_kernel(aggr):
    x, edge_index, e = inputs(500, 8000, 32)
    stock = Own(gated, 32, aggr).double()
    x, fused = x.double(), nk.fuse(copy.deepcopy(stock), recompute=True)

    def forces(model):
        return torch.autograd.grad(model(x, edge_index).square().sum(), x, create_graph=True)

    assert_accurate(*(with_gradients(forces(m), [x]) for m in (fused, stock)), bound=1e-10)
    assert memory_use(lambda: forces(fused), "cpu").kept < e.double().nbytes
