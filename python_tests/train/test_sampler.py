import itertools

import pytest
import torch
from scipy.stats import chisquare
from torch_geometric.nn.conv.gcn_conv import gcn_norm as pyg_norm

import nasc_kernels as nk
from nasc_kernels.models import FDGATII, GCNII, NASC, SparseFeatures
from nasc_kernels.train import NeighborSampler, infer_layerwise
from python_tests.models import dense
from python_tests.models.dense import assert_same_function
from python_tests.support import device_of

NODES = 150
DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()
MODELS = [
    (NASC, {"backbone": "gcn"}),
    (NASC, {"backbone": "gcn", "alpha": None, "norm": "batch_norm"}),
    (NASC, {"backbone": "sage"}),
    (NASC, {"backbone": "sage", "alpha": "channel", "dense": True}),
    (NASC, {"backbone": "sage", "alpha": 0.3}),
    (NASC, {"backbone": "sage", "skip": "res"}),
    (FDGATII, {"variant": "eq3"}),
    (FDGATII, {"variant": "eq10", "attention": "static"}),
]


def set_up(cls, options):
    """A model for the whole graph, one for blocks with the same parameters, and a sampler."""
    edge_index, gcn_norm = dense.edges(NODES, 300), options.get("backbone") == "gcn"
    whole = on_blocks = cls(5, 6, 3, 4, **options).double().eval()
    if gcn_norm:
        on_blocks = cls(5, 6, 3, 4, normalize=False, **options).eval()
        on_blocks.load_state_dict(whole.state_dict(keep_vars=True), assign=True)
    return whole, on_blocks, edge_index, NeighborSampler(edge_index, NODES, gcn_norm=gcn_norm)


@pytest.mark.parametrize("fanout", [-1, 1000])
@pytest.mark.parametrize(("cls", "options"), MODELS, ids=str)
def test_all_neighbours_give_the_full_batch_outputs_and_gradients(cls, options, fanout):
    whole, on_blocks, edge_index, sampler = set_up(cls, options)
    x = torch.randn(NODES, 5, dtype=torch.float64, requires_grad=True)
    seeds = torch.tensor([77, 3, NODES - 1, 1, 20])
    nodes, graphs, weights = sampler.sample(seeds, [fanout] * 3)
    assert graphs[2].num_sources < graphs[1].num_sources < NODES
    with nk.record_calls() as calls:
        out = on_blocks(x[nodes], graphs, weights)
    assert (calls.fused, calls.fallbacks) == (3, [])
    assert_same_function(out, whole(x, edge_index)[seeds], [x, *whole.parameters()])


@pytest.mark.parametrize("form", [torch.clone, SparseFeatures])
@pytest.mark.parametrize(("cls", "options"), MODELS, ids=str)
def test_layerwise_inference_equals_full_batch(cls, options, form):
    whole, on_blocks, edge_index, sampler = set_up(cls, options)
    x = torch.randn(NODES, 5, dtype=torch.float64).relu()
    expected = whole(x, edge_index)
    with nk.record_calls() as calls:
        out = infer_layerwise(on_blocks.train(), form(x), sampler, batch_size=64)
    assert calls.fused >= 9 and not calls.fallbacks
    torch.testing.assert_close(out, expected)
    assert all(module.training for module in on_blocks.modules())


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("gcn_norm", [False, True])
def test_drawn_edges_keep_their_weights(backend, gcn_norm):
    edge_index = dense.edges(NODES).unique(dim=1)
    weight, device = torch.rand(edge_index.size(1)) + 0.1, device_of(backend)
    edges, values = pyg_norm(edge_index, weight, NODES) if gcn_norm else (edge_index, weight)
    matrix = torch.zeros(NODES, NODES).index_put_(tuple(edges), values)
    with nk.use_backend(backend):
        graph = nk.Graph(edge_index.to(device), NODES)
        sampler = NeighborSampler(graph, gcn_norm=gcn_norm, edge_weight=weight.to(device))
        nodes, (block,), (found,) = sampler.sample(torch.arange(40), [2]).to("cpu")
    sources, targets = nodes.cpu()[block.edge_index]
    expected = matrix[sources, targets]
    if gcn_norm:  # A drawn edge stands for those that were not.
        degree = (matrix > 0).sum(0)[targets] - 1
        expected = torch.where(sources == targets, expected, expected * (degree / 2).clamp(min=1))
    torch.testing.assert_close(found, expected)


def test_layerwise_inference_refuses_what_would_be_inexact():
    edge_index, x = dense.edges(NODES), torch.randn(NODES, 5)
    plain, weighted = (NeighborSampler(edge_index, NODES, gcn_norm=on) for on in (False, True))
    for model, sampler in [
        (NASC(5, 4, 1, add_self_loops=False), weighted),
        (NASC(5, 4, 1, normalize=False), plain),
        (FDGATII(5, 4, 1), weighted),
    ]:
        with pytest.raises(ValueError, match="gcn_norm=True"):
            infer_layerwise(model, x, sampler)
    with pytest.raises(TypeError, match="GCNII"):
        infer_layerwise(GCNII(5, 4, 1), x, plain)
    with pytest.raises(ValueError, match="x has 9 rows"):
        infer_layerwise(FDGATII(5, 4, 1), x[:9], plain)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("gcn_norm", [False, True])
