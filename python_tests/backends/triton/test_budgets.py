"""Device operations and host waits of forward plus backward. These are counts, not timings."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.utils import remove_self_loops, to_torch_csr_tensor

import nasc_kernels as nk
from bench.gpu.kernels.support import INTERPRETED
from nasc_kernels.backends.triton import small, tiles
from nasc_kernels.graph import matrix
from nasc_kernels.graph.graph import moved
from nasc_kernels.train import NeighborSampler
from python_tests.backends.triton.budget import counting

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="the counts are the same on every device")
NODES = 48
# How to build each layer, and its budgets on a prepared `Graph` and on new edges.
LAYERS = {
    "GCNConv": (lambda home: home.GCNConv(8, 8), 6, 20),
    "SAGEConv": (lambda home: home.SAGEConv(8, 8), 9, 20),
    "GATv2Conv": (lambda home: home.GATv2Conv(8, 2, heads=4), 14, 28),
    "NASCConv": (lambda home: nk.nn.NASCConv(8, dropout=0.5), 11, 24),
}


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setattr(small, "MAX_PLACES", 0)


@pytest.fixture(autouse=True)
def _wide_tiles():
    """They make the interpreter faster, and change no count of launches."""
    with tiles.use_table(tiles.changed(lanes=4096, edges=2)):
        yield


def edges():
    """Unsorted, with self-loops, and without hubs."""
    index = torch.randint(NODES, (2, 300))
    index[:, 7] = 3
    return index


def step(conv, *edges, sources=NODES, targets=None):
    x, grad = torch.randn(sources, 8, requires_grad=True), torch.randn(targets or sources, 8)
    with counting() as work:
        out = conv(x if targets is None else (x, x[:targets]), *edges)
        torch.autograd.grad(out, [x, *conv.parameters()], grad)
    return work


@pytest.mark.parametrize("name", LAYERS)
def test_a_new_graph_and_a_seen_one(name):
    (build, prepared, new), index = LAYERS[name], edges()
    with counting():
        graph = nk.Graph(index, NODES)
    step(build(nk.nn), graph)
    for given, budget, waits in ((index, new, 1), (index, prepared + 1, 1), (graph, prepared, 0)):
        work = step(build(nk.nn), given)
        assert 0 < work.operations.total() <= budget and work.waits == waits, work.operations
        assert work.operations["merge"] == 0


@pytest.mark.parametrize("how", ["edge_index", "cached", "adj_t"])
def test_constant_weights_share_the_edges_one_comparison(how):
    conv, index, weight = nk.nn.GCNConv(8, 8, cached=how == "cached"), edges(), torch.rand(300)
    given = (to_torch_csr_tensor(index, weight, NODES),) if how == "adj_t" else (index, weight)
    _, work = (step(conv, *given) for _ in range(2))
    assert (work.operations.total(), work.waits) == (LAYERS["GCNConv"][1] + 1, 1), work.operations


@pytest.mark.parametrize("normalize, budget", [(False, 9), (True, 17)])
def test_constant_weights_beside_a_graph_are_prepared_anew_without_a_wait(normalize, budget):
    index = remove_self_loops(edges())[0]
    with counting():
        graph = nk.Graph(index, NODES)
    conv, weight = nk.nn.GCNConv(8, 8, normalize=normalize), torch.rand(index.size(1))
    _, work = (step(conv, graph, weight) for _ in range(2))
    assert work.operations.total() <= budget and work.waits == 0, work.operations
    assert not matrix._weighed


@pytest.mark.parametrize("targets", [None, 20])
def test_a_graph_costs_a_layer_without_a_twin_no_wait(targets):
    index = edges()
    index[1] %= targets or NODES
    with counting():
        graph = nk.Graph(index, (NODES, targets or NODES))
    work = step(nk.fuse(pyg.GraphConv(8, 8)), graph, targets=targets)
    assert work.operations["_propagate_kernel"] == 2 and work.waits == 0


def test_edges_that_torch_has_written_to_are_not_compared_first():
    conv, index = nk.nn.SAGEConv(8, 8), edges()
    step(conv, index)
    assert step(conv, index.copy_(edges())).waits == 1


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize("name", LAYERS)
def test_a_small_graph_is_prepared_in_one_launch_a_direction(name, monkeypatch):
    monkeypatch.undo()
    build, prepared, _ = LAYERS[name]
    work = step(build(nk.nn), edges())
    assert (work.operations.total(), work.waits) == (prepared + 4, 1), work.operations


def test_only_the_side_with_a_hub_is_merged():
    index = edges()
    index[1, :100] = 0
    work = step(nk.nn.GCNConv(8, 8), index)
    assert (work.operations["merge"], work.waits) == (1, 1)


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize("name", LAYERS)
def test_sorted_edges_are_not_sorted_again(name):
    index = edges()
    assert step(LAYERS[name][0](nk.nn), index[:, index[0].argsort()]).operations["sort"] == 1


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATv2Conv"])
def test_three_layers_in_inference_mode_share_one_preparation(name):
    def infer(home):
        convs, x = [LAYERS[name][0](home) for _ in range(3)], torch.randn(NODES, 8)
        with torch.inference_mode():
            index = edges()
            with counting() as work:
                for conv in convs:
                    x = conv(x, index)
        return work.operations

    ours = infer(nk.nn)
    assert (ours["_survey_kernel"], ours["sort"]) == (1, 1) and ours.total() < infer(pyg).total()


@pytest.mark.sampled
@pytest.mark.parametrize("gcn_norm", [False, True])
@pytest.mark.parametrize("fanout", [[15, 10, 5], [-1]])
def test_the_sampler(fanout, gcn_norm):
    sampler = NeighborSampler(torch.randint(300, (2, 9000)), 300, gcn_norm=gcn_norm)
    seeds = torch.arange(8)
    with counting() as work:
        sampler.sample(seeds, fanout)
    assert work.operations.total() <= 298 // 3 and work.waits == len(fanout), work.operations


@pytest.mark.sampled
@pytest.mark.parametrize("drawn", ["on the device", "on the host"])
@pytest.mark.parametrize("name", ["SAGEConv", "GATv2Conv", "NASCConv"])
def test_a_sampled_block_is_not_checked_and_is_sorted_only_for_backward(name, drawn):
    with nk.use_backend("triton" if drawn == "on the device" else "cpu"):
        (block,) = NeighborSampler(edges(), NODES).sample(torch.arange(20), [3]).graphs
    block = block if drawn == "on the device" else moved(block, torch.clone)
    work = step(LAYERS[name][0](nk.nn), block, sources=block.num_sources, targets=block.num_targets)
    counts = [work.operations[key] for key in ("_survey_kernel", "sort", "merge")]
    assert counts == [0, 1, 0] and work.waits == 0
