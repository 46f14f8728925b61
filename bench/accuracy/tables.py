"""Run the commands behind docs/accuracy.md, and rewrite its tables.

    python bench/accuracy/tables.py [TABLE ...] [--root DIR] [--device cuda] [--runs N]

Finished runs are kept under build/accuracy, so the script can be stopped, and given more runs
later. Delete that folder after a change to the models or the trainer.
"""

import argparse
import hashlib
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nasc_kernels.train import cli
from nasc_kernels.train.config.searched import SEARCHED

REPOSITORY = Path(__file__).parents[2]
PAGE, CACHE = REPOSITORY / "docs/accuracy.md", REPOSITORY / "build/accuracy"

SMALL = ("cornell", "texas", "wisconsin")
ATTENTIONS = {kind: f"--attention {kind}" for kind in ("dynamic", "static")}
NASC_ROWS = {
    "GCN": "--model nasc --skip none",
    "GCN+Res": "--model nasc --skip res",
    "GCN+NASC": "--model nasc",
    "SGFormer+NASC": "--model sgformer-nasc",
}


@dataclass(frozen=True)
class Table:
    """A cell's command is `common`, its row's flags and its column's flags."""

    common: str
    runs: int
    rows: dict[str, str]
    columns: dict[str, str]
    published: dict[str, str]  # For some rows, the paper's figures in the order of the columns.


def datasets(*names: str) -> dict[str, str]:
    return {name: f"--dataset {name}" for name in names}


TABLES = {
    "fdgatii": Table(
        "--model fdgatii",
        10,
        ATTENTIONS,
        datasets("Cora", "CiteSeer", "chameleon"),
        {"static": "87.79 75.64 65.18"},
    ),
    "small": Table(
        "--model fdgatii",
        30,
        ATTENTIONS,
        datasets(*SMALL),
        {"static": "82.43 80.54 86.27"},
    ),
    "ablation": Table(
        "--model fdgatii --hidden 64",
        10,
        {
            f"{name}, {layers} layer{'s' * (layers > 1)}": f"--variant {variant} --layers {layers}"
            for name, variant in (("without II", "none"), ("Eq. 3", "eq3"), ("Eq. 10", "eq10"))
            for layers in (1, 2)
        },
        datasets("chameleon", *SMALL),
        {
            "without II, 1 layer": "65.18 65.95 62.16 54.51",
            "without II, 2 layers": "49.78 58.92 57.30 51.76",
            "Eq. 3, 1 layer": "61.34 76.76 70.00 81.96",
            "Eq. 3, 2 layers": "57.13 79.19 79.73 83.53",
            "Eq. 10, 1 layer": "49.12 80.27 78.65 84.12",
            "Eq. 10, 2 layers": "57.83 80.81 80.54 84.90",
        },
    ),
    "depth": Table(
        "--model fdgatii --dataset wisconsin --hidden 64 --variant eq3",
        10,
        {"wisconsin": ""},
        {str(layers): f"--layers {layers}" for layers in (1, 2, 4, 8, 16, 32)},
        {"wisconsin": "81.96 83.53 82.16 82.16 81.76 82.55"},
    ),
    "nasc": Table(
        "",
        5,
        NASC_ROWS,
        datasets("Cora", "CiteSeer", "Actor", "squirrel_filtered", "chameleon_filtered"),
        {
            "GCN": "81.6 71.6 30.1 38.6 41.3",
            "GCN+NASC": "83.7 72.4 36.2 43.7 46.8",
            "SGFormer+NASC": "85.1 73.5 39.8 43.9 50.8",
        },
    ),
    "minibatch": Table(
        "--dataset tolokers",
        1,
        {"tolokers": ""},
        {"whole graph": "", "mini-batches": "--batch-size 1024 --fanout 10,10,10 --epochs 40"},
        {},
    ),
}


def measure(flags: str, runs: int, args: argparse.Namespace) -> dict[str, Any]:
    """Run one command, or go on from its checkpoint, and give its JSON."""
    words: list[Any] = flags.split()
    identity: tuple[Any, ...] = sorted(zip(words[::2], words[1::2], strict=True)), args.device
    if "fdgatii" not in words:
        identity += tuple(item for item in SEARCHED.items() if item[0][0] in flags.lower())
    stem = CACHE / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    saved, report = stem.with_suffix(".pt"), stem.with_suffix(".json")
    words += ["--runs", runs, "--root", args.root, "--device", args.device, "--quiet"]
    words += ["--checkpoint", saved, "--json", report, *["--resume"] * saved.exists()]
    print(flags, end=" -> ", flush=True)
    if status := cli.main(list(map(str, words))):
        sys.exit(status)
    return json.loads(report.read_text())


def render(table: Table, args: argparse.Namespace) -> str:
    runs = args.runs or table.runs
    lines = [["", *table.columns], ["---"] * (len(table.columns) + 1)]
    for row, row_flags in table.rows.items():
        commands = (f"{table.common} {row_flags} {flags}" for flags in table.columns.values())
        reports = [measure(command, runs, args) for command in commands]
        form = "{test_mean:.1f} ± {test_std:.1f}" if runs > 1 else "{test_mean:.1f}"
        lines.append([row, *(form.format(**report) for report in reports)])
        if row in table.published:
            lines.append(["*paper*", *(f"*{figure}*" for figure in table.published[row].split())])
    command = f"nasc-train {table.common} ROW COLUMN --runs {runs}".replace("  ", " ")
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", f"Command: `{command}`"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--root", default="data")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--runs", type=int, help="in place of each table's own number")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"there is no table {unknown.pop()}; choose from {', '.join(TABLES)}")
    for name in args.tables or TABLES:
        text = render(TABLES[name], args)
        marked = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
        PAGE.write_text(marked.sub(rf"\g<1>{text}\n\g<2>", PAGE.read_text()))


if __name__ == "__main__":
    main()
