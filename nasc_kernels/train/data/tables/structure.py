"""Features that the links give a node: its degrees, and what the links' own columns hold."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from nasc_kernels.graph import Graph
from nasc_kernels.ops import aggregate, spmm
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.train.data.known import Relation
from nasc_kernels.train.data.tables.features import Feature
from nasc_kernels.train.errors import check_memory

_RELATIONS, _COLUMNS_BY_RELATION = 8, 32
_REDUCTIONS: tuple[Reduce, ...] = ("mean", "min", "max")
_POSITIONS, _HOPS = 32, 4


def degrees(graph: Graph, weight: Tensor | None) -> Tensor:
    """A node's links inward and outward, their weight, and its neighbours' mean degree.

    Their greatest degree is left out: it names a hub, and so a place in this one graph.
    """
    ones = torch.ones(graph.num_targets, 1)
    inward = spmm(ones, graph).log1p()
    outward = graph.edge_index[0].bincount(minlength=len(ones)).log1p()[:, None]
    strength = spmm(ones, graph, edge_weight=weight).log1p()
    return torch.cat([inward, outward, strength, aggregate(inward, graph, reduce="mean")], dim=1)


def positions(graph: Graph, weight: Tensor | None, ids: Sequence[str]) -> Tensor:
    """What models of format version 2 read beside `degrees`.

    That is the neighbours' least and greatest degree, and FastRP (Chen et al., 2019) from the ids.
    """
    inward = degrees(graph, weight)[:, :1].contiguous()
    extremes = [aggregate(inward, graph, reduce=reduce) for reduce in ("min", "max")]
    hashes = (hashlib.md5(text.encode(), usedforsecurity=False).digest()[8:12] for text in ids)
    bits = np.unpackbits(np.frombuffer(b"".join(hashes), np.uint8)).reshape(-1, _POSITIONS)
    position = torch.from_numpy(bits).float() * 2 - 1
    for _ in range(_HOPS):
        position = spmm(position, graph, norm="mean", self_loops=True, edge_weight=weight)
        position = torch.nn.functional.normalize(position - position.mean(0))
    return torch.cat([*extremes, position], dim=1)


def of_links(
    ends: Tensor, features: Sequence[Feature], x: Tensor, is_directed: bool
) -> tuple[list[Tensor], list[Relation]]:
    """What each node's links hold, and the links by kind.

    A relation is the links of one category, or all links weighted by one column of numbers. A node
    also gets the mean of its neighbours' columns `x` over each. Directed links count both ways.
    """
    size, found, relations = x.size(0), list[Tensor](), list[Relation]()
    check_memory(40 * size * sum(column.width for column, _ in features), "the links' features")
    sides = [ends, ends.flip(0)] if is_directed else [torch.cat([ends, ends.flip(0)], dim=1)]
    for edges in sides:
        graph, count = Graph(edges, size), max(_RELATIONS // len(features), 1)
        for index, (column, values) in enumerate(features):
            feature = Feature(column, np.tile(values, 1 if is_directed else 2))
            found += _summaries(graph, feature)
            relations += _relations(graph, feature, count) if index < _RELATIONS else []
    if 0 < x.size(1) <= _COLUMNS_BY_RELATION:
        found += [spmm(x.to_dense(), each, norm="mean", edge_weight=w) for each, w in relations]
    return found, relations


def _summaries(graph: Graph, feature: Feature) -> Iterator[Tensor]:
    """Each category's share and whether it occurs; or the mean, least and greatest number."""
    size, width = graph.num_targets, feature.column.width
    if feature.column.categories is not None:
        places = graph.edge_index[1].long() * (width + 1) + torch.from_numpy(feature.values) + 1
        counts = places.bincount(minlength=size * (width + 1)).view(size, -1).float()
        yield counts[:, 1:] / counts.sum(1, keepdim=True).clamp(min=1)
        yield counts[:, 1:].sign()
        return
    for place, values in feature.entries():
        weight = torch.from_numpy(values).float()
        for reduce in _REDUCTIONS[: 1 if place else None]:
            yield aggregate(torch.ones(size, 1), graph, reduce=reduce, edge_weight=weight)


def _relations(graph: Graph, feature: Feature, most: int) -> Iterator[Relation]:
    if feature.column.categories is None:
        yield Relation(graph, torch.from_numpy(next(feature.entries())[1]).float())
        return
    for code in range(min(feature.column.width, most)):
        edges = graph.edge_index[:, torch.from_numpy(feature.values == code)]
        yield Relation(Graph(edges, graph.num_targets), None)
