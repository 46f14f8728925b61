"""The column to predict, and the column that splits the rows."""

from __future__ import annotations

import warnings

import numpy as np
import torch
from torch import Tensor

from nasc_kernels.train.data.splits import PARTS, stratified
from nasc_kernels.train.data.tables.features import codes_of
from nasc_kernels.train.data.tables.numbers import read_numbers, stray_fault
from nasc_kernels.train.data.tables.reading import Table
from nasc_kernels.train.data.tasks import are_amounts
from nasc_kernels.train.errors import InputError

MAX_CLASSES = 10_000

_MAY_BE_CLASSES = ("na", "none")  # Among labels that are words, these are words too.
_PART_NAMES = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}


def read_labels(
    table: Table, at: int, mark: str, metric: str | None
) -> tuple[Tensor, list[str] | None]:
    """Class numbers with their names, or amounts. A row without a label has -1, or NaN."""
    (numbers,) = read_numbers(table, [at], mark)
    place = f"{table.path}, column {table.names[at]!r}"
    known = torch.from_numpy(numbers.values[~np.isnan(numbers.values)])
    is_numeric = numbers.is_numeric or metric == "mae"
    if metric == "mae" or (is_numeric and metric is None and not _are_codes(table, at)):
        is_amount = metric == "mae" or are_amounts(known, place)
        if numbers.strays.size:
            advice = "" if metric else ", or add --metric accuracy if it is a class"
            raise stray_fault(table, table.row_at(int(numbers.strays[0])), at, advice)
        if is_amount:
            return torch.from_numpy(numbers.values), None
    marks = table.dialect.marks
    if not is_numeric and table.dialect.missing is None:
        marks = [text for text in marks if text not in _MAY_BE_CLASSES]
    found = table.rows(
        f"""SELECT DISTINCT nfc_normalize(c{at}) AS name FROM {table.view}
        WHERE NOT list_contains($marks, lower(c{at}))
        ORDER BY TRY_CAST(name AS DOUBLE), name LIMIT {MAX_CLASSES + 1}""",
        marks=marks,
    )
    classes = [name for (name,) in found]
    if not 2 <= len(classes) <= MAX_CLASSES:
        count = f"over {MAX_CLASSES:,}" if classes[1:] else len(classes)
        raise InputError(
            f"{place} has {count} different labels, and there must be 2 to {MAX_CLASSES:,}: "
            "check --label"
        )
    _warn_of_doubts(place, classes, table.dialect.missing is None)
    return torch.from_numpy(codes_of(table, f"nfc_normalize(c{at})", classes)), classes


def _are_codes(table: Table, at: int) -> bool:
    """Whether a label begins with a zero that a number would not have, as "007" does."""
    return table.rows(rf"SELECT bool_or(regexp_matches(c{at}, '^0\d')) FROM {table.view}")[0][0]


def _warn_of_doubts(place: str, classes: list[str], may_be_missing: bool) -> None:
    first_of: dict[str, str] = {}
    for name in classes:
        other = first_of.setdefault(name.casefold().removesuffix(".0").rstrip("."), name)
        if other != name:
            doubt = f"{other!r} and {name!r} are two classes; if they are one, write them alike"
        elif may_be_missing and name.lower() in _MAY_BE_CLASSES:
            doubt = f"{name!r} is a class; if it stands for no label, add --missing {name}"
        else:
            continue
        warnings.warn(f"{place}: {doubt}", stacklevel=2)


def names_parts(table: Table, at: int) -> bool:
    """Whether most cells of a column name a part of a split."""
    return bool(np.mean(codes_of(table, f"lower(c{at})", list(_PART_NAMES)) >= 0) > 0.5)


def read_parts(table: Table, at: int, y: Tensor, is_labelled: Tensor, seed: int) -> Tensor:
    """Each row's index in `PARTS`, or -1. Without validation rows, training gives up a fifth."""
    names = [*_PART_NAMES, "", "predict", *table.dialect.marks]
    codes = codes_of(table, f"lower(coalesce(c{at}, ''))", list(dict.fromkeys(names)))
    if (codes < 0).any():
        cause = "is not a part of a split: write train, val or test, or leave it empty"
        raise table.fault(table.row_at(int(codes.argmin())), at, cause)
    parts = torch.tensor([*_PART_NAMES.values(), -1])[codes.clip(max=len(_PART_NAMES))]
    parts[~is_labelled] = -1
    if not (parts == 1).any():
        parts[stratified(y, parts == 0, seed) == 1] = 1
    for index, part in enumerate(PARTS):
        if not (parts == index).any():
            raise InputError(
                f"{table.path}, column {table.names[at]!r}: no row with a label is marked {part}. "
                "Mark some, or give the column to --ignore for a random split"
            )
    return parts
