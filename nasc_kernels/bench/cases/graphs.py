"""The graphs that benchmarks run on. Every generated graph is seeded and says that it is one."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nasc_kernels.bench.harness.contest import BenchmarkError

# Nodes, directed edges and largest degree, after the graph that each one stands in for.
STAND_INS = {
    "cora-like": (2_708, 10_556, 168),
    "tolokers-like": (11_758, 1_038_000, 2_138),
    "arxiv-like": (169_343, 2_500_000, 13_161),
    "products-like": (2_449_029, 123_718_280, 17_481),
}

_DECAY = 0.75  # The node of rank r expects a degree proportional to (r + offset) ** -_DECAY.
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Workload:
    """A graph's name and int64 `[2, edges]` index on the CPU."""

    name: str
    edge_index: Tensor
    num_nodes: int
    generated: bool = True

    @property
    def num_edges(self) -> int:
        return self.edge_index.size(1)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "generated": self.generated,
            "nodes": self.num_nodes,
            "edges": self.num_edges,
        }


def generate(name: str, scale: float = 1.0) -> Workload | None:
    """The generated graph of this name, if there is one: a stand-in, or `NODESxDEGREE`.

    `scale` multiplies the nodes and the edges, and so keeps the mean degree.
    """
    name = name.lower()
    if name in STAND_INS:
        nodes, edges, hub = STAND_INS[name]
    elif match := re.fullmatch(r"(\d+)x(\d+)", name):
        nodes, degree = map(int, match.groups())
        edges, hub = nodes * degree, 50 * degree
    else:
        return None
    name = name if scale == 1 else f"{name} × {scale:g}"
    nodes, edges = round(nodes * scale), round(edges * scale)
    if not 2 <= edges <= nodes * nodes // 4:
        raise BenchmarkError(
            f"{name} would have {nodes} nodes and {edges} edges; a generated graph needs "
            "2 edges or more, and a mean degree of at most a quarter of its nodes"
        )
    return Workload(name, _power_law(nodes, edges, hub), nodes)


def star(leaves: int) -> Workload:
    """Node 0, joined in both directions to every other node."""
    spokes = torch.stack([torch.zeros(leaves, dtype=torch.long), torch.arange(1, leaves + 1)])
    return Workload("star", torch.cat([spokes, spokes.flip(0)], dim=1), leaves + 1)


def molecules(count: int) -> Workload:
    """A batch of chains of 15 to 35 atoms, in which every tenth atom closes a ring of six."""
    sizes = torch.randint(15, 36, (count,), generator=torch.Generator().manual_seed(0))
    place = torch.cat([torch.arange(size) for size in sizes.tolist()])
    chained, closing = (place > 0).nonzero()[:, 0], (place % 10 == 5).nonzero()[:, 0]
    bonds = torch.stack([torch.cat([chained, closing]), torch.cat([chained - 1, closing - 5])])
    name = f"{count} molecule{'s' * (count != 1)}"
    return Workload(name, torch.cat([bonds, bonds.flip(0)], dim=1), len(place))


def _power_law(nodes: int, edges: int, hub: int) -> Tensor:
    """A symmetric Chung-Lu graph with shuffled ids, sorted by source as PyG's data sets are.

    It peaks at about 1.5 times the size of its result, so products' size fits in 4 GB.
    """
    rng = np.random.default_rng(0)
    ids = rng.permutation(nodes)
    power = 1 - _DECAY

    def span(offset: float, ranks: int) -> float:
        return (ranks + offset) ** power - offset**power

    def hub_excess(offset: float) -> float:
        return edges * span(offset, 1) / span(offset, nodes) - min(hub, nodes / 2)

    offset, above = 0.0, 100.0 * nodes
    for _ in range(80):  # Bisection, since `python -m bench.gpu` must run without SciPy.
        middle = (offset + above) / 2
        offset, above = (middle, above) if hub_excess(middle) > 0 else (offset, middle)

    def draw(count: int) -> np.ndarray:
        """Pairs as `lower * nodes + higher`, their ends by the inverse distribution function."""
        rank = (rng.random((2, count)) * span(offset, nodes) + offset**power) ** (1 / power)
        a, b = ids[(rank - offset).astype(np.int64).clip(0, nodes - 1)]
        return (np.minimum(a, b) * nodes + np.maximum(a, b))[a != b]

    pairs = np.empty(0, dtype=np.int64)
    while (missing := edges // 2 - len(pairs)) > edges // 1000:
        counts = [min(_CHUNK, missing - start) for start in range(0, missing, _CHUNK)]
        pairs = np.concatenate([pairs, *map(draw, counts)])
        pairs.sort()
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]

    edge_index = np.empty((2, 2 * len(pairs)), dtype=np.int64)
    keys = edge_index[1]
    keys[: len(pairs)] = pairs
    keys[len(pairs) :] = pairs % nodes * nodes
    keys[len(pairs) :] += pairs // nodes
    keys.sort()
    np.divmod(keys, nodes, out=(edge_index[0], edge_index[1]))
    return torch.from_numpy(edge_index)
