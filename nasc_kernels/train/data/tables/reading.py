"""A CSV, TSV or Parquet file as a DuckDB view of text.

No name, value or path of the user's becomes SQL. Columns are `c0`, `c1` and so on by position,
and values and paths are bound as parameters.
"""

from __future__ import annotations

import glob
import re
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from nasc_kernels.train.errors import InputError

if TYPE_CHECKING:  # Only tables need DuckDB, so the functions that use it import it.
    import duckdb

Database: TypeAlias = "duckdb.DuckDBPyConnection"

MAX_BYTES, MAX_COLUMNS, MAX_ROWS = 2**35, 5_000, 10**9
MISSING = ("n/a", "na", "#n/a", "nan", "null", "none", "?", "-", ".")
ENCODINGS = ("utf-8", "utf-16", "latin-1")

_TOP_ROWS = 100  # The header is among these.
COMPRESSIONS: dict[str, Literal["gzip", "zstd"]] = {".gz": "gzip", ".zst": "zstd"}
_UNREAD = (".zip", ".bz2", ".xz", ".7z", ".tar", ".xlsx", ".xls", ".ods", ".json", ".npz", ".pt")
_ADVICE = {  # By a phrase of DuckDB's message.
    "not utf-8 encoded": "the text is not UTF-8: add --encoding latin-1, or --encoding utf-16",
    "Expected Number of Columns": "it has more cells than the header: quote what holds a separator",
    "unterminated quote": "a quote is not closed, or has text after it: double a quote inside text",
    "when sniffing": "its rows cannot be told apart: check for an unclosed quote or mixed line "
    "endings, or give --separator or --encoding",
    "state machine reached an invalid state": "it mixes kinds of line ending: save it with one",
}


@dataclass(frozen=True)
class Dialect:
    """How the files are written. None leaves the choice to the reader."""

    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None  # "point" or "comma"
    missing: Sequence[str] | None = None  # The texts that stand for no value, beside empty cells.

    def __post_init__(self) -> None:
        if self.decimal not in (None, "point", "comma"):
            raise InputError(f"decimal must be 'point' or 'comma', got {self.decimal!r}")
        if isinstance(self.missing, str):
            raise InputError(f"missing must be a list of texts, such as [{self.missing!r}]")

    @property
    def marks(self) -> list[str]:
        return [
            mark.strip().lower() for mark in (MISSING if self.missing is None else self.missing)
        ]


@contextmanager
def database() -> Iterator[Database]:
    """A scratch database, which spills to a temporary folder and downloads nothing."""
    try:
        import duckdb
    except ImportError:
        raise InputError("reading or writing a table needs DuckDB: pip install duckdb") from None
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"temp_directory": folder, "autoinstall_known_extensions": False}
        with duckdb.connect(config=options) as db:
            db.execute("SET enable_progress_bar = false")
            db.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
            db.execute(  # Plain `trim` is much the faster, but leaves tabs.
                "CREATE MACRO tidy(t) AS nullif(CASE WHEN contains(t, chr(9)) "
                "THEN trim(trim(t, ' ' || chr(9))) ELSE trim(t) END, '')"
            )
            yield db


