"""Choose the NASC models' presets on validation data, and rewrite train/config/searched.py.

    python bench/accuracy/search.py [DATASET ...] [--root DIR] [--device cuda]

No test label is read. Scores are kept in build/accuracy/search, so the script can be stopped and
started again, and shared between processes by data set. Delete that folder after a change to the
models or the trainer. The presets are written only by a call that names no data set.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.datasets import load_named
from nasc_kernels.train.data.problem import OneGraph, prepare
from nasc_kernels.train.loop.feeds import Predictions, WholeGraph
from nasc_kernels.train.loop.ranks import Ranks, join
from nasc_kernels.train.loop.run import Run

REPOSITORY = Path(__file__).parents[2]
PRESETS = REPOSITORY / "nasc_kernels/train/config/searched.py"
SCORES = REPOSITORY / "build/accuracy/search"

Trial = dict[str, Any]

# The runs that a trial and a finalist are averaged over: more where the validation set is small.
RUNS = {
    "cora": (1, 4),
    "citeseer": (1, 3),
    "actor": (1, 2),
    "squirrel_filtered": (2, 5),
    "chameleon_filtered": (3, 5),
}
FINALISTS = 3
STALE_EPOCHS = 100  # A trial ends when neither its best loss nor its best accuracy is more recent.
COMMON = {"edges": "undirected", "patience": 0, "runs": 5}
START = {"layers": 3, "weight_decay": 5e-3, "dropout": 0.6}

# A step tries each of its changes on the best trial so far.
STEPS: list[list[Trial]] = [
    [{"input_dropout": 0.5}, {"input_dropout": 0.8}],
    [{"weight_decay": 1e-3}, {"weight_decay": 1.5e-2}, {"weight_decay": 5e-4, "features": "sum"}],
    [{"layers": 2}, {"layers": 6}],
    [{"dropout": 0.3}, {"dropout": 0.85}],
    [{"norm": "batch"}],
    [{"lr": 0.003}],
]
# Without a skip term, weight decay can leave every trial so far at the commonest class.
PLAIN_STEPS: list[list[Trial]] = [
    [{"layers": 2, "weight_decay": 5e-4, "features": "sum", "dropout": 0.5, "input_dropout": 0.5}]
]
# Depth pays only where the transforms are held back, so that the skip terms do the propagating.
DEEP = {"layers": 8, "dropout": 0.85, "alpha": "node", "norm": "none", "lr": 0.01}
NASC_STEPS: list[list[Trial]] = [
    [{"alpha": None}, {"alpha": 0.2}],
    [{"layers": 4}, {"layers": 10}],
    [
        {**DEEP, "weight_decay": 2e-2, "features": "given"},
        {**DEEP, "weight_decay": 2e-3, "features": "sum"},
    ],
]
SGFORMER_STEPS: list[list[Trial]] = [
    [{"graph_weight": 0.5}, {"graph_weight": 0.95}],
    [{"global_dropout": 0.7}],
]


class RecordingFeed(WholeGraph):
    """Keeps each validation node's loss, and whether it was classed right, after each epoch."""

    def __init__(self, problem: OneGraph, device: torch.device) -> None:
        super().__init__(problem, device)
        self.losses: list[Tensor] = []
        self.hits: list[Tensor] = []

    def predict(self, model: Module, part: str, split: int, ranks: Ranks) -> Predictions:
        logits, y = super().predict(model, part, split, ranks)
        self.losses.append(functional.cross_entropy(logits, y, reduction="none").cpu())
        self.hits.append((logits.argmax(1) == y).float().cpu())
        return logits, y


def held_out_accuracy(merits: Tensor, hits: Tensor) -> float:
    """Choose the epoch by the `merits` of half the nodes, and score it on the other half.

    The best accuracy over the epochs would favour the settings that train most erratically.
    Both arguments are `[epochs, nodes]`. The result is the mean over many halvings, in percent.
    """
    halves = torch.rand(hits.size(1), 100, generator=torch.Generator().manual_seed(0)) < 0.5
    halves = torch.cat([halves, ~halves], dim=1).float()
    epochs = (merits.nan_to_num(-1e6) @ halves).argmax(0)
    return 100 * float((hits[epochs].T * (1 - halves)).sum() / (1 - halves).sum())


