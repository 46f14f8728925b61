"""The tables of `nasc-bench layers`."""

from itertools import groupby

from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.cases.cases import BASELINE_OF
from nasc_kernels.bench.harness.report import (
    Row,
    Table,
    graph_name,
    graph_size,
    megabytes,
    milliseconds,
    number,
    percent,
    times,
)
from nasc_kernels.bench.harness.timing import OUT_OF_MEMORY


def tables(rows: list[Row]) -> list[Table]:
    """Every contender on each graph, then the summary and NASC's overhead."""
    details = [_detail(list(same)) for _, same in groupby(rows, lambda row: row["graph"])]
    return [table for table in (*details, summary(rows), overhead(rows)) if table.rows]


def best_unfused(row: Row, key: str = "seconds") -> tuple[str, Row | None]:
    """The name and record of the unfused contender with the lowest figure."""
    ran = [item for item in row["contenders"].items() if item[0] != FUSED and key in item[1]]
    return min(ran, key=lambda item: item[1][key]) if ran else ("none ran", None)


def summary(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        fused, (name, fastest) = row["contenders"][FUSED], best_unfused(row)
        lines.append(
            [
                graph_name(row["graph"]),
                row["layer"],
                name,
                milliseconds(fastest),
                milliseconds(fused),
                times(fastest, fused),
                times(row["contenders"].get(PYG), fused),
                times(best_unfused(row, "peak_bytes")[1], fused, "peak_bytes"),
                times(fused, row.get("floor")),
            ]
        )
    header = ["graph", "layer", "fastest unfused", "its ms", "fused ms", "speed-up", "over PyG"]
    note = "Memory saving is the lowest unfused peak over the fused peak."
    title = "Forward plus backward, against the fastest unfused contender"
    header += ["memory saving", "time / floor"]
    return Table(title, header, lines, 3, [note]).with_product_share(rows)


def overhead(rows: list[Row]) -> Table:
    by_name = {(row["graph"]["name"], row["layer"]): row for row in rows}
    lines = []
    for (graph, layer), row in by_name.items():
        if baseline := by_name.get((graph, BASELINE_OF.get(layer))):
            nasc, residual = (
                {"fused": each["contenders"][FUSED], "unfused": best_unfused(each)[1]}
                for each in (row, baseline)
            )
            for ours, theirs in (("unfused", "unfused"), ("fused", "fused"), ("fused", "unfused")):
                pair = nasc[ours], residual[theirs]
                if all(pair):
                    figures = percent(*pair), percent(*pair, "peak_bytes")
                    lines.append([graph_name(row["graph"]), f"{layer}, {ours}", theirs, *figures])
    header = ["graph", "NASC", "residual", "time", "peak memory"]
    return Table("NASC's overhead over the residual layer", header, lines, 3)


def _detail(rows: list[Row]) -> Table:
    lines = []
    absent: dict[str, list[str]] = {}
    for row in rows:
        fused = row["contenders"][FUSED]
        for name, record in row["contenders"].items():
            if record.get("failure", OUT_OF_MEMORY) != OUT_OF_MEMORY:
                absent.setdefault(f"{name} ({record['failure']})", []).append(row["layer"])
                continue
            mark = {True: "", False: " (inexact)", None: " (not compared)"}[record.get("agrees")]
            lines.append(
                [
                    row["layer"],
                    name + ("" if "failure" in record else mark),
                    milliseconds(record),
                    times(record, fused),
                    times(record, row.get("floor")),
                    "" if "failure" in record else milliseconds(record, "first_seconds"),
                    megabytes(record),
                    number(record.get("saved_tensors")),
                ]
            )
    header = [
        "layer",
        "contender",
        "ms",
        "/ fused",
        "/ floor",
        "first call ms",
        "peak MiB",
        "saved",
    ]
    notes = [f"Saved for backward is in tensors of nodes × {rows[0]['channels']} channels."]
    notes += [f"Not run: {why}, for {', '.join(layers)}." for why, layers in absent.items()]
    return Table(graph_size(rows[0]["graph"]), header, lines, 2, notes)
