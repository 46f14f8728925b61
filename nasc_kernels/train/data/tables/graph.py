"""The two tables as one graph, for training, and in the same way again for prediction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from nasc_kernels.train.data.identity import digest
from nasc_kernels.train.data.inputs import oriented
from nasc_kernels.train.data.known import Relation
from nasc_kernels.train.data.options import DataSettings
from nasc_kernels.train.data.splits import PARTS, random_parts
from nasc_kernels.train.data.tables import features, labels, structure
from nasc_kernels.train.data.tables import links as linking
from nasc_kernels.train.data.tables.features import Feature
from nasc_kernels.train.data.tables.layout import Layout
from nasc_kernels.train.data.tables.links import UNKNOWN_LINKS, Ends, Ids
from nasc_kernels.train.data.tables.sources import Dialect, Habits, Source
from nasc_kernels.train.data.tables.table import Table, with_header
from nasc_kernels.train.data.tables.values import missing_numbers
from nasc_kernels.train.errors import InputError

ROLES = ("nodes", "links")

ByFile = str | Mapping[str, str] | None  # One value for both files, or one for some of `ROLES`.


@dataclass(frozen=True)
class Tables:
    """The files, and what the user said of them."""

    nodes: Path
    links: Path
    id: str | None = None
    ends: Ends = field(default_factory=Ends)
    unknown_links: str | None = None
    missing: Sequence[str] | None = None
    written: Mapping[str, ByFile] = field(default_factory=dict)  # The other fields of `Dialect`.

    def dialect(self, role: str) -> Dialect:
        given = {}
        for name, value in self.written.items():
            if isinstance(value, Mapping) and not set(value) <= set(ROLES):
                raise InputError(f"{name} may have the keys 'nodes' and 'links', got {list(value)}")
            given[name] = value.get(role) if isinstance(value, Mapping) else value
        return Dialect(**given, missing=self.missing)


@dataclass(frozen=True)
class Roles:
    """What the user said of the columns for training."""

    label: str
    split: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    neighbor_labels: bool = True


class _Read(NamedTuple):
    nodes: Table
    links: Table
    ids: Ids


def load_for_training(tables: Tables, roles: Roles, settings: DataSettings) -> Data:
    """A graph with masks. It also has `layout`, `class_names`, and `notes` on what was read."""
    nodes, links, ids = read = _read(tables, roles.label, dict.fromkeys(ROLES, Habits()), True)
    label = nodes.find(roles.label, "--label")
    kinds, link_kinds = _declared(nodes, links, roles)
    split = None if roles.split is None else nodes.find(roles.split, "--split-column")
    if split is None and (at := nodes.position("split")) is not None and at != label:
        split = at if kinds[at] != "ignored" and labels.names_parts(nodes, at) else None
    if len({ids.at, label, split}) < 3:
        raise InputError(
            f"{nodes.path} needs a column each for the ids, the labels and any split; "
            f"the ids are in {nodes.names[ids.at]!r}: check --id"
        )
    ignored = [at for at, kind in link_kinds.items() if kind == "ignored"]
    ends, unknown = (
        linking.name_ends(links, tables.ends, ignored, ids),
        tables.unknown_links or "stop",
    )
    sizes = len(links), len(nodes)
    data, mean_weight = _edges(read, ends, unknown, None)
    dropped, added = sizes[0] - len(links), len(nodes) - sizes[1]
    note = f"; {dropped:,} dropped" * (dropped > 0)
    note += f"; {added:,} node{'s' * (added > 1)} added" * (added > 0)

    y, classes = labels.read_labels(nodes, label, settings.metric)
    if split is None:
        parts = random_parts(y, labels.is_labelled(y), settings.seed)
    else:
        parts = labels.read_parts(nodes, split, y, settings.seed)
    train, is_open = (parts == 0).numpy(), ~labels.is_labelled(y).numpy() & (nodes.rows > 0)
    own, unused = _fit(nodes, kinds, [ids.at, label, split], train)
    features.warn_of_leaks(nodes, own, y.numpy(), train, is_open)
    taken = [links.position(name) for name in ends if name is not None]
    linked, unused_links = _fit(links, link_kinds, taken, np.ones(len(links), bool))
    data.layout = Layout(
        id=nodes.names[ids.at],
        label=nodes.names[label],
        split=None if split is None else nodes.names[split],
        ends=ends,
        mean_weight=mean_weight,
        columns=[each.column for each in own],
        link_columns=[each.column for each in linked],
        structure="degrees",
        scales=[],
        neighbor_labels=roles.neighbor_labels,
        unknown_links=unknown,
        habits={"nodes": _habits(nodes), "links": _habits(links)},
    )
    del read, links, ids
    _add_features(data, nodes, own, linked, settings, parts == 0)
    data.notes = list(data.layout.notes({"nodes": unused, "links": unused_links}, note))
    return with_parts(data, y, classes, parts)


def load_for_prediction(
    tables: Tables, layout: Layout, settings: DataSettings, classes: list[str] | None
) -> Data:
    """A graph with `ids`, such labels as the table has, and the rows that its split `holds_out`."""
    if tables.ends.weight is not None and layout.ends.weight is None:
        raise InputError("the model was trained without weights: leave out --link-weight")
    given = Ends(*(new or old for new, old in zip(tables.ends, layout.ends, strict=True)))
    tables = replace(tables, id=tables.id or layout.id, ends=given)
    nodes, links, ids = read = _read(tables, layout.label, layout.habits, False)
    ends = linking.name_ends(links, given, None, ids)
    data, _ = _edges(read, ends, tables.unknown_links or layout.unknown_links, layout.mean_weight)
    data.ids, data.layout = nodes.columns[ids.at].each(), layout
    own, linked = features.read(nodes, layout.columns), features.read(links, layout.link_columns)
    _add_features(data, nodes, own, linked, settings, None)
    if (at := nodes.position(layout.label)) is not None:
        data.y = labels.read_known(nodes, at, classes)
    else:
        data.y = torch.full((len(nodes),), torch.nan if classes is None else -1)
    at = nodes.position(layout.split or "")
    parts = np.zeros(len(nodes)) if at is None else labels.parts_in(nodes, at)
    data.holds_out = torch.from_numpy(parts > 0)
    return data


def with_parts(data: Data, y: Tensor, classes: list[str] | None, parts: Tensor) -> Data:
    data.y, data.class_names = y, classes
    for index, part in enumerate(PARTS):
        data[f"{part}_mask"] = parts == index
    return data


def without_links(data: Data) -> Data | None:
    """The training data with only the nodes' own columns, if they have any."""
    if not (width := sum(column.width for column in data.layout.columns)):
        return None
    x = data.x.index_select(1, torch.arange(width))
    masks = {f"{part}_mask": data[f"{part}_mask"] for part in PARTS}
    return Data(x=x, edge_index=data.edge_index[:, :0].clone(), y=data.y, **masks)