class Search:
    """The search on one data set."""

    def __init__(self, dataset: str, root: str, ranks: Ranks) -> None:
        self.dataset, self.root, self.ranks = dataset, root, ranks
        self.file = SCORES / f"{dataset}.json"
        self.scores = json.loads(self.file.read_text()) if self.file.exists() else {}

    def presets(self) -> dict[str, Trial]:
        chosen = {"none": self.climb({**START, "skip": "none"}, STEPS + PLAIN_STEPS)}
        chosen["res"] = self.climb({**START, "skip": "res"}, STEPS)
        chosen["nasc"] = self.climb(START, STEPS + NASC_STEPS)
        local = {name: value for name, value in chosen["nasc"].items() if name != "select"}
        chosen["sgformer"] = self.climb({**local, "model": "sgformer-nasc"}, SGFORMER_STEPS)
        return chosen

    def climb(self, start: Trial, steps: list[list[Trial]]) -> Trial:
        few, many = RUNS[self.dataset]
        trials = [start]
        for step in steps:
            best = max(trials, key=lambda trial: self.score(trial, few))
            trials += [trial for change in step if (trial := best | change) not in trials]
        finalists = sorted(trials, key=lambda trial: self.score(trial, few))[-FINALISTS:]
        winner = max(finalists, key=lambda trial: self.score(trial, many))
        return {**winner, "select": self.score(winner, many)[1]}

    def score(self, trial: Trial, runs: int) -> tuple[float, str]:
        """The mean accuracy under the better `--select`, and which that is."""
        scores = [self.train(trial, index) for index in range(runs)]
        return max((statistics.fmean(run[by] for run in scores), by) for by in scores[0])

    def train(self, trial: Trial, index: int) -> dict[str, float]:
        key = json.dumps([trial, index], sort_keys=True)
        if key in self.scores:
            return self.scores[key]
        options: dict[str, Any] = COMMON | trial
        settings = Settings(**options)
        problem = prepare(load_named(self.dataset, self.root), settings)
        assert isinstance(problem, OneGraph)
        feed = RecordingFeed(problem, self.ranks.device)
        run = Run(settings, problem, feed, self.ranks, index)
        lowest, lowest_epoch = torch.inf, 0
        while not run.is_over and run.epoch < max(run.best_epoch, lowest_epoch) + STALE_EPOCHS:
            run.advance()
            lowest, lowest_epoch = min(
                (lowest, lowest_epoch), (float(feed.losses[-1].mean()), run.epoch)
            )
        hits = torch.stack(feed.hits)
        merits = {"metric": hits, "loss": -torch.stack(feed.losses)}
        self.scores[key] = {by: held_out_accuracy(merit, hits) for by, merit in merits.items()}
        print(self.dataset, key, f"{max(self.scores[key].values()):.1f}", flush=True)
        SCORES.mkdir(parents=True, exist_ok=True)
        self.file.write_text(json.dumps(self.scores, indent=0))
        return self.scores[key]


def write_presets(chosen: dict[tuple[str, str], Trial]) -> None:
    changes = [change for step in STEPS + NASC_STEPS + SGFORMER_STEPS for change in step]
    names = (*dict.fromkeys(name for change in changes for name in change), "select")
    rows = {
        key: tuple(trial.get(name, getattr(Settings, name)) for name in names)
        for key, trial in chosen.items()
    }
    lines = "".join(f"    {key}:\n        {row},\n" for key, row in rows.items())
    PRESETS.write_text(
        '"""Presets chosen on validation data. bench/accuracy/search.py writes this file."""\n\n'
        "from typing import Any\n\n"
        f"_COMMON = {COMMON}\n_COLUMNS = {names}\n"
        f"_ROWS = {{\n{lines}}}  # fmt: skip\n\n".replace("'", '"')
        + "SEARCHED: dict[tuple[str, str], dict[str, Any]] = "
        "{key: _COMMON | dict(zip(_COLUMNS, row, strict=True)) for key, row in _ROWS.items()}\n"
    )
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", PRESETS], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("datasets", nargs="*", metavar="DATASET", help=", ".join(RUNS))
    parser.add_argument("--root", default="data")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if unknown := set(args.datasets) - set(RUNS):
        parser.error(f"there is no search on {unknown.pop()}; choose from {', '.join(RUNS)}")
    with join(args.device) as ranks:
        chosen = {
            (name, row): trial
            for name in args.datasets or RUNS
            for row, trial in Search(name, args.root, ranks).presets().items()
        }
    if not args.datasets:
        write_presets(chosen)


if __name__ == "__main__":
    main()
