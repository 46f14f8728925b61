"""Plain modules that gather and scatter by themselves, written in all the ways that people do."""

import copy
import io
import pickle
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.utils import scatter, softmax

import nasc_kernels as nk
from nasc_kernels.runtime.records import Way
from python_tests.support import assert_accurate, leaves_of, running, with_gradients

pytestmark = pytest.mark.usefixtures("small_blocks")
both_modes = pytest.mark.parametrize("recompute", [False, True], ids=["default", "recompute"])

C, N, E = 20, 30, 200


class Layer(nn.Module):
    """Its forward is `body(self, x, row, col, e)`."""

    def __init__(self, body, **modules):
        super().__init__()
        self.body, self.lin, self.gain = body, nn.Linear(C, C), nn.Parameter(torch.randn(C))
        self.mlp = nn.Sequential(nn.Linear(3 * C, C), nn.SiLU(), nn.Linear(C, C))
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x, edge_index, e):
        return self.body(self, x, *edge_index, e)

    def messages(self, x, row, col, e):
        return self.mlp(torch.cat([x[row], x[col], e], -1))


def mesh(s, x, row, col, e):
    m = s.messages(x, row, col, e)
    return total(m, col), e + m


def total(m, col, how="sum"):
    return scatter(m, col, 0, N, how)


def wide(col, m):
    return col[:, None].expand_as(m)


def inputs(edges=E, dtype=torch.float64):
    """The last node has no edges."""
    generator = torch.Generator().manual_seed(1)
    x, e = (torch.randn(n, C, generator=generator).to(dtype).requires_grad_() for n in (N, edges))
    return x, torch.randint(N - 1, (2, edges), generator=generator), e


def trained(model, args, call=None, order=1):
    """Outputs and gradients. The model gets tensors that it may change in place."""
    leaves = [*leaves_of(args), *model.parameters()]
    torch.manual_seed(5)
    args = [each.clone() if isinstance(each, torch.Tensor) else each for each in args]
    outputs = leaves_of(model(*args) if call is None else call(model, *args))
    if order == 2:
        loss = sum(out.sin().sum() for out in outputs)
        outputs = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    return with_gradients(outputs, leaves)


def agreed(stock, recompute, args=None, call=None, order=1, runs=True, **options):
    """The record of a fused copy, whose results and buffers are stock's."""
    stock, args = stock.double(), args or inputs()
    options = {"include": type(stock)} | options
    fused = nk.fuse(copy.deepcopy(stock), recompute=recompute, **options)
    with nk.record_calls() as record:
        found = trained(fused, args, call, order)
    assert_accurate(found, trained(stock, args, call, order), bound=1e-10)
    torch.testing.assert_close(dict(fused.named_buffers()), dict(stock.named_buffers()))
    assert not runs or (record.fused if recompute else record.programs)
    return record


def in_place(method, *args, **kwargs):
    """A scatter whose result is thrown away, since it has changed its first argument."""
    method(*args, **kwargs)
    return method.__self__


GATHERS = {
    "x[row]": lambda x, row: x[row],
    "x[row, :]": lambda x, row: x[row, :],
    "x[row, ...]": lambda x, row: x[row, ...],
    "x[..., row, :]": lambda x, row: x[..., row, :],
    "x[:, row]": lambda x, row: x[None][:, row][0],
    "by column": lambda x, row: x.T[:, row].T,
    "index_select": lambda x, row: x.index_select(-2, row),
    "by keyword": lambda x, row: torch.index_select(x, dim=0, index=row),
    "all by keyword": lambda x, row: torch.index_select(input=x, dim=0, index=row),
    "int32": lambda x, row: x[row.int()],
    "negative": lambda x, row: x[row - N],
    "strided": lambda x, row: x[torch.stack([row, row], 1)[:, 1]],
    "a slice beside": lambda x, row: torch.cat([x[row, :5], x[row, 5:]], 1),
    "a list": lambda x, row: x[row.tolist()],
    "a matrix": lambda x, row: x[row.view(-1, 2)].flatten(0, 1),
    "gather": lambda x, row: x.gather(0, row[:, None].expand(-1, C)),
    "embedding": lambda x, row: F.embedding(row, x),
}


