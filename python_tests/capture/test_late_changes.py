"""Whatever changes a tensor during or after a call changes the result only as it changes PyG's."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn import functional as F

import nasc_kernels as nk
from python_tests.capture.test_own_messages import Cube
from python_tests.support import assert_accurate, small_graph, with_gradients

C = 20  # Wide enough that edge features are not copied for being small.
INDEX = small_graph()
E = INDEX.size(1)


class Own(pyg.MessagePassing):
    def __init__(self, body, aggr="sum"):
        super().__init__(aggr, node_dim=0)
        self.body, self.norm = body, torch.nn.BatchNorm1d(C, momentum=0.9)
        self.two, self.few = torch.nn.Linear(2 * C, C), torch.nn.Linear(2, C)
        self.scale = torch.nn.Parameter(torch.rand(C) + 0.5)

    def forward(self, x, e, w):
        self.x, self.e, self.w = x, e, w
        return self.propagate(INDEX, x=x, e=e, w=w)

    def message(self, x_i, x_j, e, w):
        return self.body(self, x_i, x_j, e, w)


def operands():
    torch.manual_seed(3)
    return [torch.randn(shape, dtype=torch.float64) for shape in ((12, C), (E, C), (E, 2))]


def assert_equals_stock(stock, run):
    expected = run(copy.deepcopy(stock).double())
    with nk.use_backend("cpu"), nk.record_calls() as record:
        assert_accurate(run(nk.fuse(copy.deepcopy(stock).double())), expected, bound=1e-9)
    return record


@torch.jit.script
def zero_a_column(h: torch.Tensor) -> torch.Tensor:
    h[:, 0] = 0
    return h


@torch.jit.script
def double_it(h: torch.Tensor) -> None:
    h.mul_(2)


@torch.jit.script
def first_half(h: torch.Tensor) -> torch.Tensor:
    return h[:, :10]


def statistics_change(s, i, j, e, w):
    out = j + i - s.norm.running_mean
    s.norm(e)
    return out


def numpy_changes(name):
    def body(s, i, j, e, w):
        out = (j + e + 0 * i).relu() if name == "x" else (j + e).relu() * w[:, :1].detach()
        getattr(s, name).detach().numpy()[:] *= 3
        return out

    return body


def script_changes_a_factor(s, i, j, e, w):
    shift = w[:, :1].clone()
    out = (j + i + shift).relu()
    double_it(shift)
    return out


def operator_changes_the_features(s, i, j, e, w):
    out = (j + e).relu()
    torch.ops.aten.mul.out(e.detach(), e.detach(), out=e.detach())
    return out


def script_changes_an_alias(s, i, j, e, w):
    h = j + i
    earlier, view = h + e, h.view(-1, 2, 10)
    double_it(view)
    return h * earlier


def python_changes_a_scripts_view(s, i, j, e, w):
    h = j + i
    first_half(h).mul_(3)
    return h


def both_change(s, i, j, e, w):
    h = j * e
    double_it(h)
    h.add_(i)
    return zero_a_column(h) * j


DURING = {
    "running statistics": statistics_change,
    **{f"numpy changes {name}": numpy_changes(name) for name in "xe"},
    "a script changes a term": script_changes_a_factor,
    "an operator's out": operator_changes_the_features,
    "a script changes a sum": lambda s, i, j, e, w: zero_a_column(j + i),
    "a script changes a gather": lambda s, i, j, e, w: (zero_a_column(j), j + i)[1],
    "a script changes an alias": script_changes_an_alias,
    "Python changes a script's view": python_changes_a_scripts_view,
    "both change it": both_change,
}


@pytest.mark.parametrize("has_grad", [True, False])
@pytest.mark.parametrize("name", DURING)
def test_a_change_during_the_message(name, has_grad):
    def run(layer):
        leaves = [t.requires_grad_() for t in operands()]
        with torch.set_grad_enabled(has_grad):
            out = layer(*(t * 1 for t in leaves))
        return with_gradients([out], leaves) if has_grad else [out]

    assert assert_equals_stock(Own(DURING[name]), run).programs


@pytest.mark.parametrize("which", range(3))
def test_a_buffer_that_numpy_already_shares(which):
    def body(s, i, j, e, w):
        out = (j + i + e).tanh() * w[:, :1]
        s.buffer[:] = 0
        return out

    def run(layer):
        arrays = [t.numpy().copy() for t in operands()]
        layer.buffer = arrays[which]
        return [layer(*map(torch.from_numpy, arrays))]

    assert assert_equals_stock(Own(body), run).fused == 1


AFTER = {
    "relu": lambda s, i, j, e, w: (j + e).relu(),
    "difference": lambda s, i, j, e, w: (j - i - e).tanh() * j,
    "filter": lambda s, i, j, e, w: j * e,
    "weight": lambda s, i, j, e, w: j * w[:, :1],
    "two weights": lambda s, i, j, e, w: j * w[:, :1] / w[:, 1:],
    "few features": lambda s, i, j, e, w: F.silu(j + s.few(w)),
    "no bias": lambda s, i, j, e, w: F.silu(j + F.linear(w, s.few.weight)),
    "joined": lambda s, i, j, e, w: s.two(torch.cat([j, e], 1)).relu(),
    "shift": lambda s, i, j, e, w: (j - i + s.scale).sigmoid(),
    "dot": lambda s, i, j, e, w: j * (i * j).sum(1, keepdim=True),
    "dot by head": lambda s, i, j, e, w: (i.view(-1, 2, 10) * j.view(-1, 2, 10)).sum(2),
    "a view's square": lambda s, i, j, e, w: j.view(-1, 2, 10).square().flatten(1) * w[:, :1],
    "custom": lambda s, i, j, e, w: Cube.apply(j + e),
}


@pytest.mark.parametrize("aggr", ["sum", pytest.param("max", marks=pytest.mark.sampled)])
@pytest.mark.parametrize("trains", ["x", "e", "xew"])
@pytest.mark.parametrize("name", AFTER)
def test_a_change_before_backward(name, trains, aggr):
    """Where PyG's gradients stay as they were, so do ours."""
    stock = Own(AFTER[name], aggr).double()
    fused = nk.fuse(copy.deepcopy(stock))

    def run(layer, which=None, change=None):
        layer = copy.deepcopy(layer)
        given = [t.requires_grad_(n in trains) for n, t in zip("xew", operands(), strict=True)]
        tensors = [*given, layer.few.weight, layer.scale]
        with nk.use_backend("cpu"), nk.record_calls() as record:
            out = layer(*given) + layer.scale.sum()
        assert record.fused or type(layer) is Own or name == "custom"
        if change is not None:
            change(tensors[which].detach())
        return with_gradients([out], [t for t in (*tensors, layer.two.weight) if t.requires_grad])

    expected = run(stock)
    for which in range(5):
        for change in (lambda t: t.neg_(), lambda t: t.numpy().fill(1)):
            try:
                after = run(stock, which, change)
            except RuntimeError:
                continue
            if all(map(torch.equal, after, expected)):
                assert_accurate(run(fused, which, change), expected, bound=1e-9)
