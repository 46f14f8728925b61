"""`Graph`: checked edges, and the store in which `prepare` keeps what it derives from them."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from nasc_kernels.backends.interface import MAX_EDGES, MAX_NODES, Csr, Survey
from nasc_kernels.graph.store import Store
from nasc_kernels.graph.streams import follow_last_use
from nasc_kernels.runtime.checks import dense_tensor
from nasc_kernels.runtime.compat import has_memory, outside_modes
from nasc_kernels.runtime.replay import backend_for

_INDEX_DTYPES = (torch.int32, torch.int64)

# Compiled code can hand an op only tensors. This leads from a graph's own edges back to the graph.
_owners: weakref.WeakValueDictionary[tuple[torch.device, int], Graph] = (
    weakref.WeakValueDictionary()
)


class DglGraph(Protocol):
    """What is read of DGL's graphs and blocks."""

    @property
    def canonical_etypes(self) -> Sequence[tuple[str, str, str]]: ...

    def num_src_nodes(self) -> int: ...

    def num_dst_nodes(self) -> int: ...

    def edges(self, *, order: str) -> tuple[Tensor, Tensor]: ...


class Graph:
    """Edges that keep their preparation. Every layer and op takes one in place of `edge_index`.

    A graph owns a checked copy of its edges, so later changes to the tensors it was made from do
    not reach it. Make one with `from_edge_index`, `from_csr` or `from_dgl`.
    """

    def __init__(self, edge_index: Tensor, num_nodes: int | tuple[int, int] | None = None) -> None:
        if isinstance(edge_index, EdgeIndex):
            if num_nodes is None and None not in edge_index.sparse_size():
                num_nodes = edge_index.sparse_size()
            edge_index = edge_index.as_tensor()
        sizes = None if num_nodes is None else as_sizes("num_nodes", num_nodes)
        self._own(*_check_indices(edge_index, sizes))
        self._enrol()

    def _own(self, survey: Survey, sizes: tuple[int, int]) -> None:
        self._survey, self._edges, self._sizes, self._store = survey, survey.edges, sizes, Store()

    def _enrol(self) -> None:
        if self._edges.numel() and not self._edges.is_meta:
            _owners[self._edges.device, self._edges.data_ptr()] = self

    @classmethod
    def from_edge_index(
        cls, edge_index: Tensor, num_nodes: int | tuple[int, int] | None = None
    ) -> Graph:
        """Make a graph from PyG's `[2, edges]` tensor or an `EdgeIndex`.

        Args:
            edge_index: Sources in row 0, targets in row 1; int32 or int64.
            num_nodes: The number of nodes, or (sources, targets) for a bipartite graph. The
                default is an `EdgeIndex`'s own size, or else the largest index plus one.
        """
        return cls(edge_index, num_nodes)

    @classmethod
    def from_csr(cls, rowptr: Tensor, col: Tensor, num_sources: int | None = None) -> Graph:
        """Make a graph from a CSR pattern by target, which is the layout of PyG's `adj_t`.

        Args:
            rowptr: `[targets + 1]`; target i gathers from `col[rowptr[i]:rowptr[i + 1]]`.
            col: `[edges]`, the sources. An `edge_weight` follows this order.
            num_sources: The number of sources; by default the number of targets.
        """
        for name, tensor in (("rowptr", rowptr), ("col", col)):
            _check_index_tensor(name, tensor)
            if tensor.dim() != 1:
                raise ValueError(f"{name} must have one dimension, got {list(tensor.shape)}")
        if rowptr.device != col.device:
            raise ValueError(f"rowptr is on {rowptr.device} but col is on {col.device}")
        if rowptr.numel() == 0:
            raise ValueError("rowptr must hold at least the leading 0, got shape [0]")
        num_targets = rowptr.numel() - 1
        sizes = (
            as_sizes("num_sources", num_targets if num_sources is None else num_sources)[0],
            num_targets,
        )
        _check_edge_count(col.numel())
        _check_csr(rowptr, col, sizes[0])
        targets = torch.repeat_interleave(rowptr.diff(), output_size=col.numel())
        return cls(torch.stack([col, targets.to(col.dtype)]), sizes)

    @classmethod
    def from_dgl(cls, graph: DglGraph) -> Graph:
        """Make a graph from a DGL graph or block with one edge type. Edges keep DGL's ids."""
        if not hasattr(graph, "canonical_etypes"):
            raise TypeError(f"graph must be a DGL graph or block, got {type(graph).__name__}")
        if len(graph.canonical_etypes) != 1:
            raise ValueError(
                f"graph has the edge types {graph.canonical_etypes}; pass one, as graph[etype]"
            )
        sizes = (graph.num_src_nodes(), graph.num_dst_nodes())
        return cls(torch.stack(graph.edges(order="eid")), sizes)

    @property
    def num_sources(self) -> int:
        return self._sizes[0]

    @property
    def num_targets(self) -> int:
        return self._sizes[1]

    @property
    def num_edges(self) -> int:
        return self._edges.size(1)

    @property
    def device(self) -> torch.device:
        return self._edges.device

    @property
    def edge_index(self) -> Tensor:
        """A new int64 `[2, edges]` tensor of the edges, in their original order."""
        return self._edges.long()

    def to(self, device: torch.device | str) -> Graph:
        """Return this graph on `device`: itself if it is there already."""
        return moved(self, lambda edges: edges.to(device))

    def __reduce__(self) -> tuple[type[Graph], tuple[Tensor, tuple[int, int]]]:
        return Graph, (self._edges, self._sizes)

    def __repr__(self) -> str:
        return (
            f"Graph(num_sources={self.num_sources}, num_targets={self.num_targets}, "
            f"num_edges={self.num_edges}, device='{self.device}')"
        )


