import pytest
import torch

from bench.gpu.kernels import cases
from bench.gpu.kernels.dot_attention import dot_attention
from bench.gpu.kernels.parity import assert_matches_reference, kernels
from bench.gpu.kernels.support import INTERPRETED
from nasc_kernels.graph.pattern import read_edges
from nasc_kernels.ops import dot_attention as op
from python_tests.backends.triton.budget import counting


@pytest.mark.usefixtures("few_programs")
@pytest.mark.parametrize(
    "heads, channels, options",
    [
        (3, 5, {"edge": 37, "extras": True}),
        (2, 8, {"edge": "full", "dtype": torch.bfloat16}),
        (1, 3, {"edge": 2, "value": (20, "full"), "dtype": torch.float16}),
        (2, 12, {"value": (3, 9), "extras": True}),
    ],
)
def test_parity(heads, channels, options):
    graph = cases.hub_graph(loops=False)
    assert_matches_reference(dot_attention(graph, heads, channels, **options))


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize("heads, channels, edge", [(4, 32, None), (16, 32, 11), (8, 16, 128)])
def test_parity_and_same_bits_with_the_shipped_tiles(heads, channels, edge):
    graph = cases.hub_graph(2000, 3000, 10_000, loops=False)
    call = dot_attention(graph, heads, channels, edge=edge)
    first = assert_matches_reference(call)
    torch.testing.assert_close(call.on(kernels), first, rtol=0, atol=0)


@pytest.mark.skipif(not INTERPRETED, reason="the counts are the same on every device")
@pytest.mark.usefixtures("few_programs")
@pytest.mark.parametrize("has_term, budget", [(False, 5), (True, 16)])
def test_device_operations_on_a_seen_graph(has_term, budget):
    """Three of a term's operations, and the wait, check its range."""
    q, k, v, grad = (torch.randn(6, 2, 8, requires_grad=True) for _ in range(4))
    weight, index = torch.randn(16, 8, requires_grad=True), torch.arange(48).view(2, 24) % 6
    term = op.EdgeTerm(torch.randn(24, 8), weight) if has_term else None
    with counting():
        pattern, _ = read_edges(index, k)
    for _ in range(2):
        with counting() as work:
            out = op.dot_attention(q, k, v, pattern, key_term=term, value_term=term)
            torch.autograd.grad(out, [q, k, v, weight][: 3 + has_term], grad)
    assert 0 < work.operations.total() <= budget and work.waits == has_term, work.operations
