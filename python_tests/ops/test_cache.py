import gc
import weakref

import pytest
import torch
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from nasc_kernels.backends.cpu import csr
from nasc_kernels.graph import cache, matrix
from python_tests.support import Square, converted, device_of, on_backends, running, small_graph


@pytest.fixture
def builds(monkeypatch):
    """The patterns that have been sorted."""
    built, build = [], csr._sort
    monkeypatch.setattr(csr, "_sort", lambda *args: built.append(args) or build(*args))
    cache.clear_cache()
    return built


@pytest.mark.parametrize("how", ["edge_index", "adj_t", "compiled"])
def test_layers_and_steps_share_one_preparation(builds, how):
    edges = small_graph(12, 300)  # The tiniest graphs are not sorted for backward.
    index = to_torch_csr_tensor(edges, size=12) if how == "adj_t" else edges
    layers = [Square("GCNConv"), Square("GCN2Conv")]
    if how == "compiled":
        torch.compiler.reset()
        layers = [torch.compile(layer, fullgraph=True, backend="aot_eager") for layer in layers]
    for layer in layers * 2:
        layer(torch.randn(12, 6, requires_grad=True), index).sum().backward()
    assert len(builds) == 2  # By target and by source.


def test_it_keeps_no_tensor_of_the_users_and_goes_with_them(builds):
    index, weight = small_graph(), torch.rand(small_graph().size(1))
    nk.ops.spmm(torch.randn(12, 2), index, norm="sym", edge_weight=weight)
    (entry,) = cache._entries.values()
    watched = [
        weakref.ref(o) for o in (index.untyped_storage(), weight.untyped_storage(), entry.graph)
    ]
    builds.clear()
    gc.disable()
    try:
        del index, weight, entry
        assert [reference() for reference in watched] == [None] * 3 and not cache._entries
    finally:
        gc.enable()


def test_it_is_bounded_and_drops_the_least_recently_used(builds):
    x, favourite = torch.randn(12, 2), small_graph()
    others = [small_graph() for _ in range(2 * cache.MAX_ENTRIES)]
    for index in others:
        nk.ops.spmm(x, index)
        nk.ops.spmm(x, favourite)
    assert len(cache._entries) == cache.MAX_ENTRIES and len(builds) == len(others) + 1


@on_backends
def test_changed_weights_are_seen(backend):
    x, index = converted((torch.randn(12, 2), small_graph()), torch.float32, device_of(backend))
    weight = torch.rand(index.size(1), device=x.device)
    with running(backend):
        for _ in range(2):
            found = nk.ops.spmm(x, index, norm="sym", edge_weight=weight)
            assert torch.equal(found, nk.ops.spmm(x, index.clone(), norm="sym", edge_weight=weight))
            weight.data[3] += 1


@pytest.mark.parametrize("position", [0, 4097, -1])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_any_one_changed_index_is_seen(position, dtype):
    x, index = torch.ones(50, 1), torch.randint(49, (2, 150_001), dtype=dtype)
    assert nk.ops.spmm(x, index)[49] == 0
    index.numpy()[1, position] = 49
    assert nk.ops.spmm(x, index)[49] == 1
    if dtype == torch.int64:
        index.numpy()[1, position] += 2**32
        with pytest.raises(IndexError):
            nk.ops.spmm(x, index)


def held_bytes():
    graphs = [entry.graph for entry in cache._entries.values()]
    return [graph._edges.nbytes + graph._store.count_bytes() for graph in graphs]


def test_windows_of_one_list_go_with_their_views_and_are_bounded_while_they_live(builds):
    x, index = torch.ones(50, 1), torch.randint(50, (2, 600_000))
    for start in range(20):
        nk.ops.spmm(x, index[:, start : start + 500_000])
    assert not cache._entries
    windows = [index[:, start : start + 500_000] for start in range(40)]
    for window in windows:
        nk.ops.spmm(x, window)
    assert 1 < len(held_bytes()) < 20 and sum(held_bytes()[:-1]) <= 8 * index.nbytes
    nk.clear_cache()
    assert not cache._entries


def test_a_new_view_of_a_whole_tensor_is_found_again(builds):
    x, pairs = torch.ones(12, 1), small_graph().T.contiguous()
    assert torch.equal(nk.ops.spmm(x, pairs.T), nk.ops.spmm(x, pairs.T)) and len(builds) == 1


def test_it_is_bounded_in_bytes_but_always_holds_the_latest_graph(builds, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3_000_000)
    x = torch.ones(50, 1, requires_grad=True)
    graphs = [torch.randint(50, (2, count)) for count in [50_000] * 9 + [900_000]]
    for index in [*graphs, graphs[-1]]:
        nk.ops.spmm(x, index, norm="sym").sum().backward()
        assert sum(held_bytes()[:-1]) <= cache.MAX_BYTES
    assert len(builds) == 2 * len(graphs) and len(held_bytes()) > 1


def test_layers_with_different_weights_normalise_once_each(monkeypatch):
    calls, weigh = [], matrix.weigh
    monkeypatch.setattr(matrix, "weigh", lambda *args: calls.append(args) or weigh(*args))
    x, graph = torch.randn(12, 6), nk.Graph(small_graph(), 12)
    weights = torch.rand(2, graph.num_edges).unbind()
    for weight in weights * 3:
        Square("GCNConv")(x, graph, weight)
    assert len(calls) == 2
    for _ in range(10):  # As dropout on the edges makes them.
        nk.ops.spmm(x, graph, edge_weight=torch.rand(graph.num_edges))
    assert len(graph._store.weights) == 3


def test_a_cuda_graph_capture_keeps_nothing_that_a_replay_could_outdate(monkeypatch):
    x, index = torch.randn(12, 2), small_graph()
    graph, weight = nk.Graph.from_edge_index(index, 12), torch.rand(index.size(1))
    for module in ("cache", "matrix", "prepare"):
        monkeypatch.setattr(f"nasc_kernels.graph.{module}.in_capture", lambda tensor: True)
    with pytest.raises(RuntimeError, match=r"edge_index must be a nasc_kernels\.Graph"):
        nk.ops.spmm(x, index)
    for edge_weight in (weight, None):
        nk.ops.spmm(x, graph, edge_weight=edge_weight)
    assert not (graph._store.patterns or graph._store.forms or graph._store.weights)


def test_a_graph_frees_nothing_that_a_captured_step_may_read():
    conv, graph = nk.nn.GATv2Conv(6, 2, heads=2, dropout=0.5), nk.Graph(small_graph(), 12)
    conv.eval()(torch.randn(12, 6), graph)
    (before,) = graph._store.patterns.values()
    conv.train()(torch.randn(12, 6), graph)
    (after,) = graph._store.patterns.values()
    assert before.ids is None and after.ids is not None
    assert after.col is before.col and after.rowptr is before.rowptr
