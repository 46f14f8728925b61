"""Edges that each have a type, as the (type, node) pairs that occur among them.

A sum over all relations is then `outward · diag(W) · inward · x`: a sparse matrix leads from the
sources to the pairs, each relation multiplies its run of pairs, and another leads to the targets.
The pairs are those of the targets or those of the sources, whichever are fewer.
"""

from __future__ import annotations

import typing
from dataclasses import replace
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Backend, Form, Sorting, Weighting
from nasc_kernels.graph.cache import note_growth
from nasc_kernels.graph.graph import Graph
from nasc_kernels.graph.pattern import Pattern, count_edges, edge_tensor
from nasc_kernels.graph.prepare import graph_of
from nasc_kernels.graph.store import Weights
from nasc_kernels.runtime.checks import check_beside, check_choice
from nasc_kernels.runtime.compat import in_capture, outside_modes
from nasc_kernels.runtime.replay import backend_for

INDEX_DTYPES = (torch.int64, torch.int32)

# Whose edges a mean counts: nobody's, a target's of one type, or all of a target's.
Mean = Literal["none", "type", "target"]
# What becomes of a type outside [0, relations). "wrap" counts a negative one from the end.
Strays = Literal["refuse", "drop", "wrap"]

# The pairs that are held at once, if twice the nodes are fewer.
CPU_PAIRS, GPU_PAIRS = 1 << 15, 1 << 20
_MAX_TABLE_AN_EDGE = 16  # Up to here, counting in a table of all pairs beats sorting the edges.


class Relations(NamedTuple):
    """A pattern without added loops, and the type of each of its edges."""

    edge_type: Tensor
    pattern: Pattern
    mean: Mean
    strays: Strays


class Link:
    """A sparse matrix from the nodes in row 0 of `edges` to those in row 1."""

    def __init__(
        self, backend: Backend, edges: Tensor, sizes: tuple[int, ...], values: Tensor | None = None
    ) -> None:
        self._backend, self._survey = backend, backend.survey(edges, (sizes[0], sizes[1]))
        self._sizes, self._values, self._forms = sizes, values, dict[bool, Form]()

    def form(self, transposed: bool = False) -> Form:
        if transposed not in self._forms:
            side, values = int(not transposed), self._values
            sizes = self._sizes[side], self._sizes[1 - side]
            sorting = Sorting(self._survey, side, *sizes, with_ids=values is not None)
            weighting = None if values is None else Weighting(values.dtype, values)
            with outside_modes():
                csr, by_entry = self._backend.build(sorting, weighting)
            self._forms[transposed] = Form(replace(csr, ids=None), by_entry)
        return self._forms[transposed]

    @property
    def nbytes(self) -> int:
        """With both forms."""
        by_edge = 2 * self._survey.edges.nbytes
        return (
            by_edge
            + 8 * sum(self._sizes)
            + (0 if self._values is None else 3 * self._values.nbytes)
        )


class Group(NamedTuple):
    """The pairs of some relations, by type and then by node."""

    relations: list[int]  # Those that have edges.
    counts: list[int]  # Their numbers of pairs.
    keys: Tensor  # Each pair's `type * nodes + node`.
    inward: Link
    outward: Link

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.inward.nbytes + self.outward.nbytes


def make_relations(pattern: Pattern, edge_type: Tensor, mean: Mean, strays: Strays) -> Relations:
    """Take a copy of checked types that the caller cannot change."""
    if not isinstance(pattern.edges, Graph):
        return Relations(edge_type.clone(), pattern, mean, strays)
    return Relations(_kept(graph_of(pattern), edge_type).copy, pattern, mean, strays)


def check_relations(relations: Relations, like: Tensor) -> None:
    """For a registered op, whose caller may pass anything."""
    edge_type, pattern, mean, strays = relations
    check_beside("edge_type", edge_type, like, (count_edges(pattern),), INDEX_DTYPES)
    check_choice("mean", mean, typing.get_args(Mean))
    check_choice("strays", strays, typing.get_args(Strays))


def prepare_groups(
    backend: Backend, relations: Relations, count: int, dtype: torch.dtype, of_sources: bool
) -> list[Group]:
    """The pairs for `count` relations and sums in `dtype`. `of_sources` fixes their side."""
    if in_capture(relations.edge_type):
        raise RuntimeError("edge_type cannot be read while a CUDA graph is captured")
    graph = graph_of(relations.pattern)
    kept, pattern = _kept(graph, relations.edge_type), relations.pattern._replace(edges=graph)
    key = backend, count, dtype, of_sources, pattern.flip, relations.mean, relations.strays
    if key not in kept.derived:
        with outside_modes():
            own = relations._replace(edge_type=kept.copy, pattern=pattern)
            kept.derived[key] = made = _groups(backend, own, count, dtype, of_sources)
        note_growth(sum(group.nbytes for group in made))
    return typing.cast(list[Group], kept.derived[key])


