"""The five drop-ins against PyG's layers, across their options."""

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import strategies as st
from torch_geometric import EdgeIndex
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from nasc_kernels.nn import gat_conv
from nasc_kernels.ops.products import linear
from python_tests.support import (
    DROP_INS,
    WIDTHS,
    Square,
    assert_accurate,
    assert_layers_agree,
    device_of,
    explore,
    graphs,
    layer_results,
    on_kernels,
    running,
    small_graph,
    twins,
)

FLOWS = st.sampled_from(["source_to_target", "target_to_source"])
AGGRS = st.sampled_from(["add", "mean"])


def flags(draw, *names):
    return {name: draw(st.booleans()) for name in names}


def in_some_format(draw, edges):
    index, *sizes = edges
    return draw(
        st.sampled_from(
            [
                index,
                index.int(),
                EdgeIndex(index, sparse_size=tuple(sizes)),
                nk.Graph.from_edge_index(index, tuple(sizes)),
            ]
        )
    )


def gcn_case(draw, backend):
    edges = draw(graphs(backend, square=True))
    options = flags(draw, "normalize", "cached") | {"flow": draw(FLOWS), "aggr": draw(AGGRS)}
    weight = torch.rand(edges.index.size(1)) + 0.1 if draw(st.booleans()) else None
    # Without loops a degree can be zero, where PyG's gradient of the weights is NaN.
    options["add_self_loops"] = options["normalize"] and (weight is not None or draw(st.booleans()))
    return edges, weight, options


@on_kernels
def test_gcn(backend):
    def check(draw):
        edges, weight, options = gcn_case(draw, backend)
        layers = twins("GCNConv", 5, draw(WIDTHS), **options, **flags(draw, "improved", "bias"))
        x = torch.randn(edges.sources, 5)
        fused_args = (x, in_some_format(draw, edges), weight)
        assert_layers_agree(backend, *layers, x, edges.index, weight, fused_args=fused_args)

    explore(backend, check)


@on_kernels
def test_gcn2(backend):
    def check(draw):
        edges, weight, options = gcn_case(draw, backend)
        width, identity = draw(WIDTHS), draw(st.sampled_from([(0.5, 2), (None, None)]))
        layers = twins(
            "GCN2Conv", width, 0.2, *identity, **options, **flags(draw, "shared_weights")
        )
        x = torch.randn(edges.sources, width)
        x_0 = torch.randn(edges.sources + draw(st.sampled_from([0, 3])), width)
        fused_args = (x, x_0, in_some_format(draw, edges), weight)
        assert_layers_agree(backend, *layers, x, x_0, edges.index, weight, fused_args=fused_args)

    explore(backend, check)


def node_sets(draw, edges, may_omit_targets):
    """A layer's `in_channels`, its `x`, and its flow."""
    _, sources, targets = edges
    if sources == targets and draw(st.booleans()):
        return 5, torch.randn(sources, 5), draw(FLOWS)
    widths = draw(st.sampled_from([(5, 7), 5]))
    x_dst = torch.randn(targets, 5 if widths == 5 else 7)
    x = torch.randn(sources, 5), None if may_omit_targets and draw(st.booleans()) else x_dst
    return widths, x, draw(FLOWS) if sources == targets else "source_to_target"


@on_kernels
def test_sage(backend):
    def check(draw):
        edges = draw(graphs(backend))
        widths, x, flow = node_sets(draw, edges, may_omit_targets=True)
        options = flags(draw, "normalize", "root_weight", "project", "bias")
        layers = twins("SAGEConv", widths, 6, aggr=draw(AGGRS), flow=flow, **options)
        fused_args = (x, in_some_format(draw, edges))
        assert_layers_agree(backend, *layers, x, edges.index, fused_args=fused_args, size=edges[1:])

    explore(backend, check)


