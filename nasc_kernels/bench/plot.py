"""Pictures of a `layers` result: speed-up and memory against graph size and degree."""

from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nasc_kernels.bench.cases import FUSED, PYG
from nasc_kernels.bench.contest import BenchmarkError
from nasc_kernels.bench.layer_tables import best_unfused
from nasc_kernels.bench.report import Row, conditions, quotient

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555", "#000000")


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise BenchmarkError("--plot needs matplotlib: pip install matplotlib")


def draw(result: Row, folder: Path) -> list[Path]:
    """Write speed.png and memory.png."""
    rows, paths = result["rows"], [folder / "speed.png", folder / "memory.png"]
    pictures = (
        (
            "seconds",
            "Speed-up of the fused layer, forward plus backward",
            "times faster",
            "fastest",
        ),
        ("peak_bytes", "Peak memory saved, forward plus backward", "times less memory", "leanest"),
    )
    for path, (key, title, unit, best) in zip(paths, pictures, strict=True):
        figure = _figure(rows, key, unit, best)
        figure.suptitle(title, x=0.07, ha="left", fontsize=14, fontweight="bold")
        generated = "Generated power-law graphs. " * all(row["graph"]["generated"] for row in rows)
        caption = f"{generated}{rows[0]['channels']} channels. {conditions(result)}."
        figure.supxlabel(caption, x=0.07, ha="left", fontsize=9, color="#555555")
        figure.savefig(path, dpi=130)
    return paths


def _degree(row: Row) -> int:
    return round(row["graph"]["edges"] / row["graph"]["nodes"])


def _nodes(row: Row) -> int:
    return row["graph"]["nodes"]


def _figure(rows: list[Row], key: str, unit: str, best: str) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    colours = dict(zip(dict.fromkeys(row["layer"] for row in rows), _COLOURS, strict=False))
    _panel(left, rows, key, colours, _nodes, _degree, "nodes", "at mean degree {}")
    _panel(right, rows, key, colours, _degree, _nodes, "mean degree", "at {:,} nodes")
    left.set_ylabel(unit)
    handles = [Line2D([], [], color=colour, lw=4, label=name) for name, colour in colours.items()]
    handles += [
        Line2D([], [], color="#555555", marker="o", label=f"over the {best} unfused contender"),
        Line2D([], [], color="#555555", ls=":", label="over PyG"),
    ]
    right.legend(handles=handles, loc="upper left", bbox_to_anchor=(1.02, 1), frameon=False)
    return figure


def _panel(
    axes: Any,
    rows: list[Row],
    key: str,
    colours: dict[str, str],
    varied: Callable[[Row], int],
    fixed: Callable[[Row], int],
    label: str,
    condition: str,
) -> None:
    """Plot against one property, over the graphs that share the other, or else over all."""
    common, count = Counter(map(fixed, rows)).most_common(1)[0]
    if count > len(colours):
        rows = [row for row in rows if fixed(row) == common]
        label = f"{label}, {condition.format(common)}"
    rows = sorted(rows, key=varied)
    for layer, colour in colours.items():
        own = [row for row in rows if row["layer"] == layer]
        over_best = [(row, best_unfused(row, key)[1]) for row in own]
        over_pyg = [(row, row["contenders"].get(PYG)) for row in own]
        for pairs, style in ((over_pyg, {"ls": ":"}), (over_best, {"marker": "o", "lw": 2.2})):
            ratios = [
                (varied(r), quotient(other, r["contenders"][FUSED], key)) for r, other in pairs
            ]
            points = [(x, y) for x, y in ratios if y is not None]
            axes.plot([x for x, _ in points], [y for _, y in points], color=colour, **style)
            for x, y in points if pairs is over_best else ():
                place = {"xytext": (0, -14), "textcoords": "offset points", "ha": "center"}
                axes.annotate(f"{y:.1f}×", (x, y), color=colour, fontweight="bold", **place)
    axes.axhline(1, color="#999999", lw=1)
    axes.set(xscale="log", yscale="log", xlabel=label)
    axes.margins(x=0.1, y=0.1)
    ticks = sorted(set(map(varied, rows)))
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.minorticks_off()
    axes.grid(axis="y", color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
