"""The rows of a CSV, TSV, Excel or Parquet file, as text."""

from __future__ import annotations

import csv
import glob
import gzip
import importlib
import io
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal, NamedTuple

from nasc_kernels.train.errors import InputError, summary

if TYPE_CHECKING:
    import duckdb

Row = Sequence[str]
Rows = Generator[Row, None, None]

MAX_BYTES, MAX_CELL = 2**35, 2**24
WAYS = {"decimal": ("point", "comma"), "dates": ("day-first", "month-first")}
COMPRESSIONS: dict[str, Literal["gzip", "zstd"]] = {".gz": "gzip", ".zst": "zstd"}

_TOP_ROWS = 100  # The header is among these.
_UNREAD = (".zip", ".bz2", ".xz", ".7z", ".tar", ".xls", ".ods", ".json", ".npz", ".pt")
_SHEETS = {"nodes": ("nodes", "vertices"), "links": ("links", "edges")}
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


@dataclass(frozen=True)
class Dialect:
    """What the user said of one file. None leaves the choice to the reader."""

    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None
    missing: Sequence[str] | None = None  # The texts that stand for no value, beside empty cells.

    def __post_init__(self) -> None:
        for name, ways in WAYS.items():
            if (way := getattr(self, name)) not in (None, *ways):
                raise InputError(f"--{name} must be {' or '.join(ways)}, got {way!r}")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(
                f"--separator must be one character, tab or space, got {self.separator!r}"
            )
        if isinstance(self.missing, str):
            raise InputError(f"missing must be a list of texts, such as [{self.missing!r}]")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InputError(
                f"--encoding must be a codec of Python's, such as cp1252, got {self.encoding!r}"
            ) from None


@dataclass(frozen=True)
class Habits:
    """How a training file was written, so that the next one needs no flags."""

    dialect: Dialect = field(default_factory=Dialect)
    separator: str | None = None
    ways: dict[str, str] = field(default_factory=dict)  # One of `WAYS`, by the column's name.
    missing_numbers: Sequence[float] = ()


class _Format(NamedTuple):
    delimiter: str
    skipinitialspace: bool = True
    strict: bool = True


class Source:
    """An open file: its first rows in `top`, and the others in `rest`.

    `role` is "nodes" or "links", as in a flag that is for this file alone.
    """

    def __init__(self, path: Path, role: str, dialect: Dialect, before: Habits) -> None:
        self.path, self.role, self.dialect, self.before = path, role, dialect, before
        self.separator = ""  # Other files than text have none.
        self.typed: set[int] = set()  # The columns that the file itself declares as numbers.
        suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
        self.has_schema = bool({".parquet", ".parq", ".pq"} & set(suffixes))
        _check_file(path, suffixes)
        if self.has_schema:
            self.rest = self._parquet()
        else:
            is_book = suffixes[-1:] in ([".xlsx"], [".xlsm"])
            self.rest = self._sheet() if is_book else self._text("".join(suffixes[-1:]))
        self.top = [[cell.strip() for cell in row] for row in islice(self.rest, _TOP_ROWS)]
        if not any(map(any, self.top)):
            self.close()
            raise InputError(f"{path} is empty, or begins with {_TOP_ROWS} empty rows")

    def close(self) -> None:
        self.rest.close()

    def _text(self, suffix: str) -> Rows:
        encoding = self.dialect.encoding or self.before.dialect.encoding or "utf-8"
        module = {".gz": gzip}.get(suffix, io) if suffix != ".zst" else _library(_ZSTD)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
        flag, number = f"--encoding {self.role}=", 0
        try:
            with module.open(self.path, "rt", encoding=encoding, newline="") as file:
                lines = [file.readline().lstrip("\ufeff"), *islice(file, _TOP_ROWS)]
                if lines[0].startswith("ï»¿"):  # UTF-8's byte-order mark, in a Western codec.
                    raise InputError(f"{self.path} is not {encoding} text: try {flag}utf-8")
                if "\0" in lines[0]:
                    raise InputError(f"{self.path} is not {encoding} text: try {flag}utf-16")
                form = _format_of(lines, self.dialect.separator, self.before.separator)
                self.separator = form.delimiter
                reader = csv.reader(chain(lines, file), **form._asdict())
                for number, row in enumerate(reader, 1):
                    if not form.strict and reader.line_num > number:
                        number -= 1
                        raise csv.Error
                    yield row
        except UnicodeError as error:
            near = ""
            if isinstance(error, UnicodeDecodeError):
                near = f" at {repr(error.object[max(error.start - 12, 0) : error.end + 12])[1:]}"
            others = [flag + name for name in ("utf-8", "cp1252", "utf-16") if name != encoding]
            raise InputError(
                f"{self.path} is not {encoding} text{near}: name its encoding, "
                f"as in {' or '.join(others)}"
            ) from error
        except csv.Error as error:
            cause = "a quote is not closed, or has text after it: double a quote inside text"
            if "field limit" in str(error):
                cause = f"a cell is over the limit of {MAX_CELL:,} characters, or {cause}"
            raise InputError(f"{self.path}, row {number + 1}: {cause}") from error
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each decompressor has errors of its own.
            raise InputError(f"cannot read {self.path} ({summary(error)})") from error

    def _sheet(self) -> Rows:
        openpyxl = _library("openpyxl")
        try:
            with self.path.open("rb") as file:
                with warnings.catch_warnings(action="ignore"):  # About styles that it leaves out.
                    book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                for sheet in book.worksheets:
                    sheet.reset_dimensions()  # Some programs store wrong ones.
                names = [sheet.title for sheet in book.worksheets if _is_a_table(sheet.values)]
                names = names or [sheet.title for sheet in book.worksheets[:1]]
                for row in book[self._sheet_among(names)].values:
                    yield list(map(_as_text, row))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # A damaged book fails in zipfile, or in the XML parser.
            raise InputError(
                f"cannot read {self.path} ({summary(error)}): save it again as .xlsx or CSV"
            ) from error

    def _sheet_among(self, names: list[str]) -> str:
        given, by_key = self.dialect.sheet, {name.strip().casefold(): name for name in names}
        for name in [given] if given else [self.before.dialect.sheet or "", *_SHEETS[self.role]]:
            if (key := name.strip().casefold()) in by_key:
                return by_key[key]
        if len(names) == 1 and not given:
            return names[0]
        raise InputError(
            f"{self.path} has the sheets {', '.join(map(repr, names))}: "
            f"name one with --sheet {self.role}=NAME"
        )

    def _parquet(self) -> Rows:
        """Columns are named by position and the path is an argument, so neither becomes SQL."""
        duckdb = _library("duckdb")
        try:
            with database() as db:
                pattern = glob.escape(str(self.path.absolute()))
                stored, texts = db.read_parquet(pattern, hive_partitioning=False), []
                for at, kind in enumerate(map(str, stored.types)):
                    text = f"#{at + 1}::VARCHAR"
                    if kind in ("FLOAT", "DOUBLE"):  # Whole numbers with gaps are stored as floats.
                        text = f"CASE WHEN {text} LIKE '%.0' THEN ({text})[:-3] ELSE {text} END"
                    self.typed |= set() if kind == "VARCHAR" else {at}
                    texts.append(f"coalesce({text}, '') AS c{at}")
                yield stored.columns
                stored.project(", ".join(texts)).create_view("cells")
                cells = db.execute("FROM cells")
                while rows := cells.fetchmany(2048):
                    yield from rows
        except duckdb.OutOfMemoryException as error:
            raise MemoryError(str(error)) from error
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None
        except duckdb.Error as error:
            raise InputError(f"cannot read {self.path} ({summary(error)})") from error


