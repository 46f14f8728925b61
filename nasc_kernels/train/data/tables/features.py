"""The nodes' columns as features: numbers are standardised, and categories are one-hot."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nasc_kernels.train.data.tables.numbers import Numbers, read_numbers, stray_fault
from nasc_kernels.train.data.tables.reading import Table
from nasc_kernels.train.errors import check_memory

MAX_CATEGORIES = 1_000  # A column's rarer values count as missing.


class Column(NamedTuple):
    """How one column is encoded, as learnt from the training rows.

    A missing number becomes the mean, and sets a second feature if the column `has_gaps`. A missing
    or new category sets none of its column's features.
    """

    name: str
    categories: list[str] | None = None
    mean: float = 0.0
    spread: float = 1.0
    has_gaps: bool = False

    @property
    def width(self) -> int:
        return 1 + self.has_gaps if self.categories is None else len(self.categories)


def fit(
    table: Table, columns: Sequence[int], categorical: Collection[int], mark: str, train: np.ndarray
) -> tuple[list[Column], dict[str, str]]:
    """The columns that can be learnt from, and the reason for leaving out each other one."""
    fitted, unused = [], {}
    for at, numbers in zip(columns, read_numbers(table, columns, mark), strict=True):
        name = table.names[at]
        if at in categorical or not numbers.is_numeric:
            found = _fit_categories(table, at, train)
        else:
            _refuse_strays(table, at, numbers, ", or give the column to --categorical or --ignore")
            found = fit_numbers(name, numbers.values[train])
        if isinstance(found, str):
            unused[name] = found
        else:
            fitted.append(found)
    return fitted, unused


def fit_numbers(name: str, values: np.ndarray) -> Column | str:
    known = values[~np.isnan(values)]
    has_gaps = known.size < values.size
    if not known.size or (known.min() == known.max() and not has_gaps):
        return "the same in all training rows"
    spread = float(known.std()) if known.min() < known.max() else 1.0
    return Column(name, None, float(known.mean()), spread, has_gaps)


def _fit_categories(table: Table, at: int, train: np.ndarray) -> Column | str:
    table.db.register("training", {"node": np.flatnonzero(train)})
    counted = table.rows(
        f"""SELECT {_category(at)} AS value, count(*) AS count, sum(count(*)) OVER ()
        FROM {table.view} JOIN training ON {table.view}.rowid = node
        WHERE NOT list_contains($marks, lower(c{at}))
        GROUP BY value ORDER BY count DESC, value LIMIT {MAX_CATEGORIES}""",
        marks=table.dialect.marks,
    )
    if not counted or counted[0][1] == np.count_nonzero(train):
        return "the same in all training rows"
    repeated = {value: count for value, count, _ in counted if count > 1}
    if 2 * sum(repeated.values()) < counted[0][2]:
        return "too many different values"
    return Column(table.names[at], sorted(repeated))


def encode(table: Table, columns: Sequence[Column], mark: str, size: int) -> Tensor:
    """`[size, features]`, which is sparse where categories make it mostly zero."""
    width = sum(column.width for column in columns)
    entries = sum(column.width if column.categories is None else 1 for column in columns)
    is_sparse = 10 * entries < width
    check_memory(size * (60 * entries if is_sparse else 4 * width), f"the features of {table.path}")
    nodes = np.arange(size)
    if not is_sparse:
        x = np.zeros((size, width), np.float32)
        for places, values in _entries(table, columns, mark):
            x[nodes if np.ndim(places) else slice(None), places] = values
        return torch.from_numpy(x)
    pairs = [np.broadcast_arrays(*pair) for pair in _entries(table, columns, mark)]
    places, values = (np.stack(side, axis=1).ravel() for side in zip(*pairs, strict=True))
    indices = torch.from_numpy(np.stack([nodes.repeat(entries), places]))
    matrix = torch.sparse_coo_tensor(
        indices, torch.from_numpy(values).float(), (size, width), check_invariants=True
    )
    return matrix.coalesce()


def _entries(
    table: Table, columns: Sequence[Column], mark: str
) -> Iterator[tuple[np.ndarray | int, np.ndarray]]:
    """Pairs of the feature that each node sets and its value there."""
    positions = [table.find(column.name, "the model") for column in columns]
    numeric = [at for at, each in zip(positions, columns, strict=True) if each.categories is None]
    readings, start = read_numbers(table, numeric, mark), 0
    for at, column in zip(positions, columns, strict=True):
        if column.categories is not None:
            codes = codes_of(table, _category(at), column.categories)
            _warn_of_unknown(table, at, codes)
            yield start + codes.clip(min=0), codes >= 0
        else:
            _refuse_strays(table, at, numbers := next(readings))
            yield start, np.nan_to_num((numbers.values - column.mean) / column.spread)
            if column.has_gaps:
                yield start + 1, np.isnan(numbers.values)
        start += column.width


def _category(at: int) -> str:
    return f"lower(nfc_normalize(c{at}))"


def _warn_of_unknown(table: Table, at: int, codes: np.ndarray) -> None:
    sql = f"SELECT coalesce(NOT list_contains($marks, lower(c{at})), false) FROM {table.view}"
    (has_value,) = table.arrays(f"{sql} ORDER BY rowid", marks=table.dialect.marks)
    if (unknown := np.flatnonzero(has_value & (codes < 0))).size:
        others = f", as do those of {unknown.size - 1:,} more rows" * (unknown.size > 1)
        cause = f"is too rare in the training rows to be learnt, so it counts as missing{others}"
        warnings.warn(str(table.fault(table.row_at(int(unknown[0])), at, cause)), stacklevel=2)


def codes_of(table: Table, cell: str, values: list[str]) -> np.ndarray:
    """For each row of a kept table, the place in `values` of the SQL expression `cell`, or -1."""
    nodes, found = table.arrays(
        f"""SELECT {table.view}.rowid, code FROM {table.view}
        JOIN (SELECT unnest($values) AS value, unnest(range({len(values)})) AS code)
        ON {cell} = value""",
        values=values,
    )
    codes = np.full(table.rows(f"SELECT count(*) FROM {table.view}")[0][0], -1)
    codes[nodes] = found
    return codes


def _refuse_strays(table: Table, at: int, numbers: Numbers, advice: str = "") -> None:
    if numbers.strays.size:
        raise stray_fault(table, table.row_at(int(numbers.strays[0])), at, advice)
