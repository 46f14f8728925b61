"""The papers' layers follow PyG's conventions, and show what they have learnt."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.explain import AttentionExplainer, Explainer

import nasc_kernels as nk
from nasc_kernels.nn import FDGATIIConv, NASCConv, WithNASC
from python_tests.support import (
    KERNELS,
    assert_accurate,
    assert_layers_agree,
    layer_results,
    randomised,
    running,
    small_graph,
)

EDGES = small_graph()
BIPARTITE = EDGES[:, EDGES[1] < 7]


def hooked(layer):
    """A copy on PyG's path."""
    layer = copy.deepcopy(layer)
    layer.register_propagate_forward_pre_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    "make", [lambda: NASCConv(4), lambda: FDGATIIConv(4), lambda: WithNASC(pyg.GATConv(4, 4), 4)]
)
def test_loops_between_node_types_are_refused(make):
    with pytest.raises(ValueError, match="add_self_loops"):
        pyg.HeteroConv({("item", "rev", "user"): make()})


@pytest.mark.parametrize("name", ["gcn", "sage", "fdgatii"])
def test_without_loops_no_item_reaches_a_user(name):
    items, users, none = torch.randn(8, 4), torch.randn(5, 4), EDGES[:, :0]
    if name == "fdgatii":
        conv = FDGATIIConv(4, add_self_loops=False).eval()
        outs = [conv((x, users), users, none) for x in (items, -items)]
    else:
        conv = NASCConv(4, backbone=name, add_self_loops=name == "sage")
        hetero = pyg.HeteroConv({("item", "rev", "user"): conv})
        edges = {("item", "rev", "user"): none}
        outs = [hetero({"item": x, "user": users}, edges)["user"] for x in (items, -items)]
    assert torch.equal(*outs)


def test_the_symmetric_norm_between_node_types_uses_both_degrees():
    conv = NASCConv(1, alpha=0.0, add_self_loops=False)
    torch.nn.init.zeros_(conv.lin.weight), torch.nn.init.zeros_(conv.lin.bias)
    x, edges = (torch.tensor([[1.0], [10.0]]), torch.zeros(3, 1)), [[0, 0, 1], [0, 2, 2]]
    for layer in (conv, hooked(conv)):
        expected = torch.tensor([[2**-0.5], [0], [0.5 + 10 * 2**-0.5]])
        assert_accurate([layer(x, torch.tensor(edges))], [expected])


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("alpha", ["node", "channel", None])
@pytest.mark.parametrize("backbone", ["gcn", "sage"])
def test_pair_sizes(backend, alpha, backbone):
    conv = randomised(NASCConv((8, 4), 6, alpha=alpha, backbone=backbone, add_self_loops=False))
    x, weight = (torch.randn(12, 8), torch.randn(7, 4)), torch.rand(BIPARTITE.size(1))
    assert_layers_agree(backend, conv, hooked(conv), x, BIPARTITE, weight)


@pytest.mark.parametrize("widths", [(6, 6), (4, 4), (8, 4)])
@pytest.mark.parametrize("name", ["node", "channel", "fdgatii"])
def test_a_lazy_layer_becomes_the_sized_one(name, widths):
    def make(sizes):
        if name == "fdgatii":
            return FDGATIIConv(sizes, variant="eq10").eval()
        return NASCConv(sizes, 6, alpha=name, backbone="sage")

    x = torch.randn(12, widths[0]), torch.randn(7, widths[1])
    args = (x, x[1], BIPARTITE) if name == "fdgatii" else (x, BIPARTITE)
    lazy, sized, loaded = make(-1), make(widths), copy.deepcopy(make((-1, -1)))
    optimizer = torch.optim.SGD(lazy.parameters(), 0.1)
    first = lazy(*args)
    first.sum().backward()
    optimizer.step()
    assert not torch.equal(lazy(*args), first)
    for other in (sized, loaded):
        other.load_state_dict(lazy.state_dict())
        assert_accurate(layer_results(other, args), layer_results(lazy, args))