@pytest.mark.sampled
@on_kernels
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_attention(backend, name):
    def check(draw):
        edges = draw(graphs(backend))
        widths, x, flow = node_sets(draw, edges, may_omit_targets=name == "GATConv")
        options = flags(draw, "concat", "add_self_loops", "bias", "residual")
        if name == "GATv2Conv" and widths == 5:
            options |= flags(draw, "share_weights")
        edge_dim = draw(st.sampled_from([None, 1, 4, 16, 20]))
        fills = [0.5, torch.randn(edge_dim or 1)]
        if edges.targets <= edges.sources:  # Otherwise PyG's own reduction is out of range.
            fills += ["mean", "add", "max"]
        options |= {"edge_dim": edge_dim, "fill_value": draw(st.sampled_from(fills))}
        heads = draw(st.sampled_from([(8, 2), (1, 3), (5, 3)]))
        layers = twins(name, widths, *heads, flow=flow, aggr=draw(AGGRS), **options)
        attr = edge_dim and torch.randn(edges.index.size(1), edge_dim).squeeze(1)
        keywords = {"return_attention_weights": draw(st.sampled_from([None, True]))}
        keywords |= {"size": edges[1:]} if name == "GATConv" else {}
        fused_args = (x, in_some_format(draw, edges), attr)
        assert_layers_agree(
            backend, *layers, x, edges.index, attr, fused_args=fused_args, **keywords
        )

    explore(backend, check, 120)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_attention_with_one_channel(name):
    """In fp64: each gradient is one number that mostly cancels, so its fp32 error is chance."""

    def check(draw):
        index, nodes, _ = draw(graphs("cpu", square=True))
        options = {"flow": draw(FLOWS), "aggr": draw(AGGRS), **flags(draw, "add_self_loops")}
        fused, stock = twins(name, 5, 1, edge_dim=4, **options)
        args = torch.randn(nodes, 5), index, torch.randn(index.size(1), 4)
        with running("cpu"):
            found = layer_results(fused, args, dtype=torch.float64)
        assert_accurate(found, layer_results(stock, args, dtype=torch.float64), bound=1e-9)

    explore("cpu", check)


@on_kernels
@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("targets", ["the same", "others", "none"])
def test_gat_scores_as_one_product(backend, heads, targets, monkeypatch):
    products = []
    monkeypatch.setattr(gat_conv, "_PRODUCT_FROM_VALUES", 0)
    monkeypatch.setattr(gat_conv, "linear", lambda *args: products.append(args) or linear(*args))
    x = torch.randn(12, 5)
    x = {"the same": x, "others": (x, torch.randn(12, 5)), "none": (x, None)}[targets]
    assert_layers_agree(backend, *twins("GATConv", 5, 4, heads), x, small_graph())
    assert len(products) == 1 + (targets == "others")


def adjacency(kind, weighted):
    index = small_graph().unique(dim=1).flip(0)
    values = torch.rand(index.size(1)) + 0.5 if weighted else None
    if kind == "torch":
        return to_torch_csr_tensor(index, values, size=12)
    return SparseTensor.from_edge_index(index, values, (12, 12))


@pytest.mark.sampled
@on_kernels
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        "torch",
        pytest.param(
            "torch_sparse",
            marks=pytest.mark.skipif(not WITH_TORCH_SPARSE, reason="no torch_sparse"),
        ),
    ],
)
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in DROP_INS]
    + [("GCNConv", {flag: flag != "normalize"}) for flag in ("improved", "cached", "normalize")]
    + [("SAGEConv", {"aggr": "sum"}), ("GATConv", {"add_self_loops": False})],
)
def test_adj_t(backend, name, options, kind, weighted):
    layer, x, adj_t = Square(name, **options), torch.randn(12, 6), adjacency(kind, weighted)
    with running(backend):
        found = layer_results(layer, (x, adj_t), device=device_of(backend))
    assert_accurate(found, layer_results(layer.stock(), (x, adj_t)))


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GCN2Conv"])
def test_gradient_of_the_values_of_adj_t(name):
    layer, x, pattern = Square(name), torch.randn(12, 6), adjacency("torch", True)
    rowptr, col = pattern.crow_indices(), pattern.col_indices()

    def function(values):
        return layer.double()(x.double(), torch.sparse_csr_tensor(rowptr, col, values, (12, 12)))

    with running("cpu"):
        assert torch.autograd.gradcheck(function, pattern.values().double().requires_grad_())


