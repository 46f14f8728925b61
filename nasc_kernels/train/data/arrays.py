"""One graph's arrays, under the names and in the forms that people store them, as a `Data`."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from nasc_kernels.train.errors import InputError, summary

_NAMES = {  # Our key, and a pattern of the names that mean it.
    "x": "x|node_features|features|attr_matrix",
    "y": "y|node_labels|labels",
    "edge_index": "edge_index",
    "edges": "edges",
    "edge_weight": "edge_weights?",
    **{
        f"{part}_mask": rf"({names})(_(masks?|idx|ids|index|indices))?|(idx|mask)_({names})"
        for part, names in (("train", "train"), ("val", "val|valid|validation"), ("test", "test"))
    },
    **{
        f"{matrix}_{array}": rf"{matrix}(_|_matrix\.){array}"
        for matrix in ("adj", "attr")
        for array in ("data", "indices", "indptr", "shape")
    },
}


def known_names(names: Collection[Any]) -> dict[str, Any]:
    """For each of our keys that is there, the name that it is stored under."""
    found = {key: [n for n in names if re.fullmatch(form, str(n))] for key, form in _NAMES.items()}
    return {key: key if key in fits else fits[0] for key, fits in found.items() if fits}


_known = functools.lru_cache(known_names)  # The graphs of a list have the same names.


def from_arrays(stored: Mapping[str, Any]) -> Data:
    """Labels that are text become class numbers, with their names in `class_names`."""
    arrays = {key: stored[name] for key, name in _known(tuple(stored)).items()}
    data = Data()
    if _is_text(arrays.get("y")):
        labels = np.char.strip(np.atleast_1d(arrays["y"]).astype(str))
        names, codes = np.unique(labels, return_inverse=True)
        has_blank = int(names[0] == "")
        arrays["y"], data.class_names = codes - has_blank, names[has_blank:].tolist()
    tensors = {key: _to_tensor(key, value) for key, value in arrays.items()}
    for key in ("x", "y", "edge_index", "edge_weight", "train_mask", "val_mask", "test_mask"):
        data[key] = tensors.get(key)
    if "x" not in data and "attr_indptr" in tensors:
        data.x = _from_csr("attr", tensors)
    if "edge_index" not in data and "adj_indptr" in tensors:
        matrix = _from_csr("adj", tensors)
        data.edge_index = matrix.indices()
        data.edge_weight = matrix.values() if (matrix.values() != 1).any() else None
    elif "edge_index" not in data and "edges" in tensors:
        _add_both_directions(data, tensors["edges"])
    return data


def _is_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SU" and value.size > 0
    listed = value if isinstance(value, list | tuple) else [value]
    return bool(listed) and all(isinstance(each, str) for each in listed)


def _to_tensor(key: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray | list | tuple):
        return value
    try:
        array = np.asarray(value)
        if array.dtype.kind == "u":  # torch can do little with unsigned types.
            array = array.astype(np.int64)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} must be an array of numbers ({summary(error)})") from error


def _from_csr(name: str, arrays: Mapping[str, Tensor]) -> Tensor:
    try:
        pointers, columns = (arrays[f"{name}_{part}"].long() for part in ("indptr", "indices"))
        rows = torch.repeat_interleave(pointers.diff(), output_size=columns.numel())
        values, shape = arrays[f"{name}_data"].float(), arrays[f"{name}_shape"].tolist()
        indices = torch.stack([rows, columns])
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
    except (KeyError, RuntimeError, TypeError) as error:
        raise InputError(
            f"{name}_data, _indices, _indptr and _shape must be the parts of a CSR matrix "
            f"({summary(error)})"
        ) from error


def _add_both_directions(data: Data, edges: Tensor) -> None:
    """`edges` lists undirected edges. One that it has in both directions is not added again."""
    if edges.dim() != 2 or edges.size(1) != 2:
        raise InputError(f"edges must have shape [edges, 2], got {list(edges.shape)}")
    sources, targets = edges.long().t()
    size = int(edges.max()) + 1 if edges.numel() else 0
    is_lone = ~torch.isin(targets * size + sources, sources * size + targets)
    data.edge_index = torch.cat([edges, edges[is_lone].flip(1)]).t()
    if "edge_weight" in data and data.edge_weight.shape[:1] == is_lone.shape:
        data.edge_weight = torch.cat([data.edge_weight, data.edge_weight[is_lone]])
