"""The column to predict, and the column that splits the rows."""

from __future__ import annotations

import math
import re
import shlex
import unicodedata

import numpy as np
import torch
from torch import Tensor

from nasc_kernels.train.data.splits import PARTS, stratified
from nasc_kernels.train.data.tables import values
from nasc_kernels.train.data.tables.table import Table
from nasc_kernels.train.data.tasks import are_amounts
from nasc_kernels.train.errors import InputError

MAX_CLASSES = 10_000

_MAY_BE_CLASSES = ("na", "nat", "none")  # Among labels that are words, these are words too.
_SHEET_ERRORS = ("#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!")
_PART_NAMES = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
    **dict.fromkeys(("predict", ""), -1),
}


def read_labels(table: Table, at: int, metric: str | None) -> tuple[Tensor, list[str] | None]:
    """Class numbers with their names, or amounts. A row without a label has -1, or NaN."""
    texts, codes = table.columns[at].texts(), table.columns[at].codes
    are_codes = any(re.match(r"0\d", text) for text in texts)  # As "007" is.
    if metric == "mae" or (metric is None and not are_codes):
        numbers = values.read_numbers(table, at)
        if numbers.is_numeric or metric == "mae":
            known = torch.from_numpy(numbers.values[~np.isnan(numbers.values)])
            is_amount = metric == "mae" or are_amounts(known, table.place(at))
            if numbers.strays.size:
                advice = "" if metric else ", or add --metric accuracy if it is a class"
                raise values.stray_fault(table, at, numbers, "number", advice)
            if is_amount:
                return torch.from_numpy(numbers.values), None
    keys = values.keys_of(table, at)
    counts = np.bincount(codes, minlength=len(texts)) * np.array(list(map(bool, keys)))
    names: dict[str, str] = {}  # A class is called as it is most often written.
    for index in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        names.setdefault(keys[index], unicodedata.normalize("NFC", texts[index]))
    _check_marks(table, at, names)
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"{table.place(at)} has {len(names):,} different labels, and there must be 2 to "
            f"{MAX_CLASSES:,}: check --label"
        )
    order = sorted(names, key=lambda key: (_as_number(key), key))
    places = {key: place for place, key in enumerate(order)}
    y = np.array([places.get(key, -1) for key in keys])
    return torch.from_numpy(y[codes]), [names[key] for key in order]


def read_known(table: Table, at: int, classes: list[str] | None) -> Tensor:
    """The labels of another table, as `read_labels` gave those of training."""
    texts, codes = table.columns[at].texts(), table.columns[at].codes
    if classes is None:
        y, strays, _ = values.read_numbers(table, at)
    else:
        meant = {key: place for place, key in enumerate(values.meanings(table, at, classes))}
        exact = {name: place for place, name in enumerate(classes)}
        found = [
            exact.get(unicodedata.normalize("NFC", text), meant.get(key, -2) if key else -1)
            for text, key in zip(texts, values.keys_of(table, at), strict=True)
        ]
        y = np.array(found)[codes]
        y, strays = y.clip(min=-1), np.flatnonzero(y == -2)
    if strays.size:
        others = f", as do {strays.size - 1:,} more" * (strays.size > 1)
        table.warn(int(strays[0]), at, f"is unlike the training labels, and counts as none{others}")
    return torch.from_numpy(y)


def is_labelled(y: Tensor) -> Tensor:
    return ~y.isnan() if y.is_floating_point() else y >= 0


def parts_in(table: Table, at: int) -> np.ndarray:
    """Each row's index in `PARTS`, -1 for no part, or -2 for other text."""
    found = [_PART_NAMES.get(key, -2) for key in values.keys_of(table, at)]
    return np.array(found)[table.columns[at].codes]


def names_parts(table: Table, at: int) -> bool:
    """Whether most of a column's filled cells name a part of a split."""
    parts = parts_in(table, at)
    return bool((parts >= 0).sum() > (parts == -2).sum())


def read_parts(table: Table, at: int, y: Tensor, seed: int) -> Tensor:
    """Each row's index in `PARTS`, or -1. Without validation rows, training gives up a fifth."""
    parts = torch.from_numpy(parts_in(table, at))
    if (parts == -2).any():
        cause = "is not a part of a split: write train, val or test, or leave it empty"
        raise table.fault(int(parts.argmin()), at, cause)
    parts[~is_labelled(y)] = -1
    if not (parts == 1).any():
        parts[stratified(y, parts == 0, seed) == 1] = 1
    for index, part in enumerate(PARTS):
        if not (parts == index).any():
            raise InputError(
                f"{table.place(at)}: no row with a label is marked {part}. "
                "Mark some, or give the column to --ignore for a random split"
            )
    return parts


def _check_marks(table: Table, at: int, classes: dict[str, str]) -> None:
    """Ask about a label that may be a class or none, and name one that `--missing` made a class."""
    texts, codes = table.columns[at].texts(), table.columns[at].codes
    keys, named = list(map(values.meaning, texts)), values.marks_of(table)
    marks = {key: i for i, key in enumerate(keys) if key in (*values.MISSING, *_SHEET_ERRORS)}
    words = _MAY_BE_CLASSES * (math.inf in map(_as_number, classes)) + ("-",) * ("+" in classes)
    for key, index in marks.items():
        row = int((codes == index).argmax())
        if named is None and key in (*words, *_SHEET_ERRORS):
            others = [texts[other] for other in marks.values() if other != index]
            cause = (
                f"may be a class or no label: add --missing {shlex.join([texts[index], *others])} "
                f"if it is no label, or --missing {shlex.join(others or [''])} if it is a class"
            )
            raise table.fault(row, at, cause)
        if named and all(named) and key in classes:
            cause = "is taken for a class: add it to --missing if it is no label, or else add ''"
            table.warn(row, at, cause)


def _as_number(key: str) -> float:
    return float(key) if re.fullmatch(r"[+-]?\d+(\.\d+)?", key) else math.inf
