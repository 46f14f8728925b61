import pytest
import torch
from hypothesis import strategies as st

import nasc_kernels as nk
from nasc_kernels.runtime.measure import saved_bytes
from python_tests.ops import plain
from python_tests.support import (
    WIDTHS,
    assert_accurate,
    assert_parity,
    device_of,
    explore,
    graphs,
    on_backends,
    on_kernels,
    results,
    running,
    small_graph,
)

NORMS = st.sampled_from(["sym", "mean", None])


@on_backends
def test_values_and_gradients(backend):
    def check(draw):
        index, sources, targets = draw(graphs(backend))
        norm, loops = draw(NORMS), draw(st.booleans())
        tensors = [torch.randn(sources, draw(WIDTHS))]
        tensors += [torch.rand(index.size(1)) + 0.1] * draw(st.booleans())

        def fused(x, weight=None):
            options = {"norm": norm, "self_loops": loops, "edge_weight": weight}
            return nk.ops.spmm(x, index.to(x.device), num_targets=targets, **options)

        def unfused(x, weight=None):
            return plain.spmm(x, index, targets, norm, loops, weight)

        assert_parity(backend, fused, unfused, tensors)

    explore(backend, check, 120)


@on_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [5, 32, 77])
def test_half_precision_rounds_once(backend, dtype, width):
    index, x = small_graph(20, 200), torch.randn(20, width).to(dtype)
    exact = results(lambda x: plain.spmm(x, index, 20, "sym", True), [x], torch.float64)
    with running(backend):
        fused = lambda x: nk.ops.spmm(x, index.to(x.device), norm="sym")  # noqa: E731
        found = results(fused, [x], device=device_of(backend))
    assert_accurate(found, exact, bound=torch.finfo(dtype).eps)


@pytest.mark.parametrize("norm", ["sym", "mean", None])
def test_first_and_second_derivatives_by_differences(norm):
    index = small_graph(6, 14)
    x = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    weight = (torch.rand(index.size(1), dtype=torch.float64) + 0.5).requires_grad_()

    def spmm(x, weight=None):
        return nk.ops.spmm(x, index, norm=norm, edge_weight=weight)

    for inputs in ((x,), (x, weight)):
        with running("cpu"):
            assert torch.autograd.gradcheck(spmm, inputs)
            assert torch.autograd.gradgradcheck(spmm, inputs)


def test_loops_come_with_sym_by_default():
    x, index = torch.tensor([[1.0], [2], [4]]), torch.tensor([[0, 1], [1, 2]])
    assert nk.ops.spmm(x, index).view(-1).tolist() == [0, 1, 2]
    assert nk.ops.spmm(x, index, norm="sym").view(-1).tolist() == pytest.approx([1, 1.7071068, 3])


def test_constant_weights_save_no_features():
    x, index = torch.randn(12, 64, requires_grad=True), small_graph()
    weight = torch.rand(index.size(1))
    assert saved_bytes(lambda: nk.ops.spmm(x, index, edge_weight=weight)) == weight.nbytes
