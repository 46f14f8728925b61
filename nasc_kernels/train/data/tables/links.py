"""The nodes' ids, and the links between them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Sequence
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np

from nasc_kernels.train.data.tables.sources import Row, Source
from nasc_kernels.train.data.tables.table import Table, full_rows, loosely
from nasc_kernels.train.data.tables.values import (
    keys_of,
    meaning,
    meanings,
    read_numbers,
    stray_fault,
)
from nasc_kernels.train.errors import InputError

UNKNOWN_LINKS = ("stop", "drop", "add")

_END_NAMES = (
    *(("source", "target"), ("from", "to"), ("start", "end"), ("1", "2")),
    *((source, target) for source in ("src", "source") for target in ("dst", "dest", "tgt")),
    *(("source", "destination"), ("origin", "destination"), ("sender", "receiver")),
)
_NODE_ID = re.compile(r"(node[ _]?)?id|node|.*:id(\(.*\))?", re.I)
_LINK_ID = re.compile(r"(link|edge|relationship|transaction|row)(id|no|number)?|index")


class Ends(NamedTuple):
    """The names of the links' columns. None means the default, or for `weight` no column."""

    source: str | None = None
    target: str | None = None
    weight: str | None = None


class Ids:
    """Finds a node by the very text of its id, or else by a meaning that no other id has."""

    def __init__(self, nodes: Table, at: int) -> None:
        self.nodes, self.at, texts = nodes, at, nodes.columns[at].each().tolist()
        self._exact = dict(zip(texts[::-1], range(len(texts) - 1, -1, -1), strict=True))
        if "" in self._exact:
            raise nodes.fault(self._exact[""], at, "is no id: give every row one, or check --id")
        if len(self._exact) < len(texts):
            node = next(node for node, text in enumerate(texts) if self._exact[text] != node)
            row = nodes.rows[self._exact[texts[node]]]
            cause = f"is also the id in row {row}: give each node one row, or check --id"
            raise nodes.fault(node, at, cause)
        keys, self._meant = np.array(meanings(nodes, at), object), dict[str, int]()
        twins = []
        for node, key in enumerate(keys[nodes.columns[at].codes].tolist()):
            if (first := self._meant.setdefault(key, node)) != node:
                self._meant[key] = -1
                twins.append((node, first))
        for node, first in twins[:1]:
            cause = f"is another node than {texts[first]!r}: if they are one, give it one row"
            nodes.warn(node, at, cause)
        if re.fullmatch(r"(grand )?(totals?|sum):?", texts[-1].lower()):
            nodes.warn(len(texts) - 1, at, "is taken for a node: if it holds totals, remove it")

    def __contains__(self, text: str) -> bool:
        return text in self._exact or meaning(text) in self._meant

    def of(self, links: Table, at: int, adds: bool) -> np.ndarray:
        """Each row's node, or -1. With `adds`, a new id becomes a node with empty cells."""
        texts, codes, new = links.columns[at].texts(), links.columns[at].codes, list[str]()
        found = np.fromiter(map(self._exact.get, texts, repeat(-1)), np.int32, len(texts))
        if unknown := np.flatnonzero(found < 0).tolist():
            keys, size = keys_of(links, at), len(self.nodes)
            for index in filter(keys.__getitem__, unknown):  # NULL names no node.
                if adds and keys[index] not in self._meant:
                    self._meant[keys[index]] = size + len(new)
                    new.append(texts[index])
                found[index] = self._meant.get(keys[index], -1)
            self.nodes.extend(self.at, new) if new else None
        return found[codes]


def id_column(nodes: Table, name: str | None, links: Source, label: int | None) -> int:
    """A column called id, or as one of the links' is, if the links use it. Or else the first."""
    if not len(nodes):
        raise InputError(f"{nodes.path} has no rows below its header")
    if name is not None:
        return nodes.find(name, "--id")
    named = [at for at, name in enumerate(nodes.names) if _NODE_ID.fullmatch(name)]
    header = links.top[full_rows(links)[0]]
    shared = [at for at in map(nodes.position, header) if at not in (None, *nodes.unnamed)]
    rows = list(filter(any, links.top))
    for at in (*named, *shared, 0):
        if at is not None and at != label and at not in nodes.unnamed:
            texts = set(nodes.columns[at].texts())
            used = sum(sum(cell in texts for cell in row if cell) > 1 for row in rows)
            if 2 * used >= len(rows) and 2 * len(texts) > len(nodes):
                return at
    if not named and 0 in nodes.unnamed and len(nodes.names) > 1:
        raise InputError(
            f"the first column of {nodes.path} has no name, so it may only count the rows: "
            f"add --id {nodes.names[0]!r} if it holds the ids, or name the column that does"
        )
    return [*named, 0][0]


def links_table(source: Source, names: Sequence[str | None], ids: Ids) -> Table:
    """Find the header, if there is one: by its names, or else as the row above the first link."""
    top, full = source.top, full_rows(source)
    hits = [sum(cell in ids for cell in row if cell) for row in top]
    first = next((at for at in range(len(top)) if hits[at] > 1), None)
    keys = {loosely(name) for name in (*names, "weight") if name}
    for at in (at for at in full if first is None or at <= first):
        words = [cell for cell in top[at] if cell not in ids or cell.isalpha()]
        is_given = all(name in top[at] for name in names[:2])
        if source.has_schema or is_given or _named_ends(words) or keys & set(map(loosely, words)):
            return Table(source, at)
    if first is None:
        first = full[0] + any(not re.fullmatch(r"[\d.]*", cell) for cell in top[full[0]])
    while first - 1 in full and (hits[first - 1] or all(map(str.isdigit, top[first - 1][:2]))):
        first -= 1
    row = top[first] if first < len(top) else []
    counted = row[1:] if row[:1] == [""] else row
    if counted[1:] and counted == [str(at) for at in range(len(counted))]:  # As pandas names them.
        if not row[0] or "0" not in ids or "1" not in ids:
            return Table(source, first)
        if not any(names[:2]):
            warnings.warn(
                f"{source.path}: its first row, {','.join(row)}, is taken for a link. If it is a "
                "header, add --source 0 --target 1, and if not, --source column1",
                stacklevel=2,
            )
    above = [at for at in full if at < first and len(top[at]) >= len(row) - row.count("")]
    return Table(source, above[-1]) if above else Table(source, first - 1, is_named=False)


