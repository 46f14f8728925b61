"""A matrix for each edge, in NNConv and in layers of its kind."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import strategies as st
from torch.nn import Linear, ReLU, Sequential, Tanh
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nasc_kernels as nk
from nasc_kernels.runtime.measure import peak_memory
from nasc_kernels.runtime.records import Way
from python_tests import precision
from python_tests.support import (
    assert_accurate,
    assert_layers_agree,
    explore,
    layer_results,
    on_kernels,
    running,
    small_graph,
)

IN, OUT, HIDDEN = 20, 18, 7
INDEX = small_graph(12, 70)
EDGES = INDEX.size(1)


def net(inputs=IN, outputs=OUT, *last, hidden=HIDDEN, bias=True):
    return Sequential(Linear(3, hidden), Tanh(), Linear(hidden, inputs * outputs, bias), *last)


def pair(stock, **options):
    return nk.fuse(copy.deepcopy(stock), **options), stock


def inputs(nodes=12, index=INDEX, width=IN):
    return torch.randn(nodes, width), index, torch.rand(index.size(1), 3)


class Own(pyg.MessagePassing):
    def __init__(self, form, aggr="sum", bias=True):
        super().__init__(aggr)
        self.net, self.form = net(bias=bias), form

    def forward(self, x, index, attr):
        return self.propagate(index, x=x, attr=attr)

    def message(self, x_i, x_j, attr):
        return self.form(x_j, self.net(attr), attr[:, :1] + 1, x_i)


def product(x, flat):
    return torch.bmm(x[:, None], flat.view(-1, IN, OUT)).squeeze(1)


FORMS = {
    "bmm": lambda x, m, *_: product(x, m),
    "from the left": lambda x, m, *_: (m.view(-1, OUT, IN) @ x.unsqueeze(2))[..., 0],
    "einsum": lambda x, m, *_: torch.einsum("ei,eio->eo", x, m.reshape(-1, IN, OUT)),
    "einsum from the left": lambda x, m, *_: torch.einsum("eoi,ei->eo", m.view(-1, OUT, IN), x),
    "sum": lambda x, m, *_: (x[:, :, None] * m.view(-1, IN, OUT)).sum(1),
    "sum from the left": lambda x, m, *_: (m.view(-1, OUT, IN) * x[:, None]).sum(dim=-1),
    "weighted": lambda x, m, w, _: w * product(x, m) / 3,
    "weighted factors": lambda x, m, w, _: product(x / w, m * w.sin() * 0.1),
    "of the target": lambda _, m, __, x_i: product(x_i, m),
}


def assert_spares_the_matrices(fused, stock, args, is_on_kernels=True):
    with nk.use_backend("cpu"), nk.record_calls() as record:
        found = layer_results(fused, args, dtype=torch.float64)
    assert_accurate(found, layer_results(stock, args, dtype=torch.float64), bound=1e-9)
    sizes = []
    saving = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), print)
    with nk.use_backend("cpu"), saving:
        fused(args[0].clone().requires_grad_(), *args[1:])
    assert bool(record.fused) == is_on_kernels
    assert max(sizes) < EDGES * IN * OUT or not is_on_kernels


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("aggr", "bias"), [("sum", True), ("mean", False), ("max", True)])
def test_each_way_to_write_it(form, aggr, bias):
    assert_spares_the_matrices(*pair(Own(FORMS[form], aggr, bias)), inputs())


@pytest.mark.parametrize(
    ("form", "aggr"),
    [
        (lambda x, m, _, x_i: product(x - x_i, m), "mean"),
        (lambda x, m, _, x_i: (product(x, m) + x_i[:, :OUT]).relu(), "sum"),
        (FORMS["bmm"], "std"),
        (FORMS["bmm"], ["sum", "min"]),
    ],
)
def test_other_vectors_and_other_uses(form, aggr):
    assert_spares_the_matrices(*pair(Own(form, aggr)), inputs())


@pytest.mark.parametrize(
    "form",
    [
        lambda x, m, *_: product(x, m.sin()),
        lambda x, m, *_: (x[:, :, None] * m.view(-1, IN, OUT)).sum(2),
        lambda x, m, *_: torch.einsum("ei,eio->ei", x, m.view(-1, IN, OUT)),
        lambda x, m, *_: product(x, m.view(-1, OUT, IN).transpose(1, 2).reshape(-1, IN * OUT)),
        lambda x, m, *_: product(x, 1 / (m + 9)),
    ],
)
def test_what_only_looks_like_it(form):
    assert_spares_the_matrices(*pair(Own(form)), inputs(), is_on_kernels=False)


class Steps(torch.nn.Module):
    """Plain indexing, with one set of matrices for several steps."""

    def __init__(self):
        super().__init__()
        self.net = net(IN, IN, hidden=3)

    def forward(self, x, index, attr):
        matrices = self.net(attr).view(-1, IN, IN)
        for _ in range(2):
            messages = torch.einsum("ei,eio->eo", x[index[0]], matrices)
            x = x.index_add(0, index[1], messages).tanh()
        return x


def test_matrices_that_the_module_holds():
    assert_spares_the_matrices(*pair(Steps(), include=Steps), inputs())


@on_kernels
@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_nn_conv_between_two_sets(backend, aggr):
    fused, stock = pair(pyg.NNConv((IN, 2), OUT, net(), aggr))
    index = small_graph(5, 24) % torch.tensor([[5], [3]])
    x, _, attr = inputs(5, index)
    with nk.use_backend("cpu"), nk.record_calls() as record:
        fused((x, x[:4, :2]), index, attr)
    assert Way.KERNEL in record.programs[0].ways
    assert_layers_agree(backend, fused, stock, (x, torch.randn(4, 2)), index, attr)


@pytest.mark.parametrize("aggr", ["add", "mean", "max"])
def test_precision(aggr):
    def check(draw):
        dtype = draw(st.sampled_from([torch.float32, torch.float32, *precision.HALVES]))
        last = Linear(3, IN * OUT)
        stock = pyg.NNConv(IN, OUT, draw(st.sampled_from([last, net()])), aggr, root_weight=False)
        x, attr = (precision.operand(draw, *s, dtypes=[dtype]) for s in ((12, IN), (EDGES, 3)))
        layers, autocast = pair(stock.to(dtype)), draw(precision.AUTOCASTS)
        checked.append(
            precision.assert_as_precise("cpu", *layers, x, INDEX, attr, autocast=autocast)
        )

    checked = []
    explore("cpu", check, 25)
    assert sum(checked) > len(checked) / 2


@pytest.mark.parametrize("aggr", ["add", "max"])
def test_forces_checkpoints_and_late_changes(aggr):
    def results(conv, call):
        x, attr = (each.double().requires_grad_() for each in given[::2])
        own = x.index_fill(0, torch.tensor(11), torch.inf)  # No edge reads this row.
        out = call(conv.double(), own, INDEX, attr)
        if call is torch.nn.Module.__call__:
            own.zero_()
        (force,) = torch.autograd.grad(out.sin().sum(), attr, create_graph=True)
        return force, *torch.autograd.grad(force.square().sum(), [x, attr, *conv.parameters()])

    (fused, stock), given = pair(pyg.NNConv(IN, OUT, net(), aggr, root_weight=False)), inputs()
    for call in (torch.nn.Module.__call__, lambda *a: checkpoint(*a, use_reentrant=False)):
        with running("cpu"):
            found = results(fused, call)
        assert_accurate(found, results(stock, call), bound=1e-9)


def test_a_dispatch_mode_sees_all_the_work():
    (fused, stock), args, counts = pair(pyg.NNConv(IN, OUT, net())), inputs(), []
    for conv in (fused, stock):
        with nk.use_backend("cpu"), FlopCounterMode(display=False) as counter:
            conv(*args)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("nodes", "edges", "network", "way"),
    [
        (100, 2500, lambda: net(32, 32, hidden=128), Way.KERNEL),
        (100, 2500, lambda: pyg.MLP([3, 64, 1024]), Way.KERNEL),
        (100, 2500, lambda: net(32, 32, ReLU()), None),
        (100, 600, lambda: net(32, 32), None),
        (1000, 33_000, lambda: Sequential(Linear(3, 1024), ReLU()), Way.BLOCKS),
    ],
)
def test_the_route_follows_the_size_of_the_matrices(nodes, edges, network, way):
    conv, args = (
        nk.fuse(pyg.NNConv(32, 32, network())),
        inputs(nodes, torch.randint(nodes, (2, edges)), 32),
    )
    with nk.record_calls() as record:
        peak = peak_memory(lambda: conv(*args).sum().backward(), "cpu")
    if way is None:
        assert record.fallbacks == ["NNConv: the call is too small to gain"]
    else:
        assert way in record.programs[0].ways and peak < edges * 1024 * 4
