"""Continuous filters, as force fields write them, through `fuse` and trained on forces."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nasc_kernels as nk
from nasc_kernels.backends import cpu
from nasc_kernels.bench.cases import published
from nasc_kernels.runtime.measure import memory_use
from python_tests import precision
from python_tests.derivatives import up_to, without_reference
from python_tests.support import (
    assert_accurate,
    explore,
    leaves_of,
    on_kernels,
    using,
    with_gradients,
)

NODES, EDGES, C, K = 14, 150, 24, 6
both_modes = pytest.mark.parametrize("recompute", [False, True], ids=["default", "recompute"])


class Edges:
    """What a message may read."""

    def __init__(self, x, v, offset, j):
        self.x, self.v, self.j, distance = x, v, j, offset.norm(dim=1, keepdim=True)
        self.basis = (distance * torch.arange(1, K + 1).to(x)).sin()
        self.cutoff, self.direction = distance.cos(), offset / distance


class Field(nn.Module):
    def __init__(self, message, how="sum"):
        super().__init__()
        self.message, self.how = message, how
        self.one, self.three = nn.Linear(K, C), nn.Linear(K, 3 * C)
        self.bare, self.phi = nn.Linear(K, C, bias=False), nn.Linear(C, 3 * C)
        self.first, self.second = nn.Linear(K, 70), nn.Linear(70, C)

    def net(self, basis, act=F.softplus):
        return self.second(act(self.first(basis)))

    def forward(self, x, v, pos, edge_index):
        j, i = edge_index
        messages = self.message(self, Edges(x, v, pos[j] - pos[i], j))
        return [self.reduced(m, i) for m in (messages if type(messages) is tuple else [messages])]

    def reduced(self, m, i):
        index = i.view(-1, *[1] * (m.dim() - 1)).expand(m.shape)
        out = m.new_zeros(NODES, *m.shape[1:])
        return out.scatter_reduce(0, index, m, self.how, include_self=self.how == "sum")


class Forces(nn.Module):
    def __init__(self, field):
        super().__init__()
        self.field = field

    def forward(self, x, v, pos, edge_index):
        outputs = self.field(x, v, pos, edge_index)
        energy = sum(out.square().sum() for out in outputs) / EDGES
        return *outputs, *torch.autograd.grad(energy, pos, create_graph=True)


def inputs(dtype=torch.float64, edges=EDGES):
    """The last node has no edges, and the one before it a single one."""
    j = torch.randint(NODES - 2, (edges,))
    i = (j + torch.randint(1, NODES - 2, (edges,))) % (NODES - 2)
    i[0] = NODES - 2
    shapes = (NODES, C), (NODES, 3, C), (NODES, 3)
    return *(torch.randn(s, dtype=dtype, requires_grad=True) for s in shapes), torch.stack([j, i])


def pair(message, recompute=False, how="sum", dtype=torch.float64):
    stock = Forces(Field(message, how)).to(dtype)
    return nk.fuse(copy.deepcopy(stock), include=Field, recompute=recompute), stock


def painn(s, e):
    a, b, c = torch.split(s.phi(e.x)[e.j] * (s.three(e.basis) * e.cutoff), C, dim=-1)
    return a, b.unsqueeze(1) * e.v[e.j] + c.unsqueeze(1) * e.direction.unsqueeze(2)


def painn_with_a_spare_axis(s, e):
    filters = s.three(e.basis[:, None]) * e.cutoff[..., None]
    a, b, c = (filters * s.phi(e.x[:, None])[e.j]).chunk(3, -1)
    return a, c * e.direction[..., None] + b * e.v[e.j]


def painn_scaled_and_sliced(s, e):
    m = s.phi(e.x)[e.j] * s.three(e.basis) / 3
    b, c = m[:, C : 2 * C] * 0.5, m[:, 2 * C :]
    return m[:, :C], 0.2 * (e.v[e.j] * b[:, None] - c[:, None] * e.direction[:, :, None])


def painn_with_the_axes_last(s, e):
    a, b, c = (s.phi(e.x)[e.j] * s.three(e.basis)).chunk(3, 1)
    return -a, b[..., None] * e.v.mT[e.j] + c[..., None] * e.direction[:, None]


def schnet(s, e):
    return e.x[e.j] * (s.net(e.basis, lambda z: F.softplus(z) - 0.7) * e.cutoff)


# Each with the ranks of the filters that its kernels see, where 0 is a whole one.
LEAN = {
    "linear": (lambda s, e: e.x[e.j] * s.one(e.basis), {K + 1}),
    "no bias": (lambda s, e: s.bare(e.basis) * e.x[e.j] * e.cutoff, {K}),
    "masked": (lambda s, e: e.x[e.j] * s.one(e.basis) * (e.cutoff > 0) * e.cutoff, {K + 1}),
    "vectors": (lambda s, e: e.v[e.j] * (s.one(e.basis) * e.cutoff)[:, None], {K + 1}),
    "painn": (painn, {K + 1}),
    "spare axis": (painn_with_a_spare_axis, {K + 1}),
    "scaled": (painn_scaled_and_sliced, {K + 1}),
    "axes last": (painn_with_the_axes_last, {K + 1}),
    "schnet": (schnet, {0}),
    "silu": (lambda s, e: e.v[e.j] * s.net(e.basis, F.silu)[:, None], {0}),
    "steep": (lambda s, e: e.x[e.j] * s.net(60 * e.basis), {0}),
}
WHOLE = {
    "tanh": lambda s, e: e.x[e.j] * s.net(e.basis, torch.tanh) * e.cutoff,
    "beta": lambda s, e: e.x[e.j] * s.net(e.basis, nn.Softplus(3, 1)),
    "twice": lambda s, e: (e.x[e.j] * (f := s.net(e.basis)), e.v[e.j] * f[:, None]),
    "squashed": lambda s, e: e.v[e.j] * s.one(e.basis).sigmoid()[:, None],
    "two filters": lambda s, e: s.one(e.basis) * s.bare(e.basis) * e.x[e.j] * e.cutoff,
    "given": lambda s, e: e.x[e.j] * e.basis.repeat(1, C // K) * e.cutoff,
    "constant rows": lambda s, e: e.x.detach()[e.j] * e.basis.repeat(1, C // K),
    "given parts": lambda s, e: (s.phi(e.x)[e.j] * e.basis.repeat(1, 3 * C // K)).chunk(3, 1),
}


def derivatives_of(model, args, order):
    return up_to(order, model(*args), [*args[:3], *model.parameters()])


def ranks_seen(fused, stock, order=1, args=None):
    args = args or inputs()
    with (
        using("cpu") as record,
        without_reference(),
        mock.patch.object(cpu, "filter_pass", wraps=cpu.filter_pass) as kernel,
    ):
        found = derivatives_of(fused, args, order)
    assert_accurate(found, derivatives_of(stock, args, order), bound=1e-9)
    return {call.args[1].sizes[-1] for call in kernel.call_args_list}, record


@both_modes
@pytest.mark.parametrize("name", LEAN)
def test_training_on_forces(name, recompute, monkeypatch):
    monkeypatch.setattr("nasc_kernels.routing.costs.CPU_BLOCK_ELEMENTS", 1)
    message, ranks = LEAN[name]
    found, record = ranks_seen(*pair(message, recompute))
    assert found == ranks and record.fused and not record.fallbacks


@pytest.mark.parametrize("name", WHOLE)
def test_filters_that_are_read_whole(name):
    assert ranks_seen(*pair(WHOLE[name]))[0] == {0}


@both_modes
@pytest.mark.parametrize("message", [painn, schnet])
def test_a_mean_and_a_third_derivative(message, recompute):
    assert ranks_seen(*pair(message, recompute, "mean"), order=2)[0]


@pytest.mark.parametrize("message", [painn, schnet])
def test_second_derivatives_by_the_weights(message):
    assert ranks_seen(*(model.field for model in pair(message)), order=2)[0]


@both_modes
@pytest.mark.parametrize("message", [painn, schnet])
def test_a_hessian_in_one_batch(message, recompute):
    args, batch = inputs(), torch.randn(2, NODES, 3, dtype=torch.float64)

    def rows(model):
        return torch.autograd.grad(model(*args)[-1], args[2], batch, is_grads_batched=True)

    assert_accurate(*map(rows, pair(message, recompute)), bound=1e-9)


@pytest.mark.parametrize("message", [painn, schnet])
def test_a_checkpoint_and_a_second_backward_pass(message):
    args = inputs()

    def run(model):
        with nk.use_backend("cpu"):
            out = checkpoint(model.field, *args, use_reentrant=False)[0]
            (forces,) = torch.autograd.grad(out.sin().sum(), args[2], create_graph=True)
            forces.square().sum().backward(retain_graph=True)
            return with_gradients([forces], list(model.parameters()))

    assert_accurate(*map(run, pair(message)), bound=1e-9)


@on_kernels
@pytest.mark.parametrize("name", ["no bias", "schnet"])
def test_on_each_back_end(backend, name):
    models, args = pair(LEAN[name][0], dtype=torch.float32), inputs(torch.float32, 30)
    assert precision.assert_as_precise(backend, *models, *args)


@pytest.mark.parametrize("message", [painn, schnet])
@pytest.mark.parametrize(
    ("scale", "offset", "autocast"),
    [(1, 100, None), (1e-12, 0, None), (1e8, 0, None), (1, 0, torch.bfloat16)],
)
def test_the_precision_rule(message, scale, offset, autocast):
    x, v, pos, edge_index = inputs(torch.float32)
    args = x * scale + offset, v * scale + offset, pos + offset, edge_index
    with mock.patch.object(precision, "running", using):
        models = pair(message, dtype=torch.float32)
        assert precision.assert_as_precise("cpu", *models, *args, autocast=autocast)


def test_factors_that_overflow_in_another_order():
    def message(s, e):
        return e.x[e.j] * s.bare(e.basis * 1e25) * (e.cutoff * 1e25)

    (x, *rest), models = inputs(torch.float32), pair(message, dtype=torch.float32)
    with nk.use_backend("cpu"):
        found, expected = (model.field(x * 1e-30, *rest) for model in models)
    assert_accurate(found, expected)


def test_terms_that_cancel_meet_on_each_edge():
    def message(s, e):
        return e.x[e.j] * s.one(e.basis * 0 + 1) - e.v[:, 0][e.j] * s.one(e.basis * 0 + 1)

    x, v, pos, edge_index = inputs(torch.float32, 3000)
    x = x + 1000
    models = (model.field for model in pair(message, dtype=torch.float32))
    with nk.use_backend("cpu"):
        found, expected = (model(x, x[:, None] + v / 100, pos, edge_index) for model in models)
    assert_accurate(found, expected)


def test_an_infinite_row_that_no_edge_reads():
    x, v, *rest = inputs()
    v = v.detach().index_fill(0, torch.tensor(NODES - 1), torch.inf).requires_grad_()
    with nk.use_backend("cpu"):
        found = [derivatives_of(model, (x, v, *rest), 1) for model in pair(painn)]
    assert_accurate(*found, bound=1e-9)


@pytest.mark.parametrize("name", ["linear", "no bias", "schnet"])
@pytest.mark.parametrize("squares_first", [False, True])
def test_the_variance_of_one_message_is_zero(name, squares_first):
    def message(s, e):
        m = LEAN[name][0](s, e)
        return (m * m, m) if squares_first else (m, m * m)

    with nk.use_backend("cpu"):
        means = pair(message, dtype=torch.float32)[0].field(*inputs(torch.float32))
    mean, of_squares = means[::-1] if squares_first else means
    assert torch.equal((mean * mean)[-2], of_squares[-2])


def test_operands_may_change_after_the_sum():
    class Changes(Field):
        def forward(self, x, v, pos, edge_index):
            (j, i), x = edge_index, x.clone()
            e = Edges(x, v, pos[j] - pos[i], j)
            cutoff, given = e.cutoff.detach(), e.basis.repeat(1, C // K)
            sums = [self.reduced(x[j] * (f * cutoff), i) for f in (given, self.net(e.basis))]
            x.mul_(2), given.mul_(3)
            return sums

    stock = Forces(Changes(None)).double()
    assert ranks_seen(nk.fuse(copy.deepcopy(stock), include=Changes), stock)[0] == {0}


def test_pygs_schnet():
    pos = (2.5 * torch.rand(80, 3, dtype=torch.float64)).requires_grad_()
    distance = torch.cdist(pos, pos).fill_diagonal_(9)
    edge_index = (distance < 2).nonzero().t()

    def graph(pos, batch):
        return edge_index, (pos[edge_index[0]] - pos[edge_index[1]]).norm(dim=-1)

    stock = pyg.SchNet(24, 72, 2, cutoff=2.0, interaction_graph=graph).double()
    element = torch.randint(1, 9, (80,))

    def run(model):
        (forces,) = torch.autograd.grad(model(element, pos).sum(), pos, create_graph=True)
        return with_gradients([forces], list(model.parameters()))

    with using("cpu") as record, mock.patch.object(cpu, "smooth", wraps=cpu.smooth) as kernel:
        found = run(nk.fuse(copy.deepcopy(stock)))
    assert kernel.called and record.fused and not record.fallbacks
    assert_accurate(found, run(stock), bound=1e-9)


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("name", ["schnet", "painn"])
def test_the_memory_goal(name):
    stock = published.build(name)
    own = stock.to("cpu")
    nk.fuse(own.module, include=own.include)
    assert memory_use(own.forward, "cpu").kept < 0.4 * memory_use(stock.forward, "cpu").kept


class Given(Field):
    """Its edges' features are arguments, so that each may have any scale."""

    def forward(self, x, v, basis, cutoff, direction, edge_index):
        e = SimpleNamespace(x=x, v=v, basis=basis, cutoff=cutoff, direction=direction)
        e.j, i = edge_index
        return [self.reduced(m, i) for m in leaves_of(self.message(self, e))]


