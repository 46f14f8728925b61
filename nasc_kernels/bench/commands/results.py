"""From a result file to its tables, whichever command wrote it."""

from nasc_kernels.bench.commands import (
    coverage_tables,
    edge_tables,
    layer_tables,
    model_tables,
    overhead_tables,
    scaling_tables,
    small_tables,
    step_tables,
)
from nasc_kernels.bench.harness.report import Row, Table

_TABLES = {
    "coverage": coverage_tables.tables,
    "edges": edge_tables.tables,
    "layers": layer_tables.tables,
    "models": model_tables.tables,
    "overhead": overhead_tables.tables,
    "small": small_tables.tables,
    "steps": step_tables.tables,
    "scaling": scaling_tables.tables,
}


def tables(result: Row) -> list[Table]:
    return _TABLES[result["command"]](result["rows"])