@both_modes
@pytest.mark.parametrize("name", GATHERS)
def test_gathers(name, recompute):
    def body(s, x, row, col, e):
        return total(s.mlp(torch.cat([GATHERS[name](x, row), x[col], e], -1)), col)

    agreed(Layer(body), recompute)


def zeros(m):
    return m.new_zeros(N, C)


SCATTERS = {
    "index_add": lambda m, col, x: x.index_add(0, col, m),
    "index_add_": lambda m, col, x: in_place(x.clone().index_add_, 0, col, m),
    "into a view": lambda m, col, x: in_place(m.new_zeros(2, N, C)[1].index_add_, 0, col, m),
    "int32": lambda m, col, x: torch.index_add(x, -2, col.int(), source=m),
    "scatter_add": lambda m, col, x: x.scatter_add(0, wide(col, m), m),
    "scatter_add_": lambda m, col, x: in_place(zeros(m).scatter_add_, 0, wide(col, m), m),
    "repeated": lambda m, col, x: x.scatter_add(0, col[:, None].repeat(1, C), m),
    "by column": lambda m, col, x: x.T.index_add(1, col, m.transpose(0, 1)),
    **{
        f"scatter_reduce_ {how}": lambda m, col, x, how=how: in_place(
            zeros(m).scatter_reduce_, 0, wide(col, m), m, how, include_self=False
        )
        for how in ("sum", "mean", "amax", "amin")
    },
    **{how: lambda m, col, x, how=how: total(m, col, how) for how in ("mean", "max", "min")},
    "softmax": lambda m, col, x: total(softmax(m, col, num_nodes=N) * m, col),
    "attention": lambda m, col, x: total(softmax(m.sum(-1), col, num_nodes=N)[:, None] * m, col),
}
AS_WRITTEN = {
    "alpha": lambda m, col, x: x.index_add(0, col, m, alpha=2),
    "with self": lambda m, col, x: x.scatter_reduce(0, wide(col, m), m, "amax"),
    "mean with self": lambda m, col, x: x.scatter_reduce(0, wide(col, m), m, "mean"),
    "kept self": lambda m, col, x: x.scatter_reduce(0, wide(col, m), m, "amin", include_self=False),
    "by element": lambda m, col, x: x.scatter_add(0, (wide(col, m) + torch.arange(C)) % N, m),
    "fewer": lambda m, col, x: x.index_add(0, col[:50], m[:50]),
    "a mask": lambda m, col, x: x.index_add(0, col[col > 9], m[col > 9]),
    "index_put": lambda m, col, x: x.index_put((col,), m, accumulate=True),
    "integers": lambda m, col, x: total((m * 9).to(torch.int64), col, "max") * x,
    "prod": lambda m, col, x: total(m, col, "mul"),
}


@both_modes
@pytest.mark.parametrize("name", SCATTERS | AS_WRITTEN)
def test_scatters(name, recompute):
    def body(s, x, row, col, e):
        return (SCATTERS | AS_WRITTEN)[name](s.messages(x, row, col, e), col, x)

    record = agreed(Layer(body), recompute, order=2)
    assert not (recompute and name in SCATTERS and record.fallbacks)
    assert not any("each edge alone" in each and "scatter" in each for each in record.fallbacks)


@both_modes
@pytest.mark.parametrize("how", ["max", "min"])
@pytest.mark.parametrize("act", [F.relu, F.hardtanh, lambda m: m])
def test_ties_share_the_gradient(how, act, recompute):
    x, edge_index, e = inputs()
    args = x.detach().round().requires_grad_(), edge_index, e.detach().round().requires_grad_()
    layer = Layer(lambda s, x, row, col, e: total(act(x[row] - x[col] + e), col, how))
    agreed(layer, recompute, args)


class Holds(Layer):
    def __init__(self):
        super().__init__(mesh)
        self.register_buffer("edge_index", inputs()[1])

    def forward(self, x, e):
        return mesh(self, x, self.edge_index[0], self.edge_index[1], e)