@pytest.mark.parametrize("name", ["GCNConv", "GATConv", "GATv2Conv"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_features(name, layout):
    layer, x = Square(name), torch.randn(12, 6).relu()
    with running("cpu"):
        found = layer_results(layer, (x.to_sparse(layout=layout), small_graph()))
    exact = layer_results(layer.stock(), (x, small_graph()))
    assert_accurate(found, exact[:1] + exact[2:])


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv", "GATv2Conv"])
def test_lazy_sizes_and_checkpoints_in_both_directions(name):
    options = {"edge_dim": -1} if name.startswith("GAT") else {}
    args = (torch.randn(12, 5), small_graph())
    args += (torch.randn(args[1].size(1), 3),) * bool(options)
    fused, stock = getattr(nk.nn, name)(-1, 4, **options), getattr(pyg, name)(-1, 4, **options)
    with running("cpu"):
        out = fused(*args)
    stock.load_state_dict(fused.state_dict())
    torch.testing.assert_close(out, stock(*args))
    assert list(fused.state_dict()) == list(stock.state_dict()) and repr(fused) == repr(stock)


@pytest.mark.parametrize("name", ["GCNConv", "GCN2Conv"])
def test_cached_ignores_later_graphs_until_reset(name):
    layer, x, first = Square(name, cached=True), torch.randn(12, 6), small_graph()
    stock = layer.stock()
    with running("cpu"):
        out = layer(x, first)
        torch.testing.assert_close(layer(x, first[:, :5]), out)
    stock(x, first)
    torch.testing.assert_close(layer.conv._cached_edge_index, stock.conv._cached_edge_index)
    layer.conv.reset_parameters()
    assert layer.conv._cached_edge_index is None
    assert not torch.allclose(
        layer(x, first[:, :5]), layer.conv.reset_parameters() or layer(x, first)
    )


@pytest.mark.parametrize("name", DROP_INS)
def test_flow_is_read_on_every_call(name):
    layer, x, index = Square(name), torch.randn(12, 6), small_graph()
    expected = layer(x, index.flip(0))
    layer.conv.flow = "target_to_source"
    with running("cpu"):
        torch.testing.assert_close(layer(x, index), expected)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_returned_attention_is_taken_after_dropout(name):
    conv = getattr(nk.nn, name)(6, 4, heads=2, dropout=0.5, bias=False)
    x, index = torch.randn(40, 6), small_graph(40, 400)
    with running("cpu"):
        out, (edges, weights) = conv(x, index, return_attention_weights=True)
        _, (_, plain) = conv.eval()(x, index, return_attention_weights=True)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    torch.testing.assert_close(weights, plain * 2 * (weights != 0))
    values = (conv.lin if name == "GATConv" else conv.lin_l)(x).view(40, 2, 4)
    summed = torch.zeros_like(values).index_add(0, edges[1], values[edges[0]] * weights[..., None])
    torch.testing.assert_close(out, summed.flatten(1))


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_a_hook_on_lin_edge_takes_effect(name):
    layers = twins(name, 6, 4, heads=2, edge_dim=3)
    for layer in layers:
        layer.lin_edge.register_forward_hook(lambda module, args, out: out.tanh())
    index = small_graph()
    assert_layers_agree("cpu", *layers, torch.randn(12, 6), index, torch.randn(index.size(1), 3))


@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_accurate_as_pygs(name, dtype):
    layer, args = Square(name).to(dtype), (torch.randn(12, 6).to(dtype), small_graph())
    exact, rounded = (layer_results(layer.stock(), args, dtype=t) for t in (torch.float64, dtype))
    with running("cpu"):
        assert layer(*args).dtype == dtype
        found = layer_results(layer, args, dtype=dtype)
    assert_accurate(found, exact, rounded, bound=torch.finfo(dtype).eps)
