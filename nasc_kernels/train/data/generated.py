"""The graph that needs no download, and splits for data sets that come without."""

from __future__ import annotations

import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

PARTS = ("train", "val", "test")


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


def with_random_splits(
    data: Data, per_class: tuple[int, int] | None = None, num_splits: int = 10
) -> Data:
    """Add fixed random masks: 50, 25 and 25%, or `per_class` training and validation nodes."""
    generator = torch.Generator().manual_seed(0)
    y = data.y.flatten()
    groups = [torch.arange(y.numel())]
    if per_class is not None:
        groups = [(y == label).nonzero()[:, 0] for label in y.unique()]
    part = torch.full((y.numel(), num_splits), 2, dtype=torch.int8)
    for split in range(num_splits):
        for group in groups:
            train, val = per_class or (group.numel() // 2, group.numel() // 4)
            order = group[torch.randperm(group.numel(), generator=generator)]
            part[order[:train], split] = 0
            part[order[train : train + val], split] = 1
    for index, name in enumerate(PARTS):
        data[f"{name}_mask"] = part == index
    return data
