"""Cells as numbers, in the ways that people write them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nasc_kernels.train.data.tables.reading import Table
from nasc_kernels.train.errors import InputError

_CELLS_A_QUERY = 2**23
_SAMPLE_CELLS = 50_000  # They decide the decimal mark.

# A decimal comma is read by swapping the two marks.
_MACROS = r"""
CREATE OR REPLACE MACRO ungrouped(t) AS TRY_CAST(
    CASE WHEN regexp_full_match(t, '[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?')
    THEN replace(t, ',', '') ELSE t END AS DOUBLE);
CREATE OR REPLACE MACRO written(t) AS
    ungrouped(regexp_replace(replace(t, '−', '-'), '[ \x{a0}\x{202f}''’$€£¥]|%$', '', 'g'))
    / CASE WHEN suffix(t, '%') THEN 100 ELSE 1 END;
CREATE OR REPLACE MACRO point(t) AS coalesce(TRY_CAST(t AS DOUBLE), written(t));
CREATE OR REPLACE MACRO comma(t) AS point(translate(t, ',.', '.,'));
"""


class Numbers(NamedTuple):
    """One column. `values` is NaN where a cell is missing, and at the `strays`, which are text."""

    values: np.ndarray
    strays: np.ndarray

    @property
    def is_numeric(self) -> bool:
        """Whether at least half of the cells that have a value are numbers."""
        return 0 < int(np.count_nonzero(~np.isnan(self.values))) >= self.strays.size

    @classmethod
    def of(cls, values: np.ndarray, is_missing: np.ndarray) -> Numbers:
        is_number = (np.abs(values) < 1e30) & ~is_missing
        return cls(np.where(is_number, values, np.nan), np.flatnonzero(~is_number & ~is_missing))


def decimal_mark(table: Table, columns: Sequence[int], otherwise: str | None = None) -> str:
    """The mark, "point" or "comma", by which more of the table's cells are numbers."""
    table.rows(_MACROS)
    if table.dialect.decimal is not None or not columns:
        return "comma" if table.dialect.decimal == "comma" else "point"
    cells = ", ".join(f"c{column}" for column in columns)
    ((points, commas, unclear),) = table.rows(
        f"""SELECT count(point(t)), count(comma(t)),
            first((row, place)) FILTER (contains(t, ',') AND point(t) <> comma(t))
        FROM (
            SELECT row, unnest([{cells}]) AS t, unnest($columns) AS place
            FROM (FROM {table.view} LIMIT {_SAMPLE_CELLS // len(columns)})
        )""",
        columns=list(columns),
    )
    if points != commas:
        return "point" if points > commas else "comma"
    if unclear is not None and otherwise is None:
        cause = "may have a decimal comma or a thousands separator: add --decimal comma or point"
        raise table.fault(unclear[0], unclear[1], cause)
    return otherwise or "point"


def number_sql(cell: str, mark: str) -> str:
    """The two arguments of `Numbers.of`, as SQL that takes the parameter `marks`."""
    return (
        f"coalesce({'comma' if mark == 'comma' else 'point'}({cell}), 'nan') AS value, "
        f"coalesce(list_contains($marks, lower({cell})), true) AS missing"
    )


def read_numbers(table: Table, columns: Sequence[int], mark: str) -> Iterator[Numbers]:
    """Each of these columns of a kept table."""
    ((size,),) = table.rows(f"SELECT count(*) FROM {table.view}")
    step = max(_CELLS_A_QUERY // (size + 1), 1)
    for group in (columns[start : start + step] for start in range(0, len(columns), step)):
        cells = ", ".join(f"c{at}" for at in group)
        places, *arrays = table.arrays(
            f"""SELECT place * {size} + node, {number_sql("t", mark)} FROM (
                SELECT rowid AS node, unnest(range({len(group)})) AS place, unnest([{cells}]) AS t
                FROM {table.view}
            )""",
            marks=table.dialect.marks,
        )
        for array in arrays:  # `unnest` does not keep the rows' order.
            array[places] = array.copy()
        yield from map(Numbers.of, *(array.reshape(len(group), size) for array in arrays))


def stray_fault(table: Table, row: int, column: int, advice: str = "") -> InputError:
    cause = "is not a number, as the column's others are: mend it, or name it with --missing"
    return table.fault(row, column, cause + advice)