@contextmanager
def database() -> Iterator[duckdb.DuckDBPyConnection]:
    """A scratch database, which spills to a temporary folder and downloads nothing."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"temp_directory": folder, "autoinstall_known_extensions": False}
        with _library("duckdb").connect(config=options) as db:
            db.execute("SET enable_progress_bar = false")
            yield db


def _library(name: str) -> ModuleType:
    """Only some files need these, so they are imported late."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"this kind of file needs {name}: pip install {name}") from None


def _is_a_table(rows: Iterable[Sequence[object]]) -> bool:
    """A sheet of notes has no row of two cells."""
    return any(sum(cell is not None for cell in row) > 1 for row in islice(rows, _TOP_ROWS))


def _as_text(value: object) -> str:
    """A sheet's number is written so that its point cannot pass for a thousands separator."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    text = repr(value).removesuffix(".0")
    return text + "0" * bool(re.search(r"\.\d{3}$", text))


def _format_of(lines: list[str], given: str | None, before: str | None) -> _Format:
    """The separator that gives the most rows one width. A space is the last resort."""

    def rows_of(form: _Format) -> Iterable[Row]:
        return csv.reader(lines, **form._asdict())

    def fit(form: _Format) -> tuple[bool, int]:
        widths = Counter(len(row) for row in rows_of(form) if any(row))
        width, count = max(widths.items(), key=lambda item: item[::-1], default=(0, 0))
        return (form.delimiter != " ", count) if width > 1 else (False, 0)

    text = "".join(lines)
    marks = [given] if given else [mark for mark in f"\t;|,{before or ''} " if mark in text]
    forms = [_Format(mark, mark != " ", strict=False) for mark in dict.fromkeys(marks or ",")]
    forms += [_Format(" ", strict=False)] * (" " in marks)  # Columns that runs of spaces line up.
    form = max(forms, key=fit) if forms[1:] else forms[0]
    if '"' in text and not any("\n" in cell for row in rows_of(form) for cell in row):
        with suppress(csv.Error):
            list(rows_of(form := form._replace(strict=True)))
            return form
        return form._replace(strict=False)  # Such as spaces after the closing quotes.
    return form._replace(strict=True)


def _check_file(path: Path, suffixes: list[str]) -> None:
    if not path.is_file():
        raise InputError(f"there is no file {path}: check the path")
    if unread := [suffix for suffix in suffixes if suffix in _UNREAD]:
        raise InputError(
            f"cannot read {path}, which is a {unread[0]} file: "
            "give .xlsx, Parquet, or CSV or TSV as it is or as .gz or .zst"
        )
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size / 2**30:,.0f} GiB; the limit is {MAX_BYTES >> 30} GiB")
