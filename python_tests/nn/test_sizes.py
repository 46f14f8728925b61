"""Layer × edge format × shape of the call × route: one answer, and PyG's where it has one."""

import copy

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from python_tests.support import assert_accurate, layer_results, randomised

WIDTH = 4
LAYERS = {
    "GCN": lambda: nk.nn.GCNConv(WIDTH, 3),
    "GCN without loops": lambda: nk.nn.GCNConv(WIDTH, 3, add_self_loops=False),
    "GCN unnormalised": lambda: nk.nn.GCNConv(WIDTH, 3, normalize=False),
    "GCN reversed": lambda: nk.nn.GCNConv(WIDTH, 3, normalize=False, flow="target_to_source"),
    "GCN2": lambda: nk.nn.GCN2Conv(WIDTH, 0.2, normalize=False),
    "SAGE": lambda: nk.nn.SAGEConv(WIDTH, 3),
    "GAT": lambda: nk.nn.GATConv(WIDTH, 3),
    "GAT without loops": lambda: nk.nn.GATConv(WIDTH, 3, add_self_loops=False),
    "GATv2": lambda: nk.nn.GATv2Conv(WIDTH, 3),
    "NASC": lambda: nk.nn.NASCConv(WIDTH),
    "NASC sage": lambda: nk.nn.NASCConv(WIDTH, backbone="sage"),
    "FDGATII": lambda: nk.nn.FDGATIIConv(WIDTH, dropout=0.0),
}
FORMATS = {
    "tensor": lambda index, size: index,
    "EdgeIndex": lambda index, size: EdgeIndex(index, sparse_size=size),
    "unsized EdgeIndex": lambda index, size: EdgeIndex(index),
    "Graph": nk.Graph,
    "adj_t": lambda index, size: to_torch_csr_tensor(index.flip(0), size=size[::-1]),
}


def outcome(layer, args, keywords):
    try:
        return layer_results(layer, args, keywords)
    except (ValueError, IndexError, RuntimeError, AssertionError, TypeError):
        return None


def calls(name, sources, targets):
    x, x_dst = torch.randn(sources, WIDTH), torch.randn(targets, WIDTH)
    for features in (x, (x, x_dst), (x, None))[: 1 if name.startswith("GCN") else 3]:
        inputs = (features, torch.randn(9, WIDTH)) if name in ("GCN2", "FDGATII") else (features,)
        yield inputs, {}
        if name in ("SAGE", "GAT", "GAT without loops"):
            yield inputs, {"size": (sources, targets)}


@pytest.mark.parametrize("size", [(6, 6), (6, 3), (3, 6)])
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", LAYERS)
def test_every_route_gives_one_answer(name, kind, size):
    fused = randomised(LAYERS[name]())
    hooked, stock = copy.deepcopy(fused), nk.unfuse(copy.deepcopy(fused))
    hooked.register_propagate_forward_pre_hook(lambda *_: None)
    index = torch.stack([torch.randint(n, (20,)) for n in size]).unique(dim=1).contiguous()
    for inputs, keywords in calls(name, *size):
        args = (*inputs, FORMATS[kind](index, size))
        with nk.record_calls() as record:
            found = outcome(fused, args, keywords)
        others = [outcome(hooked, args, keywords)]
        if kind == "Graph":
            assert (found is None) == (others[0] is None), (inputs, keywords)
        elif type(stock) is not type(fused):
            others.append(outcome(stock, args, keywords))
        for expected in filter(None, others):
            assert found is not None, (inputs, keywords)
            assert_accurate(found, expected)
            assert record.fused == 1 or (kind, len(keywords)) == ("unsized EdgeIndex", 1)


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_a_graph_states_the_targets_of_a_layer_without_their_features(aggr):
    conv, x = nk.nn.SAGEConv(4, 4, aggr=aggr), torch.randn(6, 4)
    graph = nk.Graph(torch.tensor([[0, 5, 3], [0, 1, 1]]), (6, 3))
    assert conv((x, None), graph).shape == (3, 4)
    report = nk.compare(conv, (x, None), graph)
    assert report.output_difference < 1e-6 and report.fused == 1


def test_the_ops_take_adj_t_and_its_values():
    x, dense = torch.randn(6, 4), torch.rand(3, 6).round() * torch.rand(3, 6)
    adj_t = dense.to_sparse_csr()
    torch.testing.assert_close(nk.ops.spmm(x, adj_t), dense @ x)
    torch.testing.assert_close(nk.ops.nasc_propagate(x, adj_t, norm=None)[1], dense @ x + x[:3])
    heads, scores = x.view(6, 2, 2), (x[:, :2], x[:3, 2:])
    found, expected = (
        nk.ops.gat_aggregate(heads, *scores, edges) for edges in (adj_t, dense.nonzero().T.flip(0))
    )
    torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match="num_targets is 4 but adj_t has 3 rows"):
        nk.ops.spmm(x, adj_t, num_targets=4)
    with pytest.raises(ValueError, match=r"adj_t of 6 sources and 3 targets, but .* 5 and 3 rows"):
        nk.ops.spmm(x[:5], adj_t)


ON_ONE_SET = {
    "NASCConv": lambda: nk.nn.NASCConv(4, backbone="sage"),
    "WithNASC": lambda: nk.nn.WithNASC(nk.nn.SAGEConv(4, 4), 4),
    "spmm": lambda: nk.ops.spmm,
    "aggregate": lambda: nk.ops.aggregate,
    "edge_aggregate": lambda: lambda x, edges: nk.ops.edge_aggregate(x, None, edges),
    "nasc_propagate": lambda: lambda x, edges: nk.ops.nasc_propagate(x, edges, norm="mean")[1],
}


@pytest.mark.parametrize("name", ON_ONE_SET)
def test_an_edge_index_of_another_size_than_the_features_is_refused(name):
    call, x, index = ON_ONE_SET[name](), torch.randn(6, 4), torch.tensor([[0, 5, 3], [0, 1, 2]])
    for size in ((6, 6), (None, None), (6, None)):
        assert call(x, EdgeIndex(index, sparse_size=size)).equal(call(x, index))
    guessed = EdgeIndex(index)
    assert guessed.get_sparse_size() == (6, 3)
    with pytest.raises(ValueError, match="EdgeIndex of 3 targets, but x has 6 rows"):
        call(x, guessed)
    assert call(x, nk.Graph.from_edge_index(guessed)).shape == (3, 4)


def test_loops_and_the_targets_features_overrule_an_edge_index_as_in_pyg():
    x, index = torch.randn(6, 4), torch.tensor([[0, 5, 3], [0, 1, 2]])
    sized = EdgeIndex(index, sparse_size=(6, 3))
    gcn, sage = nk.nn.NASCConv(4), nk.nn.NASCConv(4, backbone="sage")
    assert gcn(x, sized).equal(gcn(x, index))
    assert sage((x, x[:4]), sized).equal(sage((x, x[:4]), index))
