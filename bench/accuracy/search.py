"""Run `nasc-train`'s search for each model of docs/accuracy.md, and rewrite the presets.

    python bench/accuracy/search.py [COLUMN ...] [--root DIR] [--device cuda]

Every model gets the same number of trials. After the first round, each also tries the other models'
best settings. No test label is read. Scores are kept in build/accuracy/search, so the script can be
stopped and started again, and processes can share the work by column. Delete that folder after a
change to the models or the trainer.
"""

import argparse
import functools
import json
from pathlib import Path

from nasc_kernels.train.config.presets import before_search
from nasc_kernels.train.config.searched import FILE
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.config.space import Trial
from nasc_kernels.train.data.datasets import load_named
from nasc_kernels.train.data.problem import Problem, prepare
from nasc_kernels.train.loop.feeds import Feed, make_feed
from nasc_kernels.train.loop.search import KeptScores, Search
from nasc_kernels.train.ranks import Ranks, join

SCORES = Path(__file__).parents[2] / "build/accuracy/search"

FIRST_ROUND, TRIALS = 8, 15
COLUMNS = (
    *("cora", "cora:sgformer", "citeseer", "citeseer:sgformer"),
    *("actor", "squirrel_filtered", "chameleon_filtered"),
)
ROWS: dict[str, Trial] = {
    **{model: {"model": model} for model in ("gcn", "nasc", "sgformer", "sgformer-nasc")},
    "res": {"model": "nasc", "skip": "res"},
}


def search_column(column: str, root: str, ranks: Ranks) -> dict[str, Trial]:
    dataset, split, *_ = *column.split(":"), "public"
    contents = load_named(dataset, root, split)

    def load(settings: Settings) -> tuple[Problem, Feed]:
        problem = prepare(contents, settings)
        return problem, make_feed(problem, settings, ranks.device)

    def chosen(search: Search, best: Settings) -> Trial:
        return {name: getattr(best, name) for name in (*search.choices, "select")}

    scores, searches = KeptScores(SCORES / f"{dataset}-{split}.json", column), {}
    for row, flags in ROWS.items():
        base = Settings(split=split, **before_search(flags["model"]) | flags)
        report = functools.partial(print, column, row, flush=True)
        searches[row] = Search(base, (), load, ranks, scores, report)
    winners = [chosen(search, search.extend(FIRST_ROUND)) for search in searches.values()]
    for search in searches.values():
        search.extend(TRIALS, winners)
    return {
        f"{dataset} {split} {row}": chosen(each, each.finish()) for row, each in searches.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("columns", nargs="*", metavar="COLUMN", help=", ".join(COLUMNS))
    parser.add_argument("--root", default="data")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if unknown := set(args.columns) - set(COLUMNS):
        parser.error(f"there is no column {unknown.pop()}; choose from {', '.join(COLUMNS)}")
    SCORES.mkdir(parents=True, exist_ok=True)
    with join(args.device) as ranks:
        for column in args.columns or COLUMNS:
            found = search_column(column, args.root, ranks)
            presets = sorted((json.loads(FILE.read_text()) | found).items())
            lines = (f"  {json.dumps(key)}: {json.dumps(preset)}" for key, preset in presets)
            FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
