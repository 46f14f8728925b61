"""Device operations and host waits of forward plus backward. These are counts, not timings."""

import pytest
import torch
import torch_geometric.nn as pyg

import nasc_kernels as nk
from bench.gpu.kernels.support import INTERPRETED
from nasc_kernels.graph.graph import moved
from nasc_kernels.train import NeighborSampler
from python_tests.backends.triton.budget import counting

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="the counts are the same on every device")
NODES = 48
# How to build each layer, and its budgets on a graph seen before and on a new one.
LAYERS = {
    "GCNConv": (lambda home: home.GCNConv(8, 8), 6, 20),
    "SAGEConv": (lambda home: home.SAGEConv(8, 8), 9, 20),
    "GATv2Conv": (lambda home: home.GATv2Conv(8, 2, heads=4), 14, 28),
    "NASCConv": (lambda home: nk.nn.NASCConv(8, dropout=0.5), 11, 24),
}


def edges():
    """Unsorted, with self-loops, and without hubs."""
    index = torch.randint(NODES, (2, 300))
    index[:, 7] = 3
    return index


def step(conv, edge_index, sources=NODES, targets=None):
    x, grad = torch.randn(sources, 8, requires_grad=True), torch.randn(targets or sources, 8)
    with counting() as work:
        out = conv(x if targets is None else (x, x[:targets]), edge_index)
        torch.autograd.grad(out, [x, *conv.parameters()], grad)
    return work


@pytest.mark.parametrize("name", LAYERS)
def test_a_new_graph_and_a_seen_one(name):
    (build, seen, new), index = LAYERS[name], edges()
    for budget, waits in ((new, 1), (seen, 0)):
        work = step(build(nk.nn), index)
        assert 0 < work.operations.total() <= budget and work.waits == waits, work.operations
        assert work.operations["merge"] == 0


def test_only_the_side_with_a_hub_is_merged():
    index = edges()
    index[1, :100] = 0
    work = step(nk.nn.GCNConv(8, 8), index)
    assert (work.operations["merge"], work.waits) == (1, 1)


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


@pytest.mark.parametrize("gcn_norm", [False, True])
@pytest.mark.parametrize("fanout", [[15, 10, 5], [-1]])
def test_the_sampler(fanout, gcn_norm):
    sampler = NeighborSampler(torch.randint(300, (2, 9000)), 300, gcn_norm=gcn_norm)
    seeds = torch.arange(8)
    with counting() as work:
        sampler.sample(seeds, fanout)
    assert work.operations.total() <= 298 // 3 and work.waits == len(fanout), work.operations


@pytest.mark.parametrize("drawn", ["on the device", "on the host"])
@pytest.mark.parametrize("name", ["SAGEConv", "GATv2Conv", "NASCConv"])
def test_a_sampled_block_is_not_checked_and_is_sorted_only_for_backward(name, drawn):
    with nk.use_backend("triton" if drawn == "on the device" else "cpu"):
        (block,) = NeighborSampler(edges(), NODES).sample(torch.arange(20), [3]).graphs
    block = block if drawn == "on the device" else moved(block, torch.clone)
    work = step(LAYERS[name][0](nk.nn), block, block.num_sources, block.num_targets)
    counts = [work.operations[key] for key in ("_survey_kernel", "sort", "merge")]
    assert counts == [0, 1, 0] and work.waits == 0
