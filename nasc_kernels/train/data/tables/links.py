"""The nodes' ids, and the links between them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nasc_kernels.train.data.tables.numbers import Numbers, decimal_mark, number_sql, stray_fault
from nasc_kernels.train.data.tables.reading import Table
from nasc_kernels.train.errors import InputError


class Ends(NamedTuple):
    """The names of the links' columns. None means the default, or for `weight` no column."""

    source: str | None = None
    target: str | None = None
    weight: str | None = None


def index_ids(nodes: Table, name: str | None) -> int:
    """Check the ids of a kept table, make the table `ids(id, node)`, and give their column."""
    if name is None and 0 in nodes.unnamed and len(nodes.names) > 1:
        raise InputError(
            f"the first column of {nodes.path} has no name, so it may only count the rows: "
            f"add --id {nodes.names[0]} if it holds the ids, or name the column that does"
        )
    at = 0 if name is None else nodes.find(name, "--id")
    nodes.rows(f"CREATE TABLE ids AS SELECT c{at} AS id, rowid::INTEGER AS node FROM {nodes.view}")
    if not nodes.rows("FROM ids LIMIT 1"):
        raise InputError(f"{nodes.path} has no rows below its header")
    for first, second in nodes.rows(
        """SELECT min(node), min(node, 2)[2] FROM ids GROUP BY id
        HAVING id IS NULL OR count(*) > 1 ORDER BY id IS NOT NULL, 1 LIMIT 1"""
    ):
        row = nodes.row_at(first)
        if nodes.rows("SELECT id FROM ids WHERE node = $node", node=first) == [(None,)]:
            raise nodes.fault(row, at, "is no id: give every row one, or check --id")
        cause = f"is also the id in row {row}: give each node one row, or check --id"
        raise nodes.fault(nodes.row_at(second), at, cause)
    for node, last in nodes.rows("SELECT node, id FROM ids ORDER BY node DESC LIMIT 1"):
        if re.fullmatch(r"(grand )?(totals?|sum):?", last.lower()):
            cause = "is taken for a node: if this row holds totals, remove it"
            warnings.warn(str(nodes.fault(nodes.row_at(node), at, cause)), stacklevel=2)
    return at


def name_ends(links: Table, given: Ends, ignored: Collection[str] | None) -> Ends:
    """Settle the columns. With `ignored`, one called weight is taken unless it is among those."""
    if len(links.names) < 2:
        raise InputError(
            f"{links.path} has one column, {links.names[0]!r}, and needs one for each end of a "
            "link: check its quotes, or give --separator"
        )
    is_named = any(name is not None and links.position(name) is not None for name in given[:2])
    first_row = [name for at, name in enumerate(links.names[:2]) if at not in links.unnamed]
    if not is_named and links.rows("FROM ids WHERE list_contains($ids, id) LIMIT 1", ids=first_row):
        links.drop_header()
    source, target, weight = (
        None if name is None else links.find(name, flag)
        for name, flag in zip(given, ("--source", "--target", "--link-weight"), strict=True)
    )
    if weight is None and ignored is not None and "weight" not in ignored:
        weight = links.position("weight")
    free = [at for at in range(len(links.names)) if at not in (source, target, weight)]
    free.sort(key=links.unnamed.__contains__)  # A column without a name counts the rows.
    ends = [free.pop(0) if at is None and free else at for at in (source, target)]
    if None in ends or len({*ends, weight}) < 3:
        raise InputError(f"{links.path} needs a column each for source, target and any weight")
    return Ends(*(None if at is None else links.names[at] for at in (*ends, weight)))


def read_links(links: Table, ends: Ends, nodes: Table, mark: str | None) -> tuple[Tensor, Tensor]:
    """The int32 `[2, links]` ends in the file's order, and the weights, if any, with NaN for none.

    `mark` is the decimal mark where the weights leave it open.
    """
    source, target, weight = (None if name is None else links.position(name) for name in ends)
    amounts, parameters = "", {}
    if weight is not None:
        amounts = number_sql(f"c{weight}", decimal_mark(links, [weight], mark))
        parameters = {"marks": links.dialect.marks}
    rows, *found = links.arrays(
        f"""SELECT row, coalesce(s.node, -1) AS source, coalesce(t.node, -1) AS target, {amounts}
        FROM {links.view}
        LEFT JOIN ids s ON c{source} = s.id LEFT JOIN ids t ON c{target} = t.id""",
        **parameters,
    )
    if (np.diff(rows) < 0).any():  # A join need not keep the order.
        order = rows.argsort(kind="stable")
        rows, found = rows[order], [array[order] for array in found]
    if (strangers := np.flatnonzero((found[0] < 0) | (found[1] < 0))).size:
        at = source if found[0][strangers[0]] < 0 else target
        assert at is not None
        others = f" (nor are ids in {strangers.size - 1:,} more rows)" * (strangers.size > 1)
        cause = f"is not an id in {nodes.path}{others}: add the node, or check --id and the ends"
        raise links.fault(int(rows[strangers[0]]), at, cause)
    edge_index = torch.from_numpy(np.stack(found[:2]))
    if weight is None:
        return edge_index, torch.empty(0)
    numbers = Numbers.of(*found[2:])
    if numbers.strays.size:
        raise stray_fault(links, int(rows[numbers.strays[0]]), weight)
    if (negative := np.flatnonzero(numbers.values < 0)).size:
        cause = "is negative, and a weight must be at least 0: mend it, or --ignore the column"
        raise links.fault(int(rows[negative[0]]), weight, cause)
    return edge_index, torch.from_numpy(numbers.values)
