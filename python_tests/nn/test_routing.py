"""What the kernels do not cover gives PyG's result, with the reason recorded."""

import copy
import types

import pytest
import torch
import torch_geometric.nn as pyg
from torch.autograd import forward_ad
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor

import nasc_kernels as nk
from python_tests.support import (
    DROP_INS,
    LAYERS,
    Square,
    assert_accurate,
    assert_layers_agree,
    layer_results,
    running,
    small_graph,
    twins,
)

each_layer = pytest.mark.parametrize("name", LAYERS)


def assert_falls_back(reason, layer, stock, *args, **keywords):
    with nk.record_calls() as record:
        found = layer_results(layer, args, keywords)
    assert record.fused == 0 and len(record.fallbacks) == 1 and reason in record.fallbacks[0]
    assert_accurate(found, layer_results(stock, args, keywords))


def inputs():
    return torch.randn(12, 6), small_graph()


@pytest.mark.parametrize("name", LAYERS)
def test_toy_graphs_take_the_kernels_in_tests_that_do_not_ask_for_the_costs(name):
    """Or the patch in conftest.py misses a size gate, and such tests compare PyG with itself."""
    layer, sparse = Square(name, 1), (torch.randn(2000, 1), torch.randint(2000, (2, 500)))
    with nk.record_calls() as record:
        Square(name)(*inputs())
        layer(*sparse)
    assert (record.fused, record.fallbacks) == (2, [])


@pytest.mark.parametrize("name", DROP_INS)
def test_other_aggregations(name, any_size):
    Square(name).stock()  # PyG generates a class's code for whichever `aggr` it meets first.
    layer, args = Square(name, aggr="var"), inputs()
    with nk.record_calls() as record:
        found = layer_results(layer, args)
    if name == "SAGEConv":  # Only its messages are plain copies, which every route rounds alike.
        assert (record.fused, record.fallbacks) == (2, [])
    else:
        assert "compares messages" in record.fallbacks[0]
    assert_accurate(found, layer_results(layer.stock(), args))
    layer = Square(name, aggr="mul")
    with nk.record_calls() as record:
        torch.testing.assert_close(layer(*args), layer.stock()(*args))
    assert record.fused == (name == "GATv2Conv")  # A kernel makes its weights.
    assert "scatter_reduce_ is" in record.fallbacks[-1]


@pytest.mark.parametrize("name", ["GCNConv", "GCN2Conv", "NASCConv"])
def test_decomposed_layers_set_later(name):
    layer = Square(name)
    whole = layer.stock()
    layer.conv.decomposed_layers = 2
    assert_falls_back("decomposed_layers is 2", layer, whole, *inputs())


@each_layer
@pytest.mark.parametrize("step", ["propagate", "message", "aggregate"])
def test_hooks_fire_and_their_removal_restores_the_kernel(name, step):
    layer = Square(name)
    stock = layer.stock()
    for model in (stock, layer):
        handle = getattr(model.conv, f"register_{step}_forward_hook")(lambda m, i, out: out * 2)
    assert_falls_back(f"{step}_forward_hooks", layer, stock, *inputs())
    doubled = layer(*(args := inputs()))
    handle.remove()
    with running("cpu"):
        assert not torch.allclose(layer(*args), doubled)


@each_layer
def test_a_hook_on_the_aggregation_fires(name):
    layer = Square(name)
    stock = layer.stock()
    for model in (stock, layer):
        model.conv.aggr_module.register_forward_hook(lambda module, args, out: out * 2)
    assert_falls_back("aggr_module", layer, stock, *inputs())


def test_nodes_in_the_columns():
    layer = Square("SAGEConv", 12, node_dim=1)
    assert_falls_back("node_dim is 1", layer, layer.stock(), torch.randn(12, 12), small_graph())


@each_layer
def test_an_override_on_the_instance(name):
    layer = Square(name)
    stock = layer.stock()
    for model in (layer, stock):
        model.conv.update = types.MethodType(lambda self, inputs: inputs + 1, model.conv)
    assert_falls_back("update is overridden", layer, stock, *inputs())


class Squared(nk.nn.SAGEConv):
    def message(self, x_j):
        return x_j**2


class StockSquared(pyg.SAGEConv):
    def message(self, x_j):
        return x_j**2


class OwnPropagate(nk.nn.SAGEConv):
    def propagate(self, edge_index, x, size):
        return x[0]


class Renamed(nk.nn.SAGEConv):
    pass


