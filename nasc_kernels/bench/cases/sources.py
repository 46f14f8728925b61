"""Finds a graph by name: a generated one, or a real one through the trainer's loaders."""

from pathlib import Path

from torch_geometric.data import Data

from nasc_kernels.bench.cases.graphs import STAND_INS, Workload, generate
from nasc_kernels.bench.harness.contest import BenchmarkError
from nasc_kernels.train.data.datasets import CATALOGUE, PLANETOID, canonical, load_dataset


def find_graph(name: str, root: Path, scale: float = 1.0) -> Workload:
    graph = generate(name, scale)
    if graph is None and scale != 1:
        raise BenchmarkError(f"--scale is for generated graphs, and {name} is not one")
    return graph or load_real(name, root)[0]


def load_real(name: str, root: Path) -> tuple[Workload, Data]:
    try:
        name = canonical(name)
    except ValueError:
        known = ", ".join([*STAND_INS, "NODESxDEGREE", *CATALOGUE])
        raise BenchmarkError(f"there is no graph {name!r}: choose one of {known}") from None
    try:
        data = load_dataset(name, root)
    except ValueError as error:
        raise BenchmarkError(str(error)) from None
    name = PLANETOID.get(name, name)
    return Workload(name, data.edge_index, data.num_nodes, generated=name == "generated"), data
