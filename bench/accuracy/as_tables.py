"""Write public data sets as two CSV tables, and score `nasc-train`'s defaults on them.

    python bench/accuracy/as_tables.py [CASE ...] [--root DIR] [--seeds N] [--flags=WORDS]

Each seed has its own random split. The script uses only flags that commit c694358 has, so with that
checkout on PYTHONPATH it gives the figures to compare with.
"""

import argparse
import json
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from nasc_kernels.train import cli, load_dataset

Graph = tuple[dict[str, np.ndarray], np.ndarray]  # The nodes' columns, and `[2, links]`.


def public(name: str, root: str) -> Graph:
    data = load_dataset(name, root)
    columns = {f"x{at}": values for at, values in enumerate(data.x.numpy().T)}
    edges = np.unique(np.sort(data.edge_index.numpy(), axis=0), axis=1)
    return columns | {"y": data.y.numpy()}, edges


def with_a_second_id(name: str, root: str) -> Graph:
    """The only column beside the label is a number that means nothing."""
    columns, edges = public(name, root)
    numbers = np.random.default_rng(0).integers(10**9, 10**14, len(columns["y"]))
    return {"page_id": numbers, "y": columns["y"]}, edges


def rare_class(root: str) -> Graph:
    """Generated: 2.5% of 4,000 accounts are frauds, with larger amounts and links to each other."""
    random, size = np.random.default_rng(0), 4000
    y = np.arange(size) % 40 == 0
    edges = [random.integers(size, size=(2, 3 * size)), random.choice(np.flatnonzero(y), (2, 40))]
    columns = {"amount": random.normal(y, 1), "age": random.integers(18, 80, size)}
    return columns | {"y": y.astype(int)}, np.concatenate(edges, axis=1)


NAMES = ("Cora", "CiteSeer", "chameleon_filtered", "squirrel_filtered", "Actor", "texas")
CASES: dict[str, Callable[[str], Graph]] = {
    **{name: partial(public, name) for name in (*NAMES, "wisconsin", "minesweeper", "tolokers")},
    **{f"{name}-id": partial(with_a_second_id, name) for name in NAMES[:2]},
    "rare": rare_class,
}
METRICS = {"minesweeper": "--metric roc-auc", "tolokers": "--metric roc-auc", "rare": ""}


def write(folder: Path, columns: dict[str, np.ndarray], edges: np.ndarray) -> None:
    rows = np.column_stack([np.arange(len(columns["y"])), *columns.values()])
    formats = ["%d", *("%.7g" if each.dtype.kind == "f" else "%d" for each in columns.values())]
    header = ",".join(["id", *columns])
    np.savetxt(folder / "nodes.csv", rows, formats, ",", header=header, comments="")
    np.savetxt(folder / "links.csv", edges.T, "%d", ",", header="source,target", comments="")


def scores(folder: Path, seed: int, flags: str) -> tuple[str, dict[str, float]]:
    words = [f"--{name}={folder / name}.csv" for name in ("nodes", "links")]
    words += ["--label=y", f"--seed={seed}", "--quiet", f"--json={folder / 'report.json'}"]
    if status := cli.main([*words, *flags.split()]):
        raise SystemExit(status)
    report = json.loads((folder / "report.json").read_text())
    found = {"model": report["test_mean"], **report.get("baselines", {})}
    if report["metric"] == "ap" and (classes := report["runs"][0].get("classes")):
        found |= {key: classes[1][key] or 0.0 for key in ("precision", "recall")}
    return report["metric"], found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--root", default="data")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--flags", default="", help="more flags for nasc-train")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), *CASES[name](args.root))
            flags = f"{METRICS.get(name, '--metric accuracy')} {args.flags}"
            runs = [scores(Path(folder), seed, flags) for seed in range(args.seeds)]
        metric, first = runs[0]
        means = (f"{key} {statistics.fmean(run[key] for _, run in runs):.1f}" for key in first)
        print(f"{name}, mean {metric} of {args.seeds}: {', '.join(means)}", flush=True)


if __name__ == "__main__":
    main()
