"""The tables of `nasc-bench scaling`, one for each part."""

from collections.abc import Callable
from itertools import groupby

from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.harness.report import (
    Row,
    Table,
    graph_name,
    graph_size,
    megabytes,
    milliseconds,
    number,
    times,
)


def tables(rows: list[Row]) -> list[Table]:
    return [_TABLES[part](list(same)) for part, same in groupby(rows, lambda row: row["part"])]


def _shapes(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        fused, heads, channels = row["contenders"][FUSED], row["heads"], row["channels"]
        elements = row["graph"]["edges"] * channels
        lines.append(
            [
                row["layer"],
                graph_name(row["graph"]),
                f"{heads} × {channels // heads}" if heads else str(channels),
                row["dtype"],
                milliseconds(fused),
                number(1e9 * fused["seconds"] / elements) if "seconds" in fused else "",
                times(fused, row["floor"]),
            ]
        )
    header = ["layer", "graph", "width", "dtype", "ms", "ns an edge and channel", "time / floor"]
    notes = list(dict.fromkeys(f"{graph_size(row['graph'])}." for row in rows))
    return Table("Widths, heads, precision and a hub", header, lines, 4, notes)


def _threads(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        pair = row["threads"]["1"], row["threads"]["2"]
        lines.append([row["layer"], *map(milliseconds, pair), times(*pair)])
    header = ["layer", "one thread, ms", "two threads, ms", "speed-up"]
    return Table(f"Threads, on {graph_name(rows[0]['graph'])}", header, lines)


def _edges(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        small, large = row["contenders"][FUSED], row["larger"]["contenders"][FUSED]
        figures = milliseconds(small), milliseconds(large), times(large, small)
        lines.append([row["layer"], *figures])
    header = ["layer", "ms", "ten times larger, ms", "growth"]
    title = f"Ten times the nodes and edges of {graph_name(rows[0]['graph'])}"
    return Table(title, header, lines)


def _first_seen(rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        pair = row["contenders"][PYG], row["contenders"][FUSED]
        figures = f"{row['graph']['edges']:,}", *map(milliseconds, pair), times(*pair)
        lines.append([graph_name(row["graph"]), row["layer"], *figures])
    header = ["graph", "layer", "edges", "PyG ms", "fused ms", "speed-up"]
    title = "A new graph on every call, preparation included"
    return Table(title, header, lines, 2).with_product_share(rows)


def _capacity(rows: list[Row]) -> Table:
    peaks = {"peak_resident_bytes": "peak resident GiB"}
    if any("peak_device_bytes" in row["contenders"][FUSED] for row in rows):
        peaks["peak_device_bytes"] = "peak GPU GiB"
    lines = []
    for row in rows:
        fused = row["contenders"][FUSED]
        sizes = [number(fused[key] / 2**30) if key in fused else "" for key in peaks]
        lines.append(
            [row["layer"], milliseconds(fused, "first_seconds"), milliseconds(fused), *sizes]
        )
    note = "The peak is the whole process's: graph, inputs and gradients included."
    header = ["layer", "first call ms", "second call ms", *peaks.values()]
    return Table(
        f"Forward plus backward on {graph_size(rows[0]['graph'])}", header, lines, 1, [note]
    )


def _mesh(rows: list[Row]) -> Table:
    stock, lines = rows[0], []
    for row in rows:
        sizes = f"{row['nodes']:,}", f"{row['edges']:,}", megabytes(row)
        lines.append([row["contender"], *sizes, times(row, stock, "edges")])
    title = (
        f"The largest mesh on which {stock['depth']} layers of width {stock['channels']} "
        f"train within {megabytes(stock, 'limit_bytes')} MiB"
    )
    return Table(title, ["contender", "nodes", "edges", "peak MiB", "size over stock's"], lines)


_TABLES: dict[str, Callable[[list[Row]], Table]] = {
    "shapes": _shapes,
    "threads": _threads,
    "edges": _edges,
    "first-seen": _first_seen,
    "capacity": _capacity,
    "mesh": _mesh,
}
