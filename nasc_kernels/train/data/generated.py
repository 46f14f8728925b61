"""The graph that needs no download."""

from __future__ import annotations

import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from nasc_kernels.train.data.splits import with_random_splits


def communities(num_nodes: int = 1200, num_classes: int = 4, num_splits: int = 3) -> Data:
    """Nodes mostly link within their class. One node's features are too noisy to tell it."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(num_nodes) % num_classes
    sources = torch.arange(num_nodes).repeat(5)
    kin = torch.randint(num_nodes // num_classes, sources.shape, generator=generator)
    anyone = torch.randint(num_nodes, sources.shape, generator=generator)
    stays = torch.rand(sources.shape, generator=generator) < 0.75
    targets = torch.where(stays, kin * num_classes + y[sources], anyone)
    x = torch.randn(num_nodes, 16, generator=generator)
    x[torch.arange(num_nodes), y] += 1
    edge_index = to_undirected(torch.stack([sources, targets]), num_nodes=num_nodes)
    return with_random_splits(Data(x=x, edge_index=edge_index, y=y), num_splits=num_splits)
