"""What the PTX simulator's counters show of the shipped tiles. `make test-compiled` runs these."""

import pytest
import torch

import nasc_kernels as nk
from bench.gpu.kernels import cases
from bench.gpu.kernels.parity import assert_matches_reference
from nasc_kernels.backends.triton import padding, readiness, small
from nasc_kernels.bench.cases.graphs import generate
from nasc_kernels.train import NeighborSampler
from python_tests.backends.triton import offline


@pytest.fixture
def launches(request):
    if not request.config.pluginmanager.has_plugin("ptxsim"):
        pytest.skip("needs the simulator")
    return request.getfixturevalue("ptxsim_launches")


def cora_like():
    graph = generate("cora-like")
    return cases.patterns(
        *graph.edge_index.flip(0), graph.num_nodes, graph.num_nodes, graph.num_nodes
    )


def test_every_kernel_runs_right_and_none_spills(launches, monkeypatch):
    graph = cora_like()
    for call in [*offline.fp32(graph), *offline.edge_options(graph), cases.propagate(graph, 7)]:
        assert_matches_reference(call)
    for call in offline.message_forms(cases.hub_graph(edges=150, loops=False)):
        assert_matches_reference(call)
    loops = torch.zeros(2, 3, dtype=torch.long)
    with nk.use_backend("triton"):
        (block,) = NeighborSampler(loops, 1).sample(loops[0, :1], [2]).graphs
        assert nk.ops.spmm(torch.ones(1, 4), block, norm="sym").tolist() == [[1] * 4]
        monkeypatch.setattr(small, "MAX_PLACES", 0)
        for _ in range(2):  # It is sorted, and then compared.
            assert nk.ops.spmm(torch.ones(1, 4), loops, norm="sym").tolist() == [[1] * 4]
    readiness.launch_trial()
    assert sorted({launch.name for launch in launches}) == offline.entry_kernels()
    assert not any(launch.spilled for launch in launches)


def test_on_a_graph_like_cora_no_block_runs_eight_times_the_mean(launches):
    graph = cora_like()
    assert graph[0].rowptr.diff().max() > 128
    assert_matches_reference(cases.propagate(graph, 128, tail=True))
    assert_matches_reference(cases.attention(graph, 4, 32))
    for launch in launches:
        assert launch.longest_block <= 8 * launch.instructions / launch.blocks, launch


@pytest.mark.parametrize(
    "build",
    [
        lambda g: cases.propagate(g, 7),
        pytest.param(lambda g: cases.attention(g, 1, 47), marks=pytest.mark.thorough),
    ],
    ids=["7", "47"],
)
def test_padding_gives_odd_widths_fuller_loads(launches, build, monkeypatch):
    call, requests = build(cora_like()), []
    for from_entries in (padding._FROM_ENTRIES, 2**40):
        monkeypatch.setattr(padding, "_FROM_ENTRIES", from_entries)
        launches.clear()
        assert_matches_reference(call)
        requests.append(sum(launch.loads.requests for launch in launches))
        assert not any(launch.spilled for launch in launches)
    assert requests[0] < 0.6 * requests[1]