class Table:
    """The view `view` has each data row's number in the file, `row`, and its cells.

    A cell has no spaces round it, and is NULL if empty.
    """

    def __init__(self, db: Database, path: Path, view: str, dialect: Dialect) -> None:
        self.db, self.path, self.view, self.dialect = db, path, view, dialect
        suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
        self._is_parquet = bool({".parquet", ".parq", ".pq"} & set(suffixes))
        _check_file(path, suffixes)
        with self._faults():
            source = self._open(suffixes)
            self._width = len(source.columns)
            if self._width > MAX_COLUMNS:
                raise InputError(
                    f"{path} has {self._width:,} columns, and the limit is {MAX_COLUMNS:,}: "
                    "give features this wide to --data, as an .npz file"
                )
            source.project(", ".join(self._as_text(source.types))).create_view(f"{view}_file")
            self._header_row, header = (0, source.columns) if self._is_parquet else self._header()
        self._set_header(self._header_row, [(name or "").strip() for name in header])

    def find(self, name: str, flag: str) -> int:
        """The position of the column that `flag` names, whatever the letter case."""
        if (found := self.position(name)) is not None:
            return found
        listed = ", ".join(map(repr, self.names[:20])) + ", ..." * (len(self.names) > 20)
        advice = " (if that is several, give --separator)" * (len(self.names) == 1)
        raise InputError(
            f"{self.path} has no column {name!r} for {flag}: its columns are {listed}{advice}"
        )

    def position(self, name: str) -> int | None:
        return self._positions.get(name.strip().casefold())

    def drop_header(self) -> None:
        """Take the first row as data. The columns are then column1, column2 and so on."""
        if not self._is_parquet:
            self._set_header(self._header_row - 1, [""] * len(self.names), len(self.names))

    def keep(self) -> None:
        """Read the file now, for a table that is asked about many times. Rows get a `rowid`."""
        self.rows(f"CREATE TABLE {self.view}_kept AS SELECT * FROM {self.view}")
        self.view += "_kept"

    def rows(self, sql: str, **parameters: Any) -> list[tuple[Any, ...]]:
        with self._faults():
            return self.db.execute(sql, parameters).fetchall()

    def arrays(self, sql: str, **parameters: Any) -> list[np.ndarray]:
        with self._faults():
            return list(self.db.execute(sql, parameters).fetchnumpy().values())

    def fault(self, row: int, column: int, cause: str) -> InputError:
        """The error for one cell. `cause` follows the cell's text."""
        ((text,),) = self.rows(f"SELECT c{column} FROM {self.view} WHERE row = $row", row=row)
        cell = "an empty cell" if text is None else repr(text[:60])
        return InputError(f"{self.path}, row {row}, column {self.names[column]!r}: {cell} {cause}")

    def row_at(self, index: int) -> int:
        """The number in the file of a kept table's row."""
        return self.rows(f"SELECT row FROM {self.view} WHERE rowid = $at", at=index)[0][0]

    def _open(self, suffixes: list[str]) -> duckdb.DuckDBPyRelation:
        pattern = glob.escape(str(self.path.absolute()))
        if self._is_parquet:
            return self.db.read_parquet(pattern, hive_partitioning=False)
        compression = COMPRESSIONS.get("".join(suffixes[-1:]), "none")
        given = {"sep": self.dialect.separator, "encoding": self.dialect.encoding}
        options = {key: value for key, value in given.items() if value} | {
            "compression": compression
        }
        for key, value in (options | {"path": pattern}).items():
            self.db.execute(f"SET VARIABLE {self.view}_{key} = $1", [value])
        named = ", ".join(f"{key} = getvariable('{self.view}_{key}')" for key in options)
        # With padding, the reader leaves out no row. A padded cell is NULL and an empty one is not.
        return self.db.sql(
            f"""FROM read_csv(getvariable('{self.view}_path'), {named}, all_varchar = true,
            header = false, null_padding = true, nullstr = chr(1), quote = '"', comment = '',
            parallel = false, hive_partitioning = false)"""
        )

    def _as_text(self, types: Sequence[object]) -> Iterator[str]:
        for at, kind in enumerate(map(str, types)):
            text = f"#{at + 1}::VARCHAR"
            if kind in ("FLOAT", "DOUBLE"):  # Whole numbers with gaps are stored as floats.
                text = f"CASE WHEN {text} LIKE '%.0' THEN ({text})[:-3] ELSE {text} END"
            yield f"{text} AS r{at}"

    def _header(self) -> tuple[int, Sequence[str | None]]:
        """The first row that is over half as full as the usual one. A title has fewer cells."""
        top = self.db.execute(f"FROM {self.view}_file LIMIT {_TOP_ROWS}").fetchall()
        counts = [sum(bool(cell and cell.strip()) for cell in row) for row in top]
        if not any(counts):
            raise InputError(f"{self.path} is empty, or begins with {_TOP_ROWS} empty rows")
        usual = statistics.median_high(count for count in counts if count)
        least = max(usual // 2 + 1, min(2, max(counts)))
        first = next(at for at, count in enumerate(counts) if count >= least)
        return first + 1, top[first]

    def _set_header(self, row: int, header: list[str], width: int = 0) -> None:
        width = width or max((at + 1 for at, name in enumerate(header) if name), default=1)
        self.unnamed = {at for at in range(width) if header[at] in ("", "__index_level_0__")}
        self.names = [name or f"column{at + 1}" for at, name in enumerate(header[:width])]
        self._positions: dict[str, int] = {}
        for at, name in enumerate(self.names):
            if self._positions.setdefault(name.casefold(), at) != at:
                raise InputError(
                    f"{self.path} has two columns named {name!r}: rename one, or add a header row"
                )
        cells = [f"c{at}" for at in range(self._width)]
        faults = {f"n > {MAX_ROWS}": f"is past the limit of {MAX_ROWS:,} rows"}
        if not self._is_parquet:
            faults["is_short"] = "has fewer cells than the header: fill it in, or remove it"
        if extra := ", ".join(cells[width:]):
            faults[f"coalesce({extra}) IS NOT NULL"] = (
                f"has more cells than the header in row {row}: quote what holds a separator, "
                "or give --separator"
            )
        checks = " ".join(
            f"WHEN {test} THEN error('row ' || n || ' {cause}')" for test, cause in faults.items()
        )
        tidied = ", ".join(f"tidy(r{at}) AS c{at}" for at in range(self._width))
        self.rows(
            f"""CREATE OR REPLACE VIEW {self.view} AS
            SELECT CASE {checks} ELSE n END::INTEGER AS row, {", ".join(cells[:width])}
            FROM (
                SELECT row_number() OVER () AS n, r{width - 1} IS NULL AS is_short, {tidied}
                FROM {self.view}_file
            ) WHERE n > {row} AND coalesce({", ".join(cells)}) IS NOT NULL"""
        )

    @contextmanager
    def _faults(self) -> Iterator[None]:
        import duckdb

        try:
            yield
        except duckdb.OutOfMemoryException as error:
            raise MemoryError(str(error)) from error
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None
        except (duckdb.Error, UnicodeError) as error:
            text = str(error)
            first = text.strip().splitlines()[0].partition("Error: ")[2] or type(error).__name__
            cause = next((advice for key, advice in _ADVICE.items() if key in text), first[:200])
            line = re.search(r"Error on Line: (\d+)", text)
            place = f", line {line[1]}" if line else ""
            raise InputError(f"cannot read {self.path}{place}: {cause}") from error


def _check_file(path: Path, suffixes: list[str]) -> None:
    if not path.is_file():
        raise InputError(f"there is no file {path}: check the path")
    if unread := [suffix for suffix in suffixes if suffix in _UNREAD]:
        raise InputError(
            f"cannot read {path}, which is a {unread[0]} file: "
            "give CSV or TSV, as it is or as .gz or .zst, or Parquet"
        )
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size / 2**30:,.0f} GiB; the limit is {MAX_BYTES >> 30} GiB")