class Reads(Layer):
    def forward(self, data):
        data.x, data.edge_attr = super().forward(data.x, data.edge_index, data.edge_attr)
        return data


def through_data(model, x, edge_index, e):
    data = model(Data(x, edge_index, e))
    return data.x, data.edge_attr


@both_modes
def test_wherever_the_edges_come_from(recompute):
    x, edge_index, e = inputs()
    agreed(Holds(), recompute, (x, e))
    agreed(Reads(mesh), recompute, call=through_data)
    for edges in ([*map(torch.clone, edge_index)], edge_index.T.contiguous().T):
        agreed(Layer(mesh), recompute, (x, edges, e))
    agreed(Layer(mesh), recompute, (x, EdgeIndex(edge_index, sparse_size=(N, N)), e))
    agreed(Layer(mesh), recompute, call=lambda m, x, edges, e: m(x=x, edge_index=edges, e=e))


@both_modes
def test_a_graph_in_place_of_the_edges(recompute):
    x, edge_index, e = inputs()
    stock = Layer(lambda s, x, row, col, e: total((x[row] + x[col]).tanh(), col)).double()
    fused = nk.fuse(copy.deepcopy(stock), include=Layer, recompute=recompute)
    with running("cpu"):
        found = trained(fused, (x, nk.Graph(edge_index, N), e))
    assert_accurate(found, trained(stock, (x, edge_index, e)), bound=1e-10)


@both_modes
@pytest.mark.parametrize("edges", [0, 1, 2, C, N, 3 * C])
def test_as_many_edges_as_something_else(edges, recompute):
    def body(s, x, row, col, e):
        h = s.lin(x).tanh() * s.gain
        out, e = mesh(s, h, row, col, e @ s.lin.weight.sin())
        return s.lin(out + h) * s.gain, e

    agreed(Layer(body), recompute, inputs(edges), runs=edges >= N)


@both_modes
def test_masks_are_no_indices(recompute):
    def body(s, x, row, col, e):
        kept = x[:, 0] > 0
        return x[kept], mesh(s, x, row[kept[row]], col[kept[row]], e[kept[row]])

    agreed(Layer(body), recompute)


@both_modes
@pytest.mark.parametrize(("end", "value"), [(0, N), (0, -N - 1), (1, N), (1, -1)])
def test_an_index_out_of_range_gets_torchs_error(end, value, recompute):
    x, edge_index, e = inputs()
    edge_index[end, 77] = value
    with pytest.raises((IndexError, RuntimeError)) as expected:
        Layer(mesh).double()(x, edge_index, e)
    with pytest.raises(expected.type) as found:
        nk.fuse(Layer(mesh).double(), include=Layer, recompute=recompute)(x, edge_index, e)
    assert str(found.value) == str(expected.value)


def nodes_first(s, x, row, col, e):
    m = s.messages(x, row, col, e)
    x += 1
    x += total(m, col)
    return x, m


def edges_in_place(s, x, row, col, e):
    m = s.messages(x, row, col, e)
    e += m
    return total(m, col), e


def messages_in_place(s, x, row, col, e):
    m = s.messages(x, row, col, e)
    before = total(m, col)
    m += e
    return before, total(m, col), m


def two_names(s, x, row, col, e):
    m = same = s.messages(x, row, col, e)
    half = m[:, :10]
    half *= 2
    m -= 1
    return total(same, col), half


def writes_columns(s, x, row, col, e):
    m = s.messages(x, row, col, e)
    later = m * 2
    m[:, 0] = 0
    m[row == col] = 1
    return total(m, col), total(later, col)


def another_name_for_an_input(s, x, row, col, e):
    same = e.contiguous()
    m = s.messages(x, row, col, same)
    same += m
    e *= 2
    return total(same, col), e


def copies_columns(s, x, row, col, e):
    m = x[row] * e
    copied = m[:, :10].contiguous()
    m += 1
    return total(m, col), total(copied, col)


def makes_a_leaf(s, x, row, col, e):
    offset = (x[row] - x[col]).detach().requires_grad_()
    energy = total(s.lin(offset).tanh(), col)
    return energy, torch.autograd.grad(energy.sum(), offset, create_graph=True)[0]


