"""The table of `nasc-bench steps`."""

from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.harness.report import Row, Table, graph_name, milliseconds, times


def tables(rows: list[Row]) -> list[Table]:
    lines = []
    for row in rows:
        pair = row["contenders"][PYG], row["contenders"][FUSED]
        names = row["way"], graph_name(row["graph"]), row["model"]
        lines.append([*names, f"{row['graph']['edges']:,}", *map(milliseconds, pair), times(*pair)])
    header = ["way", "graph", "model", "edges", "PyG ms", "fused ms", "speed-up"]
    return [Table("Forward plus backward of three layers", header, lines, 3)]
