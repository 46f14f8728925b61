"""Layers without a twin keep the precision rule, on the values that users bring."""

import copy
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import strategies as st
from torch.nn import Linear, ReLU, Sequential
from torch.nn import functional as F
from torch_geometric.utils import scatter

import nasc_kernels as nk
from python_tests import precision
from python_tests.precision import AUTOCASTS, HALVES, WHOLE, assert_as_precise, operand
from python_tests.support import explore, has_gained, on_kernels, small_graph, using

C, NODES = 20, 12
INDEX = small_graph()
E = INDEX.size(1)
both_modes = pytest.mark.parametrize("recompute", [False, True], ids=["default", "recompute"])


class Own(pyg.MessagePassing):
    """Its messages are `body(self, x_i, x_j, e, w)`, with wide and narrow edge features."""

    def __init__(self, body, aggr="sum"):
        super().__init__(aggr, node_dim=0)
        self.body, self.lin, self.few = body, Linear(C, C), Linear(3, C)
        self.two, self.three, self.mixed = Linear(2 * C, C), Linear(3 * C, C), Linear(C + 3, C)
        self.bias = torch.nn.Parameter(torch.randn(C))

    def forward(self, x, edge_index, e, w):
        return self.propagate(edge_index, x=x, e=e, w=w)

    def message(self, x_i, x_j, e, w):
        return self.body(self, x_i, x_j, e, w)


class Spread(Own):
    """Its own `aggregate` uses the messages on two routes."""

    def aggregate(self, inputs, index, dim_size):
        top = scatter(inputs, index, 0, dim_size, "max").detach()
        return scatter((inputs - top[index]).exp(), index, 0, dim_size)


class Factors(pyg.MessagePassing):
    def forward(self, x, edge_index, a, b):
        return self.propagate(edge_index, x=x, a=a, b=b)

    def message(self, x_j, a, b):
        return x_j * a * b * 3


def with_contrary_halves(layer):
    """Its map of `cat(x_i, x_j)` has learnt to take their difference."""
    layer.two.weight.data[:, C:] = -layer.two.weight.data[:, :C]
    return layer


