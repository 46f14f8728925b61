import pytest
import torch

from bench.gpu.kernels import cases, message_cases
from bench.gpu.kernels.parity import assert_matches_reference

pytestmark = pytest.mark.usefixtures("few_programs")


@pytest.mark.sampled
@pytest.mark.parametrize("extreme", [0, 1, -1])
@pytest.mark.parametrize(
    ("heads", "channels", "act", "gate", "edge"),
    [
        (3, 5, "identity", None, None),
        (8, 8, "relu", "src", "full"),
        (1, 47, "leaky_relu", "dst", 3),
        (1, 1, "sigmoid", "src", 17),
        (2, 716, "tanh", None, "full"),
        (1, 8, "silu", "dst", None),
    ],
)
def test_forms(heads, channels, act, gate, edge, extreme):
    graph = cases.hub_graph(loops=False)
    assert_matches_reference(
        cases.messages(graph, heads, channels, torch.float32, extreme, act, gate, edge)
    )


@pytest.mark.parametrize(
    ("heads", "channels", "dtype", "act"),
    [
        (1, 128, torch.float32, "relu"),
        (3, 5, torch.float32, "leaky_relu"),
        (1, 1, torch.float32, "relu"),
        (2, 716, torch.float32, "leaky_relu"),
        (1, 47, torch.bfloat16, "relu"),
        (2, 12, torch.float32, "identity"),
    ],
)
def test_backward_without_the_terms(heads, channels, dtype, act):
    graph = cases.hub_graph(loops=False)
    assert_matches_reference(cases.messages_by_slope(graph, heads, channels, dtype, act))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    assert_matches_reference(
        cases.messages(cases.hub_graph(loops=False), 2, 8, dtype, 1, "relu", "src", "full")
    )


@pytest.mark.parametrize(("rows", "cols"), [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_no_edges(rows, cols):
    assert_matches_reference(
        cases.messages(cases.patterns([], [], rows, cols), 1, 5, torch.float32, 1, "relu", "dst", 2)
    )


@pytest.mark.parametrize(("channels", "dtype"), [(47, torch.float32), (8, torch.bfloat16)])
def test_pairs_tables_and_the_softmax(channels, dtype):
    graph = cases.hub_graph(loops=False)
    assert_matches_reference(message_cases.pair_and_softmax(graph, channels, dtype))
    for call in message_cases.layers(graph, channels) if dtype == torch.float32 else ():
        assert_matches_reference(call)
