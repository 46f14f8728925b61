"""Time `nasc-train`'s loading of generated tables, each shape in a process of its own.

python bench/load_tables.py [NODESxCOLUMNSxLINKS ...]

A node has an id of 18 characters, a name, a category, a label, and so many columns of numbers. The
links are weighted. The time is the CPU's, and the peak memory includes Python's and torch's own.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.preparation import Preparation
from nasc_kernels.train.data.problem import prepare
from nasc_kernels.train.data.tables.graph import Roles, Tables, load_for_training

SHAPES = (
    *("25000x3x500000", "250000x3x5000000"),  # Long links.
    *("10000x10x1000", "100000x10x1000"),  # Long nodes.
    *("100x1000x1000", "1000x1000x1000", "200x4990x1000"),  # Wide nodes.
)


def write(tables: Tables, nodes: int, columns: int, links: int) -> None:
    random = np.random.default_rng(0)
    ids = [f"customer-{node:09d}" for node in range(nodes)]
    with tables.nodes.open("w") as file:
        print("id,name,city,y", *(f"x{at}" for at in range(columns)), sep=",", file=file)
        for node, numbers in enumerate(random.random((nodes, columns)).round(6)):
            cells = ids[node], f"name {node}", f"city {node % 20}", node % 3, *numbers.tolist()
            file.write(",".join(map(str, cells)) + "\n")
    with tables.links.open("w") as file:
        file.write("source,target,weight\n")
        drawn = zip(*random.integers(nodes, size=(3, links)).tolist(), strict=True)
        file.writelines(f"{ids[a]},{ids[b]},{weight % 900 / 100}\n" for a, b, weight in drawn)


def load(tables: Tables, nodes: int, columns: int, links: int) -> None:
    start, settings = time.process_time(), Settings(edges="undirected")
    data = load_for_training(tables, Roles("y"), settings)
    Preparation.of(data, prepare(data, settings))
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cells = nodes * (columns + 4) + links * 3
    print(
        f"{nodes:,} nodes, {columns:,} numbers each, {links:,} links: {seconds:.2f} s, "
        f"{1e6 * seconds / cells:.1f} µs a cell, {peak / 1e6 * 1.024:.2f} GB",
        flush=True,
    )


if __name__ == "__main__":
    for shape in sys.argv[1:] or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            tables = Tables(Path(folder, "nodes.csv"), Path(folder, "links.csv"))
            for step in (write, load):
                arguments = tables, *map(int, shape.split("x"))
                process = multiprocessing.get_context("fork").Process(None, step, args=arguments)
                process.start()
                process.join()
