"""Reading a user's own graphs, without running any code from the file."""

from __future__ import annotations

import pickle
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage

from nasc_kernels.train.data.splits import PARTS
from nasc_kernels.train.errors import InputError, summary

# One graph with masks, or a list of graphs for each of "train", "val" and "test".
Contents: TypeAlias = Data | dict[str, list[Data]]

# The keys of Platonov et al.'s files, whose `edges` lists each undirected edge once.
_OTHER_KEYS = {
    "node_features": "x",
    "node_labels": "y",
    **{f"{part}_masks": f"{part}_mask" for part in PARTS},
}
_KEYS = ("x", "edge_index", "edges", "edge_weight", "y", *(f"{part}_mask" for part in PARTS))


def allow_pyg_data() -> AbstractContextManager[None]:
    """Let `torch.load(weights_only=True)` rebuild a PyG `Data`."""
    needed = (Data, DataEdgeAttr, DataTensorAttr, GlobalStorage)
    allowed = torch.serialization.get_safe_globals()  # Leaving the context must not remove these.
    return torch.serialization.safe_globals([kind for kind in needed if kind not in allowed])


def load_file(path: Path) -> Contents:
    """Read an `.npz` of arrays, or a torch file of a `Data`, of tensors or of lists of `Data`."""
    if not path.is_file():
        raise InputError(f"there is no file {path}: give --data an .npz or .pt file")
    stored = _read_npz(path) if path.suffix.lower() == ".npz" else _read_torch(path)
    if isinstance(stored, Data):
        return stored
    if not isinstance(stored, dict):
        raise InputError(
            f"{path} holds a {type(stored).__name__}: save a PyG Data, "
            "or a dict with lists of Data under train, val and test"
        )
    if not any(part in stored for part in PARTS):
        return _from_arrays(stored)
    for part in PARTS:
        graphs = stored.get(part)
        if not (isinstance(graphs, list) and graphs and all(isinstance(g, Data) for g in graphs)):
            raise InputError(f"{path} needs a list of at least one Data under {part!r}: add it")
    return {part: stored[part] for part in PARTS}


def _read_npz(path: Path) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            keys = [key for key in archive if _OTHER_KEYS.get(key, key) in _KEYS]
            return {key: _to_tensor(archive[key]) for key in keys}
    except Exception as error:  # A damaged archive fails in zipfile, zlib or numpy.
        raise InputError(
            f"cannot read {path} ({summary(error)}): write it with numpy.savez, "
            "from dense arrays of numbers"
        ) from error


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind == "u":  # torch can do little with unsigned types.
        array = array.astype(np.int64)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _read_torch(path: Path) -> Any:
    try:
        with allow_pyg_data():
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise InputError(
                f"{path} holds a {refused[1]}, which is not loaded as it could run code: "
                "save a plain Data of tensors"
            ) from error
        raise InputError(
            f"cannot read {path} ({type(error).__name__}): write it with torch.save, "
            "or with numpy.savez under a name that ends in .npz"
        ) from error


def _from_arrays(stored: dict[str, Any]) -> Data:
    arrays = {_OTHER_KEYS.get(key, key): value for key, value in stored.items()}
    data = Data(**{key: arrays[key] for key in _KEYS if key in arrays})
    if "edge_index" not in data and "edges" in data:
        edges = torch.as_tensor(data.edges)
        if edges.dim() != 2 or edges.size(1) != 2:
            raise InputError(f"edges must have shape [edges, 2], got {list(edges.shape)}")
        data.edge_index = torch.cat([edges, edges[edges[:, 0] != edges[:, 1]].flip(1)]).t()
    return data
