import pytest
import torch

from bench.gpu.kernels import cases
from bench.gpu.kernels.outer import outer
from bench.gpu.kernels.parity import assert_matches_reference

pytestmark = pytest.mark.usefixtures("small_hubs")


@pytest.mark.parametrize(
    ("height", "width", "dtype", "by_col"),
    [
        (64, 32, torch.float32, True),
        (5, 47, torch.bfloat16, False),
        (1, 1100, torch.float16, True),
        (3, 1, torch.float32, False),
    ],
)
def test_any_shape(height, width, dtype, by_col):
    graph = cases.hub_graph(4, 5, 21, loops=False)
    assert_matches_reference(outer(graph, height, width, dtype, by_col))


@pytest.mark.parametrize(("rows", "cols"), [(0, 0), (3, 0), (3, 3)])
def test_no_edges(rows, cols):
    assert_matches_reference(outer(cases.patterns([], [], rows, cols), 3, 1))


def test_a_bad_source_reaches_only_its_targets():
    call = outer(cases.patterns([0, 1, 1, 2], [0, 1, 2, 1], 3, 3), 5, 47, torch.bfloat16)
    call.args[2][0] = torch.nan  # Masked lanes point at source 0.
    sums = assert_matches_reference(call)[0]
    assert sums[0].isnan().all() and sums[1:].isfinite().all()
