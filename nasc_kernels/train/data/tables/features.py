"""Columns as features: numbers and dates are standardised, and categories are one-hot."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nasc_kernels.train.data.tables.table import Table
from nasc_kernels.train.data.tables.values import keys_of, read_numbers, stray_fault
from nasc_kernels.train.errors import InputError, check_memory

MAX_CATEGORIES = {"nodes": 1_000, "links": 50}  # A column's rarer values count as missing.

_CONSTANT, _SECOND_ID = "the same in all training rows", "a second id"
_NAMES_A_THING = ("id", "uid", "uuid", "zip", "zipcode", "postcode")  # As a name's last word.
_MAY_NAME_A_THING = ("account", "code", "index", "key", "no", "nr", "number", "phone", "ref")
_MEASURES_TIME = ("at", "created", "date", "epoch", "time", "timestamp", "ts")


class Column(NamedTuple):
    """How one column is encoded, as learnt from the training rows.

    A missing number becomes the mean, and sets a second feature if the column `has_gaps`. A missing
    or new category sets none of its column's features. The `kind` is "number", "date", "category",
    or "text" for categories that are known by their spelling in lower case, and not by meaning.
    """

    name: str
    categories: list[str] | None = None
    mean: float = 0.0
    spread: float = 1.0
    has_gaps: bool = False
    kind: str = "number"
    unit: str = ""

    @property
    def width(self) -> int:
        return 1 + self.has_gaps if self.categories is None else len(self.categories)


class Feature(NamedTuple):
    """A column with each row's value: a number or NaN, or the place of a category or -1."""

    column: Column
    values: np.ndarray

    def entries(self) -> Iterator[tuple[np.ndarray | int, np.ndarray]]:
        """Pairs of the feature that each row sets, counted within the column, and its value."""
        column, values = self
        if column.categories is not None:
            yield values.clip(min=0), values >= 0
            return
        is_gap = np.isnan(values)
        yield 0, np.where(is_gap, 0.0, (values - column.mean) / column.spread)
        if column.has_gaps:
            yield 1, is_gap


def fit(
    table: Table, kinds: dict[int, str | None], train: np.ndarray
) -> tuple[list[Feature], dict[str, str]]:
    """The columns that can be learnt from, and the reason for leaving out each other one.

    `kinds` has "category" or "number" for a column that the user declared so, and else None.
    """
    found = {table.names[at]: _fit(table, at, kind, train) for at, kind in kinds.items()}
    unused = {name: each for name, each in found.items() if isinstance(each, str)}
    return [each for each in found.values() if not isinstance(each, str)], unused


def read(table: Table, columns: Sequence[Column]) -> list[Feature]:
    """These columns of another table."""
    found = []
    for column in columns:
        at = table.find(column.name, "the model")
        if column.categories is not None:
            keys = _keys(table, at, column.kind)
            values, is_empty = _places(table, at, keys, column.categories), not any(keys)
        else:
            numbers = read_numbers(table, at, "dates" if column.kind == "date" else "decimal")
            if numbers.strays.size:
                raise stray_fault(table, at, numbers, column.kind)
            values, is_empty = numbers.values, bool(np.isnan(numbers.values).all())
            if numbers.unit != column.unit and not is_empty:
                raise InputError(
                    f"{table.place(at)} has the unit {numbers.unit!r}, and in training had "
                    f"{column.unit!r}: write it as it was then"
                )
        if is_empty and len(table):
            doubt = "is empty in every row, so the model has to do without it"
            warnings.warn(f"{table.place(at)} {doubt}", stacklevel=2)
        found.append(Feature(column, values))
    return found


def encode(features: Sequence[Feature], size: int, what: str) -> Tensor:
    """`[size, features]`, which is sparse where categories make it mostly zero."""
    width = sum(column.width for column, _ in features)
    entries = sum(column.width if column.categories is None else 1 for column, _ in features)
    is_sparse = 10 * entries < width
    check_memory(size * (60 * entries if is_sparse else 8 * width), what)
    starts = np.cumsum([0, *(column.width for column, _ in features)])
    pairs = (
        (start + places, values)
        for start, feature in zip(starts, features, strict=False)
        for places, values in feature.entries()
    )
    nodes = np.arange(size)
    if not is_sparse:
        x = np.zeros((size, width), np.float32)
        for places, values in pairs:
            x[nodes if np.ndim(places) else slice(None), places] = values
        return torch.from_numpy(x)
    spread = [np.broadcast_arrays(*pair) for pair in pairs]
    places, values = (np.stack(side, axis=1).ravel() for side in zip(*spread, strict=True))
    indices = torch.from_numpy(np.stack([nodes.repeat(entries), places]))
    matrix = torch.sparse_coo_tensor(
        indices, torch.from_numpy(values).float(), (size, width), check_invariants=True
    )
    return matrix.coalesce()


def warn_of_leaks(
    table: Table, features: Sequence[Feature], y: np.ndarray, train: np.ndarray, open_: np.ndarray
) -> None:
    """Name a column that gives the label away, or that the rows to predict, `open_`, all lack."""
    y, is_amount = y[train], y.dtype.kind == "f"
    for column, values in features:
        is_gap = np.isnan(values) if column.categories is None else values < 0
        if column.categories is not None:
            copies = not is_amount and _determines(values[train], y)
        else:
            copies = _correlates(values[train], y) if is_amount else _determines(values[train], y)
        if copies or (column.has_gaps and not is_amount and _determines(is_gap[train], y)):
            doubt = "gives the label away: unless it is known before the label is, --ignore it"
        elif is_gap[open_].sum() == open_.sum() >= 5 and is_gap[train].mean() < 0.2:
            doubt = "is empty in every row to predict, so the score flatters: --ignore it"
        else:
            continue
        warnings.warn(f"{table.path}, column {column.name!r} {doubt}", stacklevel=2)


