"""Neighbour sampling with one wait a hop. A thread owns a target, or an edge of the block.

The j-th edge of a target is its neighbour number π(j), for a random permutation π that needs no
memory. So the edges can be drawn twice: first to learn the sizes, which the host waits for, then
to write them down. A new node belongs to the first edge that reaches it, which `atomic_min` finds.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nasc_kernels.backends.interface import ALL, MAX_NODES, Hop, Neighbours, block_survey
from nasc_kernels.backends.reference.sample import check_seeds
from nasc_kernels.backends.triton.blocks import count_below, run_positions
from nasc_kernels.backends.triton.dropout import scramble
from nasc_kernels.backends.triton.launch import RUN_LENGTH, launch_runs
from nasc_kernels.backends.triton.survey import count_arrivals

_UNSEEN = tl.constexpr(MAX_NODES)
_ROUNDS = tl.constexpr(32)
# The totals: bad seeds, edges, new nodes, loops, and the most edges of a source and of a target.
_TOTALS = tl.constexpr(6)
_MAX_PROGRAMS, _MAX_COUNTERS = 2**12, 2**22


@triton.jit(do_not_specialize=["num_targets", "num_nodes", "limit", "loops", "is_first"])
def _degrees_kernel(
    nodes_ptr: tl.tensor,
    graph_rowptr_ptr: tl.tensor,
    local_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    num_targets: tl.tensor,
    num_nodes: tl.tensor,
    limit: tl.tensor,
    loops: tl.tensor,
    is_first: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    """Number the targets, and leave each one's count of edges at the next position."""
    at = run_positions(tl.program_id(0), RUN)
    live = at < num_targets
    node = tl.load(nodes_ptr + at, live, 0)
    fits = live & (node >= 0) & (node < num_nodes)
    # A node's place is never above its claim. An exchange would not compile for AMD's cards.
    before = tl.atomic_min(local_ptr + node, at.to(tl.int32), mask=fits, sem="relaxed")
    is_bad = live & (~fits | ((before != _UNSEEN) & (is_first != 0)))
    count = tl.load(graph_rowptr_ptr + node + 1, fits, 0) - tl.load(
        graph_rowptr_ptr + node, fits, 0
    )
    count = tl.minimum(count, limit + loops)
    tl.store(counts_ptr + at + 1, count, mask=live)
    tl.atomic_add(totals_ptr, tl.sum(is_bad.to(tl.int64)), sem="relaxed")
    tl.atomic_add(totals_ptr + 1, tl.sum(count), sem="relaxed")
    tl.atomic_max(totals_ptr + 5, tl.max(count), sem="relaxed")


