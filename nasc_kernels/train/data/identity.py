"""A digest of the data, by which a checkpoint knows what it was trained on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch_geometric.data import Data

from nasc_kernels.train.data.files import Contents, graphs_in
from nasc_kernels.train.data.splits import PARTS

INPUTS = ("x", "edge_index", "edge_weight")
_ALL = (*INPUTS, "y", *(f"{part}_mask" for part in PARTS))


def digest(contents: Contents, keys: tuple[str, ...] = _ALL) -> str:
    """It changes with any value under these keys, and not with the file's name."""
    found = hashlib.sha256()
    for name, graph in graphs_in(contents):
        for key, tensor in _tensors(graph, keys):
            found.update(f"{name} {key} {list(tensor.shape)}".encode())
            found.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    if "y" in keys:
        found.update(repr(getattr(graph, "class_names", None)).encode())
    return found.hexdigest()


def _tensors(graph: Data, keys: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    for key in keys:
        value = getattr(graph, key, None)
        if key == "x":  # Features that kernels derive may round otherwise on the next machine.
            value = getattr(graph, "x_origin", value)
        if not isinstance(value, Tensor):
            continue
        if value.layout == torch.strided:
            yield key, value.detach()
        else:
            entries = value.detach().to_sparse_coo().coalesce()
            yield from ((key, entries.indices()), (key, entries.values()))