def shifts_the_edges(s, x, row, col, e):
    with torch.no_grad():
        row = row.clone()
        m = s.messages(x, row, col, e)
        row += 1
        both = total(m, col) + total(s.messages(x, row, col, e), col)
    return both * total(x[row] * e, col)


def clamps_a_weight(s, x, row, col, e):
    m = x[row] + s.gain
    s.gain.data.clamp_(min=0)
    return total(s.lin(m), col)


def activations(s, x, row, col, e):
    m = F.leaky_relu(s.messages(x, row, col, e), 0.2, inplace=True)
    m = nn.SiLU(inplace=True)(s.lin(m))
    m = F.elu_(m + e).clone().clamp_(max=1)
    return total(s.lin(m).relu_(), col), x[row].sigmoid_()


def residual_steps(s, x, row, col, e):
    for _ in range(3):
        m = s.messages(x, row, col, e)
        e += m
        x += total(m, col, "mean")
    return x, e


WRITES = [
    *(nodes_first, edges_in_place, messages_in_place, two_names, writes_columns, activations),
    *(another_name_for_an_input, shifts_the_edges, clamps_a_weight, residual_steps),
    *(copies_columns, makes_a_leaf),
]


@both_modes
@pytest.mark.parametrize("body", WRITES)
def test_writes_in_the_layer(body, recompute):
    agreed(Layer(body), recompute)


@both_modes
@pytest.mark.parametrize("written", ["x", "m", "e"])
def test_writes_after_the_layer(written, recompute):
    def body(s, x, row, col, e):
        m = s.messages(x, row, col, e)
        return total(m, col), m

    def call(model, x, edge_index, e):
        out, m = model(x, edge_index, e)
        target, term = {"x": (x, out), "m": (m, e), "e": (e, m)}[written]
        target += term
        out += 1
        return x, out, m, e

    if recompute and written == "e":  # Only a copy of edges × channels could prevent it.
        with pytest.raises(RuntimeError, match="changed in place between forward and backward"):
            agreed(Layer(body), recompute, call=call)
    else:
        agreed(Layer(body), recompute, call=call)


@both_modes
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_by_torchscript_is_never_missed(mode, recompute):
    double = torch.jit.CompilationUnit("def f(x):\n    return x.mul_(2)\n").f

    def body(s, x, row, col, e):
        m = s.messages(x, row, col, e)
        return double(x), double(e), total(m, col)

    stock = Layer(body).double()
    fused = nk.fuse(copy.deepcopy(stock), include=Layer, recompute=recompute)
    with mode():
        expected = stock(*map(torch.clone, inputs()))
        if mode is torch.enable_grad:
            with pytest.raises(RuntimeError, match=r"outside Python.*exclude"):
                fused(*map(torch.clone, inputs()))
        else:
            torch.testing.assert_close(fused(*map(torch.clone, inputs())), expected)


@dataclass
class Box:
    m: torch.Tensor


def stored_in_a_list(s, m):
    s.history = [m]


PLACES = {  # How an edge value leaves the call, and how it is found again.
    "tuple": (lambda s, m: (m,), lambda s, out: out[0]),
    "dict": (lambda s, m: {"m": m}, lambda s, out: out["m"]),
    "OrderedDict": (lambda s, m: OrderedDict(m=m), lambda s, out: out["m"]),
    "dataclass": (lambda s, m: Box(m), lambda s, out: out.m),
    "Data": (lambda s, m: Data(edge_attr=m), lambda s, out: out.edge_attr),
    "attribute": (lambda s, m: setattr(s, "last", m), lambda s, out: s.last),
    "inner attribute": (lambda s, m: setattr(s.lin, "last", m), lambda s, out: s.lin.last),
    "list": (stored_in_a_list, lambda s, out: s.history[0]),
}
VALUES = {
    "messages": lambda s, x, row, col, e: s.messages(x, row, col, e),
    "a sum of ends": lambda s, x, row, col, e: x[row] - x[col],  # A kernel passes this one by.
}


