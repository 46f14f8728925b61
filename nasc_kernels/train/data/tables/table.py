"""A file's rows as named columns, each of which keeps a text once and a code for each row."""

from __future__ import annotations

import marshal
import re
import statistics
import unicodedata
import warnings
from array import array
from collections import defaultdict
from itertools import chain, count, islice
from operator import itemgetter

import numpy as np

from nasc_kernels.train.data.tables.sources import Row, Source
from nasc_kernels.train.errors import InputError

MAX_COLUMNS, MAX_ROWS = 5_000, 10**9

_CHUNK = 512  # rows
_LOOSE_TEXTS = 2**23  # A table packs its texts when it has this many, as each takes 100 bytes.


class Cells:
    """One column. `texts()[codes[row]]` is a cell, without spaces round it. A text may recur."""

    def __init__(self, most: int) -> None:
        self._codes, self._packed, self._most = array("i"), list[bytes](), most
        self._seen: dict[str, int] = defaultdict(count().__next__)

    def add(self, cells: tuple[str, ...]) -> None:
        hash(cells)  # Look-ups wait for memory, and overlap better once the texts are hashed.
        codes = itemgetter(*cells)(self._seen)
        self._codes.fromlist(list(codes) if len(cells) > 1 else [codes])
        if len(self._seen) > self._most:
            self._packed.append(marshal.dumps(list(self._seen)))
            self._seen.clear()

    def keep(self, rows: np.ndarray) -> None:
        self._codes = array("i", self.codes[rows].tobytes())

    @property
    def codes(self) -> np.ndarray:
        return np.frombuffer(self._codes, np.intc)

    def texts(self) -> list[str]:
        return list(map(str.strip, chain(*map(marshal.loads, self._packed), self._seen)))

    def each(self) -> np.ndarray:
        """Every row's text."""
        return np.array(self.texts(), object)[self.codes]


