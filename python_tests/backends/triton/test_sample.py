"""The sampler's kernels. What holds for every back end's blocks is in train/test_sampler.py."""

import itertools

import pytest
import torch
from scipy.stats import chisquare

import nasc_kernels as nk
from bench.gpu.kernels.cases import DEVICE
from nasc_kernels.train import NeighborSampler
from python_tests.support import small_graph


def sample(edges, nodes, seeds, fanout, gcn_norm=False, backend="triton", generator=None):
    sampler = NeighborSampler(edges.to(DEVICE), nodes, gcn_norm=gcn_norm)
    with nk.use_backend(backend):
        return sampler.sample(torch.as_tensor(seeds, dtype=torch.long), fanout, generator)


def triples(blocks, layer):
    graph, weight = blocks.graphs[layer], blocks.weights[layer]
    ends = blocks.nodes[graph.edge_index].tolist()
    return sorted(
        zip(*ends, [0] * graph.num_edges if weight is None else weight.tolist(), strict=True)
    )


@pytest.mark.sampled
@pytest.mark.parametrize("gcn_norm", [False, True])
@pytest.mark.parametrize("fanout", [-1, 10**12])
@pytest.mark.parametrize("seeds", [[77, 3, 149], []])
def test_all_neighbours_are_the_references(seeds, fanout, gcn_norm):
    case = (small_graph(150, 700), 150, seeds, [fanout] * 3, gcn_norm)
    found, expected = sample(*case), sample(*case, "reference")
    assert found.nodes[: len(seeds)].tolist() == seeds
    assert sorted(found.nodes.tolist()) == sorted(expected.nodes.tolist())
    for layer, graph in enumerate(found.graphs):
        assert triples(found, layer) == triples(expected, layer)
        survey, edges = graph._survey, graph.edge_index
        assert survey.num_loops == (edges[0] == edges[1]).sum()
        assert survey.longest == tuple(int(ends.bincount(minlength=1).max()) for ends in edges)


def test_blocks_hold_distinct_edges_of_the_graph_up_to_the_fanout():
    edges = small_graph(150, 1500).unique(dim=1)
    degree, pairs = edges[1].bincount(minlength=150), set(zip(*edges.tolist(), strict=True))
    blocks = sample(edges, 150, [9, 3, 149], [4, 9])
    for layer, (graph, fanout) in enumerate(zip(blocks.graphs, (9, 4), strict=True)):
        drawn = [triple[:2] for triple in triples(blocks, layer)]
        assert len(set(drawn)) == len(drawn) and set(drawn) <= pairs
        counts = graph.edge_index[1].bincount(minlength=graph.num_targets).cpu()
        assert torch.equal(
            counts, degree[blocks.nodes[: graph.num_targets].cpu()].clamp(max=fanout)
        )


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize(
    ("degree", "fanout", "gcn_norm"), [(7, 3, False), (5, 4, True), (2, 1, False)]
)
def test_every_subset_of_the_neighbours_is_equally_likely(degree, fanout, gcn_norm):
    draws = 1500
    seeds = torch.arange(degree, degree + draws)
    edges = torch.cartesian_prod(torch.arange(degree), seeds).t()
    nodes, (block,), _ = sample(edges, degree + draws, seeds, [fanout], gcn_norm)
    drawn = nodes[block.edge_index[0]].view(draws, -1)[:, :fanout].sort(1).values
    subsets, counts = drawn.unique(dim=0, return_counts=True)
    assert list(map(tuple, subsets.tolist())) == list(itertools.combinations(range(degree), fanout))
    assert chisquare(counts.cpu()).pvalue > 1e-3


def test_a_generator_repeats_a_sample():
    first, again, other = (
        sample(small_graph(150, 1500), 150, range(9), [2, 2], generator=generator).nodes
        for generator in (torch.Generator(DEVICE).manual_seed(seed) for seed in (1, 1, 2))
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("seeds", "error", "message"),
    [
        ([0, 12], IndexError, "id 12"),
        ([-1], IndexError, "id -1"),
        ([4, 2, 4], ValueError, "4 is repeated"),
    ],
)
def test_bad_seeds_are_named(seeds, error, message):
    with pytest.raises(error, match=message):
        sample(small_graph(), 12, seeds, [2, 2])
