"""Training, validation and test nodes for data that comes without them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import index_to_mask

from nasc_kernels.train.errors import InputError

PARTS = ("train", "val", "test")
SPLITS = ("public", "geom-gcn", "sgformer")  # Of Cora, CiteSeer and PubMed.


def random_parts(y: Tensor, is_labelled: Tensor, seed: int) -> Tensor:
    """`stratified`, with at least one item in each part."""
    parts = stratified(y, is_labelled, seed)
    if not (parts == 2).any():
        raise InputError(
            f"{int(is_labelled.sum())} items have a label, and no class has the 3 that training, "
            "validation and test need: label more, or check which labels are to be predicted"
        )
    return parts


def stratified(y: Tensor, chosen: Tensor, seed: int) -> Tensor:
    """Deal the chosen items of each class out 60:20:20, as indices in `PARTS`. Others get -1.

    Amounts are dealt out in runs of five, in order of size. Several columns make one class, unless
    they are one-hot.
    """
    generator = torch.Generator().manual_seed(seed % 2**63)
    items = chosen.nonzero()[:, 0]
    items = items[torch.randperm(items.numel(), generator=generator)]
    rows = y.reshape(len(y), -1)[items].double()
    strata = rows[:, 0] if rows.size(1) == 1 else rows.argmax(1) * (rows.sum(1) == 1).all()
    if (strata % 1 != 0).any() or strata.unique().numel() > max(20, items.numel() // 5):
        strata = strata.argsort(stable=True).argsort() // 5
    strata, order = strata.sort(stable=True)
    rank = torch.arange(items.numel()) - torch.searchsorted(strata, strata)
    parts = torch.full(chosen.shape, -1)
    parts[items[order]] = torch.tensor([0, 1, 2, 0, 0])[rank % 5]
    return parts


def with_random_splits(
    data: Data, per_class: tuple[int, int] | None = None, num_splits: int = 10
) -> Data:
    """Add fixed random masks: 50, 25 and 25%, or `per_class` training and validation nodes.

    A node with a negative label is in no part.
    """
    generator = torch.Generator().manual_seed(0)
    y = data.y.flatten()
    groups = [(y >= 0).nonzero()[:, 0]]
    if per_class is not None:
        groups = [(y == label).nonzero()[:, 0] for label in y.unique()]
    part = torch.full((y.numel(), num_splits), 2, dtype=torch.int8)
    for split in range(num_splits):
        for group in groups:
            train, val = per_class or (group.numel() // 2, group.numel() // 4)
            order = group[torch.randperm(group.numel(), generator=generator)]
            part[order[:train], split] = 0
            part[order[train : train + val], split] = 1
    part[y < 0] = -1
    for index, name in enumerate(PARTS):
        data[f"{name}_mask"] = part == index
    return data


def with_sgformer_split(data: Data) -> Data:
    """The one random split of the SGFormer paper: 20 nodes a class, then 500, then 1,000."""
    generator = torch.Generator().manual_seed(123)

    def shuffled(nodes: torch.Tensor) -> torch.Tensor:
        return nodes[torch.randperm(nodes.numel(), generator=generator)]

    classes = [shuffled((data.y == label).nonzero()[:, 0]) for label in data.y.unique()]
    rest = shuffled(torch.cat([nodes[20:] for nodes in classes]))
    parts = torch.cat([nodes[:20] for nodes in classes]), rest[:500], rest[500:1500]
    for name, nodes in zip(PARTS, parts, strict=True):
        data[f"{name}_mask"] = index_to_mask(nodes, data.y.size(0))
    return data
