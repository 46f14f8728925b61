import pytest
import torch
from hypothesis import strategies as st

from nasc_kernels.graph.pattern import read_edges
from nasc_kernels.ops.outer import mapped_outer_sum, outer_sum, times_matrix
from python_tests.support import (
    WIDTHS,
    assert_accurate,
    assert_parity,
    explore,
    graphs,
    results,
    running,
    small_graph,
    threads,
)


def functions(index, sources, targets, of_sources):
    """The three ops on the same operands, and the same in plain torch."""

    def fused(left, right, matrices, weight):
        ends = (left.new_empty(count, 0) for count in (sources, targets))
        pattern = read_edges(index, *ends)[0]
        return (
            outer_sum(left, right, pattern, of_sources),
            mapped_outer_sum(left, right, weight, pattern, of_sources),
            times_matrix(left, matrices, pattern),
        )

    def plain(left, right, matrices, weight):
        products = left[:, :, None] * (right[index[0]] if of_sources else right)[:, None]
        sums = torch.zeros_like(matrices).index_add(0, index[1], products)
        return sums, sums.flatten(1) @ weight, (left[:, :, None] * matrices[index[1]]).sum(1)

    return fused, plain


def operands(edges, rows, targets, height, width):
    shapes = (edges, height), (rows, width), (targets, height, width), (height * width, 2)
    return [torch.randn(shape) for shape in shapes]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_parity(backend):
    def check(draw):
        (index, sources, targets), of_sources = draw(graphs(backend)), draw(st.booleans())
        edges, sizes = index.size(1), (draw(WIDTHS), draw(st.sampled_from([1, 3, 8, 24, 35])))
        tensors = operands(edges, sources if of_sources else edges, targets, *sizes)
        assert_parity(backend, *functions(index, sources, targets, of_sources), tensors)

    explore(backend, check, 30 if backend == "cpu" else 6)


@pytest.mark.parametrize("of_sources", [False, True])
def test_derivatives_of_higher_order_and_in_batches(of_sources):
    index = small_graph(4, 6)
    edges = index.size(1)
    tensors = operands(edges, 4 if of_sources else edges, 4, 2, 3)
    tensors = [each.double().requires_grad_() for each in tensors]
    fused = functions(index, 4, 4, of_sources)[0]
    with running("cpu"):
        assert torch.autograd.gradcheck(fused, tensors, check_batched_grad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(fused, tensors, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_summed_in_fp32(dtype):
    index = torch.zeros(2, 5000, dtype=torch.long)
    left, right = torch.full((5000, 3), 20, dtype=dtype), torch.full((1, 9), 3, dtype=dtype)
    with running("cpu"):
        sums = outer_sum(left, right, read_edges(index, right)[0], True)
    assert torch.equal(sums, torch.full((1, 3, 9), 300_000.0))


def test_the_same_bits_on_any_threads():
    index = torch.randint(300, (2, 6000)) * (torch.rand(2, 6000) < 0.7)
    fused, plain = functions(index, 300, 300, True)
    tensors, found = operands(6000, 300, 300, 20, 24), []
    for count in (1, 2):
        with threads(count), running("cpu"):
            found.append(results(lambda *given: fused(*given)[::2], tensors))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert_accurate(found[0][:1], results(plain, tensors, torch.float64)[:1])
