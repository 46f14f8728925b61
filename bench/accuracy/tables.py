"""Run the commands behind docs/accuracy.md, and rewrite its tables.

    python bench/accuracy/tables.py [TABLE ...] [--root DIR] [--device cuda]

Finished runs are kept under build/accuracy, so the script can be stopped and started again. Delete
that folder after a change to the models or the trainer.
"""

import argparse
import hashlib
import json
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from scipy import stats

from nasc_kernels.train import cli, flags
from nasc_kernels.train.config.presets import resolve
from nasc_kernels.train.data.datasets import canonical

REPOSITORY = Path(__file__).parents[2]
PAGE, CACHE = REPOSITORY / "docs/accuracy.md", REPOSITORY / "build/accuracy"

Report = dict[str, Any]  # What `nasc-train --json` writes.


@dataclass(frozen=True)
class Table:
    """A cell's command is `common`, its row's flags, and `flag` with its column's value."""

    common: str
    rows: dict[str, str]
    flag: str
    columns: dict[str, str]
    is_pair: bool = False  # Whether to add the second column's gain over the first.
    published: dict[str, str] = field(default_factory=dict)  # Figures that the trainer lacks.
    is_in_paper: bool = True

    def commands(self, row: str) -> list[str]:
        return [self.command(row, value) for value in self.columns.values()]

    def command(self, row: str, value: str) -> str:
        return " ".join(f"{self.common} {self.rows[row]} {self.flag} {value}".split())


def named(*values: object) -> dict[str, str]:
    return {str(value): str(value) for value in values}


SMALL = ("cornell", "texas", "wisconsin")
GRAPHS = {
    "Cora, public split": "--dataset Cora",
    "Cora, SGFormer's split": "--dataset Cora --split sgformer",
    "CiteSeer, public split": "--dataset CiteSeer",
    "CiteSeer, SGFormer's split": "--dataset CiteSeer --split sgformer",
    **{name: f"--dataset {name}" for name in ("Actor", "squirrel_filtered", "chameleon_filtered")},
}
ATTENTIONS = {f"FDGATII, {kind}": f"--attention {kind}" for kind in ("dynamic", "static")}
VARIANTS = {"without II": "none", "Eq. 3": "eq3", "Eq. 10": "eq10"}

TABLES = {
    "gcn": Table("", GRAPHS, "--model", {"GCN": "gcn", "GCN+NASC": "nasc"}, is_pair=True),
    "sgformer": Table(
        "", GRAPHS, "--model", {"SGFormer": "sgformer", "SGFormer+NASC": "sgformer-nasc"}, True
    ),
    "residual": Table("", GRAPHS, "--skip", {"GCN+Res": "res", "GCN+NASC": "nasc"}, is_pair=True),
    "alpha": Table(
        "",
        {row: GRAPHS[row] for row in ("Cora, public split", "chameleon_filtered")},
        "--alpha",
        {"one a node": "node", "one a channel": "channel", "0.5": "0.5", "`y + x + h`": "none"},
        is_in_paper=False,
    ),
    "nasc-depth": Table(
        "--dataset Cora --runs 3 --hidden 64 --dropout 0.5 --input-dropout 0.5 --lr 0.01 "
        "--weight-decay 0.005 --features given --norm none --select metric",
        {
            "no skip": "--skip none",
            "residual": "--skip res",
            "NASC, `y + x + h`": "--alpha none",
            "NASC, one α a node": "--alpha node",
        },
        "--layers",
        named(2, 4, 8, 16),
    ),
    "fdgatii": Table(
        "--model fdgatii", ATTENTIONS, "--dataset", named("Cora", "CiteSeer", "chameleon", *SMALL)
    ),
    "gcnii": Table(
        "--model gcnii",
        {"GCNII": "--variant eq3", "GCNII*": "--variant eq10"},
        "--dataset",
        named("chameleon", *SMALL),
    ),
    "gcnii-deep": Table("--model gcnii", {"GCNII": ""}, "--dataset", named("Cora", "CiteSeer")),
    "ablation": Table(
        "--model fdgatii --hidden 64",
        {
            f"{name}, {layers} layer{'s' * (layers > 1)}": f"--variant {variant} --layers {layers}"
            for name, variant in VARIANTS.items()
            for layers in (1, 2)
        },
        "--dataset",
        named("chameleon", *SMALL),
        published={
            "without II, 1 layer": "65.18 65.95 62.16 54.51",
            "without II, 2 layers": "49.78 58.92 57.30 51.76",
            "Eq. 3, 1 layer": "61.34 76.76 70.00 81.96",
            "Eq. 3, 2 layers": "57.13 79.19 79.73 83.53",
            "Eq. 10, 1 layer": "49.12 80.27 78.65 84.12",
            "Eq. 10, 2 layers": "57.83 80.81 80.54 84.90",
        },
    ),
    "selection": Table(
        "--model fdgatii --dataset chameleon --layers 2",
        {"chameleon": "--search 1"},
        "--variant",
        VARIANTS,
        published={"chameleon": "49.78 57.13 57.83"},
    ),
    "depth": Table(
        "--model fdgatii --hidden 64 --variant eq3",
        {"wisconsin": "--dataset wisconsin"},
        "--layers",
        named(1, 2, 4, 8, 16, 32),
        published={"wisconsin": "81.96 83.53 82.16 82.16 81.76 82.55"},
    ),
    "minibatch": Table(
        "--dataset tolokers",
        {"whole graph": "", "mini-batches": "--batch-size 1024 --fanout 10,10,10 --epochs 40"},
        "--runs",
        {"ROC-AUC": "1"},
    ),
}


