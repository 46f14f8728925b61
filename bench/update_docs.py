"""Rewrite the generated parts of README.md and the docs from bench/results/*/*.json.

A part lies between `<!-- results: NAME -->` and `<!-- end of results -->`. NAME is a result file's
stem, for all its tables; `headline`, for the speed-ups in layers.json; or `plot`.
"""

import os
import re
from pathlib import Path

from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.cases.cases import RESIDUAL
from nasc_kernels.bench.commands import results
from nasc_kernels.bench.commands.layer_tables import best_unfused, tables
from nasc_kernels.bench.harness import report
from nasc_kernels.bench.harness.report import Row, Table

PAGES = ("README.md", "docs/benchmarks.md", "docs/swapping.md")

_PART = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end of results -->)", re.DOTALL)
_DETAILED = ("GATv2Conv", "NASCConv")  # The README shows every contender of these on tolokers.
_PICTURES = {
    "speed.png": "Speed-up against graph size and degree",
    "memory.png": "Memory saved against graph size and degree",
}


def regenerated(page: Path, results_folder: Path) -> str:
    """The page's text with every generated part made afresh."""

    def part(match: re.Match[str]) -> str:
        blocks = _blocks(match[2], page, results_folder) or ["No result is recorded."]
        return match[1] + "\n" + "\n\n".join(blocks) + "\n\n" + match[3]

    return _PART.sub(part, page.read_text(encoding="utf-8"))


def _blocks(name: str, page: Path, folder: Path) -> list[str]:
    stem = {"headline": "layers", "plot": "sweep"}.get(name, name)
    blocks = []
    for path in sorted(folder.glob(f"*/{stem}.json")):
        result = report.load(path)
        source = f"`{result['command_line']}` on {report.conditions(result)}."
        if stem == "sweep":
            for picture, text in list(_PICTURES.items())[: 1 if name == "plot" else None]:
                link = Path(os.path.relpath(path.with_name(picture), page.parent)).as_posix()
                blocks.append(f"![{text}]({link})")
            blocks += [source] * (name == "sweep")
        else:
            shown = _headline(result["rows"]) if name == "headline" else results.tables(result)
            blocks += [source, *(table.markdown() for table in shown)]
    return blocks


def _headline(rows: list[Row]) -> list[Table]:
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        if row["layer"] != RESIDUAL:
            fused, stock = row["contenders"][FUSED], row["contenders"].get(PYG)
            cell = report.times(best_unfused(row)[1], fused)
            cell += f" ({over_pyg})" if (over_pyg := report.times(stock, fused)) else ""
            cells.setdefault(row["layer"], {})[report.graph_name(row["graph"])] = cell
    graphs = list(dict.fromkeys(report.graph_name(row["graph"]) for row in rows))
    lines = [[layer, *(row.get(name, "") for name in graphs)] for layer, row in cells.items()]
    title = "Forward plus backward: speed-up over the fastest unfused contender (and over PyG)"
    shown = [r for r in rows if r["graph"]["name"] == "tolokers" and r["layer"] in _DETAILED]
    return [Table(title, ["layer", *graphs], lines), *tables(shown)[:1]]


if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    for page in (root / name for name in PAGES if (root / name).exists()):
        page.write_text(regenerated(page, root / "bench" / "results"), encoding="utf-8")