def _kept(graph: Graph, edge_type: Tensor) -> Weights:
    """The graph's copy of these types. As for the edges, only the contents prove a hit."""
    store = graph._store
    if (kept := store.weights_for(edge_type)) is not None:
        return kept
    alike = (each for each in store.weights[::-1] if each.copy.dtype == edge_type.dtype)
    kept = store.likely_weights(edge_type) or next(alike, None)
    if kept is not None and not backend_for(edge_type).same_contents([(edge_type, kept.copy)])[0]:
        kept = None
    return store.keep(edge_type, kept)


def _groups(
    backend: Backend, relations: Relations, count: int, dtype: torch.dtype, of_sources: bool
) -> list[Group]:
    pattern = relations.pattern
    edges, types = _in_range(edge_tensor(pattern.edges), relations, count)
    if not len(types):
        return []
    ends = edges.unbind()[:: -1 if pattern.flip else 1]
    sizes = pattern.num_sources, pattern.num_targets
    by_side = [_Pairs(types, count, *side) for side in zip(ends, sizes, strict=True)]
    side = int(not of_sources and by_side[1].total <= by_side[0].total)
    values = None
    if relations.mean != "none":
        is_typed = relations.mean == "type"
        degrees = by_side[1].degrees() if is_typed else ends[1].bincount()[ends[1]]
        values = degrees.to(dtype).reciprocal_()
    (keys, places), far, nodes = by_side[side].numbered(), ends[1 - side], sizes[side]
    bounds = torch.arange(count + 1, device=keys.device) * nodes
    counts = torch.searchsorted(keys, bounds).diff().tolist()
    runs = _runs(counts, max(2 * max(sizes), CPU_PAIRS if keys.is_cpu else GPU_PAIRS))
    starts = [0, *accumulate(sum(counts[r] for r in run) for run in runs)]
    cuts = [0, len(places)]
    if len(runs) > 1:
        places, order = places.sort(stable=True)
        far, values = far[order], None if values is None else values[order]
        cuts = torch.searchsorted(places, places.new_tensor(starts)).tolist()
    groups = []
    for at, run in enumerate(runs):
        own, part = keys[starts[at] : starts[at + 1]], slice(cuts[at], cuts[at + 1])
        step = 1 if side else -1  # The edges lead to a target's pairs, and from a source's.
        by_edge = torch.stack([far[part], places[part] - starts[at]][::step])
        by_pair = torch.stack([torch.arange(len(own), device=own.device), own % nodes][::step])
        weights = None if values is None else values[part]
        links = (
            Link(backend, by_edge, (sizes[1 - side], len(own))[::step], weights),
            Link(backend, by_pair, (len(own), nodes)[::step]),
        )
        groups.append(Group(run, [counts[r] for r in run], own, *links[::step]))
    return groups


def _in_range(edges: Tensor, relations: Relations, count: int) -> tuple[Tensor, Tensor]:
    types = relations.edge_type.long()
    lowest, highest = torch.stack(types.aminmax()).tolist() if len(types) else (0, -1)
    if lowest >= 0 and highest < count:
        return edges, types
    if relations.strays == "drop":
        stays = (types >= 0) & (types < count)
        return edges[:, stays], types[stays]
    if relations.strays == "wrap" and lowest >= -count and highest < count:
        return edges, types % count
    raise IndexError(
        f"edge_type holds the type {highest if highest >= count else lowest}, outside the range "
        f"[0, {count}) of relations"
    )


class _Pairs:
    """The (type, node) pairs at one end of the edges. Each edge has a slot that counts its pair."""

    def __init__(self, types: Tensor, count: int, ends: Tensor, nodes: int) -> None:
        self._slots, self._keys = torch.add(ends, types, alpha=nodes), None
        if count * nodes <= _MAX_TABLE_AN_EDGE * len(types):
            self._counts = self._slots.bincount()
        else:
            found = self._slots.unique(return_inverse=True, return_counts=True)
            self._keys, self._slots, self._counts = found
        self.total = int(self._counts.count_nonzero())

    def degrees(self) -> Tensor:
        """For each edge, how many share its pair."""
        return self._counts.index_select(0, self._slots)

    def numbered(self) -> tuple[Tensor, Tensor]:
        """The pairs' keys in order, and each edge's place among them."""
        if self._keys is not None:
            return self._keys, self._slots
        places = self._counts.clamp(max=1).cumsum_(0).sub_(1)
        return self._counts.nonzero().squeeze(1), places.index_select(0, self._slots)


def _runs(counts: list[int], limit: int) -> list[list[int]]:
    """The relations that have pairs, in runs of at most `limit` pairs."""
    runs, room = list[list[int]](), 0
    for relation, count in enumerate(counts):
        if count > room:
            runs.append([])
            room = limit
        if count:
            runs[-1].append(relation)
            room -= count
    return runs
