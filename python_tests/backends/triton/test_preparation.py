"""The survey, the patterns and their values, against the reference."""

import importlib

import pytest
import torch
from hypothesis import strategies as st

from bench.gpu.kernels.cases import DEVICE
from bench.gpu.kernels.parity import kernels
from bench.gpu.kernels.support import fresh_buffers_hold_nan
from nasc_kernels.backends import reference
from nasc_kernels.backends.interface import Sorting, Weighting
from nasc_kernels.backends.triton import contents, small
from python_tests.support import explore, graphs

pytestmark = pytest.mark.usefixtures("small_hubs")


@pytest.mark.sampled
@pytest.mark.parametrize("sizes", [None, (40, 40)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("count", [0, 1, 600])
def test_the_survey(count, dtype, sizes):
    edges = torch.randint(40, (count, 2), dtype=dtype).to(DEVICE).T
    edges[1] = edges[1].sort().values
    found, expected = kernels.survey(edges, sizes), reference.survey(edges, sizes)
    assert torch.equal(found.edges, expected.edges) and found[2:5] == expected[2:5]
    degrees = [ends.bincount(minlength=1) for ends in edges]
    assert found.longest == tuple(int(degree.max()) for degree in degrees)
    if count:
        assert found.cuts == (6, tuple(int((degree // 6).sum()) for degree in degrees))


@pytest.mark.parametrize("index", [-(2**63), -1, 2**32 + 1, 2**63 - 1])
def test_the_survey_reports_a_stray_index_and_touches_nothing_with_it(index):
    found = kernels.survey(torch.tensor([[0, 1, 2], [1, index, 0]], device=DEVICE), (3, 3))
    assert (found.lowest if index < 0 else found.highest)[1] == index


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("places", [0, 4096], ids=["sorted", "counted"])
def test_patterns_values_and_schedules(places, monkeypatch):
    monkeypatch.setattr("nasc_kernels.backends.triton.small.MAX_PLACES", places)

    def check(draw):
        index, *sizes = draw(graphs("triton"))
        side, with_ids, sym, mean = (draw(st.booleans()) for _ in range(4))
        if draw(st.booleans()):
            index = index[:, index[int(side)].argsort(stable=True)]
        loops = draw(st.sampled_from([(False, 0), (False, min(sizes)), (True, min(sizes))]))
        weight = torch.rand(index.size(1) + loops[1], device=DEVICE) if with_ids else None
        root = torch.rand(sizes[1], device=DEVICE) if draw(st.booleans()) else None

        def build(backend):
            survey = backend.survey(index.to(DEVICE), tuple(sizes))
            by_target = Sorting(survey, 1, *sizes[::-1], *loops, with_ids)
            weighting = Weighting(torch.float32, weight, sym, mean, root, 0.5)
            if side:
                return backend.build(by_target, weighting)
            weighting = weighting._replace(target_rowptr=backend.build(by_target, None).csr.rowptr)
            return backend.build(Sorting(survey, 0, *sizes, *loops, with_ids), weighting)

        with fresh_buffers_hold_nan():
            (csr, values), (expected, expected_values) = build(kernels), build(reference)
        for field in ("rowptr", "col", "ids"):
            torch.testing.assert_close(getattr(csr, field), getattr(expected, field))
        torch.testing.assert_close(values, expected_values)
        items = csr.schedule.items[csr.schedule.items[:, 2] >= 0].tolist()
        entries = [
            (row, e) for start, length, row, _ in items for e in range(start, start + length)
        ]
        assert sorted(entries) == list(
            zip(reference.csr.entry_rows(csr).tolist(), range(len(entries)), strict=True)
        )
        assert {row for _, _, row, _ in items} == set(range(csr.num_rows))

    explore("triton", check, 150)


@pytest.mark.parametrize("sizes", [None, (2**31 - 1, 2**31 - 1)])
def test_the_surveys_counters_take_four_bytes_an_edge_however_many_nodes(sizes, monkeypatch):
    module, taken = importlib.import_module("nasc_kernels.backends.triton.survey"), []
    monkeypatch.setattr(module, "launch_runs", lambda *args: taken.extend(args[3:5]))
    kernels.survey(torch.zeros(2, 1, dtype=torch.long, device=DEVICE).expand(2, 10**6), sizes)
    assert 8 <= sum(tensor.nbytes for tensor in taken) / 10**6 < 12.1


def test_nodes_that_share_a_counter_still_bound_the_longest_row(monkeypatch):
    module = importlib.import_module("nasc_kernels.backends.triton.survey")
    monkeypatch.setattr(module, "_FREE_SLOTS", 1)
    edges = torch.randint(1000, (2, 200), device=DEVICE)
    edges[1, :50] = 777
    found = kernels.survey(edges, None)
    for side, degrees in enumerate(ends.bincount() for ends in edges):
        assert degrees.max() <= found.longest[side] < degrees.max() + 20
        assert found.cuts.by_side[side] >= (degrees // 6).sum()


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("position", [0, 1500, -1])
def test_any_one_changed_element_is_found_in_its_own_pair(position, dtype, monkeypatch):
    monkeypatch.setattr(contents, "_MAX_PROGRAMS", 2)
    edges, rowptr = torch.randint(50, (2100, 2), device=DEVICE).T, torch.arange(1600, device=DEVICE)
    weight = torch.rand(2100, device=DEVICE).to(dtype)
    pairs = [(edges, edges.int().contiguous()), (rowptr, rowptr.clone()), (weight, weight.clone())]
    assert kernels.same_contents(pairs) == [True] * 3
    weight[position] = weight[position].nextafter(weight.new_tensor(2))
    assert kernels.same_contents(pairs) == [True, True, False]
    edges[1, position] += 2**32
    assert kernels.same_contents(pairs) == [False, True, False]
    rowptr[position] -= 1
    assert kernels.same_contents(pairs[1:2]) == [False]
    assert kernels.same_contents([(edges[:, :0], edges[:, :0])]) == [True]


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize("sym, mean", [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("sizes", [(150, 150), (150, 90)])
def test_a_small_graph_gets_the_same_bits_as_by_sorting(sizes, sym, mean, monkeypatch):
    index = torch.stack([torch.randint(size - 9, (270,), device=DEVICE) for size in sizes])
    index[:, ::50] = 3
    survey, loops = kernels.survey(index, sizes), (True, min(sizes)) if sym else (False, 0)

    def build():
        weighting = Weighting(torch.float32, None, sym, mean, None, 0.5)
        with fresh_buffers_hold_nan():
            first = kernels.build(Sorting(survey, 1, *sizes[::-1], *loops, True), weighting)
            weighting = weighting._replace(target_rowptr=first.csr.rowptr)
            second = kernels.build(Sorting(survey, 0, *sizes, *loops, True), weighting)
        return [(csr.rowptr, csr.col, csr.ids, values) for csr, values in (first, second)]

    counted = build()
    monkeypatch.setattr(small, "MAX_PLACES", 0)
    torch.testing.assert_close(counted, build(), rtol=0, atol=0)