class Table:
    """The rows below row `above` of a source, which is their header unless `is_named` is off."""

    def __init__(self, source: Source, above: int, is_named: bool = True) -> None:
        self.source, self.path = source, source.path
        header = source.top[above] if is_named else []
        usual = statistics.median_high([*map(_extent, filter(any, source.top[above + 1 :]))] or [1])
        width = _extent(header) if is_named else usual
        if width > MAX_COLUMNS:
            raise InputError(
                f"{self.path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}: "
                "give features this wide to --data, as an .npz file"
            )
        self._name(list(header[:width]) or [f"column{at + 1}" for at in range(width)])
        self.columns = [Cells(_LOOSE_TEXTS // width) for _ in range(width)]
        self.ways: dict[str, str] = {}  # How each column's numbers or dates were read.
        self.shown: dict[str, dict[str, str]] = {}  # The ways that columns show, once asked for.
        self.rows: np.ndarray = self._read(above + 1)  # Their numbers, as a spreadsheet has them.
        self._drop_blank_rows()

    def __len__(self) -> int:
        return len(self.columns[0].codes)

    def find(self, name: str, flag: str) -> int:
        """The position of the column that `flag` names."""
        if (found := self.position(name)) is not None:
            return found
        listed = ", ".join(repr(name[:40]) for name in self.names[:20])
        listed += ", ..." * (len(self.names) > 20)
        if len(self.names) == 1:
            listed += f" (if that is several, add --separator {self.source.role}=X)"
        elif any(re.fullmatch(r"[\d.,+-]+", name) for name in self.names):
            listed += " (if that is a row of data, add a header above it)"
        raise InputError(f"{self.path} has no column {name!r} for {flag}: its columns are {listed}")

    def position(self, name: str) -> int | None:
        """Letter case, spaces and punctuation matter only where they tell two columns apart."""
        found = self._exact.get(name.strip().casefold())
        return self._loose.get(loosely(name)) if found is None else found

    def place(self, at: int) -> str:
        return f"{self.path}, column {self.names[at]!r}"

    def fault(self, index: int, at: int, cause: str) -> InputError:
        """The error for one cell. `cause` follows the cell's text."""
        text = self.columns[at].texts()[self.columns[at].codes[index]]
        cell = repr(text[:60]) if text else "an empty cell"
        place = f"{self.path}, row {self.rows[index]}, column {self.names[at]!r}"
        return InputError(f"{place}: {cell} {cause}")

    def warn(self, index: int, at: int, cause: str) -> None:
        warnings.warn(str(self.fault(index, at, cause)), stacklevel=2)

    def extend(self, at: int, texts: list[str]) -> None:
        """Add rows that are empty but for one column."""
        for position, column in enumerate(self.columns):
            column.add(tuple(texts) if position == at else ("",) * len(texts))
        self.rows = np.append(self.rows, np.zeros(len(texts), self.rows.dtype))

    def keep(self, is_kept: np.ndarray) -> None:
        self.rows = self.rows[is_kept]
        for column in self.columns:
            column.keep(is_kept)

    def _name(self, header: list[str]) -> None:
        counters = re.compile(r"|__index_level_0__|Unnamed: \d+")  # As pandas writes its index.
        self.unnamed = {at for at, name in enumerate(header) if counters.fullmatch(name)}
        self.names = [name or f"column{at + 1}" for at, name in enumerate(header)]
        self._exact: dict[str, int] = {}
        self._loose: dict[str, int | None] = {"": None}
        for at, name in enumerate(self.names):
            if self._exact.setdefault(name.casefold(), at) != at:
                raise InputError(
                    f"{self.path} has two columns named {name!r}: rename one, or add a header row"
                )
            key = loosely(name)
            self._loose[key] = None if key in self._loose else at

    def _read(self, first: int) -> np.ndarray:
        source, width, numbers = self.source, len(self.columns), [np.empty(0, np.int32)]
        rows, start = chain(source.top[first:], source.rest), first + 1 - source.has_schema
        while chunk := list(islice(rows, _CHUNK)):
            if (stop := start + len(chunk)) > MAX_ROWS + 1:
                raise InputError(f"{self.path} is past the limit of {MAX_ROWS:,} rows")
            if set(map(len, chunk)) != {width}:
                chunk = [self._fitted(row, number) for number, row in enumerate(chunk, start)]
            for column, cells in zip(self.columns, zip(*chunk, strict=True), strict=True):
                column.add(cells)
            numbers.append(np.arange(start, start := stop, dtype=np.int32))
        return np.concatenate(numbers)

    def _fitted(self, row: Row, number: int) -> Row:
        width = len(self.columns)
        if len(row) < width and self.source.separator and "".join(row).strip():
            cause = "fewer cells than the header: fill it in, or remove it"
        elif "".join(row[width:]).strip():
            cause = (
                "more cells than the header: quote what holds a separator, "
                f"or add --separator {self.source.role}=X"
            )
        else:
            return [*row[:width], *[""] * (width - len(row))]
        raise InputError(f"{self.path}, row {number} has {cause}")

    def _drop_blank_rows(self) -> None:
        is_blank = np.ones(len(self), bool)
        for column in self.columns:
            is_blank &= np.array([not text for text in column.texts()], bool)[column.codes]
            if not is_blank.any():
                return
        self.keep(~is_blank)


def loosely(name: str) -> str:
    """A column's name without case, spaces, punctuation, or a type as Neo4j appends it."""
    name = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r":(int|long|float|double|string|boolean|date)$|[\s_.:#-]", "", name)


def full_rows(source: Source) -> list[int]:
    """The top rows that are over half as full as the usual one. A title has fewer cells."""
    if source.has_schema:
        return [0]
    counts = [len(row) - row.count("") for row in source.top]
    usual = statistics.median_high(filter(None, counts))
    least = max(usual // 2 + 1, min(2, max(counts)))
    return [at for at, filled in enumerate(counts) if filled >= least]


def with_header(source: Source, *names: str | None) -> Table:
    """The table whose header is the first full row that has one of these names, if any has."""
    rows, keys = full_rows(source), {loosely(name) for name in names if name}
    named = (at for at in rows[:20] if not keys.isdisjoint(map(loosely, source.top[at])))
    return Table(source, next(named, rows[0]))


def _extent(row: Row) -> int:
    return next((at + 1 for at in reversed(range(len(row))) if row[at]), 1)