def _read(tables: Tables, label: str, habits: dict[str, Habits], needs_label: bool) -> _Read:
    if tables.unknown_links not in (None, *UNKNOWN_LINKS):
        raise InputError(f"unknown_links must be {' or '.join(UNKNOWN_LINKS)}")

    def opened(role: str) -> closing[Source]:
        return closing(Source(getattr(tables, role), role, tables.dialect(role), habits[role]))

    with opened("nodes") as of_nodes, opened("links") as of_links:
        nodes = with_header(of_nodes, label, tables.id)
        at = nodes.find(label, "--label") if needs_label else None
        ids = Ids(nodes, linking.id_column(nodes, tables.id, of_links, at))
        return _Read(nodes, linking.links_table(of_links, tables.ends, ids), ids)


def _declared(nodes: Table, links: Table, roles: Roles) -> list[dict[int, str | None]]:
    """For each table's columns, what a flag says of them. A name may be of either table."""
    kinds: list[dict[int, str | None]] = [
        dict.fromkeys(range(len(t.names))) for t in (nodes, links)
    ]
    for flag, kind in (("numeric", "number"), ("categorical", "category"), ("ignore", "ignored")):
        for name in getattr(roles, flag):
            if (at := links.position(name)) is not None:
                kinds[1][at] = kind
            if at is None or nodes.position(name) is not None:
                kinds[0][nodes.find(name, f"--{flag}")] = kind
    return kinds


def _fit(
    table: Table, kinds: dict[int, str | None], taken: list[int | None], train: np.ndarray
) -> tuple[list[Feature], dict[str, str]]:
    left = {at: "ignored" for at, kind in kinds.items() if kind == "ignored" and at not in taken}
    left |= {at: "no name" for at in sorted(table.unnamed) if at not in taken}
    free = {at: kind for at, kind in kinds.items() if at not in taken and at not in left}
    fitted, unused = features.fit(table, free, train)
    return fitted, unused | {table.names[at]: why for at, why in left.items()}


def _habits(table: Table) -> Habits:
    source = table.source
    return Habits(source.dialect, source.separator, table.ways, missing_numbers(table))


def _edges(read: _Read, ends: Ends, unknown: str, mean: float | None) -> tuple[Data, float]:
    """The links, and the mean by which their weights are divided. A missing weight becomes 1."""
    edge_index = torch.from_numpy(linking.read_ends(read.links, ends, read.ids, unknown))
    if ends.weight is None:
        return Data(edge_index=edge_index), 1.0
    values = linking.read_weights(read.links, read.links.find(ends.weight, "--link-weight"))
    known = values[~np.isnan(values)]
    mean = mean or (float(known.mean()) if known.any() else 1.0)
    weight = torch.from_numpy(values).div_(mean).nan_to_num_(1).float()
    return Data(edge_index=edge_index, edge_weight=weight), mean


def _add_features(
    data: Data,
    nodes: Table,
    own: list[Feature],
    linked: list[Feature],
    settings: DataSettings,
    train: Tensor | None,
) -> None:
    """Set `x`, and the `relations` for neighbours' labels. `train` fits the layout's scales."""
    layout, size = data.layout, len(nodes)
    data.x = features.encode(own, size, f"the features of {nodes.path}")
    if layout.structure == "none":
        return
    cells = (Data(x=torch.from_numpy(each.values)) for each in linked)
    data.x_origin = torch.tensor(list(digest([Data(x=data.x), *cells], ("x",)).encode()))
    graph, weight = oriented(data, size, settings)
    found, relations = [structure.degrees(graph, weight)], list[Relation]()
    if layout.structure == "positions":
        found.append(structure.positions(graph, weight, data.ids))
    del graph, weight
    if linked:
        is_directed = settings.edges != "undirected"
        more, relations = structure.of_links(data.edge_index, linked, data.x, is_directed)
        found += more
    raw = torch.cat(found, dim=1)
    if train is not None:
        spread, mean = torch.std_mean(raw[train].double(), 0, correction=0)
        scales = zip(mean.tolist(), spread.clamp(min=0.5).tolist(), strict=True)
        data.layout = layout = replace(layout, scales=list(scales))
    mean, spread = torch.tensor(layout.scales).T
    scaled = (raw - mean) / spread
    if data.x.is_sparse:
        data.x = torch.cat([data.x, scaled.to_sparse()], dim=1).coalesce()
    else:
        data.x = torch.cat([data.x, scaled], dim=1)
    data.relations = tuple(relations) if layout.neighbor_labels else None