MESSAGES = {
    "a map of a difference": lambda s, i, j, e, w: s.lin(j - i).relu(),
    "a difference in a cat": lambda s, i, j, e, w: s.two(torch.cat([i, j - i], 1)).tanh(),
    "a narrow difference": lambda s, i, j, e, w: s.few(j[:, :3] - i[:, :3]).relu(),
    "points": lambda s, i, j, e, w: s.mixed(torch.cat([j, j[:, :3] - i[:, :3]], 1)).relu(),
    "both ends": lambda s, i, j, e, w: F.leaky_relu(s.two(torch.cat([i, j], 1))),
    "mesh": lambda s, i, j, e, w: F.silu(s.three(torch.cat([i, j, e], 1))),
    "a bias last": lambda s, i, j, e, w: (j - i + s.bias).tanh(),
    "a number last": lambda s, i, j, e, w: (j - i - 0.5).sigmoid(),
    "a bias between": lambda s, i, j, e, w: (j + s.bias - i).tanh(),
    "features last": lambda s, i, j, e, w: (j - i + e).relu(),
    "features between": lambda s, i, j, e, w: (j - e + i).relu(),
    "features first": lambda s, i, j, e, w: j + (e - i),
    "an end twice": lambda s, i, j, e, w: j - i + j.tanh(),
    "projected features": lambda s, i, j, e, w: (j - i + s.few(w.type_as(j))).tanh(),
    "gated": lambda s, i, j, e, w: (i - j).sigmoid() * s.lin(j) * w[:, :1],
    "weight first": lambda s, i, j, e, w: w[:, :1] * (i + j).tanh() * j,
    "filter": lambda s, i, j, e, w: j * e,
    "a weight, then a filter": lambda s, i, j, e, w: j * w[:, :1] * e,
    "weights": lambda s, i, j, e, w: j * w[:, :1] * w[:, 1:2] * 3,
    "a share": lambda s, i, j, e, w: j * w[:, :1] / (w[:, 1:2] + 1),
    "a quotient": lambda s, i, j, e, w: (j - i) / (w[:, :1] + 1),
    "dot": lambda s, i, j, e, w: j * (i * j).sum(1, keepdim=True).tanh(),
    "heads": lambda s, i, j, e, w: (j.view(-1, 2, C // 2) * w[:, :2, None]).sum(1),
}


def holds(backend, stock, *args, autocast=None, recompute=False):
    """The record of the fused calls, which is empty if stock refuses the arguments."""
    fused = nk.fuse(copy.deepcopy(stock), recompute=recompute)
    with nk.record_calls() as record, mock.patch.object(precision, "running", using):
        assert_as_precise(backend, fused, stock, *args, autocast=autocast)
    return record


@pytest.mark.sampled(at_most=10)
@pytest.mark.parametrize("name", MESSAGES)
@both_modes
def test_messages(name, recompute):
    ran = []

    def check(draw):
        dtype = draw(st.sampled_from([torch.float32] * 4 + HALVES))
        x = operand(draw, NODES, C, dtypes=[dtype])
        e = operand(draw, E, C, dtypes=[dtype, dtype, torch.float32, *WHOLE[:1], *WHOLE[2:]])
        w = operand(draw, E, 3, dtypes=[dtype, dtype, torch.float32, *WHOLE], signed=False)
        aggr = draw(st.sampled_from(["sum", "sum", "mean", "max", "std", "own"]))
        stock = Spread(MESSAGES[name]) if aggr == "own" else Own(MESSAGES[name], aggr)
        stock = with_contrary_halves(stock) if draw(st.booleans()) else stock
        settings = {"autocast": draw(AUTOCASTS), "recompute": recompute}
        ran.append(holds("cpu", stock.to(dtype), x, INDEX, e, w, **settings))

    explore("cpu", check, 12 if recompute else 25)
    in_another_order = (
        "a map of a",
        "features between",
        "features first",
        "an end twice",
        "a weight, then",
    )
    assert any(each.programs if name.startswith(in_another_order) else each.fused for each in ran)


def net(inputs, depth=1, bias=True):
    layers = [Linear(inputs, C, bias=bias), ReLU()]
    return Sequential(*layers, *[Linear(C, C)] * (depth - 1))


LAYERS = {
    "PointNetConv": (lambda: pyg.PointNetConv(net(C + 3)), "x pos edges"),
    "PointNetConv, deep": (lambda: pyg.PointNetConv(net(C + 3, 2)), "x pos edges"),
    "PointNetConv, on positions": (lambda: pyg.PointNetConv(net(3, bias=False)), "none pos edges"),
    "PointGNNConv": (lambda: pyg.PointGNNConv(Linear(C, 3), net(C + 3), net(C)), "x pos edges"),
    "EdgeConv": (lambda: pyg.EdgeConv(net(2 * C)), "x edges"),
    "FeaStConv": (lambda: pyg.FeaStConv(C, C, heads=2), "x edges"),
    "LEConv": (lambda: pyg.LEConv(C, C), "x edges weight"),
    "GraphConv": (lambda: pyg.GraphConv(C, C, "mean"), "x edges weight"),
    "GINEConv": (lambda: pyg.GINEConv(net(C), edge_dim=3), "x edges attr"),
    "ResGatedGraphConv": (lambda: pyg.ResGatedGraphConv(C, C), "x edges"),
    "TransformerConv": (lambda: pyg.TransformerConv(C, 5, heads=4), "x edges"),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", LAYERS)
@both_modes
def test_pygs_layers(name, recompute):
    make, wanted = LAYERS[name]
    ran = []

    def check(draw):
        given = {
            "x": operand(draw, NODES, C),
            "pos": operand(draw, NODES, 3),
            "attr": operand(draw, E, 3),
            "weight": operand(draw, E, dtypes=[torch.float32, *HALVES, *WHOLE]),
            "edges": INDEX,
        }
        args = map(given.get, wanted.split())
        ran.append(holds("cpu", make(), *args, autocast=draw(AUTOCASTS), recompute=recompute))

    explore("cpu", check, 8 if recompute else 15)
    assert any(has_gained(each) if name == "PointNetConv, deep" else each.fused for each in ran)


@on_kernels
@pytest.mark.parametrize(
    ("name", "offset", "autocast"),
    [
        ("points", 50, torch.bfloat16),
        ("a narrow difference", 5e5, None),
        ("a bias last", 5e6, None),
        ("projected features", 1e6, None),
    ],
)
def test_neighbours_far_from_the_origin(backend, name, offset, autocast):
    args = offset + torch.randn(NODES, C) / 10, INDEX, torch.randn(E, C), torch.randn(E, 3)
    assert holds(backend, Own(MESSAGES[name]), *args, autocast=autocast).fused


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("x", "a", "b"),
    [
        (torch.randn(NODES, C), torch.randint(100, (E, 1), dtype=torch.uint8), 7),
        (torch.randn(NODES, C).bfloat16(), torch.rand(E, 1) > 0.5, 0.5),
        (torch.randn(NODES, C).half() / 1000, torch.full((E, 1), 300.0).half(), 300),
        (torch.randn(NODES, C) * 1e-20, torch.rand(E, 1) * 1e20, 1e20),
        (torch.randn(NODES, C) * 1e20, torch.rand(E, 1) * 1e-24, 1e-20),
    ],
    ids=["uint8", "mask", "fp16", "overflow", "underflow"],
)
@pytest.mark.parametrize("compiles", [False, True])
def test_each_factor_meets_the_rows(x, a, b, compiles):
    stock = Factors()
    if not compiles:
        record = holds("cpu", stock, x, INDEX, a, b)
        assert record.fused or record.programs
    torch.compiler.reset()
    fused = nk.fuse(copy.deepcopy(stock))
    fused = torch.compile(fused, backend="eager", fullgraph=True) if compiles else fused
    with nk.use_backend("cpu"):
        found, expected = fused(x, INDEX, a, b), stock(x, INDEX, a, b)
    assert found.dtype == expected.dtype
    assert (found - expected).abs().max() <= 4 * torch.finfo(x.dtype).eps * expected.abs().max()


def test_a_map_that_cancels_the_messages_offset_in_half_precision():
    """The map is made after the sum, which must not be rounded before it."""
    stock = Own(lambda s, i, j, e, w: s.lin((j + e).relu()))
    stock.lin.weight.data[:, C // 2 :] = -stock.lin.weight.data[:, : C // 2]
    x, e = torch.zeros(NODES, C).bfloat16(), (100 + torch.randn(E, C)).bfloat16()
    record = holds("cpu", stock.bfloat16(), x, INDEX, e, torch.ones(E))
    assert "linear_after_sum" in record.programs[0].rewrites


def test_a_share_of_huge_weights():
    def body(s, i, j, e, w):
        a = w[:, :1].exp()
        return j * a / scatter(a, INDEX[1], 0, NODES)[INDEX[1]]

    assert holds(
        "cpu", Own(body), torch.randn(NODES, C), INDEX, torch.ones(E), 60 - torch.rand(E, 3)
    ).fused


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("name", ["gated", "both ends", "weights", "projected features"])
def test_one_message_has_no_spread(name, autocast):
    ring = torch.stack([torch.arange(NODES), torch.arange(NODES).roll(1)])
    args = 30 * torch.randn(NODES, C), ring, torch.randn(NODES, C), torch.randn(NODES, 3)
    with using("cpu") as record, torch.autocast("cpu", autocast, enabled=autocast is not None):
        assert not nk.fuse(Own(MESSAGES[name], "std"))(*args).any()
        assert (nk.fuse(Spread(MESSAGES[name]))(*args) == 1).all()
    assert len(record.programs) == 2


def test_training_on_an_off_centre_point_cloud():
    """The model learns how far each point's neighbours reach, in a scene 50 wide."""
    centres = torch.rand(20, 1, 3) * 50
    pos = (centres + torch.randn(20, 16, 3) * 0.1).flatten(0, 1)
    nearest = torch.cdist(pos.double(), pos.double()).topk(8, largest=False).indices
    edges = torch.stack([nearest.flatten(), torch.arange(len(pos)).repeat_interleave(8)])
    target = 10 * (pos[nearest] - pos[:, None]).amax(1)
    local = Sequential(Linear(4, 64, bias=False), ReLU())
    local[0].weight.data *= 10
    stock = pyg.PointNetConv(local, Linear(64, 3), add_self_loops=False)

    def final_loss(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(60):
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.mse_loss(model(torch.zeros(len(pos), 1), pos, edges).float(), target)
            optimizer.zero_grad(), loss.backward(), optimizer.step()
        return loss.item()

    with nk.use_backend("cpu"), nk.record_calls() as record:
        found = final_loss(nk.fuse(copy.deepcopy(stock)))
    expected = final_loss(stock)
    assert record.fused == 60 and expected < 0.15
    assert found == pytest.approx(expected, rel=0.1)