@pytest.mark.parametrize("route", [lambda layer: layer, hooked])
@pytest.mark.parametrize(
    "make",
    [
        lambda **flow: NASCConv(4, **flow),
        lambda **flow: NASCConv(4, backbone="sage", **flow),
        lambda **flow: WithNASC(nk.nn.GATv2Conv(4, 4, **flow), 4),
        lambda **flow: FDGATIIConv(4, dropout=0.0, **flow),
    ],
)
def test_flow_reverses_the_edges(make, route):
    forward, backward = make(), make(flow="target_to_source")
    backward.load_state_dict(forward.state_dict())
    x = [torch.randn(12, 4)] * (1 + isinstance(forward, FDGATIIConv))
    assert_accurate(
        layer_results(route(backward), (*x, EDGES.flip(0))), layer_results(forward, (*x, EDGES))
    )


def test_norm_and_act_arguments():
    conv = NASCConv(
        4, norm="batch_norm", norm_kwargs={"eps": 0.5}, act="elu", act_kwargs={"alpha": 3}
    )
    assert (conv.norm.module.eps, conv.act.alpha) == (0.5, 3)
    with pytest.raises(ValueError, match="norm_kwargs are for a norm"):
        NASCConv(4, norm_kwargs={"eps": 0.5})


@pytest.mark.parametrize("alpha", ["node", "channel", 0.3])
@pytest.mark.parametrize("wraps", [False, True])
def test_return_alpha(alpha, wraps):
    x = torch.randn(12, 4)
    conv = WithNASC(nk.nn.GATConv(4, 4), 4, alpha, "sym") if wraps else NASCConv(4, alpha=alpha)
    with running("cpu"):
        out, found = conv(x, EDGES, return_alpha=True)
    both = torch.cat([x, nk.ops.spmm(x, EDGES, norm="sym")], 1)
    expected = torch.full((12, 1), 0.3) if alpha == 0.3 else conv.lin_gate(both).sigmoid()
    assert_accurate([out, found], [conv(x, EDGES), expected])
    assert_layers_agree("cpu", conv, hooked(conv), x, EDGES, return_alpha=True)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("edge_dim", [3, 20])
def test_fdgatii_attends_as_gatv2_does_with_edge_features(backend, edge_dim):
    conv, stock = (
        FDGATIIConv(4, variant="none", dropout=0.0, edge_dim=edge_dim),
        pyg.GATv2Conv(4, 4, edge_dim=edge_dim, bias=False),
    )
    stock.lin_l, stock.lin_r, stock.lin_edge = conv.lin_src, conv.lin_dst, conv.lin_edge
    stock.att.data = conv.att.data[None]
    x, attr = torch.randn(12, 4), torch.randn(EDGES.size(1), edge_dim)
    h, (edges, weights) = stock(x, EDGES, attr, return_attention_weights=True)
    out, found = conv(x, x, EDGES, attr[:, :-1], True, edge_weight=attr[:, -1])
    assert torch.equal(found[0], edges)
    assert_accurate([out, found[1]], [torch.nn.functional.elu(h), weights])
    assert_layers_agree(backend, conv, hooked(conv), x, x, EDGES, attr, True)


def test_the_attention_ops_return_pygs_weights():
    x, stock = torch.randn(12, 6), pyg.GATConv(6, 3, 2, bias=False)
    out, (edges, weights) = stock(x, EDGES, return_attention_weights=True)
    heads = stock.lin(x).view(12, 2, 3)
    scores = [(heads * att).sum(2) for att in (stock.att_src, stock.att_dst)]
    with running("cpu"):
        found, pair = nk.ops.gat_aggregate(
            heads, *scores, nk.Graph(EDGES, 12), return_attention_weights=True
        )
    assert torch.equal(pair[0], edges)
    assert_accurate([found.flatten(1), pair[1]], [out, weights])


def test_the_attention_explainer_reads_fdgatii_on_the_kernels():
    model, x = nk.models.FDGATII(4, 4, 1, 2).eval(), torch.randn(12, 4)
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(model, AttentionExplainer(), "model", config, edge_mask_type="object")
    edges = EDGES.flip(1)  # The loop comes first, where PyG's own layers misplace all weights.
    with running("cpu"):
        mask = explainer(x, edges).edge_mask
    hidden = model.lin_in(x).relu()
    pairs, weights = model.convs[0](hidden, hidden, edges, return_attention_weights=True)[1]
    by_pair = dict(zip(map(tuple, pairs.T.tolist()), weights[:, 0].tolist(), strict=True))
    assert mask.tolist() == pytest.approx([by_pair[tuple(pair)] for pair in edges.T.tolist()])
    assert not model.convs[0]._message_forward_hooks
