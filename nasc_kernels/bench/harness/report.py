"""Result files, and tables as text or Markdown. Every table is made from a result file alone."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tabulate import tabulate

from nasc_kernels.runtime.files import atomically

FORMAT = 1
TORCHS_PRODUCT = "with_torchs_product"  # In a row: the fused record with our product switched off.
PRODUCT_NOTE = (
    "The last column is the factor that this library's own matrix product gives. Divide by it "
    "for the gain of fusion alone, as on Intel and Arm processors."
)

Row = dict[str, Any]


@dataclass
class Table:
    """A table whose first `labels` columns hold words and whose others hold figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    notes: list[str] = field(default_factory=list)

    def text(self) -> str:
        return "\n".join([self.title, "", self._drawn("simple"), *self.notes])

    def markdown(self) -> str:
        return "\n\n".join([f"**{self.title}**", self._drawn("pipe"), *self.notes])

    def with_product_share(self, rows: list[Row]) -> "Table":
        """Add how much of each row's speed-up is our matrix product, if that was measured."""
        if any(TORCHS_PRODUCT in row for row in rows):
            self.header.append("of which our product")
            for line, row in zip(self.rows, rows, strict=True):
                line.append(times(row.get(TORCHS_PRODUCT), row["contenders"]["fused"]))
            self.notes.append(PRODUCT_NOTE)
        return self

    def _drawn(self, style: str) -> str:
        sides = ["left"] * self.labels + ["right"] * (len(self.header) - self.labels)
        return tabulate(self.rows, self.header, style, colalign=sides, disable_numparse=True)


def save(result: Row, path: Path) -> None:
    """Write a result file whole or not at all."""
    with atomically(path) as draft:
        draft.write_text(json.dumps(result, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def load(path: Path) -> Row:
    result = json.loads(path.read_text(encoding="utf-8"))
    found = result.get("format") if isinstance(result, dict) else None
    if found != FORMAT:
        raise ValueError(f"{path} has the result format {found}; this version reads {FORMAT}")
    return result


def conditions(result: Row) -> str:
    """The hardware, dtype and versions of a run, in one line."""
    machine, versions = result["environment"], result["environment"]["versions"]
    threads = "1 thread" if machine["threads"] == 1 else f"{machine['threads']} threads"
    kernels = re.match(r"ready \((\w+)", machine["backends"]["cpu"])
    cpu = f"{machine['cpu']} ({kernels[1]})" if kernels else machine["cpu"]
    hardware = result["gpu"] or f"{cpu}, {threads}"
    pages = "" if result["huge_pages"] or result["gpu"] else ", no huge pages"
    return (
        f"{hardware}{pages}, {result['dtype']}, "
        f"torch {versions['torch']}, PyG {versions['torch_geometric']}"
    )


def graph_name(graph: Row) -> str:
    return f"{graph['name']} (generated)" if graph["generated"] else graph["name"]


def graph_size(graph: Row) -> str:
    return f"{graph_name(graph)}, {graph['nodes']:,} nodes and {graph['edges']:,} directed edges"


def number(value: float | None) -> str:
    """A figure to three digits, or more where it is above 999."""
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def milliseconds(record: Row | None, key: str = "seconds") -> str:
    """A time of a contender's record, or why there is none."""
    record = record or {}
    return number(1e3 * record[key]) if key in record else record.get("failure", "")


def megabytes(record: Row | None, key: str = "peak_bytes") -> str:
    return number(record[key] / 2**20) if record and key in record else ""


def quotient(above: Row | None, below: Row | None, key: str = "seconds") -> float | None:
    """One record's figure over another's, if both have it."""
    return above[key] / below[key] if above and below and key in above and below.get(key) else None


def times(above: Row | None, below: Row | None, key: str = "seconds") -> str:
    ratio = quotient(above, below, key)
    return "" if ratio is None else f"{ratio:.{1 if ratio >= 9.995 else 2}f}×"


def percent(above: Row | None, below: Row | None, key: str = "seconds") -> str:
    ratio = quotient(above, below, key)
    return "" if ratio is None else f"{ratio - 1:+.1%}"
