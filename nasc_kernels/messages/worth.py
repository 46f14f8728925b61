"""The calls on which PyG is faster, for their size or for want of kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from nasc_kernels import backends
from nasc_kernels.graph.lending import is_lent

# Sorting takes more launches than PyG's gather and scatter. Below this many edges times channels,
# launches are what a GPU waits for.
MIN_GPU_ELEMENTS = 1 << 24

# With this few edges a node, as in molecules, the messages are hardly larger than the features.
MAX_SPARSE_DEGREE, MIN_SPARSE_ELEMENTS = 3.5, 1 << 21
MAX_TOY_NODES = 128  # A test on a toy graph should take the route that a large one will.

_DENSE = (Tensor, EdgeIndex)


def no_kernels_reason(x: Tensor) -> str | None:
    """The reference back end is slower than PyG, so only `use_backend` leads to it."""
    if x.is_meta and backends.chosen() == backends.AUTO:
        return f"there are no kernels for {x.dtype} on meta"
    return backends.missing_kernels(x)


def too_small_reason(edge_index: Any, x: Any, node_dim: int) -> str | None:
    """Why this call is faster on PyG's path. A `Graph` or a chosen back end takes the kernels."""
    if torch.compiler.is_compiling():  # Sizes may be symbols.
        return None
    x = x[0] if isinstance(x, (tuple, list)) and x else x
    if not isinstance(x, Tensor) or not -x.dim() <= node_dim < x.dim():
        return None
    if (
        type(edge_index) not in _DENSE
        or edge_index.layout != torch.strided
        or edge_index.dim() != 2
    ):
        return None
    nodes, edges = x.size(node_dim), edge_index.size(1)
    if x.is_cuda:
        is_small = edges * x.numel() < MIN_GPU_ELEMENTS * nodes
    else:
        is_small = (
            nodes > MAX_TOY_NODES
            and edges < MAX_SPARSE_DEGREE * nodes
            and edges * x.numel() < MIN_SPARSE_ELEMENTS * nodes
        )
    if not is_small or backends.chosen() != backends.AUTO or is_lent(edge_index):
        return None
    return "the graph is too small to be worth preparing, unless it comes as a Graph"
