import gc
import weakref

import pytest
import torch
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from nasc_kernels.backends import cpu
from nasc_kernels.graph import cache
from python_tests.support import Square, converted, device_of, on_backends, running, small_graph


@pytest.fixture
def builds(monkeypatch):
    """The patterns that have been sorted."""
    built, build = [], cpu.build_csr
    monkeypatch.setattr(cpu, "build_csr", lambda *args: built.append(args) or build(*args))
    cache.clear()
    return built


@pytest.mark.parametrize("how", ["edge_index", "adj_t", "compiled"])
def test_layers_and_steps_share_one_preparation(builds, how):
    index = to_torch_csr_tensor(small_graph(), size=12) if how == "adj_t" else small_graph()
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
            (weight.data if weight.is_cpu else weight)[3] += 1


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


def test_a_changed_rowptr_is_seen():
    rowptr, col = torch.tensor([0, 2, 2]), torch.tensor([0, 1])
    assert cache.graph_for_csr(rowptr, col, 2).edge_index[1].tolist() == [0, 0]
    rowptr.numpy()[1] = 1
    assert cache.graph_for_csr(rowptr, col, 2).edge_index[1].tolist() == [0, 1]


def test_off_the_cpu_a_snapshot_goes_by_identity_view_and_version():
    tensor = torch.empty(2, 8, device="meta")
    snapshot = cache.Snapshot(tensor)
    assert snapshot.matches(tensor) and snapshot.matches(tensor.view(2, 8))
    assert not snapshot.matches(tensor[:, :4]) and not snapshot.matches(tensor.clone())
    assert not snapshot.matches(tensor.add_(1))
    with torch.inference_mode():
        inferred = torch.empty(2, 8, device="meta")
    assert not cache.Snapshot(inferred).matches(inferred)


def test_a_cuda_graph_capture_keeps_nothing_that_a_replay_could_outdate(monkeypatch):
    x, index = torch.randn(12, 2), small_graph()
    graph, weight = nk.Graph.from_edge_index(index, 12), torch.rand(index.size(1))
    for module in ("cache", "matrix"):
        monkeypatch.setattr(f"nasc_kernels.graph.{module}.in_capture", lambda tensor: True)
    with pytest.raises(RuntimeError, match=r"edge_index must be a nasc_kernels\.Graph"):
        nk.ops.spmm(x, index)
    nk.ops.spmm(x, graph, edge_weight=weight)
    assert [key[0] for key in graph._forms] == ["csr"]
