"""From a user's edges to the `Csr` patterns that kernels read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from nasc_kernels.backends.interface import Backend, Csr, Edges
from nasc_kernels.graph.cache import graph_for_edge_index
from nasc_kernels.graph.graph import Graph, check_edge_index, owner_of
from nasc_kernels.graph.streams import follow_last_use
from nasc_kernels.runtime.compat import for_keeps, in_transform, is_traced

# What happens to self-loops. The last three give each of the first min(S, T) nodes a new one.
KEEP = "keep"
ADD = "add"  # beside existing loops
REPLACE = "replace"  # in place of existing loops
COMPLETE = "complete"  # as REPLACE, but the new loop takes over an existing loop's weight


def resolve(
    edge_index: Any, x: Tensor, num_sources: int, num_targets: int, flip: bool = False
) -> Tensor | Graph:
    """Check edges against the features, and give them in the form an op's `edges` field takes.

    That is a `Graph` in eager mode. In traced code it is a tensor, which the op looks up when it
    runs. With `flip`, messages go from row 1 of the edges to row 0.
    """
    sizes = (num_targets, num_sources) if flip else (num_sources, num_targets)
    if isinstance(edge_index, Graph):
        if (edge_index.num_sources, edge_index.num_targets) != sizes:
            raise ValueError(
                f"edge_index is a Graph of {edge_index.num_sources} sources and "
                f"{edge_index.num_targets} targets, but the features have {sizes[0]} and "
                f"{sizes[1]} rows"
            )
    else:
        edge_index = edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index
        check_edge_index(edge_index)
    if edge_index.device != x.device:
        raise ValueError(f"edge_index is on {edge_index.device} but the features are on {x.device}")
    if isinstance(edge_index, Graph):
        return edge_index._edges if is_traced(x) else edge_index
    if is_traced(x):
        return edge_index
    if in_transform():
        with for_keeps():
            return graph_for_edge_index(torch.func.debug_unwrap(edge_index), sizes)
    return graph_for_edge_index(edge_index, sizes)


def edge_tensor(edges: Tensor | Graph) -> Tensor:
    """The `[2, E]` tensor behind resolved edges. Do not write to it."""
    return edges._edges if isinstance(edges, Graph) else edges


class Topology:
    """One reading of a graph inside an op: a direction and a treatment of loops.

    `args` has the fields `edges`, `num_sources`, `num_targets`, `flip` and `loops`.
    """

    def __init__(self, backend: Backend, args: Any) -> None:
        self.backend = backend
        self.num_sources, self.num_targets = args.num_sources, args.num_targets
        self.flip, self.loops = args.flip, args.loops
        self.num_loops = 0 if self.loops == KEEP else min(self.num_sources, self.num_targets)
        graph = args.edges
        if not isinstance(graph, Graph):
            sizes = (self.num_sources, self.num_targets)
            sizes = sizes[::-1] if self.flip else sizes
            graph = owner_of(args.edges)
            if graph is None or graph._sizes != sizes:
                graph = graph_for_edge_index(args.edges, sizes, by_contents=True)
        if graph._edges.is_cuda:
            follow_last_use(graph)
        self.graph: Graph = graph

    def csr(self, by_source: bool, with_ids: bool) -> Csr:
        graph, side = self.graph, int(by_source == self.flip)
        drop_loops = self.loops in (REPLACE, COMPLETE)
        key = ("csr", side, drop_loops, self.num_loops)
        csr = graph._forms.get(key)
        if csr is None or (with_ids and csr.ids is None):
            with for_keeps():
                edges = Edges(
                    row=graph._edges[side],
                    col=graph._edges[1 - side],
                    num_rows=graph._sizes[side],
                    num_cols=graph._sizes[1 - side],
                    drop_loops=drop_loops,
                    added_loops=self.num_loops,
                    is_sorted=bool(graph._is_sorted[side]),
                    num_loops=graph._num_loops,
                )
                csr = graph._forms[key] = self.backend.build_csr(edges, with_ids)
        return csr
