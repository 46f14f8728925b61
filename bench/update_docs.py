"""Rewrite the generated parts of README.md and the docs from bench/results/*/*.json.

A part lies between `<!-- results: NAME -->` and `<!-- end of results -->`. NAME is one of:

    a result file's stem   those of its tables that the docs show, or for `sweep` both pictures
    headline               the speed-ups in layers.json, with a row for each layer
    showcase               speed and memory of a few textbook layers and published models
    plot                   the sweep's picture of speed
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.cases.cases import RESIDUAL
from nasc_kernels.bench.commands import results
from nasc_kernels.bench.commands.edges import STOCK
from nasc_kernels.bench.commands.layer_tables import best_unfused
from nasc_kernels.bench.harness import report
from nasc_kernels.bench.harness.report import TORCHS_PRODUCT, Row, Table

ROOT = Path(__file__).resolve().parents[1]
PAGES = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))

_PART = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end of results -->)", re.DOTALL)
_SOURCES = {"headline": "layers", "plot": "sweep"}
_SHOWN = {"models": slice(1), "small": slice(-1)}  # Of a command's tables; by default all.
_PICTURES = {
    "speed.png": "Speed-up against graph size and degree",
    "memory.png": "Memory saved against graph size and degree",
}
# By result file, then by the row's layer and graph, or by its case.
_SHOWCASE = {
    "layers": {"GATv2Conv tolokers": "GATv2Conv", "GCNConv tolokers": "GCNConv"},
    "edge-kernels": {
        "attention-11": "attention with edge features",
        "nnconv-25": "NNConv",
        "rgcn": "RGCNConv",
        "schnet": "SchNet, trained on forces",
    },
    "edges": {"mesh": "mesh network", "mesh-recompute": "mesh network, `recompute=True`"},
}


def regenerated(page: Path, results_folder: Path) -> str:
    """The page's text with every generated part made afresh."""

    def part(match: re.Match[str]) -> str:
        machines = sorted(results_folder.iterdir())
        blocks = [block for machine in machines for block in _blocks(match[2], page, machine)]
        return (
            match[1] + "\n" + "\n\n".join(blocks or ["No result is recorded."]) + "\n\n" + match[3]
        )

    return _PART.sub(part, page.read_text(encoding="utf-8"))


def _blocks(name: str, page: Path, machine: Path) -> list[str]:
    if name == "showcase":
        return [table.markdown() for table in _showcase(machine)]
    if not (path := machine / f"{_SOURCES.get(name, name)}.json").exists():
        return []
    result = report.load(path)
    command = result["command_line"].replace(" --root DIR", "").replace(" DIR", " plots")
    source = f"`{command}` on {report.conditions(result)}."
    if path.stem == "sweep":
        folder = Path(os.path.relpath(machine, page.parent)).as_posix()
        pictures = [f"![{text}]({folder}/{picture})" for picture, text in _PICTURES.items()]
        return [*pictures[: 1 if name == "plot" else None], source]
    if name == "headline":
        return [_headline(result).markdown()]
    if result["command"] == "layers":
        return [source, _layers(result["rows"]).markdown()]
    shown = results.tables(result)[_SHOWN.get(name, slice(None))]
    return [source, *(table.markdown() for table in shown)]


def _gains(row: Row, fused: Row, key: str = "seconds") -> str:
    """The ratio to the best unfused contender, and in brackets that to PyG."""
    over_best = report.times(best_unfused(row, key)[1], fused, key)
    over_pyg = report.times(row["contenders"].get(PYG), fused, key)
    return f"{over_best} ({over_pyg})" if over_pyg else over_best


def _by_torch(row: Row) -> Row:
    """The fused record with torch's matrix product."""
    return row.get(TORCHS_PRODUCT, row["contenders"][FUSED])


def _layers(rows: list[Row]) -> Table:
    lines, notes = [], dict[str, None]()
    for row in rows:
        fused = row["contenders"][FUSED]
        names = report.graph_name(row["graph"]), row["layer"], best_unfused(row)[0]
        times = report.milliseconds(fused), report.milliseconds(fused, "first_seconds")
        gains = _gains(row, fused), _gains(row, _by_torch(row)), _gains(row, fused, "peak_bytes")
        lines.append([*names, *times, *gains])
        for name, record in row["contenders"].items():
            if "failure" in record:
                notes[f"{name} did not run {row['layer']}: {record['failure']}."] = None
    header = ["graph", "layer", "fastest rival", "fused ms", "first call ms", "speed-up"]
    header += ["with torch's product", "memory saving"]
    title = "Forward plus backward, against the best rival (and against PyG)"
    return Table(title, header, lines, 3, [" ".join(notes)] if notes else [])


def _headline(result: Row) -> Table:
    rows = [row for row in result["rows"] if row["layer"] not in (RESIDUAL, "spmm")]
    graphs = list(dict.fromkeys(report.graph_name(row["graph"]) for row in rows))
    table = Table(f"On {report.conditions(result)}", ["layer", *graphs], [])
    if has_product := any(TORCHS_PRODUCT in row for row in rows):
        table.header.append("of which our product")
        table.notes.append(report.PRODUCT_NOTE)
    for layer in dict.fromkeys(row["layer"] for row in rows):
        own = [row for row in rows if row["layer"] == layer]
        cells = {report.graph_name(r["graph"]): _gains(r, r["contenders"][FUSED]) for r in own}
        pairs = [(row.get(TORCHS_PRODUCT), row["contenders"][FUSED]) for row in own]
        gains = [gain for pair in pairs if (gain := report.quotient(*pair))]
        product = f"{min(gains):.2f} to {max(gains):.2f}×" if gains else ""
        table.rows.append([layer, *(cells.get(g, "") for g in graphs), *[product] * has_product])
    return table


def _showcase(machine: Path) -> Iterator[Table]:
    """One table for each set of conditions, which after a whole refresh is one."""
    lines: dict[str, list[list[str]]] = {}
    for stem, labels in _SHOWCASE.items():
        if not (path := machine / f"{stem}.json").exists():
            continue
        result = report.load(path)
        for row in result["rows"]:
            if label := labels.get(row.get("case") or f"{row['layer']} {row['graph']['name']}"):
                lines.setdefault(report.conditions(result), []).append(_showcase_line(label, row))
    header = ["model", "edges", "speed over stock", "over the fastest rival"]
    header.append("peak memory, share of stock's")
    for conditions, found in lines.items():
        yield Table(f"A training step on {conditions}, with torch's matrix product", header, found)


def _showcase_line(label: str, row: Row) -> list[str]:
    records, fused = row["contenders"], _by_torch(row)
    stock = records.get(STOCK, records.get(PYG))
    share = report.quotient(records[FUSED], stock, "peak_bytes")
    speeds = report.times(stock, fused), report.times(best_unfused(row)[1], fused)
    return [label, f"{row.get('graph', row)['edges']:,}", *speeds, f"{share:.2f}" if share else ""]


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page, ROOT / "bench" / "results"), encoding="utf-8")