def surveyed(edge_index: Tensor, sizes: tuple[int, int]) -> Graph:
    """A graph for the cache, whose sizes are a tensor's. Compiled code never gets its edges."""
    if sizes[0] > MAX_NODES or sizes[1] > MAX_NODES:
        as_sizes("num_nodes", sizes)
    graph = object.__new__(Graph)
    graph._own(*_check_indices(edge_index, sizes))
    return graph


def trusted(survey: Survey, sizes: tuple[int, int], rowptr: Tensor | None = None) -> Graph:
    """A graph of edges that are known to be in range. With `rowptr` they are its CSR by target."""
    graph = object.__new__(Graph)
    graph._own(survey, sizes)
    graph._enrol()
    if rowptr is not None:
        edges = survey.edges
        graph._store.patterns[1, False, 0] = Csr(rowptr, edges[0], None, sizes[0], edges.size(1))
        if edges.is_cuda:  # Nothing has waited for the stream that writes them.
            follow_last_use(graph)
    return graph


def moved(graph: Graph, move: Callable[[Tensor], Tensor]) -> Graph:
    """The graph with its edges passed through `move`. They are not checked again.

    Unless `move` waits for its copy, the caller must order the streams.
    """
    with outside_modes():
        edges, survey = move(graph._edges), graph._survey
    if edges is graph._edges:
        return graph
    if survey.longest is None and graph._edges.is_cpu and graph.num_edges:
        of_source, of_target = (int(ends.bincount().max()) for ends in graph._edges)
        survey = survey._replace(longest=(of_source, of_target))
    return trusted(survey._replace(edges=edges), graph._sizes)


def owner_of(edges: Tensor) -> Graph | None:
    """The live graph whose private edge tensor this is, if any."""
    graph = _owners.get((edges.device, edges.data_ptr()))
    if graph is None or not edges.is_contiguous():
        return None
    return graph if (edges.shape, edges.dtype) == (graph._edges.shape, torch.int32) else None


def check_edge_index(edge_index: Tensor) -> None:
    """Check all that can be known without reading the indices."""
    _check_index_tensor("edge_index", edge_index)
    shape = edge_index.shape
    if len(shape) != 2 or shape[0] != 2:
        raise ValueError(f"edge_index must have shape [2, edges], got {list(edge_index.shape)}")
    if type(shape[1]) is int and not torch.compiler.is_compiling():  # Not a tracer's symbol.
        _check_edge_count(shape[1])


def _check_indices(
    edge_index: Tensor, sizes: tuple[int, int] | None
) -> tuple[Survey, tuple[int, int]]:
    check_edge_index(edge_index)
    if edge_index.is_meta or not has_memory(edge_index):
        kind = "on the meta device" if edge_index.is_meta else "batched, fake or wrapped"
        raise ValueError(f"edge_index is {kind}, so it has no indices to check")
    backend = backend_for(edge_index)
    with outside_modes():  # A graph made in inference may be used in training.
        # This waits for the device, so the copy is then ready for any stream.
        survey = backend.survey(edge_index, sizes)
    lowest, highest = survey.lowest, survey.highest
    if sizes is None:
        sizes = (min(max(highest) + 1, MAX_NODES),) * 2
    for side in (0, 1):
        if lowest[side] < 0 or highest[side] >= sizes[side]:
            index = lowest[side] if lowest[side] < 0 else highest[side]
            raise IndexError(
                f"edge_index[{side}] holds the index {index}, outside the range "
                f"[0, {sizes[side]}) of nodes"
            )
    return survey, sizes


def _check_index_tensor(name: str, tensor: Tensor) -> None:
    if dense_tensor(name, tensor).dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must be int32 or int64, got {tensor.dtype}")


def _check_edge_count(count: int) -> None:
    if count > MAX_EDGES:
        raise ValueError(f"the graph has {count} edges; the limit is {MAX_EDGES}")


def as_sizes(name: str, num_nodes: int | Sequence[int]) -> tuple[int, int]:
    pair = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
    try:
        sources, targets = map(operator.index, pair)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be an integer, or a pair for sources and targets, got {num_nodes!r}"
        ) from None
    if min(sources, targets) < 0 or max(sources, targets) > MAX_NODES:
        raise ValueError(f"{name} must be in [0, {MAX_NODES}], got {num_nodes}")
    return sources, targets


def _check_csr(rowptr: Tensor, col: Tensor, num_sources: int) -> None:
    falls = rowptr[1:] < rowptr[:-1]
    stray = (col < 0) | (col >= num_sources)
    first, last, any_falls, any_stray = torch.stack(
        [rowptr[0], rowptr[-1], falls.any(), stray.any()]
    ).tolist()
    if first != 0 or last != col.numel():
        raise ValueError(
            f"rowptr must run from 0 to the {col.numel()} entries of col, got {first} to {last}"
        )
    if any_falls:
        row = int(falls.nonzero()[0])
        raise ValueError(f"rowptr falls from {rowptr[row]} to {rowptr[row + 1]} at row {row}")
    if any_stray:
        raise IndexError(
            f"col holds the index {col[stray][0]}, outside the range [0, {num_sources}) of sources"
        )