class Keeps(Layer):
    def __init__(self, place, value, detaches=False):
        super().__init__(None)
        self.place, self.value, self.detaches = place, value, detaches

    def forward(self, x, edge_index, e):
        m = VALUES[self.value](self, x, *edge_index, e)
        out = total(m.tanh(), edge_index[1])
        return out, PLACES[self.place][0](self, m.detach() if self.detaches else m)


@pytest.mark.sampled
@both_modes
@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("place", PLACES)
def test_a_gradient_by_an_edge_value_that_left_the_call(place, value, recompute):
    def call(model, *args):
        out, rest = model(*args)
        m = PLACES[place][1](model, rest)
        return out, m, torch.autograd.grad(out.sin().sum(), m, create_graph=True)[0]

    agreed(Keeps(place, value), recompute, call=call)


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.sampled
@both_modes
@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("detaches", [False, True])
def test_copies_of_an_edge_value_that_left_the_call(place, value, detaches, recompute):
    stock = Keeps(place, value, detaches).double()
    fused = nk.fuse(copy.deepcopy(stock), include=Keeps, recompute=recompute)
    expected = PLACES[place][1](stock, stock(*inputs())[1])
    kept = fused, fused(*inputs())[1]
    for copied in (reloaded, *[copy.deepcopy] * detaches):
        found = PLACES[place][1](*copied(kept))
        assert type(found) is torch.Tensor
        torch.testing.assert_close(found, expected)
    assert PLACES[place][1](*kept).detach().numpy().shape == (E, C)


@pytest.mark.sampled
@both_modes
@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("place", ["tuple", "dataclass"])
def test_an_edge_value_that_left_the_call_goes_on_to_any_layer(place, value, recompute):
    after = nn.ModuleList([Layer(mesh), pyg.GINEConv(nn.Identity()), pyg.GATConv(C, C, edge_dim=C)])
    stock = nn.ModuleList([Keeps(place, value), after])

    def call(model, x, edge_index, e):
        x, rest = model[0](x, edge_index, e)
        m = PLACES[place][1](model[0], rest)
        compiled = torch.compile(torch.sin, backend="aot_eager")
        return [layer(x, edge_index, m) for layer in model[1]], compiled(m)

    agreed(stock, recompute, call=call, include=Layer)


class Squash(nn.Module):
    def forward(self, m):
        self.saw = type(m)
        return m.tanh()


class Scripted(nn.Module):
    def forward(self, m):
        return m * m.sigmoid()


def whole_model(s, x, row, col, e):
    edge_index = torch.stack([row, col])
    x = s.nasc(s.gat(s.gcn(x, edge_index), edge_index, s.lin(e)), edge_index)
    x, e = s.layer(s.gin(x, edge_index, s.lin(e)), edge_index, e)
    x = x + s.left_out(x, edge_index, e)[0] + s.left_conv(x, edge_index)
    m = s.squash(s.scripted(s.hooked(s.messages(x, row, col, e))))
    return total(m * s.squash(x[row]), col), e


@both_modes
def test_a_whole_model(recompute):
    seen = []
    stock = Layer(
        whole_model,
        gcn=pyg.GCNConv(C, C),
        gat=pyg.GATConv(C, C, edge_dim=C),
        nasc=pyg.SAGEConv(C, C),
        gin=pyg.GINEConv(nn.Linear(C, C)),
        layer=Layer(mesh),
        left_out=Layer(
            lambda s, x, row, *rest: seen.append(type(x[row])) or mesh(s, x, row, *rest)
        ),
        left_conv=pyg.EdgeConv(nn.Linear(2 * C, C)),
        hooked=nn.Linear(C, C),
        scripted=torch.jit.script(Scripted()),
        squash=Squash(),
    )
    stock.hooked.register_forward_hook(lambda _, args, out: seen.append(type(args[0])) or out * 2)

    def call(model, *args):
        out = model(*args)
        assert model.squash.saw is torch.Tensor and len(model.hooked._forward_hooks) == 1
        return out

    left = ["left_out", "left_conv", "squash"]
    record = agreed(stock, recompute, call=call, include=Layer, exclude=left)
    assert record.fused >= 4 and set(seen) == {torch.Tensor}


