"""Rewrite the generated parts of README.md and the docs from bench/results/*/*.json.

A part lies between `<!-- results: NAME -->` and `<!-- end of results -->`. NAME is a result file's
stem, for all its tables; `headline`, for the speed-ups in layers.json; or `products`, for
those speed-ups with this package's matrix product and with torch's.
"""

import os
import re
from pathlib import Path

from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.cases.cases import RESIDUAL
from nasc_kernels.bench.commands import results
from nasc_kernels.bench.commands.layer_tables import best_unfused
from nasc_kernels.bench.harness import report
from nasc_kernels.bench.harness.report import TORCHS_PRODUCT, Row, Table

PAGES = ("README.md", "docs/results.md", "docs/swapping.md")

_PART = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end of results -->)", re.DOTALL)
_OPS = ("spmm",)  # The README shows layers only.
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
    stem = "layers" if name in ("headline", "products") else name
    blocks = []
    for path in sorted(folder.glob(f"*/{stem}.json")):
        result = report.load(path)
        command = result["command_line"].replace(" --root DIR", "").replace(" DIR", " plots")
        source, rows = f"`{command}` on {report.conditions(result)}.", result["rows"]
        if name == "sweep":
            for picture, text in _PICTURES.items():
                link = Path(os.path.relpath(path.with_name(picture), page.parent)).as_posix()
                blocks.append(f"![{text}]({link})")
            blocks.append(source)
        elif name == "headline":
            table = _speed_ups(f"On {report.conditions(result)}", rows, False, _OPS)
            blocks.append(_with_product_range(table, rows).markdown())
        elif name == "products":
            title = "Speed-up over the fastest unfused contender (and over PyG), with {} product"
            blocks += [source, _speed_ups(title.format("our"), rows, False).markdown()]
            blocks.append(_speed_ups(title.format("torch's"), rows, True).markdown())
        else:
            blocks += [source, *(table.markdown() for table in results.tables(result))]
    return blocks


def _speed_ups(title: str, rows: list[Row], by_torch: bool, omitted: tuple[str, ...] = ()) -> Table:
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        if row["layer"] not in (RESIDUAL, *omitted):
            fused, stock = row["contenders"][FUSED], row["contenders"].get(PYG)
            fused = row.get(TORCHS_PRODUCT, fused) if by_torch else fused
            cell = report.times(best_unfused(row)[1], fused)
            cell += f" ({over_pyg})" if (over_pyg := report.times(stock, fused)) else ""
            cells.setdefault(row["layer"], {})[report.graph_name(row["graph"])] = cell
    graphs = list(dict.fromkeys(report.graph_name(row["graph"]) for row in rows))
    lines = [[layer, *(row.get(name, "") for name in graphs)] for layer, row in cells.items()]
    return Table(title, ["layer", *graphs], lines)


def _with_product_range(table: Table, rows: list[Row]) -> Table:
    """Add what our matrix product gives each layer, from the least to the most over the graphs."""
    if any(TORCHS_PRODUCT in row for row in rows):
        table.header.append("of which our product")
        table.notes.append(report.PRODUCT_NOTE)
        for line in table.rows:
            own = [row for row in rows if row["layer"] == line[0]]
            pairs = [(row.get(TORCHS_PRODUCT), row["contenders"][FUSED]) for row in own]
            gains = list(filter(None, (report.quotient(*pair) for pair in pairs)))
            line.append(f"{min(gains):.2f} to {max(gains):.2f}×" if gains else "")
    return table


if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    for page in (root / name for name in PAGES if (root / name).exists()):
        page.write_text(regenerated(page, root / "bench" / "results"), encoding="utf-8")
