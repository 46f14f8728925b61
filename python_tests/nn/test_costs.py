"""Calls that are faster in PyG for their size go there, and lose nothing that the twins promise."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint

import nasc_kernels as nk
from nasc_kernels.routing import costs
from nasc_kernels.routing.twins import size_reason
from python_tests.support import (
    DROP_INS,
    Square,
    assert_accurate,
    layer_results,
    results,
    small_graph,
    twins,
)

pytestmark = pytest.mark.usefixtures("by_size")

EDGES = small_graph()
SUMS = [("SAGEConv", {}), ("GCNConv", {"normalize": False})]


def assert_left_to_pyg(fused, stock, *args):
    with nk.record_calls() as record:
        found = layer_results(fused, args)
    assert record.fused == 0 and ["too small" in each for each in record.fallbacks] == [True]
    exact = layer_results(stock, args, dtype=torch.float64)
    assert_accurate(found, exact, layer_results(stock, args))


@pytest.mark.parametrize("aggr", ["mean", "sum"])
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize(
    "options", [{}, {"project": True, "normalize": True}, {"root_weight": False, "bias": False}]
)
@pytest.mark.parametrize("edges", [EDGES, EDGES[:, :0]], ids=["edges", "none"])
def test_sage_on_a_toy_graph(aggr, flow, options, edges):
    layers = twins("SAGEConv", 6, 4, aggr=aggr, flow=flow, **options)
    assert_left_to_pyg(*layers, torch.randn(12, 6), edges)


def test_sage_between_two_node_sets():
    x = torch.randn(12, 6), torch.randn(5, 3)
    assert_left_to_pyg(*twins("SAGEConv", (6, 3), 4), x, EDGES[:, EDGES[1] < 5])


@pytest.mark.parametrize("aggr", ["mean", "sum"])
@pytest.mark.parametrize("weight", [None, torch.rand(EDGES.size(1)), torch.tensor([2.0])])
def test_gcn_without_a_norm_on_a_toy_graph(aggr, weight):
    layers = twins("GCNConv", 6, 4, normalize=False, aggr=aggr)
    assert_left_to_pyg(*layers, torch.randn(12, 6), EDGES, weight)


@pytest.mark.parametrize("name", DROP_INS)
def test_one_channel_on_fewer_edges_than_nodes(name):
    layer = Square(name, 1)
    assert_left_to_pyg(layer, layer.stock(), torch.randn(2000, 1), torch.randint(2000, (2, 500)))


@pytest.mark.parametrize(("name", "options"), SUMS)
def test_what_takes_the_kernels(name, options):
    layer, x = Square(name, 32, **options), torch.randn(500, 32)
    with nk.record_calls() as record:
        layer(x, torch.randint(500, (2, 5000)))
        layer(x, nk.Graph(EDGES, 500))
        with nk.use_backend("cpu"):
            layer(x, EDGES)
        with torch.autocast("cpu"):
            layer(x, EDGES)
        layer.bfloat16()(x.bfloat16(), EDGES)
    assert (record.fused, record.fallbacks) == (5, [])


@pytest.mark.parametrize("name", ["GCNConv", "GCN2Conv", "GATConv", "GATv2Conv"])
@pytest.mark.parametrize("sizes", [(12, 50, 6), (2708, 10_556, 16), (2000, 40_000, 1)], ids=str)
def test_around_loops_and_a_softmax_the_kernels_pay_even_on_a_toy_graph(name, sizes):
    nodes, edges, width = sizes
    with nk.record_calls() as record:
        Square(name, width)(torch.randn(nodes, width), torch.randint(nodes, (2, edges)))
    assert (record.fused, record.fallbacks) == (1, [])


@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("index", [-1, 2000])
def test_a_bad_index_is_named(name, side, index):
    edges = EDGES.clone()
    edges[side, 3] = index
    with pytest.raises(IndexError, match=rf"edge_index\[{side}\] holds the index {index}"):
        Square(name, 1)(torch.randn(2000, 1), edges)


def test_bad_weights_are_named():
    conv, x = nk.nn.GCNConv(6, 4, normalize=False), torch.randn(12, 6)
    for edges in (EDGES, EDGES[:, :1]):
        with pytest.raises(ValueError, match="edge_weight must have shape"):
            conv(x, edges, torch.ones(3))


@pytest.mark.parametrize(("name", "options"), SUMS)
def test_a_recomputation_outside_the_chosen_back_end(name, options):
    layer, x = Square(name, **options), torch.randn(12, 6)

    def run(x):
        with nk.use_backend("cpu"):
            return checkpoint(layer, x, EDGES, use_reentrant=False)

    assert_accurate(results(run, [x]), results(lambda x: layer(x, EDGES), [x]))


@pytest.mark.parametrize(("name", "options"), SUMS)
def test_a_wrapper_hears_the_aggregate(name, options):
    fused, stock = (nk.nn.WithNASC(conv, 6, 0.25, "own") for conv in twins(name, 6, 6, **options))
    args = torch.randn(12, 6), EDGES
    assert_accurate(layer_results(fused, args), layer_results(stock, args))


def test_a_gpu_gets_no_unchecked_index(monkeypatch):
    x, bad = torch.randn(12, 6), torch.tensor([[0, 11], [3, 12]])
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    assert size_reason(x, EDGES, is_plain_sum=True) and not size_reason(x, EDGES)
    assert not any(size_reason(x, each, is_plain_sum=True) for each in (bad, bad.flip(0), -EDGES))
    assert size_reason((x, torch.randn(13, 6)), bad, is_plain_sum=True)
    assert not size_reason(x, bad, is_plain_sum=True)
    changed = EDGES.clone()
    assert size_reason(x, changed, is_plain_sum=True)
    assert not size_reason(x, changed.add_(5), is_plain_sum=True)


@pytest.mark.parametrize(
    ("nodes", "edges", "width", "pays"),
    [
        *[(25, 54, 128, False), (800, 1700, 64, False), (20_000, 200_000, 3, False)],
        *[(20_000, 5000, 16, False), (2708, 10_556, 16, True), (3200, 6900, 128, True)],
    ],
)
def test_a_weighted_sum_without_a_twin(nodes, edges, width, pays):
    assert costs.weighted_sum_pays(nodes, edges, width, on_gpu=False) == pays
    x, index = torch.randn(nodes, width), torch.randint(nodes, (2, edges))
    with nk.record_calls() as record:
        found = nk.fuse(pyg.SimpleConv())(x, index)
    assert (record.fused, len(record.fallbacks)) == (pays, not pays)
    assert_accurate([found], [pyg.SimpleConv()(x, index)])