@both_modes
def test_a_wrapper_still_shares_its_layers_sweep_in_an_included_model(recompute):
    conv = nk.nn.WithNASC(pyg.SAGEConv(C, C), C)
    model = Layer(lambda s, x, row, col, e: s.conv(x, torch.stack([row, col])), conv=conv).double()
    counts = []
    for include in ((), Layer):
        with nk.record_calls() as record:
            nk.fuse(model, include=include, recompute=recompute)(*inputs())
        counts.append(record.fused)
    assert counts[0] == counts[1] > 0


@both_modes
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_part_of_the_layer(reentrant, recompute):
    def body(s, x, row, col, e):
        joined = torch.cat([x[row], x[col], e], 1)
        m = checkpoint(s.mlp, joined, use_reentrant=reentrant)
        return total(checkpoint(lambda h: s.lin(h[row]), x, use_reentrant=reentrant) * m, col)

    def gradients(model):
        x, edge_index, e = inputs()
        model(x, edge_index, e).sin().sum().backward()
        return [x.grad, e.grad, *(p.grad for p in (*model.mlp.parameters(), model.lin.weight))]

    stock = Layer(body).double()
    fused = nk.fuse(copy.deepcopy(stock), include=Layer, recompute=recompute)
    assert_accurate(gradients(fused), gradients(stock), bound=1e-10)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("is_batched", [False, True])
def test_dropout_draws_stocks_mask_by_default(inplace, is_batched):
    def body(s, x, row, col, e):
        x = torch.stack([x, -x]) if is_batched else x
        m = F.dropout(s.lin(x[..., row, :] + e), 0.3, inplace=inplace)
        return x.index_add(-2, col, s.lin(m)), F.dropout(x[..., col, :])

    agreed(Layer(body), recompute=False)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_recomputed_dropout_repeats_its_mask(inplace, is_checkpointed):
    def body(s, x, row, col, e, drop=lambda m: F.dropout(m, 0.25, inplace=inplace)):
        m = drop(s.messages(x, row, col, e))
        return total(s.lin(m).tanh(), col), total(m, row, "max"), total(x[row] * m, col), m

    def call(model, *args):
        return checkpoint(model, *args, use_reentrant=False) if is_checkpointed else model(*args)

    fused = nk.fuse(Layer(body).double(), include=Layer, recompute=True)
    with nk.record_calls() as record:
        found = trained(fused, inputs(), call)
    mask = found[3] != 0
    assert record.fused and not record.fallbacks and 0.7 < mask.double().mean() < 0.8
    assert len(mask.unique(dim=0)) > 0.9 * E and (mask != (fused(*inputs())[3] != 0)).any()
    stock = nk.unfuse(fused)
    stock.body = lambda *args: body(*args, drop=lambda m: m * mask / 0.75)
    assert_accurate(found, trained(stock, inputs()), bound=1e-10)


@both_modes
@pytest.mark.parametrize(("rate", "training"), [(0.0, True), (1.0, True), (0.5, False)])
def test_dropout_that_draws_nothing(rate, training, recompute):
    def body(s, x, row, col, e):
        return total(F.dropout(s.messages(x, row, col, e), rate, training) + e, col)

    agreed(Layer(body), recompute)


@both_modes
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_batch_norm(options, training, recompute):
    def body(s, x, row, col, e):
        m = s.norm(s.messages(x, row, col, e) + 3).relu()
        return total(m, col), total(s.norm(s.lin(m) + s.norm(e)), col, "max"), s.norm(x)

    stock = Layer(body, norm=nn.BatchNorm1d(C, **options)).train(training)
    record = agreed(stock, recompute, order=2)
    assert not (recompute and record.fallbacks)


