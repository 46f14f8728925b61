import pytest
import torch

from bench.gpu.kernels import cases, filters
from bench.gpu.kernels.parity import assert_matches_reference

pytestmark = pytest.mark.usefixtures("few_programs")


@pytest.mark.parametrize(
    ("channels", "rank", "dtype", "heads"),
    [
        (47, 3, torch.float32, (1, 1, 0)),
        (8, 2, torch.float32, (3, 1, 3)),
        (5, 1, torch.float32, (1, 3, 3)),
        (1, 0, torch.float32, (2, 2, 0)),
        (716, 0, torch.bfloat16, (1, 1, 1)),
    ],
)
def test_forms(channels, rank, dtype, heads):
    graph = cases.hub_graph(loops=False)
    assert_matches_reference(filters.filter_pass(graph, channels, rank, dtype, heads, each=True))


def test_a_matrix_whose_gradient_takes_several_runs():
    assert_matches_reference(filters.filter_pass(cases.hub_graph(loops=False), 16, 21))


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "rank", "heads"), [(128, 65, 1), (716, 21, 3), (64, 21, 9)])
def test_the_largest_forms(channels, rank, heads):
    graph = cases.hub_graph(loops=False)
    assert_matches_reference(filters.filter_pass(graph, channels, rank, heads=(heads,) * 3))


@pytest.mark.parametrize(("rows", "cols"), [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_no_edges(rows, cols):
    assert_matches_reference(filters.filter_pass(cases.patterns([], [], rows, cols), 5, 2))


@pytest.mark.parametrize("act", ["softplus", "silu"])
def test_smooth_activations(act):
    assert_matches_reference(filters.smooth(37, 131, act))
