"""Time `nasc-train`'s loading of generated tables, each size in a process of its own.

python bench/load_tables.py [NODES ...]

There are 20 weighted links a node. A node has an id of 18 characters, three columns of numbers, one
of categories, one of names and a label. The peak memory includes Python's and torch's own.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import duckdb

from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.preparation import Preparation
from nasc_kernels.train.data.problem import prepare
from nasc_kernels.train.data.tables.graph import Roles, Tables, load_for_training


def write(tables: Tables, size: int) -> None:
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.execute("CREATE OR REPLACE MACRO id(n) AS printf('customer-%09d', n)")
    duckdb.sql(
        f"""SELECT id(i), 18 + i % 60 AS age, round(random(), 4) AS a, round(random(), 4) AS b,
        'city ' || hash(i) % 20 AS city, 'name ' || i AS name, hash(-i) % 2 AS y
        FROM range({size}) r(i)"""
    ).write_csv(str(tables.nodes))
    duckdb.sql(
        f"""SELECT id(hash(i) % {size}) AS source, id(hash(-i) % {size}) AS target,
        round(9 * random(), 2) AS weight FROM range({20 * size}) r(i)"""
    ).write_csv(str(tables.links))


def load(tables: Tables, size: int) -> None:
    start, settings = time.perf_counter(), Settings(edges="undirected")
    data = load_for_training(tables, Roles("y"), settings)
    Preparation.of(data, prepare(data, settings), False)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{size:,} nodes, {20 * size:,} links: {seconds:.1f} s, {peak / 1e6 * 1.024:.2f} GB")


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (250_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as folder:
            tables = Tables(Path(folder, "nodes.csv"), Path(folder, "links.csv"))
            for step in (write, load):
                process = multiprocessing.get_context("spawn").Process(
                    None, step, args=(tables, size)
                )
                process.start()
                process.join()
