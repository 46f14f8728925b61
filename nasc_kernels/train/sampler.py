"""Neighbour sampling in tensor operations, on whichever device holds the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels.backends.reference.ragged import spans
from nasc_kernels.graph import Graph
from nasc_kernels.graph.prepare import sort_by_target

ALL = -1  # The fan-out that takes every neighbour.


class Blocks(NamedTuple):
    """A mini-batch, to be run as `model(x[nodes], graphs, weights)`.

    Attributes:
        nodes: The first layer's sources, as ids in the whole graph. The seeds come first.
        graphs: One block a layer. Its targets are the first of its sources.
        weights: Each block's edge weights under `gcn_norm`, and otherwise None.
    """

    nodes: Tensor
    graphs: list[Graph]
    weights: list[Tensor | None]

    def to(self, device: torch.device | str) -> Blocks:
        """Move the blocks. `nodes` stays beside the features that it indexes."""
        graphs = [graph.to(device) for graph in self.graphs]
        weights = [None if weight is None else weight.to(device) for weight in self.weights]
        return Blocks(self.nodes, graphs, weights)


class NeighborSampler:
    """Draws each node's incoming edges uniformly without replacement, anew for every layer.

    It keeps 4 bytes an edge and 8 or 16 a node, and no reference to `edge_index`.

    Args:
        edge_index: The whole graph, as a `[2, edges]` tensor or a `Graph`.
        num_nodes: The number of nodes, if `edge_index` is a tensor.
        gcn_norm: Give every target its self-loop besides the sampled edges, and give the blocks
            the weights of the whole graph's GCN matrix, scaled so that their sum is unbiased.
            This is for `NASC(backbone="gcn", normalize=False)`.
    """

    def __init__(
        self, edge_index: Tensor | Graph, num_nodes: int | None = None, *, gcn_norm: bool = False
    ) -> None:
        graph = edge_index if isinstance(edge_index, Graph) else Graph(edge_index, num_nodes)
        size = graph.num_targets
        if graph.num_sources != size or num_nodes not in (None, size):
            raise ValueError(
                f"edge_index must be a graph on {num_nodes or size} nodes, got {graph}"
            )
        csr = sort_by_target(graph, "replace" if gcn_norm else "keep")  # A loop ends its row.
        self._rowptr, self._col = csr.rowptr, csr.col
        self._scale = csr.rowptr.diff().double().rsqrt() if gcn_norm else None
        self.gcn_norm = gcn_norm
        self.num_nodes = size
        self.device = graph.device

    def sample(
        self, seeds: Tensor, fanout: Sequence[int], generator: torch.Generator | None = None
    ) -> Blocks:
        """Sample the blocks that compute `seeds`.

        Args:
            seeds: Distinct node ids. The model's output has their order.
            fanout: Edges drawn per node at each hop, from the seeds outward; -1 takes all.
            generator: The source of randomness, on the graph's device; by default torch's own.
        """
        hops = fanout if isinstance(fanout, Sequence) else ()
        if not hops or any(not isinstance(k, int) or (k < 1 and k != ALL) for k in hops):
            raise ValueError(f"fanout must list positive integers or -1, got {fanout!r}")
        nodes, local_ids = self._number(seeds)
        graphs, weights = [], []
        for limit in fanout:
            rowptr, sources, weight = self._draw(nodes, limit, generator)
            # A mask finds the new nodes without a sort, and in the order that they lie in memory.
            is_new = torch.zeros(self.num_nodes, dtype=torch.bool, device=self.device)
            new = is_new.index_fill_(0, sources, True).index_fill_(0, nodes, False).nonzero()[:, 0]
            local_ids[new] = self._range(nodes.numel(), nodes.numel() + new.numel())
            nodes = torch.cat([nodes, new])
            graphs.append(Graph.from_csr(rowptr, local_ids.index_select(0, sources), nodes.numel()))
            weights.append(weight)
        return Blocks(nodes, graphs[::-1], weights[::-1])

    def subgraph(self, nodes: Tensor) -> Graph:
        """The edges among distinct `nodes`, which are numbered in the order given."""
        nodes, local_ids = self._number(nodes)
        rowptr, sources, _ = self._draw(nodes, ALL, None)
        col = local_ids.index_select(0, sources)
        inside = col >= 0
        kept_before = torch.nn.functional.pad(inside.cumsum(0), (1, 0))
        return Graph.from_csr(kept_before[rowptr], col[inside])

    def _range(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, dtype=torch.int32, device=self.device)

    def _number(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Check `nodes`, and return them with the table of their positions, -1 for all others."""
        if not isinstance(nodes, Tensor) or nodes.dtype not in (torch.int32, torch.int64):
            kind = nodes.dtype if isinstance(nodes, Tensor) else type(nodes).__name__
            raise TypeError(f"node ids must be an int32 or int64 tensor, got {kind}")
        if nodes.dim() != 1:
            raise ValueError(f"node ids must have one dimension, got {list(nodes.shape)}")
        nodes = nodes.to(self.device, torch.int64)
        stray = nodes[(nodes < 0) | (nodes >= self.num_nodes)]
        if stray.numel():
            raise IndexError(f"the node id {stray[0]} is outside the range [0, {self.num_nodes})")
        positions = self._range(0, nodes.numel())
        local_ids = positions.new_full((self.num_nodes,), -1)
        local_ids[nodes] = positions
        repeated = nodes[local_ids[nodes] != positions]
        if repeated.numel():
            raise ValueError(f"node ids must be distinct, but {repeated[0]} is repeated")
        return nodes, local_ids

    def _draw(
        self, targets: Tensor, limit: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each target's drawn edges in CSR form: pointers, int64 global sources, and weights."""
        loops = int(self._scale is not None)
        starts = self._rowptr[targets]
        degrees = self._rowptr[targets + 1] - starts - loops
        counts = degrees if limit == ALL else degrees.clamp(max=limit)
        rowptr, entries = spans(starts, counts + loops)
        crowded = (counts < degrees).nonzero()[:, 0]
        if crowded.numel():
            slots = rowptr[crowded] + self._range(0, limit)[:, None]
            entries[slots] = starts[crowded] + _subsets(degrees[crowded], limit, generator)
        if self._scale is None:
            return rowptr, self._col.index_select(0, entries).long(), None
        loop_slots = rowptr[1:] - 1
        entries[loop_slots] = starts + degrees
        sources = self._col.index_select(0, entries).long()
        own = self._scale[targets]
        by_target = own * degrees / counts.clamp(min=1)
        weight = by_target.repeat_interleave(counts + 1, output_size=sources.numel())
        weight *= self._scale[sources]
        weight[loop_slots] = own * own
        return rowptr, sources, weight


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
