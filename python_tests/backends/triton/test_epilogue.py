import pytest
import torch

from bench.gpu.kernels import cases
from bench.gpu.kernels.parity import assert_matches_reference, kernels
from nasc_kernels.backends import reference

pytestmark = pytest.mark.usefixtures("few_programs")


@pytest.mark.parametrize("width", [1, 47, 100, 716, 2048, 4100])
@pytest.mark.parametrize("skip", ["node", "channel"])
@pytest.mark.parametrize("build", [cases.epilogue, cases.gate_backward])
def test_any_width(build, skip, width):
    assert_matches_reference(build(5, width, skip=skip))


@pytest.mark.parametrize("skip", [None, "addend", "constant"])
@pytest.mark.parametrize(("relu", "p"), [(False, 0), (True, 0), (False, 0.1), (True, 1.0)])
def test_options(relu, p, skip):
    assert_matches_reference(cases.epilogue(131, 13, relu=relu, p=p, skip=skip))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("skip", ["node", "channel"])
def test_half_precision(skip, dtype):
    assert_matches_reference(cases.epilogue(9, 24, dtype, skip=skip))
    assert_matches_reference(cases.epilogue(9, 24, dtype, torch.float32, skip=skip))
    assert_matches_reference(cases.gate_backward(9, 24, dtype, skip, with_grad_h=False))


@pytest.mark.parametrize("skip", ["node", "channel"])
@pytest.mark.parametrize("build", [cases.epilogue, cases.gate_backward])
def test_no_rows(build, skip):
    assert_matches_reference(build(0, 5, skip=skip))


def test_relu_passes_nan_and_dropout_stops_it():
    call = cases.epilogue(9, 13, skip=None)
    grad_out, y = call.args[:2]
    y[3], grad_out[4] = torch.nan, torch.inf
    out, _, _ = assert_matches_reference(call)
    assert 0 < out.isnan().sum() < 13


def test_saturated_gate():
    call = cases.gate_backward(4, 5)
    call.args[2].logits.copy_(torch.tensor([-200.0, -30.0, 30.0, 200.0]))
    assert_matches_reference(call)


def test_a_program_sums_the_gates_gradient_over_several_tiles(monkeypatch):
    monkeypatch.setattr("nasc_kernels.backends.triton.gate.summing_programs", lambda *_: 2)
    assert_matches_reference(cases.gate_backward(600, 5))


def test_results_may_overwrite_their_inputs():
    _, y, *options = cases.epilogue(9, 47).args
    expected, _ = reference.epilogue(y, *options)
    assert kernels.epilogue(y, *options, y)[0] is y
    torch.testing.assert_close(y, expected)

    args = cases.gate_backward(9, 47).args
    expected = reference.gate_backward(*args)
    grad_h, spare = args[1], torch.full_like(args[1], torch.nan)
    results = kernels.gate_backward(*args, grad_h, spare)
    assert results[0] is grad_h and results[1] is spare
    torch.testing.assert_close(results, expected)