def name_ends(links: Table, given: Ends, ignored: Collection[int] | None, ids: Ids) -> Ends:
    """Settle the columns. With `ignored`, one called weight is taken unless it is among those."""
    if len(links.names) < 2:
        raise InputError(
            f"{links.path} has one column, {links.names[0][:60]!r}, and needs one for each end of "
            "a link: check its quotes, or add --separator links=X"
        )
    source, target, weight = (
        None if name is None else links.find(name, flag)
        for name, flag in zip(given, ("--source", "--target", "--link-weight"), strict=True)
    )
    if weight is None and ignored is not None and links.position("weight") not in ignored:
        weight = links.position("weight")
    free = [at for at in range(len(links.names)) if at not in (source, target, weight)]
    free.sort(
        key=lambda at: at in links.unnamed or _LINK_ID.fullmatch(_bare(links, at)) is not None
    )
    named = [at for at in _named_ends(links.names) if at in free]
    if source is None and target is None and not named[1:] and free[2:]:
        _check_first(links, free, ids)
    free = [*named, *(at for at in free if at not in named)]
    ends = [free.pop(0) if at is None and free else at for at in (source, target)]
    if None in ends or len({*ends, weight}) < 3:
        raise InputError(f"{links.path} needs a column each for source, target and any weight")
    return Ends(*(None if at is None else links.names[at] for at in (*ends, weight)))


def read_ends(links: Table, ends: Ends, ids: Ids, unknown: str) -> np.ndarray:
    """The int32 `[2, links]` ends in the file's order. Links that are dropped leave the table."""
    places = [links.find(name or "", "the ends") for name in ends[:2]]
    found = np.stack([ids.of(links, at, unknown == "add") for at in places])
    is_known = found.min(0) >= 0
    if not is_known.all() and (unknown != "drop" or not is_known.any()):
        row, count = int(is_known.argmin()), int((~is_known).sum())
        others = f" (nor are ids in {count - 1:,} more rows)" * (count > 1)
        advice = {
            "stop": "add --unknown-links drop to leave such links out, or --unknown-links add to "
            "make their nodes; or check",
            "add": "it means no value, so mend it, or give --unknown-links drop; or check",
            "drop": "no link is left, so check",
        }[unknown]
        cause = f"is not an id in {ids.nodes.path}{others}: {advice} --id, --source and --target"
        raise links.fault(row, places[int(found[0, row] >= 0)], cause)
    if not len(links):
        warnings.warn(f"{links.path} has no links, so each node stands alone", stacklevel=2)
    if is_known.all():
        return found
    links.keep(is_known)
    return np.ascontiguousarray(found[:, is_known])


def read_weights(links: Table, at: int) -> np.ndarray:
    """With NaN for none."""
    numbers = read_numbers(links, at)
    if numbers.strays.size:
        raise stray_fault(links, at, numbers, "number")
    if (negative := np.flatnonzero(numbers.values < 0)).size:
        cause = "is negative, and a weight must be at least 0: mend it, or --ignore the column"
        raise links.fault(int(negative[0]), at, cause)
    return numbers.values


def _bare(table: Table, at: int) -> str:
    return loosely(table.names[at])


def _named_ends(header: Row) -> list[int]:
    """The positions of a pair of names such as from_id and to_id, or :START_ID and :END_ID."""
    keys = [re.sub(r"\(.*\)|node|id", "", loosely(name)) if name[1:] else "" for name in header]
    pairs = (pair for pair in _END_NAMES if set(pair) <= set(keys))
    return [keys.index(name) for name in next(pairs, ())]


def _check_first(links: Table, free: list[int], ids: Ids) -> None:
    """Pass over a first column that numbers the links, or ask where it may also hold nodes."""
    first, second, third = (links.columns[at].texts()[:100] for at in free[:3])
    are_ids = [2 * sum(text in ids for text in texts) > len(texts) for texts in (first, third)]
    numbers = [int(text) for text in first if text.isdecimal() and len(text) < 20]
    counts = len(set(links.columns[free[0]].codes[:100].tolist())) == len(numbers) == len(first)
    counts &= min(len(links), 100) == len(numbers) > 2
    counts &= all(after - before == 1 for before, after in pairwise(numbers))
    is_kind = 5 * len(first) < min(len(second), len(third))  # Such as a month, before two ends.
    is_kind &= all(text in ids for text in third) and len(first) <= 12
    is_called_id = _bare(links, free[0]) == "id"
    if is_called_id and not are_ids[0]:
        free.append(free.pop(0))
    elif (is_called_id or counts or is_kind) and are_ids[1]:
        a, b, c = (repr(links.names[at]) for at in free[:3])
        raise InputError(
            f"{links.place(free[0])} may or may not hold nodes: "
            f"add --source {a} --target {b}, or --source {b} --target {c}"
        )
