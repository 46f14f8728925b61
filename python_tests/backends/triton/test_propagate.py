import pytest
import torch

from bench.gpu.kernels import cases
from bench.gpu.kernels.parity import assert_matches_reference, kernels
from bench.gpu.kernels.support import sorted_edges

pytestmark = pytest.mark.usefixtures("few_programs")
WIDTHS = [1, 47, 100, 716, 2048]
BUILDERS = [cases.propagate, cases.propagate_mix, cases.edge_dot]


@pytest.mark.sampled
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("build", BUILDERS)
def test_any_width(build, width):
    assert_matches_reference(build(cases.hub_graph(), width))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("build", BUILDERS)
def test_half_precision(build, dtype):
    assert_matches_reference(build(cases.hub_graph(), 24, dtype))


@pytest.mark.sampled
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)]
)
def test_scale_bias_and_short_addend(weighted, dtype, out_dtype):
    call = cases.propagate(cases.hub_graph(), 47, dtype, out_dtype, weighted, tail=True)
    assert_matches_reference(call)


@pytest.mark.parametrize(("gated", "with_skip"), [(False, True), (False, False), (True, False)])
def test_mix_options(gated, with_skip):
    call = cases.propagate_mix(cases.hub_graph(), 47, gated=gated, with_skip=with_skip)
    assert_matches_reference(call)


def test_reused_buffer_may_start_with_the_addend():
    *args, addend, addend_scale = cases.propagate(cases.hub_graph(), 47, tail=True).args
    expected = kernels.propagate(*args, addend, addend_scale)
    buffer = torch.full_like(expected, torch.nan)
    start = buffer[: len(addend)].copy_(addend)
    assert kernels.propagate(*args, start, addend_scale, buffer) is buffer
    assert torch.equal(buffer, expected)


@pytest.mark.sampled
@pytest.mark.parametrize(("rows", "cols"), [(0, 0), (0, 3), (3, 0), (3, 3)])
@pytest.mark.parametrize("build", BUILDERS)
def test_no_edges(build, rows, cols):
    assert_matches_reference(build(cases.patterns([], [], rows, cols), 5))


@pytest.mark.sampled
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("build", [cases.propagate, cases.edge_dot])
def test_a_bad_source_reaches_only_its_targets(build, value):
    call = build(cases.hub_graph(), 5)
    call.args[2][[0, -1]] = value  # Masked lanes point at source 0.
    (out,) = assert_matches_reference(call)
    assert out.isfinite().any() and not out.isfinite().all()


def test_half_precision_mean_does_not_overflow():
    csr, _ = cases.patterns([0] * 600, range(600), 1, 600)
    x = torch.full((600, 3), 2000.0, dtype=torch.float16, device=cases.DEVICE)
    assert kernels.propagate(csr, None, x, x.dtype, 1 / 600).tolist() == [[2000.0] * 3]


def test_a_row_past_element_two_to_the_31():
    width, last = 1024, 2**21
    try:  # The CPU maps only the pages that are touched.
        x = torch.empty((last + 1, width), dtype=torch.float16, device=cases.DEVICE)
    except RuntimeError:
        pytest.skip("needs 4 GB of address space")
    x[last] = cases.randn(width)
    csr = sorted_edges(kernels, *torch.tensor([[0], [last]], device=x.device), 1, last + 1).csr
    assert torch.equal(kernels.propagate(csr, None, x, x.dtype)[0], x[last])


@pytest.mark.sampled
@pytest.mark.parametrize("width", [3, 47, 4099])
@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.usefixtures("always_padded")
def test_padded_rows(build, width):
    assert_matches_reference(build(cases.hub_graph(), width))
