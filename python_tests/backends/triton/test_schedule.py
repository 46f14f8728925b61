import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.gpu.kernels import cases
from nasc_kernels.backends.interface import Csr
from nasc_kernels.backends.triton import schedule, tiles


def with_degrees(degrees, device=cases.DEVICE):
    rowptr = torch.tensor([0, *degrees]).cumsum(0).to(device)
    col = torch.zeros(1, dtype=torch.int32, device=device).expand(sum(degrees))
    return Csr(rowptr, col, None, 1, sum(degrees))


def schedule_for(csr, limit):
    return schedule.make_schedule(csr, schedule.Cutting(limit, csr.col.numel() // limit))


@settings(max_examples=150)
@given(st.lists(st.integers(0, 20), max_size=150), st.integers(1, 9))
def test_items_cover_each_entry_once_within_their_bounds(degrees, limit):
    csr = with_degrees(degrees)
    plan = schedule_for(csr, limit)
    items, hubs = ([item for item in table.tolist() if item[2] >= 0] for table in plan[:2])
    for table, real, bound in (
        (plan.items, items, plan.max_items),
        (plan.hubs, hubs, plan.max_hubs),
    ):
        assert len(real) <= bound <= len(table) and len(table) % tiles.MAX_ITEMS == 0
        assert (table[len(real) :] == -1).all()

    entries, slots = {row: [] for row in range(len(degrees))}, {}
    for start, length, row, slot in items:
        assert length <= limit and slot < plan.max_slots and (slot >= 0) == (degrees[row] > limit)
        entries[row] += range(start, start + length)
        slots.setdefault(row, []).append(slot)
    rowptr = csr.rowptr.tolist()
    assert entries == {row: list(range(rowptr[row], rowptr[row + 1])) for row in slots}
    cut = {row: found for row, found in slots.items() if found != [-1]}
    assert {row: list(range(first, first + count)) for first, count, row, _ in hubs} == cut
    whole = [length for _, length, _, _ in items[sum(map(len, cut.values())) :]]
    assert whole == sorted((degree for degree in degrees if degree <= limit), reverse=True)


def test_the_hub_limit_follows_the_graphs_size():
    limits = [tiles.hub_limit(edges) for edges in (0, 10_556, 300_000, 10**7, 2**26)]
    assert limits == [32, 32, 73, 256, 1024]


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("degrees", [[2**33, 5], [2**23] * 9])
def test_scratch_memory_is_bounded_on_huge_graphs(degrees):
    plan = schedule_for(with_degrees(degrees), tiles.hub_limit(sum(degrees)))
    assert plan.max_slots <= 2**17
    assert plan.items[:, 1].clamp(min=0).sum() == sum(degrees)
