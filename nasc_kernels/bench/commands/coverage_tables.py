"""The table of `nasc-bench coverage`."""

from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.harness.report import Row, Table, graph_size, times


def _pair(measured: Row) -> tuple[Row, Row]:
    return measured["contenders"][PYG], measured["contenders"][FUSED]


def tables(rows: list[Row]) -> list[Table]:
    lines = []
    for row in rows:
        large, small = _pair(row["large"]), _pair(row["small"])
        calls, reason = row["large"]["kernel_calls"], row["large"]["reason"]
        if calls:
            state = "fused" if reason is None else f"partly fused: {reason}"
        else:
            state = f"not on a kernel: {reason or 'it is no MessagePassing layer'}"
        lines.append(
            [row["layer"], state, times(*large), times(*large, key="peak_bytes"), times(*small)]
        )
    first, batch = rows[0]["large"], rows[0]["small"]
    note = (
        f"Speed-up and memory saving are on {graph_size(first['graph'])}, with {first['channels']} "
        f"channels. The small batch is {graph_size(batch['graph'])}, with {batch['channels']}."
    )
    header = ["layer", "what it gets", "speed-up", "memory saving", "speed-up, small batch"]
    title = "Forward plus backward on a new graph, fused against stock"
    table = Table(title, header, lines, 2, [note])
    return [table.with_product_share([row["large"] for row in rows])]
