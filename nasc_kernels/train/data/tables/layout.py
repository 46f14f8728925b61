"""What a checkpoint keeps of the tables, and the lines that tell the user of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from nasc_kernels.train.data.tables.features import Column
from nasc_kernels.train.data.tables.links import Ends
from nasc_kernels.train.data.tables.sources import Dialect, Habits

_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Layout:
    """All that is needed to encode other tables as the training tables were encoded."""

    id: str
    label: str
    split: str | None
    ends: Ends
    mean_weight: float
    columns: list[Column]
    link_columns: list[Column]
    structure: str  # "degrees"; format version 2 had "none", or degrees with "positions".
    scales: list[tuple[float, float]]  # The mean and spread of each feature from the links.
    neighbor_labels: bool
    unknown_links: str
    habits: dict[str, Habits]  # Of "nodes" and "links".

    def as_dict(self) -> dict[str, Any]:
        columns = {key: list(map(list, getattr(self, key))) for key in ("columns", "link_columns")}
        return asdict(self) | columns | {"ends": list(self.ends)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Layout:
        return replace(
            cls(**stored),
            ends=Ends(*stored["ends"]),
            columns=[Column(*each) for each in stored["columns"]],
            link_columns=[Column(*each) for each in stored["link_columns"]],
            habits={
                role: Habits(**each | {"dialect": Dialect(**each["dialect"])})
                for role, each in stored["habits"].items()
            },
        )

    def notes(self, unused: dict[str, dict[str, str]], links_note: str) -> Iterator[str]:
        """`unused` has, for each table, the columns that were left out and why."""
        yield f"id: {self.id}; label: {self.label}; split: {self.split or 'random and stratified'}"
        yield from self._columns("nodes", "", self.columns, unused["nodes"])
        weights = "no weights" if self.ends.weight is None else f"weighted by {self.ends.weight}"
        yield f"links: {self.ends.source} to {self.ends.target}, {weights}{links_note}"
        yield from self._columns("links", " in the links", self.link_columns, unused["links"])
        yield (
            "from the graph: degrees" + ", and the neighbours' known labels" * self.neighbor_labels
        )

    def _columns(
        self, role: str, where: str, columns: Sequence[Column], unused: dict[str, str]
    ) -> Iterator[str]:
        def described(column: Column) -> str:
            way = self.habits[role].ways.get(column.name, "point").replace("comma", "decimal comma")
            facts = [way] * (way != "point") + ["with gaps"] * column.has_gaps
            facts = [str(column.width)] if column.categories else facts
            return column.name + f" ({', '.join(facts)})" * bool(facts)

        titles = {"number": "numbers", "date": "dates", "category": "categories"}
        lists = {t: [described(c) for c in columns if c.kind == kind] for kind, t in titles.items()}
        lists["not used"] = [f"{name} ({why})" for name, why in unused.items()]
        for title, names in lists.items():
            more = f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
            yield from [f"{title}{where}: {', '.join(names[:_NAMES_SHOWN])}{more}"] * bool(names)
