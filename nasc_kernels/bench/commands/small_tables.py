"""The tables of `nasc-bench small`."""

from collections.abc import Callable

from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.harness.report import TORCHS_PRODUCT, Row, Table, graph_size, times


def tables(rows: list[Row]) -> list[Table]:
    cases = {row["case"]: row for row in rows}
    by_name = {(row["layer"], row["case"]): row for row in rows}

    def table(title: str, fused: Callable[[Row], Row], key: str = "seconds") -> Table:
        def cell(row: Row) -> str:
            return times(row["contenders"][PYG], fused(row), key) + " †" * (not row["kernel_calls"])

        lines = [
            [layer, *(cell(by_name[layer, c]) if (layer, c) in by_name else "" for c in cases)]
            for layer in dict.fromkeys(row["layer"] for row in rows)
        ]
        return Table(title, ["layer", *cases], lines)

    def as_it_is(row: Row) -> Row:
        return row["contenders"][FUSED]

    found = [table("Speed-up over PyG on a new graph, forward plus backward", as_it_is)]
    sizes = (
        f"{c}: {graph_size(row['graph'])}, width {row['channels']}." for c, row in cases.items()
    )
    found[0].notes = ["† The call took PyG's path.", " ".join(sizes)]
    if any(TORCHS_PRODUCT in row for row in rows):
        title = "The same with torch's matrix product"
        found.append(table(title, lambda row: row.get(TORCHS_PRODUCT) or as_it_is(row)))
    return [*found, table("PyG's peak memory over the fused peak", as_it_is, "peak_bytes")]
