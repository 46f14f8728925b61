"""A digest of the data, by which a checkpoint knows what it was trained on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch_geometric.data import Data

from nasc_kernels.train.data.files import Contents
from nasc_kernels.train.data.splits import PARTS

_KEYS = ("x", "edge_index", "edge_weight", "y", *(f"{part}_mask" for part in PARTS))


def digest(contents: Contents) -> str:
    """It changes with any value that training reads, and not with the file's name or format."""
    found = hashlib.sha256()
    for part, graphs in ({"": [contents]} if isinstance(contents, Data) else contents).items():
        for graph in graphs:
            for key, tensor in _tensors(graph):
                found.update(f"{part} {key} {list(tensor.shape)}".encode())
                found.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()


def _tensors(graph: Data) -> Iterator[tuple[str, Tensor]]:
    for key in _KEYS:
        if not isinstance(value := getattr(graph, key, None), Tensor):
            continue
        if value.layout == torch.strided:
            yield key, value.detach()
        else:
            entries = value.detach().to_sparse_coo().coalesce()
            yield from ((key, entries.indices()), (key, entries.values()))
