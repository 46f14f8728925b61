"""Each of PyG's conv layers, fused against stock."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from nasc_kernels import backends
from nasc_kernels.runtime.measure import peak_memory
from nasc_kernels.runtime.nested import mapped, tensors_in
from python_tests import zoo
from python_tests.support import (
    assert_accurate,
    assert_layers_agree,
    device_of,
    on_kernels,
    running,
    small_graph,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:fuse can speed up nothing")

WIDTH = 24
_PRODUCT, _MATRICES = "no kernel takes a linear map", "no kernel takes a matrix for each edge"
UNFUSED = {
    **dict.fromkeys(["EdgeConv", "FeaStConv", "PointTransformerConv"], _PRODUCT),
    **dict.fromkeys(["DNAConv", "NNConv"], _MATRICES),
    **dict.fromkeys(["HEATConv", "MeshCNNConv"], "this call of __getitem__ is not known"),
}
FUSED = [name for name in zoo.names() if name not in (*UNFUSED, "WLConv")]


def run(layer, inputs, dtype, device="cpu", edges=lambda index: index):
    def placed(t):
        if t.is_floating_point():
            return t.detach().to(device, dtype).requires_grad_()
        return edges(t.to(device)) if t.dim() == 2 else t.to(device)

    layer = copy.deepcopy(layer).to(device, dtype)
    leaves = mapped(inputs, torch.Tensor, placed)
    torch.manual_seed(1)
    out = layer(*leaves)
    out = tensors_in(dict(out) if isinstance(out, dict) else out)
    wanted = [t for t in (*tensors_in(leaves), *layer.parameters()) if t.requires_grad]
    return with_gradients(out, wanted)


def built(name, nodes=12, edges=50, width=WIDTH):
    stock = zoo.make_layer(name, width).eval()
    inputs = zoo.make_inputs(name, torch.randn(nodes, width), small_graph(nodes, edges))
    return nk.fuse(copy.deepcopy(stock)), stock, inputs


@pytest.mark.parametrize("name", FUSED)
def test_on_a_kernel_in_double_precision(name):
    fused, stock, inputs = built(name)
    # Positions get no gradient through a loop's angle.
    inputs = (*inputs[:3], inputs[3][:, :-1]) if name == "PPFConv" else inputs
    if name == "PPFConv":
        fused.add_self_loops = stock.add_self_loops = False
    assert repr(fused) == repr(stock)
    with running("cpu"):
        found = run(fused, inputs, torch.float64)
    assert_accurate(found, run(stock, inputs, torch.float64), bound=1e-9)


@on_kernels
@pytest.mark.parametrize(
    "name",
    [
        "APPNP",
        "PointNetConv",
        "GINEConv",
        "GMMConv",
        "HGTConv",
        "ResGatedGraphConv",
        "TransformerConv",
    ],
)
def test_in_single_precision_on_a_graph(backend, name):
    fused, stock, inputs = built(name)
    with running(backend):
        found = run(fused, inputs, torch.float32, device_of(backend), lambda e: nk.Graph(e, 12))
    assert_accurate(found, run(stock, inputs, torch.float64), run(stock, inputs, torch.float32))


@pytest.mark.parametrize("name", UNFUSED)
def test_without_a_rule(name, without_pyg_lib):
    fused, stock, inputs = built(name)
    dtype = torch.float32 if name == "MeshCNNConv" else torch.float64
    with nk.record_calls() as record:
        found = run(fused, inputs, dtype)
    assert record.fallbacks[0].startswith(f"{name}: {UNFUSED[name]}")
    assert_accurate(found, run(stock, inputs, dtype), bound=1e-9)


@pytest.mark.parametrize("name", sorted(set(zoo.names()) - {"WLConv", "MeshCNNConv", "PPFConv"}))
def test_other_formats_of_edges(name):
    fused, stock, inputs = built(name)
    formats = [lambda e: EdgeIndex(e, sparse_size=(12, 12))] * (name != "HypergraphConv")
    if isinstance(fused, pyg.MessagePassing):
        formats.append(lambda e: nk.Graph(e, 12))
    for edges in formats:
        with nk.record_calls() as record:
            found = run(fused, inputs, torch.float64, edges=edges)
        assert record.fused or name not in FUSED
        assert_accurate(found, run(stock, inputs, torch.float64))


@pytest.mark.sampled(at_most=5)
@pytest.mark.parametrize("name", sorted(set(FUSED) - {"GMMConv", "GPSConv", "PDNConv"}))
def test_no_tensor_has_edges_times_channels(name):
    fused, _, inputs = built(name, 40, 20_000, 128)
    assert peak_memory(lambda: run(fused, inputs, torch.float32), "cpu") < 20_000 * 128 * 4


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize(
    "make",
    [
        lambda **k: pyg.SAGEConv(WIDTH, 5, aggr="max", **k),
        lambda **k: pyg.SAGEConv(WIDTH, 5, aggr=["mean", "min", "std", "var", "sum"], **k),
        lambda **k: pyg.GraphConv(WIDTH, 5, aggr="min", **k),
        lambda **k: pyg.TransformerConv(WIDTH, 3, heads=2, beta=True, **k),
        lambda **k: pyg.EGConv(WIDTH, 8, ["symnorm", "max", "std"], num_heads=2, **k),
        lambda **k: pyg.GeneralConv(WIDTH, 5, heads=2, attention=True, **k),
    ],
)
def test_options(make, flow):
    stock, inputs = make(flow=flow), (torch.randn(12, WIDTH), small_graph())
    with running("cpu"):
        found = run(nk.fuse(copy.deepcopy(stock)), inputs, torch.float64)
    assert_accurate(found, run(stock, inputs, torch.float64), bound=1e-9)


@pytest.mark.parametrize("name", ["ChebConv", "GINConv", "ResGatedGraphConv", "EdgeConv", "APPNP"])
def test_a_batch_of_signals(name):
    fused, stock, (_, index) = built(name)
    inputs = torch.randn(3, 12, WIDTH), index
    with nk.record_calls() as record:
        found = run(fused, inputs, torch.float64)
    assert record.fused and bool(record.fallbacks) == (name == "EdgeConv")
    assert_accurate(found, run(stock, inputs, torch.float64), bound=1e-9)


@pytest.mark.parametrize("name", ["GINConv", "GraphConv", "TransformerConv", "ResGatedGraphConv"])
def test_two_sets_of_nodes(name):
    fused, stock, _ = built(name)
    x, index = (
        (torch.randn(12, WIDTH), torch.randn(5, WIDTH)),
        small_graph() % torch.tensor([[12], [4]]),
    )
    for edges in (index, nk.Graph(index, (12, 5))):
        assert_layers_agree("cpu", fused, stock, x, index, fused_args=(x, edges))


def test_the_targets_are_counted_as_in_pyg():
    fused, stock, (x, index) = built("GINConv")
    index = index % torch.tensor([[12], [4]])
    assert_layers_agree("cpu", fused, stock, (x, None), index, size=(12, 5))
    assert fused((x, None), nk.Graph(index, (12, 5))).shape == (5, WIDTH)
    assert fused((x, None), index).shape == stock((x, None), index).shape
    with pytest.raises(ValueError, match="Graph of 20 sources"):
        fused(x, nk.Graph(index, 20))


@pytest.mark.parametrize("name", ["GINConv", "TransformerConv"])
@pytest.mark.parametrize("edges", [[[], []], [[1], [2]], [[-1, 0], [0, 1]], [[0, 12], [1, 1]]])
def test_few_and_bad_edges(name, edges):
    fused, stock, (x, _) = built(name)
    index = torch.tensor(edges, dtype=torch.long)
    try:
        expected = stock(x, index)
    except IndexError as error:
        with pytest.raises(IndexError, match=str(error)[:30]):
            fused(x, index)
    else:
        torch.testing.assert_close(fused(x, index), expected)


def test_an_adjacency_stays_with_pyg():
    fused, stock, (x, index) = built("GraphConv")
    adj_t = to_torch_csr_tensor(index, size=12)
    with nk.record_calls() as record:
        torch.testing.assert_close(fused(x, adj_t), stock(x, adj_t))
    assert record.fallbacks == ["GraphConv: the edges are an adj_t"]


def test_attention_weights_are_returned():
    stock, attr = pyg.TransformerConv(WIDTH, 3, heads=2, edge_dim=2), torch.randn(49, 2)
    args = torch.randn(12, WIDTH), small_graph()
    args, keywords = (*args, attr[: args[1].size(1)]), {"return_attention_weights": True}
    with nk.record_calls() as record:
        found = nk.fuse(copy.deepcopy(stock))(*args, **keywords)
    assert record.fused
    torch.testing.assert_close(found, stock(*args, **keywords))


def test_hops_share_one_preparation(monkeypatch):
    fused, _, inputs = built("APPNP")
    made, survey = [], backends.load("cpu").survey
    monkeypatch.setattr(backends.load("cpu"), "survey", lambda *a: made.append(a) or survey(*a))
    with running("cpu") as record:
        fused(*inputs)
    assert (record.fused, len(made)) == (4, 1)


@pytest.mark.parametrize("name", ["GINConv", "TransformerConv", "PointNetConv"])
def test_a_large_graph_with_our_own_products(name):
    fused, stock, inputs = built(name, 5000, 12_000, 64)
    with running("cpu"):
        found = run(fused, inputs, torch.float32)
    assert_accurate(found, run(stock, inputs, torch.float64), run(stock, inputs, torch.float32))


@pytest.mark.parametrize(
    "name", ["GINEConv", "TransformerConv", "PointNetConv", "APPNP", "GMMConv"]
)
def test_autocast_gives_pygs_dtypes(name):
    fused, stock, inputs = built(name)
    with torch.autocast("cpu"), running("cpu"):
        found = run(fused, inputs, torch.float32), fused(*inputs).dtype
    with torch.autocast("cpu"):
        rounded = run(stock, inputs, torch.float32), stock(*inputs).dtype
    assert found[1] == rounded[1]
    assert_accurate(found[0], run(stock, inputs, torch.float64), rounded[0], bound=2**-8)


@pytest.mark.parametrize("name", [*UNFUSED, "GINEConv", "GMMConv", "TransformerConv"])
def test_recomputed(name):
    _, stock, inputs = built(name)
    dtype = torch.float32 if name == "MeshCNNConv" else torch.float64
    with nk.record_calls() as record:
        found = run(nk.fuse(copy.deepcopy(stock), recompute=True), inputs, dtype)
    assert record.fused or name == "MeshCNNConv"
    assert_accurate(found, run(stock, inputs, dtype), bound=1e-5 if name == "MeshCNNConv" else 1e-9)