def _determines(values: np.ndarray, y: np.ndarray) -> bool:
    """Whether knowing the value mends nearly all mistakes of the constant guess."""
    kinds, codes = np.unique(values, return_inverse=True)
    counts = np.bincount(y)
    if len(kinds) > min(4 * len(counts), len(y) // 4) or len(y) - counts.max() < 5:
        return False
    pairs, sizes = np.unique(codes * len(counts) + y, return_counts=True)
    best = np.zeros(len(kinds), int)
    np.maximum.at(best, pairs // len(counts), sizes)
    return bool(len(y) - best.sum() <= 0.02 * (len(y) - counts.max()))


def _correlates(values: np.ndarray, y: np.ndarray) -> bool:
    values, y = values[~np.isnan(values)], y[~np.isnan(values)]
    return (
        len(y) > 9 and np.ptp(values) * np.ptp(y) > 0 and np.corrcoef(values, y)[0, 1] ** 2 > 0.998
    )


def _fit(table: Table, at: int, kind: str | None, train: np.ndarray) -> Feature | str:
    words = _words(table.names[at])
    if kind == "category" or (kind is None and words[-1] in _NAMES_A_THING):
        return _fit_categories(table, at, train)
    name, numbers = "number", read_numbers(table, at)
    if not numbers.is_numeric or (kind is None and _are_compact_dates(table, at, numbers.values)):
        name, numbers = "date", read_numbers(table, at, "dates")
    if not numbers.is_numeric:
        if kind == "number" and numbers.strays.size:
            raise table.fault(int(numbers.strays[0]), at, "is not a number: check --numeric")
        return _fit_categories(table, at, train)
    if numbers.strays.size:
        advice = ", or give the column to --categorical or --ignore"
        raise stray_fault(table, at, numbers, name, advice)
    if (
        kind is None
        and name == "number"
        and not numbers.unit
        and _is_second_id(words, numbers.values)
    ):
        return f"{_SECOND_ID}; see --numeric"
    values = numbers.values[train]
    known = values[~np.isnan(values)]
    has_gaps, varies = known.size < values.size, bool(known.size) and known.min() < known.max()
    if not known.size or not (varies or has_gaps):
        return _CONSTANT
    mean, spread = float(known.mean()), float(known.std()) if varies else 1.0
    column = Column(table.names[at], None, mean, spread, has_gaps, name, numbers.unit)
    return Feature(column, numbers.values)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)] or [""]


def _are_compact_dates(table: Table, at: int, values: np.ndarray) -> bool:
    """Whether all of a column's numbers are dates such as 20230115."""
    return bool(np.nanmin(values) > 10**7) and not read_numbers(table, at, "dates").strays.size


def _is_second_id(words: Collection[str], values: np.ndarray) -> bool:
    """Whole numbers that never repeat, and that are named, counted or as long as ids are."""
    values = values[~np.isnan(values)]
    low, high = values.min(), values.max()
    if low < 0 or high - low + 1 < values.size or values.size < 10 or (values % 1).any():
        return False
    if np.unique(values).size < 0.99 * values.size or set(words) & set(_MEASURES_TIME):
        return False
    counts = (np.diff(values) == 1).all() and not 1 < low < 1000
    is_long = low >= 10**7 and len(f"{low:.0f}") == len(f"{high:.0f}")
    return [*words][-1] in _MAY_NAME_A_THING or bool(counts or is_long)


def _keys(table: Table, at: int, kind: str) -> list[str]:
    """The category of each of a column's texts, or "" for a missing value."""
    if kind != "text":
        return keys_of(table, at)
    texts = (unicodedata.normalize("NFC", text) for text in table.columns[at].texts())
    return keys_of(table, at, ["".join(c.lower()[0] for c in text) for text in texts])


def _fit_categories(table: Table, at: int, train: np.ndarray) -> Feature | str:
    keys, counts = _keys(table, at, "category"), dict[str, int]()
    by_text = np.bincount(table.columns[at].codes[train], minlength=len(keys))
    for key, count in zip(keys, by_text.tolist(), strict=True):
        if key and count:
            counts[key] = counts.get(key, 0) + count
    if not counts:
        return "empty in all training rows"
    if max(counts.values()) == np.count_nonzero(train):
        return _CONSTANT
    repeated = sorted((-count, key) for key, count in counts.items() if count > 1)
    if not repeated:
        return f"{_SECOND_ID}, or free text"
    repeated = repeated[: MAX_CATEGORIES[table.source.role]]
    if -2 * sum(count for count, _ in repeated) < sum(counts.values()):
        return "too many different values"
    categories = [key for _, key in repeated]
    if table.source.role == "nodes":  # The links' stay in order of frequency.
        categories.sort()
    column = Column(table.names[at], categories, kind="category")
    return Feature(column, _places(table, at, keys, categories))


def _places(table: Table, at: int, keys: list[str], categories: list[str]) -> np.ndarray:
    places = {"": -1} | {key: place for place, key in enumerate(categories)}
    found = np.fromiter(map(places.get, keys, repeat(-2)), np.int32)[table.columns[at].codes]
    if (unknown := np.flatnonzero(found == -2)).size:
        others = f", as do those of {unknown.size - 1:,} more rows" * (unknown.size > 1)
        cause = f"is too rare in the training rows to be learnt, so it counts as missing{others}"
        table.warn(int(unknown[0]), at, cause)
    return found.clip(min=-1)
