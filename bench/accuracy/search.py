"""Choose the NASC models' presets on validation data, and rewrite train/searched.py.

    python bench/accuracy/search.py [--root DIR] [--device cuda]

No test label is read. Scores are kept in build/accuracy/search.json, so the script can be stopped
and started again. Delete that file after a change to the models or the trainer.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from nasc_kernels.train.datasets import load_named
from nasc_kernels.train.feeds import make_feed
from nasc_kernels.train.problem import prepare
from nasc_kernels.train.ranks import join
from nasc_kernels.train.run import Run
from nasc_kernels.train.settings import Settings

REPOSITORY = Path(__file__).parents[2]
PRESETS = REPOSITORY / "nasc_kernels/train/searched.py"
SCORES = REPOSITORY / "build/accuracy/search.json"

# The number of runs that a trial is averaged over: more where the validation set is small.
RUNS = {"cora": 1, "citeseer": 1, "actor": 1, "squirrel_filtered": 2, "chameleon_filtered": 3}
COMMON = {"edges": "undirected", "patience": 50, "runs": 5}
CANDIDATES = [
    dict(zip(("layers", "weight_decay", "dropout", "input_dropout", "features"), row, strict=True))
    for row in [
        (3, 5e-3, 0.6, 0.0, "given"),
        (2, 5e-3, 0.5, 0.6, "given"),
        (2, 3e-2, 0.5, 0.5, "given"),
        (4, 1e-2, 0.5, 0.7, "given"),
        (2, 5e-4, 0.5, 0.5, "sum"),
        (3, 1e-3, 0.6, 0.5, "sum"),
    ]
]


class Search:
    def __init__(self, root, ranks):
        self.root, self.ranks = root, ranks
        self.scores = json.loads(SCORES.read_text()) if SCORES.exists() else {}

    def choose(self, dataset):
        """Each row's preset. NASC and SGFormer also vary their own option on the best trials."""

        def ranked(trials, **model):
            return sorted(trials, key=lambda trial: -self.score(dataset, {**trial, **model}))

        chosen = {skip: ranked(CANDIDATES, skip=skip)[0] for skip in ("none", "res")}
        leaders = ranked(CANDIDATES)[:3]
        leaders = ranked(leaders + [{**trial, "alpha": None} for trial in leaders])
        chosen["nasc"] = leaders[0]
        mixes = [{**trial, "graph_weight": share} for trial in leaders[:2] for share in (0.8, 0.5)]
        chosen["sgformer"] = ranked(mixes, model="sgformer-nasc")[0]
        return chosen

    def score(self, dataset, trial):
        key = json.dumps([dataset, {**COMMON, **trial}], sort_keys=True)
        if key not in self.scores:
            settings = Settings(**COMMON, **trial)
            problem = prepare(load_named(dataset, self.root), settings)
            feed = make_feed(problem, settings, self.ranks.device)
            runs = [Run(settings, problem, feed, self.ranks, i) for i in range(RUNS[dataset])]
            for run in runs:
                while not run.is_over:
                    run.advance()
            self.scores[key] = statistics.fmean(run.best_score for run in runs)
            print(f"{dataset} {trial}: val {self.scores[key]:.2f}", flush=True)
            SCORES.parent.mkdir(parents=True, exist_ok=True)
            SCORES.write_text(json.dumps(self.scores, indent=0))
        return self.scores[key]


def write_presets(chosen):
    names = [*CANDIDATES[0], "alpha", "graph_weight"]
    rows = {
        key: tuple(trial.get(name, getattr(Settings, name)) for name in names)
        for key, trial in chosen.items()
    }
    PRESETS.write_text(
        '"""Presets chosen on validation data. bench/accuracy/search.py writes this file."""\n\n'
        "from typing import Any\n\n"
        f"_COMMON = {COMMON}\n_COLUMNS = {tuple(names)}\n_ROWS = {rows}\n\n"
        "SEARCHED: dict[tuple[str, str], dict[str, Any]] = "
        "{key: _COMMON | dict(zip(_COLUMNS, row, strict=True)) for key, row in _ROWS.items()}\n"
    )
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", PRESETS], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--root", default="data")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with join(args.device) as ranks:
        search = Search(args.root, ranks)
        chosen = {name: search.choose(name) for name in RUNS}
    write_presets({(name, row): chosen[name][row] for name in RUNS for row in chosen[name]})


if __name__ == "__main__":
    main()
