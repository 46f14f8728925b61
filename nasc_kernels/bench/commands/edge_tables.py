"""The table of `nasc-bench edges`."""

from nasc_kernels.bench.cases.case import FUSED
from nasc_kernels.bench.commands.edges import RIVALS, STOCK
from nasc_kernels.bench.harness.report import (
    Row,
    Table,
    megabytes,
    milliseconds,
    quotient,
    times,
)

_SIZES = ("kept_bytes", "peak_bytes")


def tables(rows: list[Row]) -> list[Table]:
    names = [name for name in (FUSED, *RIVALS) if name in rows[0]["contenders"]]
    lines, notes = [], ["Memory is what forward leaves allocated, and then the step's peak."]
    for row in rows:
        case, records = row["case"], row["contenders"]
        stock, fused = records[STOCK], records[FUSED]
        sizes = " / ".join(megabytes(stock, key) for key in _SIZES if key in stock)
        lines.append([case, f"{row['edges']:,}", milliseconds(stock), sizes])
        for name in names:
            lines[-1] += [_speed(stock, records[name]), _shares(records[name], stock)]
        if "failure" not in fused and not fused["fused_calls"] and not fused["rewrites"]:
            notes.append(" ".join([f"{case} ran as written.", *fused["fallbacks"]]))
    header = ["case", "edges", "stock ms", "stock MiB"]
    header += [word for name in names for word in (name, "memory")]
    title = "Forward plus backward: speed over stock's, and memory as a share of stock's"
    return [Table(title, header, lines, 1, notes)]


def _speed(stock: Row, record: Row) -> str:
    if "failure" in record:
        return record["failure"]
    figure = times(stock, record) or f"{milliseconds(record)} ms"
    return figure if record["agrees"] else f"{figure} (inexact)"


def _shares(record: Row, stock: Row) -> str:
    shares = [quotient(record, stock, key) for key in _SIZES]
    return " / ".join(f"{share:.2f}" for share in shares if share is not None)