@pytest.mark.parametrize(("degree", "fanout"), [(7, 3), (5, 4), (9, 1)])
def test_every_subset_of_the_neighbours_is_equally_likely(degree, fanout, gcn_norm, device):
    draws = 14_000  # Targets that all have the nodes 0 to degree - 1 as neighbours.
    seeds = torch.arange(degree, degree + draws, device=device)
    edge_index = torch.cartesian_prod(torch.arange(degree, device=device), seeds).t()
    sampler = NeighborSampler(edge_index, degree + draws, gcn_norm=gcn_norm)
    nodes, (block,), _ = sampler.sample(seeds, [fanout])
    drawn = nodes[block.edge_index[0]].view(draws, -1)[:, :fanout].sort(1).values
    subsets, counts = drawn.unique(dim=0, return_counts=True)
    assert list(map(tuple, subsets.tolist())) == list(itertools.combinations(range(degree), fanout))
    assert chisquare(counts.cpu()).pvalue > 1e-3


@pytest.mark.parametrize("device", DEVICES)
def test_blocks_hold_the_graphs_edges_up_to_the_fanout(device):
    edge_index = dense.edges(NODES, 900).unique(dim=1)
    degree, pairs = torch.bincount(edge_index[1], minlength=NODES), edge_index.t().tolist()
    seeds = torch.tensor([9, 3, NODES - 1])
    blocks = NeighborSampler(edge_index.to(device), NODES).sample(seeds, [4, 2]).to("cpu")
    nodes, (first, last) = blocks.nodes.cpu(), blocks.graphs
    assert torch.equal(nodes[:3], seeds) and nodes.unique().numel() == nodes.numel()
    assert (last.num_targets, last.num_sources) == (3, first.num_targets)
    for block, fanout in ((last, 4), (first, 2)):
        drawn = nodes[block.edge_index].t().tolist()
        assert all(pair in pairs and drawn.count(pair) == 1 for pair in drawn)
        counts = torch.bincount(block.edge_index[1], minlength=block.num_targets)
        assert torch.equal(counts, degree[nodes[: block.num_targets]].clamp(max=fanout))
        needed = set(block.edge_index[0].tolist()) | set(range(block.num_targets))
        assert needed == set(range(block.num_sources))


def test_sampled_gcn_weights_are_unbiased():
    edge_index, x = dense.edges(30, 200), torch.rand(30, 1)
    sampler, total = NeighborSampler(edge_index, 30, gcn_norm=True), 0
    for _ in range(300):
        nodes, (block,), (weight,) = sampler.sample(torch.arange(30), [3])
        total += nk.ops.spmm(x[nodes], block, edge_weight=weight) / 300
    torch.testing.assert_close(total, nk.ops.spmm(x, edge_index, norm="sym"), rtol=0.06, atol=0)


def test_a_generator_repeats_a_sample():
    sampler = NeighborSampler(dense.edges(NODES, 900), NODES)
    first, again, other = (
        sampler.sample(torch.arange(9), [2, 2], torch.Generator().manual_seed(seed)).nodes
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_subgraph_keeps_the_edges_among_the_nodes():
    edge_index, nodes = dense.edges(NODES, 900), torch.randperm(NODES)[:60]
    subgraph = NeighborSampler(edge_index, NODES).subgraph(nodes)
    expected = dense.counts(edge_index, NODES, loops=False)[nodes][:, nodes]
    assert torch.equal(dense.counts(subgraph.edge_index, 60, loops=False), expected)


@pytest.mark.parametrize("gcn_norm", [False, True])
@pytest.mark.parametrize("seeds", [[], [2, 0]])
def test_no_edges_and_no_seeds(seeds, gcn_norm):
    sampler = NeighborSampler(torch.empty(2, 0, dtype=torch.long), 3, gcn_norm=gcn_norm)
    nodes, graphs, _ = sampler.sample(torch.tensor(seeds, dtype=torch.long), [2, -1])
    assert nodes.tolist() == seeds
    assert [graph.num_edges for graph in graphs] == [len(seeds) * gcn_norm] * 2


@pytest.mark.parametrize(
    ("seeds", "fanout", "error", "message"),
    [
        ([0, NODES], [2], IndexError, "150"),
        ([-1], [2], IndexError, "-1"),
        ([4, 2, 4], [2], ValueError, "4 is repeated"),
        ([True, False], [2], TypeError, "bool"),
        ([[1]], [2], ValueError, "one dimension"),
        ([1], [], ValueError, "fanout"),
        ([1], 10, ValueError, "fanout"),
        ([1], [0], ValueError, "fanout"),
        ([1], [2.5], ValueError, "fanout"),
    ],
)
def test_bad_arguments_are_named(seeds, fanout, error, message):
    with pytest.raises(error, match=message):
        NeighborSampler(dense.edges(NODES), NODES).sample(torch.tensor(seeds), fanout)
