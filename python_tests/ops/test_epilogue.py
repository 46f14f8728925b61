import pytest
import torch
from hypothesis import strategies as st

import nasc_kernels as nk
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.runtime.measure import saved_bytes
from python_tests.support import (
    WIDTHS,
    assert_accurate,
    device_of,
    explore,
    largest,
    on_backends,
    results,
)


@on_backends
def test_values_and_gradients_with_the_references_mask(backend):
    def check(draw):
        shape, device = (draw(st.integers(1, 40)), draw(WIDTHS)), device_of(backend)
        relu, p = draw(st.sampled_from([(True, 0.0), (True, 0.5), (False, 0.3), (True, 1.0)]))
        summed = draw(st.booleans())
        with nk.use_backend("reference"):
            torch.manual_seed(1)
            mask = epilogue(torch.ones(shape, device=device), dropout=p).cpu()

        def unfused(y, addend):
            return (y.relu() if relu else y) * mask + addend * summed

        def fused(y, addend):
            return epilogue(y, relu=relu, dropout=p, addend=addend if summed else None)

        tensors = [torch.randn(shape), torch.randn(shape)]
        with nk.use_backend(backend):
            found = results(fused, tensors, device=device)
        assert_accurate(found, results(unfused, tensors, torch.float64))

    explore(backend, check)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_has_its_rate_and_no_pattern(p):
    ones = torch.ones(2000, 128)
    first, second = epilogue(ones, dropout=p), epilogue(ones, dropout=p)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    z, other = (((out == 0).double() - p) / (p * (1 - p)) ** 0.5 for out in (first, second))
    for statistic in (z, z * other, z[1:] * z[:-1], z[:, 1:] * z[:, :-1], z[1:, 1:] * z[:-1, :-1]):
        assert abs(statistic.mean()) < 4.5 / statistic.numel() ** 0.5
    assert largest(z.mean(0)) < 5 / 2000**0.5


def test_backward_keeps_one_bit_an_element():
    y = torch.randn(100, 64, requires_grad=True)
    assert saved_bytes(lambda: epilogue(y, relu=True, dropout=0.5, addend=y)) == y.numel() // 8


def test_second_derivative():
    def function(y, addend):
        torch.manual_seed(3)
        return epilogue(y, relu=True, dropout=0.4, addend=addend) ** 2

    inputs = [torch.randn(5, 11, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradgradcheck(function, inputs)
