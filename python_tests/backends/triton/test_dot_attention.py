import pytest
import torch

from bench.gpu.kernels import cases
from bench.gpu.kernels.dot_attention import dot_attention
from bench.gpu.kernels.parity import assert_matches_reference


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
