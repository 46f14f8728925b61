"""Reading a user's own graphs from an .npz or a torch file, without running any code from it."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.separate import separate
from torch_geometric.data.storage import AttrType, GlobalStorage

from nasc_kernels.train.data.arrays import from_arrays, known_names
from nasc_kernels.train.data.splits import PARTS
from nasc_kernels.train.errors import InputError, summary

# One graph; a list of graphs; or such a list for each of "train", "val" and "test".
Contents: TypeAlias = Data | list[Data] | dict[str, list[Data]]


def graphs_in(contents: Contents) -> Iterator[tuple[str, Data]]:
    """Each graph, with the words that name it in a message."""
    if isinstance(contents, dict):
        for part in PARTS:
            yield from ((f"{part} graph {at}", data) for at, data in enumerate(contents[part]))
    else:
        listed = [contents] if isinstance(contents, Data) else contents
        yield from ((f"graph {at}", data) for at, data in enumerate(listed))


@contextmanager
def allow_pyg_data() -> Iterator[None]:
    """Let `torch.load(weights_only=True)` rebuild a PyG `Data`.

    A `Data` keeps a cache in a defaultdict, which that loader cannot fill, so it gets a dict.
    """

    def allow_only(kinds: list[Any]) -> None:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(kinds)

    before = torch.serialization.get_safe_globals()
    needed = [Data, DataEdgeAttr, DataTensorAttr, GlobalStorage, AttrType]
    kept = [kind for kind in before if kind is not defaultdict]
    allow_only([*kept, *needed, (lambda *_: {}, "collections.defaultdict")])
    try:
        yield
    finally:
        allow_only(before)


def load_file(path: Path) -> Contents:
    """Read an `.npz` of arrays, or a torch file of a `Data`, of tensors or of lists of `Data`."""
    if not path.is_file():
        raise InputError(f"there is no file {path}: give --data an .npz or .pt file")
    if {".csv", ".tsv", ".parquet"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
        raise InputError(f"{path} is a table: give it to --nodes or --links, and not to --data")
    stored = _read_npz(path) if path.suffix.lower() == ".npz" else _read_torch(path)
    return as_contents(stored, str(path))


def as_contents(stored: Any, name: str) -> Contents:
    if isinstance(stored, tuple) and len(stored) in (2, 3) and isinstance(stored[1], dict | None):
        stored = _uncollated(*stored[:2])
    if isinstance(stored, list | tuple) and stored and all(isinstance(g, Data) for g in stored):
        graphs = _listed(stored)
        return graphs if len(graphs) > 1 else graphs[0]
    if isinstance(stored, Data):
        return from_arrays(stored.to_dict())
    if not isinstance(stored, dict):
        raise InputError(
            f"{name} holds a {type(stored).__name__}: save a PyG Data, a list of them, "
            "or a dict with such lists under train, val and test"
        )
    if "x" in known_names(stored) or not any(part in stored for part in PARTS):
        return from_arrays(stored)
    for part in PARTS:
        listed = stored.get(part)
        if not (isinstance(listed, list) and listed and all(isinstance(g, Data) for g in listed)):
            raise InputError(f"{name} needs a list of at least one Data under {part!r}: add it")
    return _by_part({part: stored[part] for part in PARTS})


def _by_part(parts: dict[str, list[Data]]) -> dict[str, list[Data]]:
    graphs = iter(_listed([graph for part in parts.values() for graph in part]))
    return {name: [next(graphs) for _ in part] for name, part in parts.items()}


def _listed(stored: Sequence[Data]) -> list[Data]:
    """Labels that are text are numbered alike in all the graphs."""
    graphs = [from_arrays(graph.to_dict()) for graph in stored]
    named = [graph for graph in graphs if "class_names" in graph]
    names = sorted({name for graph in named for name in graph.class_names})
    codes = {name: code for code, name in enumerate(names)}
    for graph in named:
        graph.y = torch.tensor([*map(codes.get, graph.class_names), -1])[graph.y]
        graph.class_names = names
    return graphs


def _uncollated(joined: Any, slices: dict[str, torch.Tensor] | None) -> Any:
    """The graphs in the processed file of one of PyG's in-memory data sets."""
    joined = Data.from_dict(joined) if isinstance(joined, dict) else joined
    if not slices or not isinstance(joined, Data):
        return joined
    count = len(next(iter(slices.values()))) - 1
    return [separate(Data, joined, index, slices, decrement=False) for index in range(count)]


def _read_npz(path: Path) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {key: archive[key] for key in known_names(archive.files).values()}
    except Exception as error:  # A damaged archive fails in zipfile, zlib or numpy.
        raise InputError(
            f"cannot read {path} ({summary(error)}): write it with numpy.savez, "
            "from dense arrays of numbers, or of str for labels"
        ) from error


def _read_torch(path: Path) -> Any:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch's own reader skips the checksums.
                if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                    raise zipfile.BadZipFile
        with allow_pyg_data():
            return torch.load(path, map_location="cpu", weights_only=True)
    except zipfile.BadZipFile as error:
        raise InputError(f"cannot read {path}, which is damaged: restore it") from error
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
