"""`python -m bench.gpu.sweep --out DIR`: rewrite the tile table for this GPU.

Worker processes compile the candidates and check them against the reference. Then this process
times those that passed, with the GPU to itself, one table entry after another.
"""

import argparse
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from bench.gpu import candidates
from bench.gpu.runner import DEADLINE
from nasc_kernels.backends.triton import tiles
from nasc_kernels.bench.harness.report import save

Table = dict[str, Any]
Trial = dict[str, Any]

HUB_LIMITS = (64, 128, 256, 512)

_LEAST_GAIN = 0.98  # Anything closer is noise, and the table stays as it is.
_CHECKING_SHARE = 0.6
_SECONDS_TO_SPARE = 90  # For saving, and for the checks of the new table that follow.


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.sweep", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    out = parser.parse_args(argv).out
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    out.mkdir(parents=True, exist_ok=True)
    deadline = float(os.environ.get(DEADLINE, time.time() + 3600)) - _SECONDS_TO_SPARE
    before = tiles.changed()
    trials = [
        {"entry": entry, "sizes": sizes}
        for entry in before["tiles"]
        for sizes in candidates.candidates(entry)
    ]
    checked = list(check_all(trials, time.time() + _CHECKING_SHARE * (deadline - time.time())))
    table, timed = tune(before, checked, candidates.seconds, deadline)
    save({"checked": checked, "timed": timed}, out / "sweep.json")

    wrong = [trial for trial in checked if trial["error"]]
    for trial in wrong:
        print(f"Wrong results from {trial['entry']} with {trial['sizes']}: {trial['error']}")
    print(f"Of {len(trials)} candidates, {len(checked)} were checked; {len(timed)} timings")
    if wrong or not timed:  # A kernel that is wrong at any size has a fault, which tuning may hide.
        print("The table is unchanged")
        return 1
    table["tuned_on"] = torch.cuda.get_device_name()
    for path in (out / tiles.PATH.name, tiles.PATH):
        save(table, path)
        print(f"Wrote {path}")
    return 0


def _check(trial: Trial) -> Trial:
    return trial | {"error": candidates.check(trial["entry"], trial["sizes"])}


def check_all(trials: list[Trial], deadline: float) -> Iterator[Trial]:
    """The trials that could be checked in time, each with its `error` or None."""
    workers = min(len(trials), os.cpu_count() or 1, 16)
    with multiprocessing.get_context("spawn").Pool(workers, torch.set_num_threads, (1,)) as pool:
        results = pool.imap_unordered(_check, trials)
        try:
            for _ in trials:
                yield results.next(max(deadline - time.time(), 0))
        except multiprocessing.TimeoutError:
            return


def tune(
    table: Table, checked: list[Trial], seconds: Callable[[str], float], deadline: float
) -> tuple[Table, list[Trial]]:
    """The best table found before the deadline, and every timing."""
    timed: list[Trial] = []

    def improved(entries: list[str], changes: list[dict[str, Any]]) -> Table:
        """The table with the change that most speeds up these entries, if one does."""
        scores = []
        for change in [{}, *changes]:
            if not changes or time.time() >= deadline:
                break
            with tiles.use_table(table), tiles.use_table(candidate := tiles.changed(**change)):
                score = sum(seconds(entry) for entry in entries)
            scores.append((score / _LEAST_GAIN if change else score, candidate))
            finite = score if math.isfinite(score) else None
            timed.append({"entries": entries, "change": change, "seconds": finite})
        return min(scores, key=lambda pair: pair[0])[1] if scores else table

    for entry in table["tiles"]:
        passed = [t["sizes"] for t in checked if t["entry"] == entry and not t["error"]]
        table = improved([entry], [{"only": entry, **sizes} for sizes in passed])
    if timed:
        limits = [{"hub_limit": limit} for limit in HUB_LIMITS]
        table = improved(["propagate/32", "merge/32"], limits)
    return table, timed
