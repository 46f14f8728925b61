"""`python -m bench.gpu.break_even --out DIR`: from what size the kernels beat PyG on a new graph.

The kernels are forced, so these are the figures from which the size gate's costs are set.
"""

import argparse
from collections.abc import Sequence
from itertools import pairwise
from math import log
from pathlib import Path

import torch

import nasc_kernels as nk
from nasc_kernels.bench.cases import swapped, zoo
from nasc_kernels.bench.cases.case import FUSED, PYG, Shape
from nasc_kernels.bench.cases.sources import find_graph
from nasc_kernels.bench.harness.contest import BenchmarkError
from nasc_kernels.bench.harness.report import Row, Table, milliseconds, quotient, save, times
from nasc_kernels.runtime.environment import describe

LAYERS = (*zoo.TWINS, "GINConv", "TransformerConv", zoo.OWN_LAYER)
NODES = tuple(32 * 4**step for step in range(7))  # With 8 edges each, so up to a million edges.
WIDTHS = (128, 32)

_BUDGET = 0.1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.break_even", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--device", type=torch.device, default="cuda")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    graphs = [find_graph(f"{nodes}x8", Path()) for nodes in NODES]
    series: list[Row] = []
    for width, layer in [(width, layer) for width in WIDTHS for layer in LAYERS]:
        shape = Shape(args.device, channels=width)
        with nk.use_backend("triton" if args.device.type == "cuda" else "cpu"):
            rows = [swapped.measure(layer, graph, shape, _BUDGET, weighs=False) for graph in graphs]
        if idle := [row for row in rows if not row["kernel_calls"]]:
            raise BenchmarkError(f"{layer} did not run on a kernel: {idle[0]['reason']}")
        series.append({"layer": layer, "channels": width, "rows": rows})
        # Saved as it grows, since the stage may be stopped.
        save({"environment": describe(), "series": series}, args.out / "break-even.json")
    print(table(series).text())
    return 0


def crossing(points: Sequence[tuple[int, float]]) -> str:
    """The size from which the speed-up stays at 1 or more, between the measured sizes."""
    if points[-1][1] < 1:
        return f"over {points[-1][0]:,}"
    for (size, ratio), (larger, better) in reversed(list(pairwise(points))):
        if ratio < 1:
            return f"{size * (larger / size) ** (log(ratio) / log(ratio / better)):,.0f}"
    return f"under {points[0][0]:,}"


def table(series: list[Row]) -> Table:
    lines = []
    for each in series:
        pairs = {
            row["graph"]["edges"] * row["channels"]: [row["contenders"][k] for k in (PYG, FUSED)]
            for row in each["rows"]
        }
        points = [(size, ratio) for size, pair in pairs.items() if (ratio := quotient(*pair))]
        ends = [pairs[size] for size in (min(pairs), max(pairs))]
        figures = [text for pair in ends for text in (*map(milliseconds, pair), times(*pair))]
        lines.append([each["layer"], str(each["channels"]), crossing(points), *figures])
    header = ["layer", "channels", "breaks even at"]
    header += [f"{end}: {k}" for end in ("least", "most") for k in ("PyG ms", "fused", "speed-up")]
    edges = [row["graph"]["edges"] for row in series[0]["rows"]]
    note = f"Sizes are edges × channels. The graphs have from {edges[0]:,} to {edges[-1]:,} edges."
    return Table("Forward plus backward on a new graph, on the kernels", header, lines, 1, [note])


if __name__ == "__main__":
    raise SystemExit(main())
