"""Generated tasks whose targets can be learned only through the edges."""

import torch
from torch_geometric.data import Data

COLOURS = 3


def pairs(num_nodes):
    """Nodes 2k and 2k + 1 are linked and share a class. Only the even one's features show it."""
    nodes, y = torch.arange(num_nodes), torch.randint(COLOURS, (num_nodes // 2,))
    y = y.repeat_interleave(2)
    x = torch.eye(COLOURS)[y] * (nodes % 2 == 0)[:, None]
    return Data(x=x, edge_index=torch.stack([nodes ^ 1, nodes]), y=y)


def as_labels(data):
    """Make the task multi-label: which classes a node does not have."""
    data.y = 1 - torch.eye(COLOURS)[data.y]
    return data


def with_masks(data):
    """Split the odd nodes, which have no features, three ways."""
    part = torch.arange(data.num_nodes) % 6
    data.train_mask, data.val_mask, data.test_mask = (part == index for index in (1, 3, 5))
    return data


def molecule(like=0):
    """Eight atoms, half of each colour, in four bonds. y is the share of bonds of like atoms.

    `like` is 0, 1 or 2: the number of such bonds for each colour.
    """
    colour = torch.tensor([0, 0, 1, 1] * like + [0, 1, 0, 1] * (2 - like))
    edge_index = pairs(8).edge_index
    return Data(x=torch.eye(2)[colour], edge_index=edge_index, y=torch.tensor([[like / 2]]))


def without_edges(data):
    data = data.clone()
    data.edge_index = data.edge_index[:, :0]
    return data
