"""Neighbour sampling in tensor operations. On a GPU several of them wait for the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nasc_kernels.backends.interface import ALL, Hop, Neighbours, block_survey
from nasc_kernels.backends.reference.ragged import spans


def sample(
    graph: Neighbours, seeds: Tensor, fanout: Sequence[int], generator: torch.Generator | None
) -> list[Hop]:
    num_nodes, nodes, hops = graph.rowptr.numel() - 1, seeds, []
    local_ids = check_seeds(seeds, num_nodes)
    for limit in fanout:
        rowptr, entries = draw(graph, nodes, limit, generator)
        sources = graph.col.index_select(0, entries).long()
        # A mask finds the new nodes without a sort, and in the order that they lie in memory.
        is_new = torch.zeros(num_nodes, dtype=torch.bool, device=nodes.device)
        new = is_new.index_fill_(0, sources, True).index_fill_(0, nodes, False).nonzero()[:, 0]
        rows, nodes = nodes.numel(), torch.cat([nodes, new])
        local_ids[new] = _range(rows, nodes.numel(), nodes)
        targets = torch.repeat_interleave(rowptr.diff().int(), output_size=sources.numel())
        edges = torch.stack([local_ids.index_select(0, sources), targets])
        num_loops = int((edges[0] == edges[1]).sum())
        found = block_survey(edges, nodes.numel(), rows, num_loops, None)
        hops.append(Hop(nodes, rowptr, found, entries if graph.with_entries else None))
    return hops


def check_seeds(seeds: Tensor, num_nodes: int) -> Tensor:
    """Check int64 node ids, and return the table of their positions, with -1 for all others."""
    stray = seeds[(seeds < 0) | (seeds >= num_nodes)]
    if stray.numel():
        raise IndexError(f"the node id {stray[0]} is outside the range [0, {num_nodes})")
    positions = _range(0, seeds.numel(), seeds)
    local_ids = positions.new_full((num_nodes,), -1)
    local_ids[seeds] = positions
    repeated = seeds[local_ids[seeds] != positions]
    if repeated.numel():
        raise ValueError(f"node ids must be distinct, but {repeated[0]} is repeated")
    return local_ids


def draw(
    graph: Neighbours, targets: Tensor, limit: int, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """Each target's drawn edges in CSR form: pointers, and the entries of `graph.col`."""
    loops, starts = int(graph.has_loops), graph.rowptr[targets]
    degrees = graph.rowptr[targets + 1] - starts - loops
    counts = degrees if limit == ALL else degrees.clamp(max=limit)
    rowptr, entries = spans(starts, counts + loops)
    crowded = (counts < degrees).nonzero()[:, 0]
    if crowded.numel():
        slots = rowptr[crowded] + _range(0, limit, targets)[:, None]
        entries[slots] = starts[crowded] + _subsets(degrees[crowded], limit, generator)
    if loops:
        entries[rowptr[1:] - 1] = starts + degrees
    return rowptr, entries


def _range(start: int, stop: int, like: Tensor) -> Tensor:
    return torch.arange(start, stop, dtype=torch.int32, device=like.device)


def _subsets(sizes: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """`[count, len(sizes)]`: column i is a uniform subset of `range(sizes[i])`.

    This is Floyd's algorithm on all columns at once. Its cost does not depend on the sizes, so a
    hub is no dearer than any other node.
    """
    shape = (count, sizes.numel())
    tops = sizes - count + torch.arange(count, device=sizes.device)[:, None]
    uniform = torch.rand(shape, dtype=torch.float64, device=sizes.device, generator=generator)
    picks = uniform.mul_(tops + 1).long()
    for step in range(1, count):
        taken = (picks[:step] == picks[step]).any(0)
        picks[step] = torch.where(taken, tops[step], picks[step])
    return picks
