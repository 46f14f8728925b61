"""The survey of a graph's edges, in one launch and one wait.

A program owns a run of edges. It copies them as int32, and adds what it finds to a few totals with
integer atomics, which commute. It also counts each node's edges, to tell the host about hubs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import Cuts, Survey
from nasc_kernels.backends.triton import tiles
from nasc_kernels.backends.triton.blocks import run_positions
from nasc_kernels.backends.triton.launch import launch_runs

# Each row of the edges has these totals: lowest, highest, descents, longest, cuts. Then the loops.
_A_SIDE = tl.constexpr(5)
_TOTALS = tl.constexpr(11)
_FREE_SLOTS = 2**14  # Beyond this many for each row, the counters take at most 4 bytes an edge.


@triton.jit
def count_arrivals(
    counts_ptr: tl.tensor, slots: tl.tensor, node: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Count an edge at each `node`, and return its place among that node's, from 1.

    Nodes may share a counter, which only makes the bounds that come from it looser.
    """
    place = tl.atomic_add(counts_ptr + node % slots, 1, mask=live, sem="relaxed") + 1
    return tl.where(live, place, 0)


@triton.jit(do_not_specialize=["num_edges", "row_stride", "edge_stride", "slots", "limit"])
def _survey_kernel(
    given_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    num_edges: tl.tensor,
    row_stride: tl.tensor,
    edge_stride: tl.tensor,
    slots: tl.tensor,
    limit: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    edge = run_positions(tl.program_id(0), RUN)
    live = edge < num_edges
    other = tl.load(given_ptr + edge * edge_stride + row_stride, live, 0).to(tl.int64)
    for side in tl.static_range(2):
        ptrs = given_ptr + edge * edge_stride + side * row_stride
        node = tl.load(ptrs, live, 0).to(tl.int64)
        before = tl.load(ptrs - edge_stride, live & (edge > 0), 0).to(tl.int64)
        tl.store(copy_ptr + edge + side * num_edges, node.to(tl.int32), mask=live)
        counts_ptr = totals_ptr + _TOTALS + side * slots
        place = count_arrivals(counts_ptr, slots, node, live & (node >= 0))
        descents = tl.sum((live & (edge > 0) & (node < before)).to(tl.int64))
        cuts = tl.sum(((place > 0) & (place % limit == 0)).to(tl.int64))
        of_side = totals_ptr + side * _A_SIDE
        tl.atomic_min(of_side, tl.min(node), sem="relaxed")
        tl.atomic_max(of_side + 1, tl.max(node), sem="relaxed")
        tl.atomic_add(of_side + 2, descents, sem="relaxed")
        tl.atomic_max(of_side + 3, tl.max(place), sem="relaxed")
        tl.atomic_add(of_side + 4, cuts, sem="relaxed")
        if side == 0:
            loops = tl.sum((live & (node == other)).to(tl.int64))
            tl.atomic_add(totals_ptr + 2 * _A_SIDE, loops, sem="relaxed")


def survey(edge_index: Tensor, sizes: tuple[int, int] | None) -> Survey:
    num_edges, limit = edge_index.size(1), tiles.hub_limit(edge_index.size(1))
    edges = edge_index.new_empty(*edge_index.shape, dtype=torch.int32)
    if num_edges == 0:
        return Survey(edges, (0, 0), (-1, -1), 0, (True, True), (0, 0))
    affordable = min(4 * num_edges, max(num_edges // 4, _FREE_SLOTS))
    slots = affordable if sizes is None else max(min(affordable, max(sizes)), 1)
    totals = edge_index.new_zeros(_TOTALS.value + 2 * slots, dtype=torch.int64)
    args = (edges, totals, num_edges, *edge_index.stride(), slots, limit)
    launch_runs(_survey_kernel, num_edges, edge_index, *args)
    *sides, loops = totals[: _TOTALS.value].tolist()
    lowest, highest, descents, longest, cuts = zip(sides[:5], sides[5:], strict=True)
    is_sorted = descents[0] == 0, descents[1] == 0
    return Survey(edges, lowest, highest, loops, is_sorted, longest, Cuts(limit, cuts))