def measure(command: str, root: str, device: str) -> Report:
    """Run one command, or go on from its checkpoint. Commands of equal settings run once."""
    args = flags.parser().parse_args(command.split())
    dataset = canonical(args.dataset)
    settings = resolve(dataset, flags.given_settings(args))
    identity = repr((dataset, replace(settings, runs=None), args.search, device))
    stem = CACHE / hashlib.sha256(identity.encode()).hexdigest()[:16]
    saved, report = stem.with_suffix(".pt"), stem.with_suffix(".json")
    if not report.exists():
        words = ["--root", root, "--device", device, "--quiet", "--checkpoint", str(saved)]
        words += ["--json", str(report), *["--resume"] * saved.exists()]
        print(command, end=" -> ", flush=True)
        if status := cli.main([*command.split(), *words]):
            sys.exit(status)
    return json.loads(report.read_text())


def cell(report: Report, paper: object) -> str:
    spread = f" ± {report['test_std']:.1f}" if len(report["runs"]) > 1 else ""
    return f"{report['test_mean']:.1f}{spread}" + (f" (*{paper}*)" if paper else "")


def gain(baseline: Report, report: Report) -> str:
    """The mean difference between runs of one split and seed, with Student's 95% interval."""
    before, after = ([run["test"] for run in each["runs"]] for each in (baseline, report))
    low, high = stats.ttest_rel(after, before).confidence_interval()
    return f"{(low + high) / 2:+z.1f} ({low:+z.1f} to {high:+z.1f})".replace("-", "−")


def render(table: Table, root: str, device: str) -> str:
    header = ["", *table.columns, *["gain (95% interval)"] * table.is_pair]
    lines, commands = [header, ["---"] * len(header)], []
    for row in table.rows:
        reports = [measure(command, root, device) for command in table.commands(row)]
        known = [each["paper"] if table.is_in_paper else None for each in reports]
        figures = table.published.get(row, "").split() or known
        lines.append([row, *map(cell, reports, figures)])
        lines[-1] += [gain(*reports)] if table.is_pair else []
        values = " ".join(table.columns.values())
        loop = f"for v in {values}; do nasc-train {table.command(row, '$v')}; done"
        commands.append(loop if len(reports) > 1 else f"nasc-train {table.commands(row)[0]}")
    rows = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([*rows, "", "```sh", *commands, "```"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--root", default="data")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"there is no table {unknown.pop()}; choose from {', '.join(TABLES)}")
    for name in args.tables or TABLES:
        text = render(TABLES[name], args.root, args.device)
        marked = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
        PAGE.write_text(marked.sub(rf"\g<1>{text}\n\g<2>", PAGE.read_text()))


if __name__ == "__main__":
    main()
