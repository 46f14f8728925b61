"""The tables of `nasc-bench edges`."""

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
    speed = Table("Speed over stock, forward plus backward", ["case", "edges", "stock ms"], [])
    memory = Table("Memory kept by forward, and at the peak", ["case", "stock MiB"], [])
    speed.header += names
    memory.header += [f"{name}, share" for name in names]
    for row in rows:
        case, records = row["case"], row["contenders"]
        stock, others = records[STOCK], [records[name] for name in names]
        speeds = [_speed(stock, record) for record in others]
        speed.rows.append([case, f"{row['edges']:,}", milliseconds(stock), *speeds])
        sizes = " / ".join(megabytes(stock, key) for key in _SIZES if key in stock)
        memory.rows.append([case, sizes, *(_shares(record, stock) for record in others)])
        fused = records[FUSED]
        if "failure" not in fused and not fused["fused_calls"] and not fused["rewrites"]:
            speed.notes.append(" ".join([f"{case} ran as written.", *fused["fallbacks"]]))
    return [speed, memory]


def _speed(stock: Row, record: Row) -> str:
    if "failure" in record:
        return record["failure"]
    figure = times(stock, record) or f"{milliseconds(record)} ms"
    return figure if record["agrees"] else f"{figure} (inexact)"


def _shares(record: Row, stock: Row) -> str:
    shares = [quotient(record, stock, key) for key in _SIZES]
    return " / ".join(f"{share:.2f}" for share in shares if share is not None)
