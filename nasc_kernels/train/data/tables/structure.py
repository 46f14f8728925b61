"""Features for nodes that have none: how well linked each is, and where in the graph it lies."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from nasc_kernels.graph import Graph
from nasc_kernels.ops import aggregate, spmm

_POSITIONS, _HOPS = 32, 4


def structural_features(graph: Graph, weight: Tensor | None, hashes: np.ndarray) -> Tensor:
    """Six measures of degree, then a position. `hashes` has 32 bits or more of each node's id.

    A position begins as the signs of those bits and is averaged over neighbours a few times, so
    that nodes of one community end close together. This is FastRP (Chen et al., 2019).
    """
    ones = torch.ones(graph.num_targets, 1)
    inward = spmm(ones, graph).log1p()
    outward = graph.edge_index[0].bincount(minlength=len(ones)).log1p()[:, None]
    strength = spmm(ones, graph, edge_weight=weight).log1p()
    around = [aggregate(inward, graph, reduce=reduce) for reduce in ("mean", "min", "max")]
    bits = hashes.astype("<u4").view(np.uint8).reshape(len(ones), -1)
    position = torch.from_numpy(np.unpackbits(bits, axis=1, count=_POSITIONS)).float() * 2 - 1
    for _ in range(_HOPS):
        position = spmm(position, graph, norm="mean", self_loops=True, edge_weight=weight)
        position = torch.nn.functional.normalize(position - position.mean(0))
    return torch.cat([inward, outward, strength, *around, position], dim=1)
