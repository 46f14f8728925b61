import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn import Linear
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

import nasc_kernels as nk
from nasc_kernels.nn import WithNASC
from python_tests.support import (
    KERNELS,
    assert_accurate,
    assert_layers_agree,
    layer_results,
    randomised,
    small_graph,
)

pytestmark = pytest.mark.usefixtures("any_size")

EDGES = small_graph()
CONVS = {
    "gcn": lambda out: pyg.GCNConv(6, out),
    "sg": lambda out: pyg.SGConv(6, out),
    "sage": lambda out: pyg.SAGEConv(6, out),
    "sage max": lambda out: pyg.SAGEConv(6, out, aggr="max"),
    "graph mean": lambda out: pyg.GraphConv(6, out, aggr="mean"),
    "gin": lambda out: pyg.GINConv(Linear(6, out), train_eps=True),
    "gin mean": lambda out: pyg.GINConv(Linear(6, out), train_eps=True, aggr="mean"),
    "gat": lambda out: pyg.GATConv(6, out, 2, concat=False),
    "gatv2": lambda out: pyg.GATv2Conv(6, out // 2, 2, residual=True),
    "transformer": lambda out: pyg.TransformerConv(6, out // 2, 2, bias=False),
}


class ByHand(torch.nn.Module):
    """The formula on PyG's own layer, with a copy of the wrapper's weights."""

    def __init__(self, layer):
        super().__init__()
        self.layer = nk.unfuse(copy.deepcopy(layer))

    def forward(self, x, edges, weight=None):
        layer, own = self.layer, []
        hook = layer.conv.register_propagate_forward_hook(lambda *a: own.append(a[2].clone()))
        takes_weight = isinstance(layer.conv, pyg.GCNConv | pyg.SGConv | pyg.GraphConv)
        y = layer.conv(x, edges, *[weight] * takes_weight).relu()
        hook.remove()
        weight = x.new_ones(edges.size(1)) if weight is None else weight
        if layer.neighbors == "own":
            h = own[0] if own[0].dim() == 2 or layer.conv.concat else own[0].mean(1)
            h = h.flatten(1)
        else:
            if layer.neighbors == "sym":
                edges, weight = gcn_norm(edges, weight, x.size(0))
            reduce = "mean" if layer.neighbors == "mean" else "sum"
            h = scatter(x[edges[0]] * weight[:, None], edges[1], 0, x.size(0), reduce)
        h = h if layer.lin_match is None else layer.lin_match(h)
        alpha = layer.alpha
        if layer.lin_gate is not None:
            alpha = layer.lin_gate(torch.cat([x, h], 1)).sigmoid()
        skip = x + h if alpha is None else alpha * x + (1 - alpha) * h
        if layer.dense:
            return torch.cat([y, skip], 1)
        return y + (skip if layer.lin_skip is None else layer.lin_skip(skip))


def wrapped(name, out=6, **options):
    layer = nk.fuse(WithNASC(CONVS[name](out), 6, out_channels=out, **options))
    layer(torch.randn(12, 6), EDGES)
    return randomised(layer)


@pytest.mark.parametrize("neighbors", ["mean", "sym", "own"])
@pytest.mark.parametrize("name", CONVS)
@pytest.mark.parametrize("out", [6, 4])
def test_the_formula_around_any_layer(name, neighbors, out):
    layer = wrapped(name, out, neighbors=neighbors)
    assert_layers_agree("cpu", layer, ByHand(layer), torch.randn(12, 6), EDGES)
    assert "propagate" not in vars(layer.conv)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("neighbors", ["mean", "own"])
@pytest.mark.parametrize(
    "options", [{"alpha": "channel"}, {"alpha": None}, {"alpha": 0.3, "dense": True}]
)
def test_options(backend, neighbors, options):
    layer = wrapped("gatv2", neighbors=neighbors, **options)
    assert_layers_agree(backend, layer, ByHand(layer), torch.randn(12, 6), EDGES)


@pytest.mark.parametrize(
    ("name", "neighbors"), [("gcn", "sym"), ("graph mean", "mean"), ("sage", "mean")]
)
def test_edge_weights_reach_h_and_the_layers_that_take_them(name, neighbors):
    layer, args = wrapped(name, neighbors=neighbors), (torch.randn(12, 6), EDGES)
    weight = torch.rand(EDGES.size(1))
    found = layer_results(layer, args, {"edge_weight": weight})
    assert_accurate(found, layer_results(ByHand(layer), args, {"weight": weight}))


@pytest.mark.parametrize(
    ("name", "neighbors", "calls"),
    [
        *[(name, "mean", 1) for name in ("sage", "graph mean", "gin mean")],
        *[(name, "sym", 1) for name in ("gcn", "sg")],
        ("gin", "mean", 2),
        ("gatv2", "own", 1),
        *[(name, "own", 1) for name in ("gcn", "sage", "sage max", "gin")],
    ],
)
def test_the_edges_are_swept_once_where_the_aggregate_is_shared(name, neighbors, calls):
    layer = wrapped(name, neighbors=neighbors)
    with nk.record_calls() as record:
        layer(torch.randn(12, 6), EDGES)
    assert (record.fused - (neighbors == "own"), record.fallbacks) == (calls, [])  # Less the mix.


@pytest.mark.sampled(at_most=3)
@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(
    ("name", "neighbors"),
    [(name, kind) for name in ("sage", "sage max", "gin mean") for kind in ("own", "mean")],
)
def test_compiled(name, neighbors, is_fused):
    layer, x = wrapped(name, neighbors=neighbors), torch.randn(12, 6)
    layer = layer if is_fused else nk.unfuse(layer)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="eager", fullgraph=torch.__version__ >= "2.13")
    for _ in range(2):
        assert_accurate([compiled(x, EDGES)], [ByHand(layer)(x, EDGES)])
    assert "propagate" not in vars(layer.conv) and not layer.conv._propagate_forward_hooks


def test_a_stock_layer_is_heard_after_a_graph_break_and_when_compiled_alone():
    layer, x = nk.unfuse(wrapped("gatv2", neighbors="own")), torch.randn(12, 6)
    expected = [ByHand(layer)(x, EDGES)]
    torch.compiler.reset()
    assert_accurate([torch.compile(layer, backend="eager")(x, EDGES)], expected)
    layer.conv.compile(backend="eager")
    assert_accurate([layer(x, EDGES)], expected)


@pytest.mark.parametrize("neighbors", ["own", "mean"])
def test_threads_keep_their_aggregates_apart(neighbors):
    layer, inputs = wrapped("gin mean", neighbors=neighbors), torch.randn(2, 12, 6)
    expected, meeting = [layer(x, EDGES) for x in inputs], threading.Barrier(2, timeout=30)
    # Each thread's call is open while the other's layer passes its messages.
    layer.conv.nn.forward = lambda x, f=layer.conv.nn.forward: (meeting.wait(), f(x))[1]
    with ThreadPoolExecutor(2) as pool:
        assert_accurate(list(pool.map(lambda x: layer(x, EDGES), inputs)), expected)
    assert not layer.conv._propagate_forward_hooks


def test_a_hooked_layer_is_called():
    layer = wrapped("sage")
    layer.conv.register_forward_hook(lambda *a: a[2] * 0)
    x = torch.randn(12, 6)
    assert_accurate([layer(x, EDGES)], [ByHand(layer)(x, EDGES)])


@pytest.mark.parametrize("name", ["sage", "gatv2", "gin", "transformer"])
@pytest.mark.parametrize("neighbors", ["mean", "own"])
@pytest.mark.parametrize("is_fused", [True, False])
def test_blocks(name, neighbors, is_fused):
    layer, x = wrapped(name, neighbors=neighbors), torch.randn(12, 6)
    layer, block = layer if is_fused else nk.unfuse(layer), EDGES[:, EDGES[1] < 5]
    expected = [layer(x, EDGES)[:5]]
    assert_accurate([layer(x, nk.Graph(block, (12, 5)))], expected)
    assert_accurate([layer((x, x[:5]), block)], expected)


def test_other_arguments_and_results_pass_through():
    x, attr = torch.randn(12, 6), torch.randn(EDGES.size(1), 3)
    conv = nk.nn.GATv2Conv(6, 6, edge_dim=3)
    layer = WithNASC(conv, 6, 1.0, act=None)
    out, (_, weights), alpha = layer(
        x, EDGES, attr, return_attention_weights=True, return_alpha=True
    )
    y, (_, expected) = conv(x, EDGES, attr, return_attention_weights=True)
    assert_accurate([out, weights, alpha], [y + x, expected, torch.ones(12, 1)])
    conv = pyg.GCN2Conv(6, 0.1)
    assert_accurate([WithNASC(conv, 6, 1.0, act=None)(x, -x, EDGES)], [conv(x, -x, EDGES) + x])
    conv, batch = pyg.GPSConv(6, pyg.GCNConv(6, 6)).eval(), torch.arange(12) // 6
    out = WithNASC(conv, 6, 1.0, act=None)(x, EDGES, batch=batch)
    assert_accurate([out], [conv(x, EDGES, batch) + x])


@pytest.mark.parametrize("neighbors", ["mean", "own"])
@pytest.mark.parametrize("name", ["sage", "gatv2"])
def test_lazy_sizes_copies_and_state_dicts(name, neighbors):
    def make():
        conv = pyg.SAGEConv(-1, 4) if name == "sage" else pyg.GATv2Conv(-1, 4)
        return WithNASC(conv, -1, "channel", neighbors, out_channels=4)

    layer, other, x = make(), copy.deepcopy(make()), torch.randn(12, 6)
    out = layer(x, EDGES)
    other.load_state_dict(layer.state_dict())
    assert_accurate([other(x, EDGES), pickle.loads(pickle.dumps(layer))(x, EDGES)], [out, out])


@pytest.mark.parametrize("neighbors", ["mean", "own"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_compiled_traced_and_hooked(neighbors):
    layer, args = wrapped("gatv2", neighbors=neighbors), (torch.randn(20, 6), small_graph(20))
    expected = layer_results(layer, args)
    assert_accurate([torch.compile(layer, backend="aot_eager")(*args)], expected[:1])
    assert_accurate([torch.jit.trace(layer, (torch.randn(12, 6), EDGES))(*args)], expected[:1])
    for each in (layer, layer.conv):
        each.register_message_forward_hook(lambda *_: None)
    assert_accurate(layer_results(layer, args), expected)


def test_mistakes_are_named():
    x = torch.randn(12, 6)
    with pytest.raises(ValueError, match=r"shape \[12, 4\].*out_channels is 6"):
        WithNASC(pyg.GCNConv(6, 4), 6)(x, EDGES)
    with pytest.raises(ValueError, match="APPNP propagated 3 times"):
        WithNASC(pyg.APPNP(3, 0.1), 6, neighbors="own")(x, EDGES)
    with pytest.raises(ValueError, match="neighbors must be one of"):
        WithNASC(pyg.GCNConv(6, 6), 6, neighbors="max")
    with pytest.raises(ValueError, match="return_alpha needs"):
        WithNASC(pyg.GCNConv(6, 6), 6, None)(x, EDGES, return_alpha=True)


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("make", [pyg.GCNConv, pyg.SGConv])
def test_a_layer_that_takes_no_pair_runs_on_a_block(make, fuses):
    layer, x = nk.nn.WithNASC(make(6, 6), 6, neighbors="sym"), torch.randn(12, 6)
    edges = small_graph() % torch.tensor([[12], [5]])
    weight = torch.rand(edges.size(1))
    expected = layer(x, edges, weight)[:5]
    found = (nk.fuse(layer) if fuses else layer)(x, nk.Graph(edges, (12, 5)), weight)
    torch.testing.assert_close(found, expected)
