"""All runs of one command, with the progress bar, checkpoints and Ctrl-C."""

from __future__ import annotations

import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from nasc_kernels.train.config.build import arguments_for
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.preparation import Preparation
from nasc_kernels.train.data.problem import OneGraph, Problem
from nasc_kernels.train.errors import Diverged
from nasc_kernels.train.loop import checkpoint, judging
from nasc_kernels.train.loop.feeds import Feed, make_feed
from nasc_kernels.train.loop.run import Curves, Run
from nasc_kernels.train.ranks import Ranks

SAVE_EVERY = 60.0  # seconds


class Interrupted(KeyboardInterrupt):
    """Training stopped at a signal, at the end of an epoch. The message says where it stands."""


@dataclass
class Experiment:
    dataset: str
    settings: Settings
    problem: Problem
    preparation: Preparation
    feed: Feed
    ranks: Ranks
    checkpoint_path: Path | None = None
    quiet: bool = False
    without_links: Problem | None = None  # For a baseline, if the nodes have columns.
    results: list[dict[str, Any]] = field(default_factory=list)
    curves: list[Curves] = field(default_factory=list)
    weights: dict[str, Tensor] = field(default_factory=dict)  # Of the last finished run.
    baselines: dict[str, float] | None = None
    _progress: dict[str, Any] | None = None  # As last saved.

    def train(self, stored: dict[str, Any] | None = None) -> dict[str, Any]:
        """Do the runs, going on from the checkpoint `stored` if given, and summarise them."""
        progress = None
        if stored is not None:
            self.results, self.curves = stored["runs"], stored["curves"]
            self.weights, progress = stored["state_dict"], stored["progress"]
            self.baselines, self._progress = stored["baselines"], progress
        total = self.settings.runs or self.problem.num_splits
        with _stop_requests() as stop:
            for index in range(len(self.results), total):
                run = Run(self.settings, self.problem, self.feed, self.ranks, index)
                if progress is not None and progress["run"] == index:
                    run.resume(progress)
                self._complete(run, total, stop)
            if isinstance(self.problem, OneGraph) and self.problem.is_table and not self.baselines:
                self.baselines = self._baselines(self.problem, stop)
                self._save(self._progress)
        summary: dict[str, Any] = {"runs": self.results[:total]}
        summary |= {"baselines": self.baselines} if self.baselines else {}
        for part in ("test", "val"):
            scores = [result[part] for result in summary["runs"]]
            mean = statistics.fmean(scores)
            spread = statistics.fmean((score - mean) ** 2 for score in scores) ** 0.5
            summary |= {f"{part}_mean": mean, f"{part}_std": spread}
        return summary

    def _baselines(self, problem: OneGraph, stop: threading.Event) -> dict[str, float]:
        found = {"constant": judging.constant_score(problem, "test")}
        found["vote"] = judging.vote_score(problem)
        if self.without_links is not None:
            feed = make_feed(self.without_links, self.settings, self.ranks.device)
            run = Run(self.settings, self.without_links, feed, self.ranks, 0)
            with suppress(Diverged):  # A baseline must not cost the user the model's results.
                self._advance(run, "the run without links", stop, lambda: None)
                found["without_links"] = run.finish()["test"]
        return found

    def _advance(
        self, run: Run, name: str, stop: threading.Event, save: Callable[[], None]
    ) -> None:
        saved_at = time.monotonic()
        with tqdm(
            desc=name,
            initial=run.epoch,
            total=self.settings.epochs,
            unit="epoch",
            leave=False,
            disable=self.quiet or not self.ranks.is_first,
            mininterval=0.1 if sys.stderr.isatty() else 10,  # Spare a log file.
        ) as bar:
            while not run.is_over:
                run.advance()
                bar.set_postfix_str(f"best val {run.best_score:.4g}", refresh=False)
                bar.update()
                states = self.ranks.gather((stop.is_set(), time.monotonic() - saved_at))
                stopping = any(state[0] for state in states)
                if stopping or states[0][1] >= SAVE_EVERY:
                    save()
                    saved_at = time.monotonic()
                if stopping:
                    advice = "no --checkpoint was given, so nothing is kept"
                    if self.checkpoint_path is not None:
                        advice = f"add --resume to go on from {self.checkpoint_path}"
                    raise Interrupted(f"stopped in {name} after epoch {run.epoch}; {advice}")

    def _complete(self, run: Run, total: int, stop: threading.Event) -> None:
        name = f"run {run.index + 1}/{total}"
        self._advance(run, name, stop, lambda: self._save(run.progress()))
        progress = run.progress() if total == 1 else None  # So that a lone run can be prolonged.
        result = run.finish()
        if isinstance(self.problem, OneGraph) and self.problem.is_table:
            result |= run.details(self.problem)
        self.results.append(result)
        self.curves.append(run.curves)
        self.weights = run.best_weights
        self._save(progress)
        if not self.quiet and self.ranks.is_first:
            note = ", then the loss diverged" if run.diverged else ""
            print(
                f"{name}: val {result['val']:.4g}, test {result['test']:.4g} "
                f"at epoch {run.best_epoch} of {run.epoch}{note}; "
                f"{result['parameters']:,} parameters",
                flush=True,
            )

    def _save(self, progress: dict[str, Any] | None) -> None:
        """An unfinished run's weights never take the place of a finished one's."""
        if self.checkpoint_path is None:
            return
        self._progress = progress
        weights, split = self.weights, self.results[-1]["split"] if self.results else 0
        if progress is not None and not self.results:
            weights = progress["best_weights"]
        with self.ranks.together():
            if self.ranks.is_first:
                contents = {
                    "dataset": self.dataset,
                    "settings": self.settings.as_dict(),
                    "model": self.settings.model,
                    "arguments": arguments_for(self.settings, self.problem),
                    "state_dict": weights,
                    "runs": self.results,
                    "curves": self.curves,
                    "progress": progress,
                    "baselines": self.baselines,
                    "preparation": self.preparation.on_split(self.problem, split).as_dict(),
                }
                checkpoint.save(self.checkpoint_path, contents)


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn a first SIGINT, SIGTERM or SIGHUP into a request to stop. A second one acts at once."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    if (hangup := getattr(signal, "SIGHUP", None)) and signal.getsignal(hangup) != signal.SIG_IGN:
        previous[hangup] = signal.getsignal(hangup)  # The terminal is gone, and there is no nohup.

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request(*_: Any) -> None:
        stop.set()
        restore()

    for number in previous:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        restore()