def test_the_precision_rule_on_any_operands():
    def check(draw):
        stock = Given(LEAN[draw(st.sampled_from(list(LEAN)))][0])
        fused = nk.fuse(copy.deepcopy(stock), include=Given, recompute=draw(st.booleans()))
        edges = draw(st.sampled_from([30, 2500]))
        shapes = (NODES, C), (NODES, 3, C), (edges, K), (edges, 1), (edges, 3)
        args = [precision.operand(draw, *shape) for shape in shapes]
        autocast, edge_index = draw(precision.AUTOCASTS), inputs(edges=edges)[3]
        precision.assert_as_precise("cpu", fused, stock, *args, edge_index, autocast=autocast)

    with mock.patch.object(precision, "running", using):
        explore("cpu", check, 12)


@pytest.mark.parametrize("message", [painn, schnet])
def test_a_dispatch_mode_in_backward_sees_the_work(message):
    args, counts = inputs(), []

    def run(model):
        with nk.use_backend("cpu"):
            forces = model(*args)[-1]
        with FlopCounterMode(display=False) as counter:
            found = with_gradients([forces], list(model.parameters()))
        counts.append(counter.get_total_flops())
        return found

    assert_accurate(*map(run, pair(message)), bound=1e-9)
    assert counts[0] > counts[1] / 2
