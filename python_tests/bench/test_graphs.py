import pytest
import torch
from torch_geometric.utils import contains_self_loops, degree, is_undirected

from nasc_kernels.bench.cases.graphs import STAND_INS, generate, molecules, star
from nasc_kernels.bench.cases.sources import find_graph
from nasc_kernels.bench.harness.contest import BenchmarkError


@pytest.mark.parametrize(
    "name", ["cora-like", "tolokers-like", pytest.param("arxiv-like", marks=pytest.mark.slow)]
)
def test_stand_in_has_its_namesakes_size_and_hub(name):
    nodes, edges, hub = STAND_INS[name]
    graph = generate(name.upper())
    sources, targets = graph.edge_index
    degrees = degree(targets, nodes)
    assert graph.generated and graph.num_nodes == nodes
    assert graph.num_edges == pytest.approx(edges, rel=0.003)
    assert 0.6 * hub < degrees.max() < 1.2 * hub
    assert ((sources * nodes + targets).diff() > 0).all()  # Sorted by source, with no duplicates.
    assert degrees.topk(50).indices.float().mean() > nodes / 4  # Hubs do not come first.


def test_generated_graphs_are_symmetric_and_repeatable():
    for make in (lambda: generate("500x12"), lambda: star(9), lambda: molecules(4)):
        graph = make()
        assert is_undirected(graph.edge_index) and not contains_self_loops(graph.edge_index)
        assert graph.edge_index.max() == graph.num_nodes - 1
        assert torch.equal(graph.edge_index, make().edge_index)


def test_scale_keeps_the_mean_degree():
    graph = generate("products-like", 0.001)
    assert graph.num_nodes == 2449
    assert graph.num_edges / graph.num_nodes == pytest.approx(50.5, rel=0.01)


@pytest.mark.parametrize(
    ("name", "scale", "message"),
    [
        ("10x50", 1, "10 nodes and 500 edges"),
        ("0x0", 1, "0 nodes"),
        ("coral", 1, "no graph 'coral'.*arxiv-like.*tolokers"),
        ("ppi", 1, "list of graphs"),
        ("Cora", 0.5, "--scale is for generated graphs"),
    ],
)
def test_bad_graph_is_refused(name, scale, message, tmp_path):
    with pytest.raises(BenchmarkError, match=message):
        find_graph(name, tmp_path, scale)


def test_real_graph_is_not_marked_generated(data_root):
    described = find_graph("cora", data_root).describe()
    assert described == {"name": "Cora", "generated": False, "nodes": 2708, "edges": 10556}