@triton.jit
def _shuffled(index: tl.tensor, size: tl.tensor, node: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """Hoang, Morris and Rogaway's swap-or-not shuffle of `range(size)`, keyed for each node."""
    key = scramble(scramble((node ^ seed).to(tl.uint32)) + (seed >> 32).to(tl.uint32))
    done = 0
    while done < _ROUNDS:
        key += 0x9E3779B9
        drawn = scramble(key)
        partner = ((drawn.to(tl.uint64) * size.to(tl.uint64)) >> 32).to(tl.int64) - index
        partner = tl.where(partner < 0, partner + size, partner)
        coin = scramble(drawn ^ scramble(tl.maximum(index, partner).to(tl.uint32) + key))
        index = tl.where((coin >> 31) != 0, partner, index)
        done += 1
    return index


@triton.jit(do_not_specialize=["num_targets", "loops", "hop", "slots"])
def _draw_kernel(
    nodes_ptr: tl.tensor,
    graph_rowptr_ptr: tl.tensor,
    graph_col_ptr: tl.tensor,
    rowptr_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    local_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    is_new_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    num_targets: tl.tensor,
    loops: tl.tensor,
    hop: tl.tensor,
    slots: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    """Claim the drawn sources and fill the totals, or with `edges_ptr` write the edges down."""
    num_edges, seed = tl.load(rowptr_ptr + num_targets), tl.load(seeds_ptr + hop)
    run = tl.program_id(0).to(tl.int64)
    while run * RUN < num_edges:
        edge = run_positions(run, RUN)
        live = edge < num_edges
        target = count_below(rowptr_ptr + 1, num_targets, edge + 1, live)
        first, node = tl.load(rowptr_ptr + target, live, 0), tl.load(nodes_ptr + target, live, 0)
        count = tl.load(rowptr_ptr + target + 1, live, 0) - first - loops
        start = tl.load(graph_rowptr_ptr + node, live, 0)
        degree = tl.load(graph_rowptr_ptr + node + 1, live, 0) - start - loops
        index = edge - first
        is_drawn = live & (count < degree) & (index < count)
        if tl.max(is_drawn.to(tl.int32)) != 0:
            index = tl.where(is_drawn, _shuffled(index, degree, node, seed), index)
        index = tl.where(edge - first < count, index, degree)  # The loop ends its row.
        source = tl.load(graph_col_ptr + start + index, live, 0)
        claim = tl.minimum(num_targets + edge, _UNSEEN - 1).to(tl.int32)
        if edges_ptr is None:
            before = tl.atomic_min(local_ptr + source, claim, mask=live, sem="relaxed")
            new, own = live & (before == _UNSEEN), live & (source == node)
            place = count_arrivals(totals_ptr + _TOTALS, slots, source, live)
            tl.atomic_add(totals_ptr + 2, tl.sum(new.to(tl.int64)), sem="relaxed")
            tl.atomic_add(totals_ptr + 3, tl.sum(own.to(tl.int64)), sem="relaxed")
            tl.atomic_max(totals_ptr + 4, tl.max(place), sem="relaxed")
        else:
            tl.store(edges_ptr + edge, source, mask=live)
            tl.store(edges_ptr + num_edges + edge, target.to(tl.int32), mask=live)
            is_new = tl.load(local_ptr + source, live, 0) == claim
            tl.store(is_new_ptr + edge, is_new.to(tl.int64), mask=live)
            if entries_ptr is not None:
                tl.store(entries_ptr + edge, start + index, mask=live)
        run += tl.num_programs(0)


@triton.jit(do_not_specialize=["num_targets", "num_edges"])
def _number_kernel(
    edges_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    local_ptr: tl.tensor,
    new_so_far_ptr: tl.tensor,
    nodes_ptr: tl.tensor,
    num_targets: tl.tensor,
    num_edges: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    """List the targets and then the new nodes, and give the edges' sources their places in that."""
    at = run_positions(tl.program_id(0), RUN)
    tl.store(nodes_ptr + at, tl.load(targets_ptr + at, at < num_targets, 0), mask=at < num_targets)
    live = at < num_edges
    source = tl.load(edges_ptr + at, live, 0)
    claim = tl.load(local_ptr + source, live, 0).to(tl.int64)
    is_new = live & (claim >= num_targets)
    rank = tl.load(new_so_far_ptr + claim - num_targets, is_new, 0)
    place = tl.where(is_new, num_targets + rank - 1, claim)
    tl.store(nodes_ptr + place, source.to(tl.int64), mask=is_new & (claim == num_targets + at))
    tl.store(edges_ptr + at, place.to(tl.int32), mask=live)


def sample(
    graph: Neighbours, seeds: Tensor, fanout: Sequence[int], generator: torch.Generator | None
) -> list[Hop]:
    num_nodes, loops, hops = graph.rowptr.numel() - 1, int(graph.has_loops), list[Hop]()
    local = graph.col.new_full((num_nodes,), MAX_NODES)
    keys = torch.randint(2**62, (len(fanout),), device=seeds.device, generator=generator)
    nodes = seeds.contiguous()
    for hop, limit in enumerate(fanout):
        rows, limit = (
            nodes.numel(),
            min(graph.col.numel(), graph.col.numel() if limit == ALL else limit),
        )
        most_edges = min(rows * (limit + loops), graph.col.numel())
        slots = max(min(num_nodes, 4 * most_edges, _MAX_COUNTERS), 1)
        totals, counts = nodes.new_zeros(_TOTALS.value + slots + rows + 1).split(
            [_TOTALS.value + slots, rows + 1]
        )
        sizes = (rows, num_nodes, limit, loops, int(hop == 0))
        launch_runs(_degrees_kernel, rows, nodes, graph.rowptr, local, counts, totals, *sizes)
        rowptr = counts.cumsum(0)
        drawing = (nodes, graph.rowptr, graph.col, rowptr, keys, local, totals)
        threads, shape = min(most_edges, _MAX_PROGRAMS * RUN_LENGTH), (rows, loops, hop, slots)
        launch_runs(_draw_kernel, threads, *drawing, None, None, None, *shape)
        bad, num_edges, new, num_loops, *longest = totals[: _TOTALS.value].tolist()
        if bad:
            check_seeds(seeds, num_nodes)
        if rows + num_edges >= MAX_NODES:
            raise ValueError(
                f"a block has {num_edges} edges; on a GPU the limit is {MAX_NODES - rows}"
            )
        edges, is_new = graph.col.new_empty((2, num_edges)), nodes.new_empty(num_edges)
        entries = nodes.new_empty(num_edges) if graph.with_entries else None
        launch_runs(_draw_kernel, min(threads, num_edges), *drawing, edges, is_new, entries, *shape)
        targets, nodes = nodes, nodes.new_empty(rows + new)
        numbering = (edges, targets, local, is_new.cumsum(0), nodes, rows, num_edges)
        launch_runs(_number_kernel, max(rows, num_edges), *numbering)
        found = block_survey(edges, rows + new, rows, num_loops, (longest[0], longest[1]))
        hops.append(Hop(nodes, rowptr, found, entries))
    return hops