def test_recomputed_batch_norm_keeps_its_digits_far_from_zero():
    def body(s, x, row, col, e):
        return total(s.norm(x[row] * e + 1000).tanh(), col)

    stock, args = Layer(body, norm=nn.BatchNorm1d(C)), inputs(dtype=torch.float32)
    with running("cpu"):
        found = trained(nk.fuse(copy.deepcopy(stock), include=Layer, recompute=True), args)
    rounded = trained(copy.deepcopy(stock), args)
    assert_accurate(found, trained(stock.double(), inputs()), rounded)


@pytest.mark.parametrize(
    ("change", "recompute", "words"),
    [
        (nn.Dropout(inplace=True), False, "dropout needs all the edges at once"),
        (nn.Dropout(1.0), True, "this call of dropout is not known"),
        (lambda m: m.fill_diagonal_(0), True, "fill_diagonal_ is not known"),
        (lambda m: m[:, :5].mul_(2).repeat(1, 4) + m, True, "mul_ changes an edge value that is"),
    ],
)
def test_a_reason_names_what_stopped_the_call(change, recompute, words):
    layer = Layer(lambda s, x, row, col, e: total(change(s.messages(x, row, col, e)), col))
    (reason,) = agreed(layer, recompute).fallbacks
    assert reason.startswith(f"Layer: {words}")


@both_modes
@pytest.mark.parametrize("how", ["sum", "max"])
def test_a_batch_of_gradients_and_a_second_backward(how, recompute):
    def call(model, x, *rest):
        out = model(x, *rest)
        upstream = torch.randn(3, N, C, dtype=x.dtype)
        return x * torch.autograd.grad(out, x, upstream, True, is_grads_batched=True)[0], out

    layer = Layer(lambda s, x, row, col, e: total(s.messages(x, row, col, e).tanh(), col, how))
    agreed(layer, recompute, call=call)


@both_modes
def test_an_exception_leaves_nothing_behind(recompute):
    def body(s, x, row, col, e):
        s.last = s.hooked(x[row]) + x[col]
        return mesh(s, x, row, col, e[:, : s.columns])

    stock = Layer(body, hooked=nn.Tanh()).double()
    stock.hooked.register_forward_hook(lambda *_: None)
    fused = nk.fuse(copy.deepcopy(stock), include=Layer, recompute=recompute)
    for model in (stock, fused):
        model.columns = 5
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(*inputs())
        model.columns = C
    torch.testing.assert_close(fused.last, stock.last)
    assert not fused.hooked._forward_pre_hooks and type(inputs()[0][inputs()[1][0]]) is torch.Tensor
    with nk.record_calls() as record:
        assert_accurate(trained(fused, inputs()), trained(stock, inputs()), bound=1e-10)
    assert record.programs


@both_modes
def test_threads_share_a_model(recompute):
    meeting = threading.Barrier(3, timeout=60)

    def body(s, x, row, col, e):
        m = s.messages(x, row, col, e)
        meeting.wait()
        return total(s.hooked(m), col), s.conv(x, torch.stack([row, col]))

    stock = Layer(body, hooked=nn.Tanh(), conv=pyg.GCNConv(C, C)).double()
    stock.hooked.register_forward_hook(lambda _, args, out: out * 2)
    fused = nk.fuse(copy.deepcopy(stock), include=Layer, recompute=recompute)

    def run(model, edges):
        with nk.use_backend("cpu"), nk.record_calls() as record:
            return trained(model, inputs(edges)), record.programs

    with ThreadPoolExecutor(3) as pool:
        found, expected = (list(pool.map(run, [m] * 3, (100, 150, E))) for m in (fused, stock))
    for (mine, programs), (theirs, _) in zip(found, expected, strict=True):
        assert programs
        assert_accurate(mine, theirs, bound=1e-10)


