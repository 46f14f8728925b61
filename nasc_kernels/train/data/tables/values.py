"""What a cell means, in ids, labels and features alike: no value, a word, a number or a date."""

from __future__ import annotations

import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from nasc_kernels.train.data.tables.sources import WAYS
from nasc_kernels.train.data.tables.table import Table
from nasc_kernels.train.errors import InputError

MISSING = ("n/a", "na", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-", ".")

_NOISE = re.compile(r"\x1b\[[\d;]*m|[\0\u00ad\u200b\u200e\u200f\ufeff]")
_UNCLEAR = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # Its mark may be a decimal one, or group thousands.
_DECIMAL = re.compile(rf"(?!{_UNCLEAR}$)[+-]?(0|[1-9]\d*)[.,]\d*(e[+-]?\d\d?)?|\+[1-9]\d*")
_TWO_WAYS, _SPACED = re.compile(_UNCLEAR), re.compile(r"-?[1-9]\d{0,2}([ '’]\d{3})+|[\d.,-]+ %")
_PLAIN, _CLEAR_POINT = re.compile(r"[\d.eE+\n-]*"), re.compile(rf"^(?!{_UNCLEAR}$).*\.", re.M)
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?")
_CODES = "usd|eur|gbp|chf|jpy|cny|cad|aud|nzd|sek|nok|dkk|pln|czk|huf|inr|brl|mxn|zar|krw|hkd|sgd"
_CURRENCY = re.compile(
    rf"(?:us|[acr])?\$|[£¥\u20a0-\u20bf]|(?<![a-z])(?:{_CODES}|kr|zł|kč)(?![a-z])"
)
_NUMBER = re.compile(r"(\(?)([+-]?)([\d.,]+(?:e[+-]?\d+)?)(%|[a-zμ°][a-z/]{0,11}[23]?|)(-?)(\)?)")
_SPACING, _SWAP = str.maketrans("−–", "--", " '’"), str.maketrans(",.", ".,")
_MONTHS = "january february march april may june july august september october november december"
_MONTH = {name[:n]: at for at, name in enumerate(_MONTHS.split(), 1) for n in (3, 4, 9)}
_DATE = re.compile(
    r"(\d{1,4}|[a-z]{3,9})(\.? |[-/.])(\d\d?|[a-z]{3,9})(?:(?:[.,]? |[-/.])(\d{1,4}))?"
    r"(?:(?:t|,? )(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)? ?(?:z|utc|([+-]\d\d):?(\d\d)?)?)?"
)
_COMPACT_DATE = re.compile(r"^((?:19|20)\d\d)(\d\d)(\d\d)(?:\.0)?$")
_EPOCH = date(1970, 1, 1)

_Reading = tuple[float, float, str]  # The value by each of two ways, or NaN, and its unit.
_NEITHER: _Reading = math.nan, math.nan, ""


class Numbers(NamedTuple):
    """One column. `values` is NaN where a cell is missing, and at the `strays`, which are text."""

    values: np.ndarray
    strays: np.ndarray
    unit: str = ""

    @property
    def is_numeric(self) -> bool:
        """Whether at least half of the cells that have a value are numbers."""
        return 0 < int(np.count_nonzero(~np.isnan(self.values))) >= self.strays.size


def meaning(text: str) -> str:
    """The one spelling of a value: `Yes.` is `yes` and `12.0` is `12`, but `007` is not `7`."""
    text = _folded(text)
    if _SPACED.fullmatch(text):
        text = text.translate(_SPACING)
    if _DECIMAL.fullmatch(text):
        text = f"{Decimal(text.replace(',', '.')):f}"
        return text.rstrip("0").removesuffix(".") if "." in text else text
    return text.rstrip(".") or text


def meanings(table: Table, at: int, texts: Sequence[str] | None = None) -> list[str]:
    """The `meaning` of each of a column's texts, or of others for it, as the column is written."""
    found = list(map(meaning, table.columns[at].texts() if texts is None else texts))
    if unclear := [index for index, text in enumerate(found) if _TWO_WAYS.fullmatch(text)]:
        way = table.ways.get(table.names[at]) or _told(table, at, "decimal")
        for index in unclear if way in WAYS["decimal"] else ():
            found[index] = f"{_number(found[index])[way == 'comma']:g}"
    if dated := [index for index, text in enumerate(found) if _DATE.fullmatch(text)]:
        first, second, _ = _readings([found[index] for index in dated], _date)
        if (way := _shown("dates", first, second) or _told(table, at, "dates")) is not None:
            table.ways[table.names[at]] = way
        for index, days in zip(dated, _chosen("dates", way, first, second).tolist(), strict=True):
            found[index] = found[index] if math.isnan(days) else f"{days:.6f} days"
    return found


def marks_of(table: Table) -> Sequence[str] | None:
    """What `--missing` named, now or in training."""
    given = table.source.dialect.missing
    return table.source.before.dialect.missing if given is None else given


def missing_numbers(table: Table) -> Sequence[float]:
    """The marks that are numbers, such as -999, which stand for no value in any spelling."""
    given, before = table.source.dialect.missing, table.source.before
    if given is None or given == before.dialect.missing:
        return before.missing_numbers
    return [value for value, _, _ in map(_number, given) if not math.isnan(value)]


def keys_of(table: Table, at: int, keys: list[str] | None = None) -> list[str]:
    """A column's `meanings`, or other `keys` for its texts, with "" for those of no value."""
    keys = meanings(table, at) if keys is None else keys
    is_missing = _are_missing(table, table.columns[at].texts()) | _are_missing(table, keys)
    return ["" if lacks else key for key, lacks in zip(keys, is_missing.tolist(), strict=True)]


def _are_missing(table: Table, texts: list[str], always: Sequence[str] = ()) -> np.ndarray:
    named = MISSING if (given := marks_of(table)) is None else given
    marks = {"", *always, *(mark.strip().lower() for mark in named), *map(meaning, named)}
    return np.fromiter(map(marks.__contains__, map(str.lower, texts)), bool, len(texts))


def read_numbers(table: Table, at: int, kind: str = "decimal") -> Numbers:
    """A column as numbers or, with `kind` "dates", as days since 1970."""
    texts, codes = table.columns[at].texts(), table.columns[at].codes
    is_missing = _are_missing(table, texts, MISSING)  # Among numbers these can mean nothing else.
    for index in np.flatnonzero(is_missing):
        texts[index] = ""
    first, second, units = _numbers(texts, at in table.source.typed, kind)
    if len(currencies := sorted(filter(_CURRENCY.fullmatch, units))) > 1:
        doubt = f"mixes {' and '.join(currencies)}, which are read as one currency"
        warnings.warn(f"{table.place(at)} {doubt}", stacklevel=2)
    way, is_open = _shown(kind, first, second), np.abs(first - second) > 0
    if way is None and is_open.any():
        is_number = ~np.isnan(np.fmax(first, second))[codes]
        if 2 * is_number.sum() < (~is_missing[codes]).sum():
            is_open[:] = False  # It is a column of text.
        if is_open[codes].any():
            row = int(is_open[codes].argmax())
            way = _told(table, at, kind) or _evident(table, kind, texts, texts[codes[row]])
            if way is None:
                raise table.fault(row, at, _question(table, kind))
    if way is not None:
        table.ways[table.names[at]] = way
    values = _chosen(kind, way, first, second)
    for mark in missing_numbers(table):
        is_missing |= values == mark
    values[is_missing | (np.abs(values) >= 1e30)] = np.nan
    strays = np.flatnonzero((np.isnan(values) & ~is_missing)[codes])
    return Numbers(values[codes], strays, "".join(units.difference(currencies)))


def stray_fault(table: Table, at: int, numbers: Numbers, what: str, advice: str = "") -> InputError:
    cause = f"is not a {what}, as the column's others are: mend it, or name it with --missing"
    return table.fault(int(numbers.strays[0]), at, cause + advice)


def _folded(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        text = _NOISE.sub("", unicodedata.normalize("NFKC", text))
    return " ".join(text.casefold().split())


def _numbers(
    texts: list[str], is_typed: bool, kind: str
) -> tuple[np.ndarray, np.ndarray, set[str]]:
    if kind == "dates":
        return _readings(texts, _date)
    if _PLAIN.fullmatch(joined := "\n".join(texts)):  # Most columns need no more than `float`.
        has_point = "." in joined
        if is_typed or not has_point or _CLEAR_POINT.search(joined):
            with suppress(ValueError):
                values = np.array([float(text or "nan") for text in texts])
                return values, np.full_like(values, np.nan) if has_point else values, set()
    return _readings(texts, _number)


def _readings(
    texts: list[str], read: Callable[[str], _Reading]
) -> tuple[np.ndarray, np.ndarray, set[str]]:
    """The values by each way, and the units. Beside a currency, a unit must follow every number."""
    found = list(map(read, texts))
    units = {each[2] for each in found if each is not _NEITHER}
    if len(units) > 1:
        units = set(filter(_CURRENCY.fullmatch, units))
        found = [each if not each[2] or each[2] in units else _NEITHER for each in found]
    first, second = (np.array([each[side] for each in found], float) for side in (0, 1))
    return first, second, units - {""}


def _number(text: str) -> _Reading:
    """By a decimal point, and by a decimal comma."""
    text, unit = _folded(text), ""
    if currency := _CURRENCY.search(text):
        text, unit = text[: currency.start()] + text[currency.end() :], currency[0]
    if not (parts := _NUMBER.fullmatch(text.translate(_SPACING))):
        return _NEITHER
    opened, sign, digits, suffix, minus, closed = parts.groups()
    if digits[-1] in ",." and minus:  # The Swiss 12.- has no sign.
        minus = ""
    if len(opened) != len(closed) or len(opened + sign + minus) > 1 or (unit and suffix):
        return _NEITHER
    divisor = (-1 if opened or minus or sign == "-" else 1) * (100 if suffix == "%" else 1)
    point, comma = _by_point(digits) / divisor, _by_point(digits.translate(_SWAP)) / divisor
    is_neither = math.isnan(point) and math.isnan(comma)
    return _NEITHER if is_neither else (point, comma, unit or suffix.removesuffix("%"))


def _by_point(digits: str) -> float:
    try:
        return float(digits.replace(",", "") if _GROUPED.fullmatch(digits) else digits)
    except ValueError:
        return math.nan


def _date(text: str) -> _Reading:
    """By the day first, and by the month first. A time without a zone is taken as UTC."""
    if not (parts := _DATE.fullmatch(_COMPACT_DATE.sub(r"\1-\2-\3", _folded(text)))):
        return _NEITHER
    a, mark, b, c, hour, minute, seconds, half, zone, zone_minutes = parts.groups("")
    hours = int(hour or 0) % 12 + 12 * (half == "pm") if half else int(hour or 0)
    minutes = int(minute or 0) - int(zone or 0) * 60 - int(zone[:1] + (zone_minutes or "0"))
    time = (hours * 3600 + minutes * 60 + float(seconds or 0)) / 86400

    def days(year: str, month: str, day: str) -> float:
        try:
            century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
            start = date(century + int(year), _MONTH.get(month) or int(month), int(day))
        except ValueError:
            return math.nan
        return start.toordinal() - _EPOCH.toordinal() + time

    if len(a) == 4 and a.isdigit():
        first = second = days(a, b, c or "1") if c or (mark == "-" and len(b) == 2) else math.nan
    elif len(c) not in (2, 4) or (len(c) == 2 and mark == "." and len(a + b) < 4):
        return _NEITHER  # Such as the version 1.2.10.
    elif a.isalpha() or b.isalpha() or mark[0] == ".":
        first = second = days(c, a, b) if a.isalpha() else days(c, b, a)
    else:
        first, second = days(c, b, a), days(c, a, b)
    return _NEITHER if math.isnan(first) and math.isnan(second) else (first, second, "")


def _shown(kind: str, first: np.ndarray, second: np.ndarray) -> str | None:
    """The way by which alone some cells can be read, unless others need the other way."""
    lacks = np.isnan(first), np.isnan(second)
    needs = bool((lacks[1] > lacks[0]).any()), bool((lacks[0] > lacks[1]).any())
    return WAYS[kind][needs[1]] if needs[0] != needs[1] else None


def _chosen(kind: str, way: str | None, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if way is None:
        return np.where(np.abs(first - second) > 0, np.nan, np.fmax(first, second))
    first, second = (first, second) if way == WAYS[kind][0] else (second, first)
    return np.where(np.isnan(first), second, first)


def _shown_by_columns(table: Table, kind: str) -> dict[str, str]:
    if kind not in table.shown:
        table.shown[kind] = {}
        for at, name in enumerate(table.names):
            texts = list(filter(None, table.columns[at].texts()[:1000]))
            first, second, _ = _numbers(texts, at in table.source.typed, kind)
            is_numeric = 2 * np.isnan(np.fmax(first, second)).sum() <= len(texts)
            if is_numeric and (way := _shown(kind, first, second)):
                table.shown[kind][name] = way
    return table.shown[kind]


def _told(table: Table, at: int, kind: str) -> str | None:
    """The way that a flag gives, or that held in training if this file is written as that one."""
    source, before = table.source, table.source.before
    if given := getattr(source.dialect, kind):
        return given
    ways = {table.position(name): way for name, way in before.ways.items() if way in WAYS[kind]}
    way = ways.get(at) or getattr(before.dialect, kind)
    if way is None or before.separator not in (None, source.separator):
        return None
    shown = _shown_by_columns(table, kind).items()
    return way if all(ways.get(table.position(name), now) == now for name, now in shown) else None


def _evident(table: Table, kind: str, texts: list[str], unclear: str) -> str | None:
    """The way that the rest of the file leaves beyond doubt."""
    shown = set(_shown_by_columns(table, kind).values())
    if kind == "dates" or "," in unclear:
        return shown.pop() if len(shown) == 1 else None
    if shown:  # Coordinates keep their point in files that have decimal commas.
        return None if "comma" in shown else "point"
    # A program writes 1.25 beside 950, or 1.250 beside 950.000.
    may_group = any(text.isdigit() for text in texts) and any(
        re.search(r"\.\d\d0(?!\d)", text) for text in texts
    )
    has_commas = any("," in text for text in texts)
    return None if may_group or has_commas or table.source.separator == ";" else "point"


def _question(table: Table, kind: str) -> str:
    first, second = (f"--{kind} {table.source.role}={way}" for way in WAYS[kind])
    doubt = "may have a decimal mark or a thousands separator"
    if kind == "dates":
        doubt = "may begin with the day or with the month"
    return f"{doubt}: add {first} or {second}"
