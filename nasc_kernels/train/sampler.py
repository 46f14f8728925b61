"""Neighbour sampling, on whichever device holds the graph."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import ALL, Csr, Hop, Neighbours
from nasc_kernels.backends.reference.sample import check_seeds, draw
from nasc_kernels.graph import Graph
from nasc_kernels.graph.graph import trusted
from nasc_kernels.graph.matrix import make_matrix, prepare
from nasc_kernels.graph.pattern import Loops, read_edges
from nasc_kernels.graph.prepare import sort_by_target
from nasc_kernels.runtime.compat import outside_modes


class Blocks(NamedTuple):
    """A mini-batch, to be run as `model(x[nodes], graphs, weights)`.

    Attributes:
        nodes: The first layer's sources, as ids in the whole graph. The seeds come first.
        graphs: One block a layer. Its targets are the first of its sources.
        weights: Each block's edge weights, or None if the sampler has none to give.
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

    It keeps 4 bytes an edge and 8 or 16 a node, besides any weights, and no reference to
    `edge_index`.

    Args:
        edge_index: The whole graph, as a `[2, edges]` tensor or a `Graph`.
        num_nodes: The number of nodes, if `edge_index` is a tensor.
        gcn_norm: Give every target its self-loop besides the sampled edges, and give the blocks
            the weights of the whole graph's GCN matrix, scaled so that their sum is unbiased.
            This is for `NASC(backbone="gcn", normalize=False)`.
        edge_weight: `[edges]`. A drawn edge keeps its weight, or with `gcn_norm` has that of the
            weighted GCN matrix. Weights do not change which edges are drawn.
    """

    _values: Tensor | None = None  # By entry of the CSR.

    def __init__(
        self,
        edge_index: Tensor | Graph,
        num_nodes: int | None = None,
        *,
        gcn_norm: bool = False,
        edge_weight: Tensor | None = None,
    ) -> None:
        graph = edge_index if isinstance(edge_index, Graph) else Graph(edge_index, num_nodes)
        size = graph.num_targets
        if graph.num_sources != size or num_nodes not in (None, size):
            raise ValueError(
                f"edge_index must be a graph on {num_nodes or size} nodes, got {graph}"
            )
        if edge_weight is None:
            csr = sort_by_target(graph, "replace" if gcn_norm else "keep")  # A loop ends its row.
        else:
            csr, self._values = _weighted_by_target(graph, edge_weight, gcn_norm)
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
        with outside_modes():  # Blocks that were drawn in inference may be used in training.
            seeds, whole = self._as_ids(seeds), self._neighbours()
            drawn = backends.for_indices(seeds).sample(whole, seeds, fanout, generator)[::-1]
            weights = [self._weights(hop) for hop in drawn]
        graphs = [
            trusted(survey, (nodes.numel(), rowptr.numel() - 1), rowptr)
            for nodes, rowptr, survey, _ in drawn
        ]
        return Blocks(drawn[0].nodes, graphs, weights)

    def subgraph(self, nodes: Tensor) -> Graph:
        """The edges among distinct `nodes`, which are numbered in the order given."""
        return self.weighted_subgraph(nodes)[0]

    def weighted_subgraph(self, nodes: Tensor) -> tuple[Graph, Tensor | None]:
        """`subgraph`, and its edges' weights if the sampler was given any."""
        nodes = self._as_ids(nodes)
        local_ids = check_seeds(nodes, self.num_nodes)
        rowptr, entries = draw(self._neighbours(), nodes, ALL, None)
        col = local_ids.index_select(0, self._col.index_select(0, entries))
        inside = col >= 0
        kept_before = torch.nn.functional.pad(inside.cumsum(0), (1, 0))
        weight = None if self._values is None else self._values[entries[inside]]
        return Graph.from_csr(kept_before[rowptr], col[inside]), weight

    def _with_gcn_norm(self) -> NeighborSampler:
        if self.gcn_norm:
            return self
        graph = Graph.from_csr(self._rowptr, self._col)
        return NeighborSampler(graph, gcn_norm=True, edge_weight=self._values)

    def _neighbours(self) -> Neighbours:
        return Neighbours(self._rowptr, self._col, self.gcn_norm, self._values is not None)

    def _as_ids(self, nodes: Tensor) -> Tensor:
        if not isinstance(nodes, Tensor) or nodes.dtype not in (torch.int32, torch.int64):
            kind = nodes.dtype if isinstance(nodes, Tensor) else type(nodes).__name__
            raise TypeError(f"node ids must be an int32 or int64 tensor, got {kind}")
        if nodes.dim() != 1:
            raise ValueError(f"node ids must have one dimension, got {list(nodes.shape)}")
        return nodes.to(self.device, torch.int64)

    def _weights(self, hop: Hop) -> Tensor | None:
        """In the GCN matrix, each drawn edge stands for its share of the target's."""
        given = None if self._values is None else self._values[hop.entries]
        if self._scale is None:
            return given
        (sources, targets), rows = hop.survey.edges, hop.rowptr.numel() - 1
        scale, nodes, loops = self._scale[hop.nodes], hop.nodes[:rows], hop.rowptr[1:] - 1
        degrees = self._rowptr[1:][nodes] - self._rowptr[nodes] - 1
        drawn = (hop.rowptr.diff() - 1).clamp(min=1)
        if given is not None:
            shares = (degrees.to(given.dtype) / drawn).index_select(0, targets)
            return given * shares.index_fill_(0, loops, 1)
        by_target = scale[:rows] * degrees / drawn
        weight = by_target.index_select(0, targets) * scale.index_select(0, sources)
        return weight.index_copy_(0, loops, scale[:rows].square())


def _weighted_by_target(graph: Graph, weight: Tensor, gcn_norm: bool) -> tuple[Csr, Tensor | None]:
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        kind = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(f"edge_weight must be a floating-point tensor, got {kind}")
    like = torch.empty(graph.num_targets, 0, dtype=weight.dtype, device=graph.device)
    loops: Loops = "complete" if gcn_norm else "keep"
    pattern, _ = read_edges(
        copy.copy(graph), like, None, None, False, loops
    )  # A copy keeps nothing.
    matrix = make_matrix(pattern, like, weight.detach(), sym=gcn_norm)
    csr, values = prepare(backends.for_indices(like), matrix, weight.dtype)
    return csr, values
