import copy
import pickle

import pytest
import torch
from torch_geometric import EdgeIndex

import nasc_kernels as nk
from nasc_kernels.backends.interface import MAX_EDGES, MAX_NODES
from python_tests.support import (
    assert_accurate,
    device_of,
    on_backends,
    results,
    running,
    small_graph,
)


def test_sizes_given_or_inferred():
    index = torch.tensor([[0, 4], [1, 2]])
    for graph, sizes in [
        (nk.Graph.from_edge_index(index), (5, 5)),
        (nk.Graph.from_edge_index(index, 7), (7, 7)),
        (nk.Graph.from_edge_index(index, (5, 3)), (5, 3)),
        (nk.Graph.from_edge_index(EdgeIndex(index, sparse_size=(6, 4))), (6, 4)),
    ]:
        assert (graph.num_sources, graph.num_targets, graph.num_edges) == (*sizes, 2)
        assert torch.equal(graph.edge_index, index)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_it_owns_its_edges(dtype):
    index, x = small_graph().to(dtype), torch.randn(12, 3)
    expected, graph = nk.ops.spmm(x, index), nk.Graph.from_edge_index(index, 12)
    index.fill_(10**9)
    graph.edge_index.fill_(10**9)
    for twin in (graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)), graph.to("cpu")):
        assert torch.equal(nk.ops.spmm(x, twin), expected)


@on_backends
@pytest.mark.parametrize("source", ["csr", "row", "col"])
def test_sorted_sources(backend, source):
    index, device = small_graph(), device_of(backend)
    index = index[:, index[int(source != "row")].argsort()]
    if source == "csr":
        rowptr = torch.searchsorted(index[1].contiguous(), torch.arange(13))
        graph = nk.Graph.from_csr(rowptr, index[0].int())
    else:
        graph = nk.Graph.from_edge_index(EdgeIndex(index, sort_order=source), 12)

    def spmm(edges):
        return lambda x, weight: nk.ops.spmm(x, edges, norm="sym", edge_weight=weight)

    tensors = [torch.randn(12, 3), torch.rand(index.size(1))]
    with running(backend):
        found = results(spmm(graph.to(device)), tensors, device=device)
    assert_accurate(found, results(spmm(index), tensors))


@on_backends
def test_a_false_claim_of_order_changes_nothing(backend):
    index, x = small_graph(device=device_of(backend)), torch.randn(12, 3, device=device_of(backend))
    with running(backend):
        claimed = nk.Graph.from_edge_index(EdgeIndex(index, sort_order="col"), 12)
        assert torch.equal(nk.ops.spmm(x, claimed, norm="sym"), nk.ops.spmm(x, index, norm="sym"))


def test_from_dgl():
    dgl = pytest.importorskip("dgl")
    index, x = small_graph(), torch.randn(12, 3)
    graph, weight = dgl.graph(tuple(index), num_nodes=12), torch.rand(index.size(1))
    out = nk.ops.spmm(x, nk.Graph.from_dgl(graph), edge_weight=weight)
    torch.testing.assert_close(out, dgl.ops.u_mul_e_sum(graph, x, weight[:, None]))
    block = dgl.to_block(dgl.in_subgraph(graph, [4, 1]), torch.tensor([4, 1]))
    out = nk.ops.spmm(x[block.srcdata[dgl.NID]], nk.Graph.from_dgl(block))
    torch.testing.assert_close(out, nk.ops.spmm(x, index)[[4, 1]])
    mixed = dgl.heterograph({("a", "to", "b"): ([0], [0]), ("b", "from", "a"): ([0], [0])})
    with pytest.raises(ValueError, match="edge types"):
        nk.Graph.from_dgl(mixed)


def test_limits_are_above_papers100m_and_refused_before_allocating():
    assert MAX_NODES > 111_059_956 and MAX_EDGES > 2 * 1_615_685_872
    with pytest.raises(IndexError, match="index 1000000000000"):
        nk.Graph.from_edge_index(torch.tensor([[0], [10**12]]))
    with pytest.raises(ValueError, match=f"{MAX_NODES}.* got {MAX_NODES + 1}"):
        nk.Graph.from_edge_index(small_graph(), MAX_NODES + 1)
    with pytest.raises(ValueError, match=f"{MAX_EDGES + 1} edges"):
        nk.Graph.from_edge_index(torch.zeros(2, 1, dtype=torch.long).expand(2, MAX_EDGES + 1))
    with pytest.raises(ValueError, match=f"x has {MAX_NODES + 1} rows"):
        nk.ops.spmm(torch.zeros(1, 1).expand(MAX_NODES + 1, 64), small_graph())
    with pytest.raises(ValueError, match="x must have 1 to 1048576 values a node"):
        nk.ops.spmm(torch.zeros(1, 1).expand(10**6, 2**20 + 1), small_graph())


@pytest.mark.parametrize(
    ("rowptr", "col", "error", "message"),
    [
        ([0, 2, 1, 3], [0, 1, 2], ValueError, "rowptr falls from 2 to 1 at row 1"),
        ([0, 1, 9], [0, 1], ValueError, "got 0 to 9"),
        ([0, 10**12, 2], [0, 1], ValueError, "falls from 1000000000000"),
        ([1, 2], [0, 0], ValueError, "got 1 to 2"),
        ([0, 1, 2], [0, 2], IndexError, "col holds the index 2"),
        ([0, 1, 2], [0, -1], IndexError, "col holds the index -1"),
        ([0.0, 1.0], [0], TypeError, "rowptr must be int32 or int64, got torch.float32"),
        ([0, 1], [[0]], ValueError, r"col must have one dimension, got \[1, 1\]"),
    ],
)
def test_bad_csr(rowptr, col, error, message):
    with pytest.raises(error, match=message):
        nk.Graph.from_csr(torch.tensor(rowptr), torch.tensor(col))