def test_overrides_in_a_subclass():
    layer, stock = Squared(6, 4), StockSquared(6, 4)
    stock.load_state_dict(layer.state_dict())
    assert_layers_agree("cpu", layer, stock, *inputs())
    with nk.record_calls() as record:
        OwnPropagate(6, 4)(*inputs())
        Renamed(6, 4)(*inputs())
    assert (record.fused, record.fallbacks) == (1, ["OwnPropagate: propagate is overridden"])


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "NASCConv"])
def test_batched_features(name):
    layer, x, index = Square(name), torch.randn(3, 12, 6), small_graph()
    with running("cpu"):
        out = layer(x, nk.Graph.from_edge_index(index, 12))
    torch.testing.assert_close(out, torch.stack([layer(one, index) for one in x]))


@each_layer
@pytest.mark.filterwarnings("ignore:Converting sparse tensor")
def test_coo_adjacency(name):
    layer, (x, index) = Square(name, **{"aggr": "sum"} if name == "SAGEConv" else {}), inputs()
    assert_falls_back("sparse_coo", layer, layer.stock(), x, to_torch_coo_tensor(index, size=12))


def test_returned_attention_with_adj_t():
    (fused, stock), (x, index) = twins("GATConv", 6, 4), inputs()
    adj_t = to_torch_csr_tensor(index, size=12)
    with nk.record_calls() as record:
        out, (_, weights) = fused(x, adj_t, return_attention_weights=True)
    assert record.fallbacks == ["GATConv: adj_t with edge_attr or returned attention"]
    expected, (_, expected_weights) = stock(x, adj_t, return_attention_weights=True)
    torch.testing.assert_close((out, weights), (expected, expected_weights))


def test_reversed_flow_between_sets_of_different_sizes():
    layers = twins("GATv2Conv", 6, 4, flow="target_to_source")
    assert_falls_back(
        "different sizes", *layers, (torch.randn(12, 6), torch.randn(15, 6)), small_graph()
    )


@each_layer
def test_func_transforms_and_forward_mode(name):
    layer, (x, index), tangent = Square(name), inputs(), torch.randn(12, 6)

    def derivatives(model):
        with forward_ad.dual_level():
            pushed = forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent), index)).tangent
        batched = torch.func.vmap(lambda x: model(x, index))(torch.stack([x, tangent]))
        return pushed, batched, torch.func.grad(lambda x: model(x, index).square().sum())(x)

    with nk.record_calls() as record:
        found = derivatives(layer)
    assert record.fused == 0 and ["torch.func" in r for r in record.fallbacks] == [True] * 3
    torch.testing.assert_close(found, derivatives(layer.stock()))


@each_layer
def test_an_explainers_mask_applies_even_after_a_stock_layer_was_built(name):
    stock = Square(name).stock()
    layer, (x, index) = Square(name), inputs()
    layer.load_state_dict(stock.state_dict())
    index, unmasked = index[:, :-1], layer(x, index[:, :-1])
    for model in (layer, stock):
        set_masks(model, torch.zeros(index.size(1)), index, apply_sigmoid=False)
    with nk.record_calls() as record:
        masked = layer(x, index)
    assert record.fallbacks == [f"{name}: explain is on"] and not torch.allclose(masked, unmasked)
    torch.testing.assert_close(masked, stock(x, index))
    clear_masks(layer)
    with running("cpu"):
        assert torch.equal(layer(x, index), unmasked)


def test_gcn_with_an_all_zero_mask():
    pyg.GCNConv(1, 1)
    conv, index = nk.nn.GCNConv(1, 1), torch.tensor([[0, 1], [1, 2]])
    torch.nn.init.ones_(conv.lin.weight)
    set_masks(conv, torch.zeros(2), index, apply_sigmoid=False)
    assert conv(torch.tensor([[1.0], [2], [4]]), index).view(-1).tolist() == pytest.approx(
        [1, 1, 2]
    )


@pytest.mark.parametrize(
    ("build", "algorithm"),
    [
        (lambda: pyg.GCN(6, 8, 2, 3), lambda: GNNExplainer(epochs=5)),
        (lambda: pyg.GraphSAGE(6, 8, 2, 3), lambda: GNNExplainer(epochs=5)),
        (lambda: pyg.GAT(6, 8, 2, 3, v2=True), lambda: GNNExplainer(epochs=5)),
        (lambda: pyg.GAT(6, 8, 2, 3, heads=2), AttentionExplainer),
        (lambda: pyg.GAT(6, 8, 2, 3, v2=True), AttentionExplainer),
    ],
)
def test_explainers_agree(build, algorithm):
    model, (x, index) = build(), inputs()

    def explain(model):
        torch.manual_seed(0)
        config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
        explainer = Explainer(model, algorithm(), "model", config, edge_mask_type="object")
        return explainer(x, index[:, :-1], index=2).edge_mask

    fused = nk.fuse(copy.deepcopy(model))
    expected = explain(model)
    assert expected.std() > 0
    torch.testing.assert_close(explain(fused), expected)