class Plain(nn.Module):
    """TorchScript can read this one."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(3 * C, C), nn.SiLU(), nn.Linear(C, C), nn.Tanh())

    def forward(self, x, edge_index, e):
        row, col = edge_index[0], edge_index[1]
        return x.index_add(0, col, self.mlp(torch.cat([x[row], x[col], e], 1)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Plain(), Plain()])
        self.conv = pyg.EdgeConv(nn.Sequential(nn.Linear(2 * C, C), nn.GELU(), nn.Linear(C, C)))

    def forward(self, x, edge_index, e):
        for layer in self.layers:
            x = layer(x, edge_index, e)
        return self.conv(x, edge_index)


def programs_of(model):
    with nk.record_calls() as record:
        model(*inputs(dtype=torch.float32))
    return record.programs


def test_selectors():
    def count(include, exclude=()):
        model = Net()
        nk.fuse(model, exclude, include=include(model) if callable(include) else include)
        return sum(each.module == "Plain" for each in programs_of(model))

    assert [count(()), count([Plain]), count("layers.1"), count([Plain], "layers.0")] == [
        0,
        2,
        1,
        1,
    ]
    assert count(lambda model: model.layers[0]) == 1 and count(lambda m: iter(m.layers)) == 2
    for include, error, words in [
        ("layers.2", ValueError, "include names 'layers.2'"),
        (Plain(), ValueError, "from outside the model"),
        ("layers", ValueError, "ModuleList, which has no forward"),
        (True, TypeError, "include takes modules"),
    ]:
        with pytest.raises(error, match=words):
            nk.fuse(Net(), include=include)
    with pytest.raises(TypeError, match="recompute must be"):
        nk.fuse(Net(), recompute="yes")
    with pytest.warns(UserWarning, match="name modules that gather and scatter in include"):
        nk.fuse(Plain())


@both_modes
@pytest.mark.parametrize("copied", [copy.deepcopy, reloaded])
def test_copies_stay_fused_and_unfuse_leaves_no_trace(copied, recompute):
    model = nk.fuse(Net(), "layers.0", include=[Net, Plain], recompute=recompute)
    assert programs_of(copied(model)) == programs_of(model) != []
    assert b"nasc_kernels" not in pickle.dumps(nk.unfuse(model)) and not programs_of(model)


TOOLS = {
    "compile": lambda model, args: torch.compile(model, backend="eager", fullgraph=True),
    "export": lambda model, args: torch.export.export(model, args).module(),
    "trace": torch.jit.trace,
    "script": lambda model, args: torch.jit.script(model),
    "fx": lambda model, args: torch.fx.symbolic_trace(model.layers[0]),
    "func": lambda m, _: lambda x, *rest: torch.func.jvp(lambda x: m(x, *rest), (x,), (x + 1,))[1],
}


@pytest.mark.sampled
@both_modes
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_compilers_and_tracers(tool, recompute):
    torch.compiler.reset()
    stock, args = Net().double(), inputs()
    fused = nk.fuse(copy.deepcopy(stock), include=[Net, Plain], recompute=recompute)
    expected = TOOLS[tool](stock, args) if tool in ("fx", "func") else stock
    found = with_gradients([TOOLS[tool](fused, args)(*args)], leaves_of(args))
    assert_accurate(found, with_gradients([expected(*args)], leaves_of(args)), bound=1e-10)


@both_modes
def test_containers_may_be_included(recompute):
    listed = pyg.Sequential("x, edges, e", [(Plain(), "x, edges, e -> x"), nn.Linear(C, C)])
    agreed(listed, recompute)
    agreed(torch.fx.symbolic_trace(Plain()), recompute, include="")


def test_compare_suggests_the_options_and_takes_them():
    model, args = Net(), inputs(dtype=torch.float32)
    advice = " ".join(nk.compare(model, *args).suggestions)
    assert "include=[Plain]" in advice and "recompute=True would save memory in EdgeConv" in advice
    report = nk.compare(model, *args, include=Plain, recompute=True)
    assert report.is_rounding and not report.suggestions and not report.fallbacks
    assert report.programs.keys() == {"layers.0", "layers.1", "conv"}
    assert all(Way.BLOCKS in each.ways for each in report.programs.values())
    assert "fused: layers.0 (in blocks" in repr(report) and type(model.layers[0]) is Plain


@both_modes
def test_compare_a_whole_included_model(recompute):
    report = nk.compare(Net(), *inputs(dtype=torch.float32), include=Net, recompute=recompute)
    assert report.is_rounding and report.programs["model"].module == "Net"
    assert not any("include" in each for each in report.suggestions)
