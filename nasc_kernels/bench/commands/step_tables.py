"""The table of `nasc-bench steps`."""

from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.harness.report import Row, Table, graph_name, milliseconds, times


def tables(rows: list[Row]) -> list[Table]:
    lines, notes = [], dict[str, None]()
    for row in rows:
        pair = row["contenders"][PYG], row["contenders"][FUSED]
        names = row["way"], graph_name(row["graph"]), row["model"]
        lines.append([*names, f"{row['graph']['edges']:,}", *map(milliseconds, pair), times(*pair)])
        if "reason" in pair[1]:
            lines[-1][-1] += " †"
            notes[f"† A call took PyG's path: {pair[1]['reason']}."] = None
    header = ["way", "graph", "model", "edges", "PyG ms", "fused ms", "speed-up"]
    table = Table("Forward plus backward of three layers", header, lines, 3, list(notes))
    return [table.with_product_share(rows)]
