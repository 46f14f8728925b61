"""What only the C++ back end has: its conversions, its sort, its threads and its memory."""

import resource
import sys

import psutil
import pytest
import torch

import nasc_kernels as nk
from bench.gpu.kernels.support import sorted_edges
from nasc_kernels.backends import cpu, reference
from nasc_kernels.backends.interface import Weighting, wide_dtype
from python_tests.support import assert_accurate, results, running, threads


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_match_torchs_for_every_value(dtype):
    def convert(x, dtype):
        return cpu.epilogue(x.view(-1, 1), None, False, None, None, dtype)[0].view(-1)

    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    torch.testing.assert_close(convert(every, torch.float32), every.float(), **exactly)
    ties = (every[1:].double() / 2 + every[:-1].double() / 2).float()
    around = [
        ties,
        ties.nextafter(ties * 2),
        ties.nextafter(ties / 2),
        torch.tensor([65520.0, 1e38]),
    ]
    wide = torch.cat([every.float(), *around])
    torch.testing.assert_close(convert(wide, dtype), wide.to(dtype), **exactly)


def test_exp_is_accurate_to_its_underflow():
    logits = torch.linspace(-86, 20, 100_000)
    ones, index = torch.ones(len(logits), 1), torch.empty(2, 0, dtype=torch.long)
    _, skip = nk.ops.nasc_propagate(
        torch.cat([logits[:, None], ones], 1), index, torch.eye(1, 4), norm=None
    )
    torch.testing.assert_close(skip[:, 1].double(), logits.double().sigmoid(), rtol=3e-7, atol=0)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("loops", [(False, 0), (True, 300), (False, 300)])
def test_the_counting_sort_is_the_references(count, loops):
    row, col = (torch.randint(n, (70_000,), dtype=torch.int32) for n in (500, 300))
    with threads(count):
        found, expected = (
            sorted_edges(b, row, col, 500, 300, *loops).csr for b in (cpu, reference)
        )
    for field in ("rowptr", "col", "ids"):
        assert torch.equal(getattr(found, field), getattr(expected, field))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_propagation_at_every_way_to_cut_a_row_into_strips(dtype):
    row = torch.tensor([0] * 70 + [2] * 3 + [3] * 600, dtype=torch.int32)
    col = torch.randint(9, row.shape, dtype=torch.int32)
    csr = sorted_edges(cpu, row, col, 4, 9).csr
    wide = wide_dtype(dtype)
    values = torch.randint(-3, 4, row.shape).to(wide)
    for width in [*range(1, 230), 716, 1256, 1257]:
        x = torch.randint(-4, 5, (9, width)).to(dtype)  # Whole numbers have exact sums.
        found, expected = (each.propagate(csr, values, x, wide) for each in (cpu, reference))
        assert torch.equal(found, expected), width


@pytest.mark.parametrize("root", [False, True])
@pytest.mark.parametrize("backend", [cpu, reference])
def test_degree_scales(backend, root):
    row = torch.tensor([0, 2, 2, 2, 2], dtype=torch.int32)
    weighting = Weighting(torch.float64, sym=root, mean=not root)
    values = sorted_edges(
        backend, row, torch.tensor([0, 0, 1, 2, 2]).int(), 3, 3, weighting=weighting
    ).values
    assert values.tolist() == ([1, 0.5, 0, 0.25, 0.25] if root else [1, 0.25, 0.25, 0.25, 0.25])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("count", [0, 1, 7, 200_000])
def test_the_survey_is_the_references(dtype, count):
    edges = torch.randint(-3, 40, (count, 2), dtype=dtype).T
    edges[1] = edges[1].sort().values
    with threads(3):
        found, expected = cpu.survey(edges, None), reference.survey(edges, None)
    assert found[1:] == expected[1:] and torch.equal(found.edges, expected.edges)


def test_results_do_not_depend_on_the_threads():
    index = (torch.rand(2, 60_000) ** 4 * 5000).long()
    x, gate, att = torch.randn(5000, 40), torch.randn(1, 80), torch.randn(2, 20)

    def function(x, gate, att, weight):
        h, skip = nk.ops.nasc_propagate(x, index.clone(), gate, edge_weight=weight)
        h, skip = h.view(-1, 2, 20), skip.view(-1, 2, 20)
        out = nk.ops.gatv2_aggregate(h, skip, att, index.clone(), dropout=0.2)
        return nk.ops.gat_aggregate(out, h[..., 0], skip[..., 0], index.clone())

    tensors, runs = [x, gate, att, torch.rand(60_000)], []
    for count in (1, 2, 5):
        with threads(count), running("cpu"):
            runs.append(results(function, tensors))
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(run, runs[0], strict=True))
    with nk.use_backend("reference"):
        assert_accurate(
            runs[0], results(function, tensors, torch.float64), results(function, tensors)
        )


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("whose", ["torch's", "the kernel's"])
def test_running_out_of_memory_raises_and_the_next_call_works(whose):
    wide = torch.ones(2, 2**20, dtype=torch.float64)
    hub = torch.zeros(2, 2**21, dtype=torch.long)  # Its pieces' sums would take 32 GiB.
    graph = nk.Graph.from_edge_index(hub, (2, 1 if whose == "the kernel's" else 2**12))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**32, limits[1]))
    try:
        with pytest.raises((MemoryError, RuntimeError), match="alloc"):
            nk.ops.spmm(wide, graph)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert nk.ops.spmm(torch.ones(2, 1), graph)[0] == 2**21


@pytest.mark.parametrize("loops", [(False, 0), (True, 30), (False, 30)])
def test_the_references_route_without_a_sort_or_a_wait(loops):
    row, col = torch.randint(50, (900,)).sort().values.int(), torch.randint(30, (900,)).int()
    found, expected = (sorted_edges(b, row, col, 50, 30, *loops).csr for b in (reference, cpu))
    for field in ("rowptr", "col", "ids"):
        assert torch.equal(getattr(found, field), getattr(expected, field))
