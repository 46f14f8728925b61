"""Predictions, and their table as CSV or Parquet."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from nasc_kernels.train.data.tables.sources import COMPRESSIONS, Dialect, Habits, Source, database
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.outputs import check_outputs, drafting

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_CLASSES_RANKED = 10  # So many get a column of probabilities unasked.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Predictions:
    """Every array has a row for each node, or for each graph, in the order of the input.

    Attributes:
        keys: The columns that say what a row is of: the id column under its own name, or else the
            numbers `node`, `graph` or both.
        label: The name of what is predicted.
        values: The predicted class, the amount, or 0 or 1 for each of several labels.
        classes: The classes, in the order of the columns of `probabilities`.
        probabilities: One for each class or label. Amounts have none.
        embeddings: The hidden features from which the prediction is made, if asked for.
        alpha: Each layer's α, as the mean over the channels, if asked for.
        split: "train", "val", "test" or None, if this is the data of the training.
        metric, test_score: The score over the test rows of that data.
        known: The label that the table of nodes has, or None or NaN.
    """

    keys: dict[str, np.ndarray]
    label: str
    values: np.ndarray
    classes: np.ndarray | None
    probabilities: np.ndarray | None
    embeddings: np.ndarray | None
    alpha: np.ndarray | None
    split: np.ndarray | None
    metric: str
    test_score: float | None
    known: np.ndarray | None = None

    def columns(self, all_probabilities: bool = False) -> dict[str, np.ndarray]:
        """The table, by column. A name that is taken gets a trailing underscore."""
        found, taken = {}, set()
        for name, values in self._columns(all_probabilities):
            while name.casefold() in taken:
                name += "_"
            taken.add(name.casefold())
            found[name] = values
        return found

    def write(self, path: str | os.PathLike[str], all_probabilities: bool = False) -> None:
        """Write `columns` as .parquet, or as .csv or .tsv, which may also end in .gz or .zst.

        In CSV and TSV, text that a spreadsheet would run as a formula gets an apostrophe before it.
        """
        path = Path(path).expanduser()
        check_outputs({"the path": path}, {})
        separator, compression = format_of(path)
        columns = self.columns(all_probabilities)
        if separator is not None:
            columns = {_as_text(name): _all_as_text(values) for name, values in columns.items()}
        with database() as db, drafting(path) as draft:
            import duckdb

            db.register("predictions", {k: np.ascontiguousarray(v) for k, v in columns.items()})
            table = db.table("predictions")
            try:
                if separator is None:
                    table.write_parquet(str(draft))
                else:
                    table.write_csv(str(draft), sep=separator, compression=compression)
            except duckdb.IOException as error:
                raise OSError(str(error)) from error

    def _columns(self, all_probabilities: bool) -> Iterator[tuple[str, np.ndarray]]:
        yield from self.keys.items()
        yield from _numbered(self.label, self.values)
        if self.classes is None or self.probabilities is None:
            yield from _numbered("probability", self.probabilities)
        else:
            places = {name: place for place, name in enumerate(self.classes.tolist())}
            chosen = np.fromiter(map(places.get, self.values.tolist()), int)
            yield "probability", self.probabilities[np.arange(len(chosen)), chosen]
            if all_probabilities or len(self.classes) <= _CLASSES_RANKED:
                names = (f"probability_{name}" for name in self.classes)
                yield from zip(names, self.probabilities.T, strict=True)
        yield from _numbered("split", self.split)
        yield from _numbered(f"known_{self.label}", self.known)
        yield from _numbered("alpha", self.alpha)
        yield from _numbered("embedding", self.embeddings)


def format_of(path: Path) -> tuple[str | None, Literal["none", "gzip", "zstd"]]:
    """The separator, or None for Parquet, and the compression."""
    *_, before, last = ["", "", *(suffix.lower() for suffix in path.suffixes)]
    if last == ".parquet":
        return None, "none"
    if (kind := before if last in COMPRESSIONS else last) not in _SEPARATORS:
        raise InputError(f"cannot tell the format of {path}: end it in .csv, .tsv or .parquet")
    return _SEPARATORS[kind], COMPRESSIONS.get(last, "none")


def are_predictions(path: Path, of_tables: bool) -> bool:
    """Whether a table has the columns that `Predictions.write` gives it, and no others.

    Amounts for arrays are a bare `node,y`, as a table of nodes may be, so that does not count for
    a model `of_tables`.
    """
    with closing(Source(path, "nodes", Dialect(), Habits())) as source:
        names = [name.removeprefix("'").rstrip("_") for name in source.top[0]]
    added = r"y(_\d+)?|split|probability(_.*)?|known_.*|(alpha|embedding)_\d+"
    if not all(re.fullmatch(added, name, re.S) for name in names[2:]):
        return False
    if names[2:] and f"known_{names[1]}" in names[2:]:
        return True
    is_of_arrays = re.fullmatch(r"(graph,|node,)+y(_1)?(,.*)?", ",".join(names[:4]))
    return names[2:3] == ["probability"] or bool(is_of_arrays and not of_tables)


def _numbered(name: str, values: np.ndarray | None) -> Iterator[tuple[str, np.ndarray]]:
    if values is not None and values.ndim == 1:
        yield name, values
    elif values is not None:
        yield from ((f"{name}_{at}", column) for at, column in enumerate(values.T, 1))


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _all_as_text(values: np.ndarray) -> np.ndarray:
    return np.frompyfunc(_as_text, 1, 1)(values) if values.dtype == object else values
