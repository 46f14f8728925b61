"""The two tables as one graph, for training, and in the same way again for prediction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.inputs import oriented
from nasc_kernels.train.data.splits import PARTS, random_parts
from nasc_kernels.train.data.tables import features, labels
from nasc_kernels.train.data.tables.features import Column
from nasc_kernels.train.data.tables.links import Ends, index_ids, name_ends, read_links
from nasc_kernels.train.data.tables.numbers import decimal_mark
from nasc_kernels.train.data.tables.reading import Database, Dialect, Table, database
from nasc_kernels.train.data.tables.structure import structural_features
from nasc_kernels.train.errors import InputError


@dataclass(frozen=True)
class Tables:
    """The files, and the columns that the user named."""

    nodes: Path
    links: Path
    id: str | None = None
    ends: Ends = field(default_factory=Ends)
    dialect: Dialect = field(default_factory=Dialect)


@dataclass(frozen=True)
class Roles:
    """What the user said of the columns for training."""

    label: str
    split: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()


@dataclass(frozen=True)
class Layout:
    """All that is needed to encode other tables as the training tables were encoded."""

    id: str
    label: str
    ends: Ends
    mean_weight: float
    columns: list[Column]
    is_structural: bool  # Whether `columns` are of the structural features.
    decimal: str
    missing: list[str] | None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ends": list(self.ends), "columns": list(map(list, self.columns))}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Layout:
        columns = [Column(*each) for each in stored["columns"]]
        return replace(cls(**stored), ends=Ends(*stored["ends"]), columns=columns)


def load_for_training(tables: Tables, roles: Roles, settings: Settings) -> Data:
    """A graph with masks. It also has `layout`, `class_names`, and `notes` on what was read."""
    with database() as db:
        nodes, links = _open(db, tables)
        label = nodes.find(roles.label, "--label")
        ignored = {name.strip().casefold() for name in roles.ignore}
        skipped = {
            nodes.find(name, "--ignore") for name in roles.ignore if _is_own(name, nodes, links)
        }
        categorical = {nodes.find(name, "--categorical") for name in roles.categorical}
        split = None if roles.split is None else nodes.find(roles.split, "--split-column")
        nodes.keep()
        id_column = index_ids(nodes, tables.id)
        ends = name_ends(links, tables.ends, ignored)
        if split is None and (at := nodes.position("split")) not in (None, label, *skipped):
            split = at if at is not None and labels.names_parts(nodes, at) else None
        if len({id_column, label, split}) < 3:
            raise InputError(
                f"{nodes.path} needs a column each for the ids, the labels and any split; "
                f"the ids are in {nodes.names[id_column]!r}: check --id"
            )
        taken = {id_column, label, split, *skipped, *nodes.unnamed}
        free = [at for at in range(len(nodes.names)) if at not in taken]
        mark = decimal_mark(nodes, [label, *(at for at in free if at not in categorical)])
        y, classes = labels.read_labels(nodes, label, mark, settings.metric)
        is_labelled = ~y.isnan() if classes is None else y >= 0
        if split is None:
            parts = random_parts(y, is_labelled, settings.seed)
        else:
            parts = labels.read_parts(nodes, split, y, is_labelled, settings.seed)
        train = (parts == 0).numpy()
        columns, unused = features.fit(nodes, free, categorical, mark, train)
        data, mean_weight = _edges(links, ends, nodes, mark if mark == "comma" else None, None)
        if is_structural := not columns:
            raw = _structural(nodes, data, settings)
            columns = [_scaling(values[train]) for values in raw.numpy().T]
            data.x = _scaled(raw, columns)
        else:
            data.x = features.encode(nodes, columns, mark, len(y))
    missing = None if tables.dialect.missing is None else list(tables.dialect.missing)
    names = nodes.names[id_column], nodes.names[label]
    layout = Layout(*names, ends, mean_weight, columns, is_structural, mark, missing)
    unused |= {nodes.names[at]: "ignored" for at in sorted(skipped - {id_column, label, split})}
    unused |= {nodes.names[at]: "no name" for at in sorted(nodes.unnamed - {id_column, label})}
    data.y, data.class_names, data.layout = y, classes, layout
    data.notes = _notes(layout, unused, links.names, None if split is None else nodes.names[split])
    for index, part in enumerate(PARTS):
        data[f"{part}_mask"] = parts == index
    return data


def load_for_prediction(tables: Tables, layout: Layout, settings: Settings) -> Data:
    """A graph with `ids`. Labels are not read."""
    if tables.dialect.missing is None:
        tables = replace(tables, dialect=replace(tables.dialect, missing=layout.missing))
    if tables.ends.weight is not None and layout.ends.weight is None:
        raise InputError("the model was trained without weights: leave out --link-weight")
    with database() as db:
        nodes, links = _open(db, tables)
        nodes.keep()
        index_ids(nodes, tables.id or layout.id)
        given = (new or old for new, old in zip(tables.ends, layout.ends, strict=True))
        ends = name_ends(links, Ends(*given), None)
        data, _ = _edges(links, ends, nodes, layout.decimal, layout.mean_weight)
        (data.ids,) = nodes.arrays("SELECT id FROM ids ORDER BY node")
        if layout.is_structural:
            data.x = _scaled(_structural(nodes, data, settings), layout.columns)
            return data
        numeric = [column.name for column in layout.columns if column.categories is None]
        mark = decimal_mark(nodes, [nodes.find(n, "the model") for n in numeric], layout.decimal)
        data.x = features.encode(nodes, layout.columns, mark, len(data.ids))
    return data


def _open(db: Database, tables: Tables) -> tuple[Table, Table]:
    nodes = Table(db, tables.nodes, "nodes", tables.dialect)
    return nodes, Table(db, tables.links, "links", tables.dialect)


def _is_own(name: str, nodes: Table, links: Table) -> bool:
    return nodes.position(name) is not None or links.position(name) is None


def _edges(
    links: Table, ends: Ends, nodes: Table, mark: str | None, mean: float | None
) -> tuple[Data, float]:
    """The links, and the mean by which their weights are divided. A missing weight becomes 1."""
    edge_index, weight = read_links(links, ends, nodes, mark)
    if ends.weight is None:
        return Data(edge_index=edge_index), 1.0
    known = weight.numpy()[~weight.isnan().numpy()]
    mean = mean or (float(known.mean()) if known.any() else 1.0)
    return Data(edge_index=edge_index, edge_weight=weight.div_(mean).nan_to_num_(1).float()), mean


def _structural(nodes: Table, data: Data, settings: Settings) -> Tensor:
    (hashes,) = nodes.arrays("SELECT md5_number_lower(id) FROM ids ORDER BY node")
    return structural_features(*oriented(data, len(hashes), settings), hashes)


def _scaling(values: np.ndarray) -> Column:
    fitted = features.fit_numbers("", values.astype(np.float64))
    return Column("", mean=float(values[0])) if isinstance(fitted, str) else fitted


def _scaled(raw: Tensor, columns: Sequence[Column]) -> Tensor:
    mean, spread = torch.tensor([(each.mean, max(each.spread, 1e-3)) for each in columns]).T
    return (raw - mean) / spread


def _notes(
    layout: Layout, unused: dict[str, str], links: list[str], split: str | None
) -> list[str]:
    def listed(title: str, names: list[str]) -> list[str]:
        more = f" and {len(names) - 12:,} more" * (len(names) > 12)
        return [f"{title}: {', '.join(names[:12])}{more}"] if names else []

    columns, ends = [] if layout.is_structural else layout.columns, layout.ends
    numbers = [c.name + " (with gaps)" * c.has_gaps for c in columns if c.categories is None]
    kinds = [f"{c.name} ({c.width})" for c in columns if c.categories is not None]
    weights = "no weights" if ends.weight is None else f"weighted by {ends.weight}"
    spare = [name for name in links if name not in ends]
    return [
        f"id: {layout.id}; label: {layout.label}; split: {split or 'random and stratified'}",
        *listed("numbers" + " (decimal commas)" * (layout.decimal == "comma"), numbers),
        *listed("categories", kinds),
        *["features: degrees and positions in the graph"] * layout.is_structural,
        *listed("not used", [f"{name} ({why})" for name, why in unused.items()]),
        f"links: {ends.source} to {ends.target}, {weights}",
        *listed("not used in the links" + " (see --link-weight)" * (ends.weight is None), spare),
    ]
