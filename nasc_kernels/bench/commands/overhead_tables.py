"""The tables of `nasc-bench overhead`."""

import statistics

from nasc_kernels.bench.cases.case import FUSED
from nasc_kernels.bench.harness.report import (
    Row,
    Table,
    graph_size,
    megabytes,
    milliseconds,
    number,
    percent,
)

BASELINE, UNFUSED = "residual", "unfused"

_NOT_ONLY_FUSION = (
    "On a CPU this gain includes a quicker dropout than torch's, and on AMD's processors this "
    "library's own matrix product."
)

# Sancak, Balın and Çatalyürek's Table 4, in percent: time, peak memory and power.
_PAPER = {
    (4096, "fixed"): (3.34, 2.34, 3.24),
    (4096, "q = 1"): (6.99, 17.51, 11.47),
    (4096, "q = 256"): (7.90, 24.52, 18.43),
    (1024, "fixed"): (-0.46, 1.72, 0.03),
    (1024, "q = 1"): (3.57, 7.45, 0.20),
    (1024, "q = 256"): (7.13, 13.64, 2.18),
}


def tables(rows: list[Row]) -> list[Table]:
    return [
        _steps(rows),
        _overheads(rows, UNFUSED, UNFUSED),
        _overheads(rows, FUSED, FUSED),
        _overheads(rows, FUSED, UNFUSED),
    ]


def _has_power(rows: list[Row]) -> bool:
    return any("watts" in each[FUSED] for row in rows for each in row["variants"].values())


def _steps(rows: list[Row]) -> Table:
    lines, notes, power = [], [], _has_power(rows)
    for row in rows:
        for name, records in row["variants"].items():
            pair = records[UNFUSED], records[FUSED]
            watts = [number(record.get("watts")) for record in pair] * power
            figures = [*map(milliseconds, pair), *map(megabytes, pair), *watts]
            lines.append([str(row["batch_size"]), name, *figures])
        sources, _, edges = row["blocks"][0]
        notes.append(
            f"Batch {row['batch_size']}: {len(row['sampling_rounds'])} rounds; sampling takes "
            f"{number(1e3 * statistics.median(row['sampling_rounds']))} ms; "
            f"the first block has {sources:,} sources and {edges:,} edges."
        )
        baseline = row["variants"][BASELINE][FUSED].get("seconds")
        if baseline and (floor := row.get("gate_floor_seconds")):
            notes[-1] += (
                f" The products of the gate with q = 256 take at least {number(1e3 * floor)} ms, "
                f"which is {floor / baseline:+.0%} on the fused residual model."
            )
    resident = number(rows[-1]["peak_resident_bytes"] / 2**30)
    notes.append(f"The process, with the graph and every model, peaked at {resident} GiB resident.")
    units = ["ms", "peak MiB", "W"][: 2 + power]
    header = ["batch", "model", *(f"{kind} {unit}" for unit in units for kind in (UNFUSED, FUSED))]
    return Table(f"A training step on {graph_size(rows[0]['graph'])}", header, lines, 2, notes)


def _overheads(rows: list[Row], kind: str, baseline_kind: str) -> Table:
    lines, power = [], _has_power(rows)
    for row in rows:
        baseline, sampling = row["variants"][BASELINE][baseline_kind], row["sampling_rounds"]
        for name, records in row["variants"].items():
            if name == BASELINE:
                continue
            record, paper = records[kind], _PAPER.get((row["batch_size"], name), ())
            lines.append(
                [
                    str(row["batch_size"]),
                    name,
                    _paired(record, baseline, [0.0] * len(sampling)),
                    _paired(record, baseline, sampling),
                    percent(record, baseline, "peak_bytes"),
                    *[percent(record, baseline, "watts")] * power,
                    ", ".join(f"{figure:+.1f}%" for figure in paper),
                ]
            )
    header = ["batch", "α", "step (range)", "with sampling (range)", "peak memory"]
    header += [*["power"] * power, "paper: time, memory, power"]
    title = f"NASC {kind}, over the {baseline_kind} residual model"
    return Table(title, header, lines, 2, [_NOT_ONLY_FUSION] * (kind != baseline_kind))


def _paired(record: Row, baseline: Row, sampling: list[float]) -> str:
    """The median and range of the overhead between steps on the same batch."""
    if failure := record.get("failure") or baseline.get("failure"):
        return failure
    rounds = zip(record["rounds"], baseline["rounds"], sampling, strict=True)
    overheads = [(ours + shared) / (theirs + shared) - 1 for ours, theirs, shared in rounds]
    return f"{statistics.median(overheads):+.1%} ({min(overheads):+.1%} to {max(overheads):+.1%})"
