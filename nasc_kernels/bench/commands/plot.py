"""Pictures of a `layers` result: speed-up and memory against graph size and degree."""

from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.commands.layer_tables import best_unfused
from nasc_kernels.bench.harness.contest import BenchmarkError
from nasc_kernels.bench.harness.report import TORCHS_PRODUCT, Row, conditions, quotient

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555", "#000000")
_GREY, _LEFT = "#555555", 0.075
_PICTURES = {
    "speed.png": ("seconds", "Speed-up, forward plus backward", "times faster", "fastest"),
    "memory.png": ("peak_bytes", "Peak memory saved in training", "times less memory", "leanest"),
}


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise BenchmarkError("--plot needs matplotlib: pip install matplotlib")


def draw(result: Row, folder: Path) -> list[Path]:
    """Write speed.png and memory.png."""
    rows = result["rows"]
    generated = "Generated power-law graphs. " * all(row["graph"]["generated"] for row in rows)
    caption = f"{generated}{rows[0]['channels']} channels. {conditions(result)}."
    pairs = [(row.get(TORCHS_PRODUCT), row["contenders"][FUSED]) for row in rows]
    gains = [gain for pair in pairs if (gain := quotient(*pair))]
    product = f" Up to {max(gains):.1f}× is our own matrix product." if gains else ""
    for name, (key, title, unit, best) in _PICTURES.items():
        figure = _figure(rows, key, unit, best)
        figure.text(_LEFT, 0.93, title, fontsize=15, fontweight="bold")
        figure.text(_LEFT, 0.025, caption + product * (key == "seconds"), fontsize=8, color=_GREY)
        figure.savefig(folder / name, dpi=130)
    return [folder / name for name in _PICTURES]


def _degree(row: Row) -> int:
    return round(row["graph"]["edges"] / row["graph"]["nodes"])


def _nodes(row: Row) -> int:
    return row["graph"]["nodes"]


def _figure(rows: list[Row], key: str, unit: str, best: str) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(10, 4.6))
    figure.subplots_adjust(_LEFT, 0.18, 0.985, 0.81, wspace=0.06)
    left, right = figure.subplots(1, 2, sharey=True)
    colours = dict(zip(dict.fromkeys(row["layer"] for row in rows), _COLOURS, strict=False))
    _panel(left, rows, key, colours, _nodes, _degree, "nodes", "at mean degree {}")
    _panel(right, rows, key, colours, _degree, _nodes, "mean degree", "at {:,} nodes")
    left.set_ylabel(unit)
    handles = [Line2D([], [], color=colour, lw=4, label=name) for name, colour in colours.items()]
    handles += [
        Line2D([], [], color=_GREY, marker="o", label=f"over the {best} unfused contender"),
        Line2D([], [], color=_GREY, ls=":", label="over stock PyG"),
    ]
    place: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (_LEFT - 0.012, 0.865)}
    figure.legend(handles=handles, ncols=max(4, len(handles) // 2), frameon=False, **place)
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

    def points(layer: str, rival: Callable[[Row], Row | None]) -> list[tuple[int, float]]:
        own = (row for row in rows if row["layer"] == layer)
        ratios = ((varied(r), quotient(rival(r), r["contenders"][FUSED], key)) for r in own)
        return [(x, y) for x, y in ratios if y is not None]

    over_best = {layer: points(layer, lambda row: best_unfused(row, key)[1]) for layer in colours}
    every = [point for line in over_best.values() for point in line]
    for layer, colour in colours.items():
        over_pyg = points(layer, lambda row: row["contenders"].get(PYG))
        axes.plot(*zip(*over_pyg, strict=True), color=colour, ls=":")
        axes.plot(*zip(*over_best[layer], strict=True), color=colour, marker="o", lw=2.4)
        for x, y in over_best[layer] if len(colours) <= 2 else ():  # More labels would collide.
            on_top = y == max(other for at, other in every if at == x)
            axes.annotate(
                f"{y:.{int(y < 9.95)}f}×",
                (x, y),
                xytext=(0, 8 if on_top else -16),
                textcoords="offset points",
                ha="center",
                color=colour,
                fontweight="bold",
                bbox={"boxstyle": "round,pad=0.1", "fc": "white", "ec": "none", "alpha": 0.85},
            )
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
