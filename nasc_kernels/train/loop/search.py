"""`--search`: Optuna proposes settings, and validation data alone judges them."""

from __future__ import annotations

import json
import math
import statistics
import warnings
from collections import UserDict
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.train.config.settings import SGFORMERS, Settings, applies
from nasc_kernels.train.config.space import (
    CHOICES,
    MOST_LAYERS,
    RESIDUAL_SHARES,
    STARTS,
    WIDEST_SGFORMER,
    Trial,
)
from nasc_kernels.train.data.problem import Problem
from nasc_kernels.train.data.tasks import Task
from nasc_kernels.train.errors import Diverged, InputError, summary
from nasc_kernels.train.loop.feeds import Feed
from nasc_kernels.train.loop.run import Run
from nasc_kernels.train.outputs import replacing
from nasc_kernels.train.ranks import Ranks

Scores = dict[str, float]  # A run's merit under each rule of `--select`. Higher is better.

RUNS = 3  # The most runs a trial.
_GROUPS = 32


class KeptScores(UserDict[str, Scores]):
    """Scores that are saved to a file as they come. `identity` names the data that they are of."""

    def __init__(self, path: Path, identity: str) -> None:
        super().__init__()
        self.path, self.identity = path, identity
        if not path.exists():
            return
        try:
            stored = json.loads(path.read_bytes())
            of_data, self.data = stored["data"], stored["scores"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"cannot read {path} ({summary(error)}): move it away") from error
        if of_data != identity:
            raise InputError(
                f"{path} holds a search on other data: restore that data, or move it away"
            )

    def __setitem__(self, key: str, scores: Scores) -> None:
        self.data[key] = scores
        stored = {"format_version": 1, "data": self.identity, "scores": self.data}
        with replacing(self.path) as file:
            file.write(json.dumps(stored).encode())


class Search:
    """One model's trials on one data set.

    Args:
        base: The first trial. Others change some of its settings.
        fixed: The names of the settings that must stay.
        load: Gives the data and its feed for some settings.
        scores: Each finished run's result. The proposals follow from the seed and the results, so
            a search that is given an earlier one's scores repeats it without training.
        report: Takes a line about each finished trial.
    """

    def __init__(
        self,
        base: Settings,
        fixed: Collection[str],
        load: Callable[[Settings], tuple[Problem, Feed]],
        ranks: Ranks,
        scores: MutableMapping[str, Scores],
        report: Callable[[str], None],
    ) -> None:
        try:
            import optuna
        except ImportError:
            raise InputError("--search needs Optuna: run pip install optuna") from None
        self.base, self.load, self.ranks = base, load, ranks
        self.scores, self.report = scores, report
        self.rules = [base.select] if "select" in fixed else ["metric", "loss"]
        self.choices = _choices(base, fixed)
        self.merits: dict[Settings, float] = {}  # Of the trials that had all their runs.
        self._tried: set[Settings] = set()
        self._cut: dict[Settings, float] = {}  # The merits so far of the other trials.
        self._space: dict[str, Any] = {
            name: optuna.distributions.IntDistribution(0, len(values) - 1)
            if _is_ordered(values)
            else optuna.distributions.CategoricalDistribution(range(len(values)))
            for name, values in self.choices.items()
        }
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            sampler = optuna.samplers.TPESampler(
                n_startup_trials=4, multivariate=True, seed=base.seed % 2**32
            )
        pruner = optuna.pruners.PercentilePruner(30, n_startup_trials=1)
        self._study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
        self._pruned = optuna.trial.TrialState.PRUNED

    def extend(self, total: int, starts: Sequence[Trial] = STARTS) -> Settings:
        """Go on until there are `total` trials, taking new `starts` first, and give the best."""
        waiting = [{}, *starts]
        for _ in range(len(waiting) + 20 * total):  # A small space runs out of new proposals.
            if len(self._tried) >= total:
                break
            if not waiting:
                trial = self._study.ask(self._space)
                self._try(trial, self._settings(self._proposed(trial.params)))
            elif (settings := self._settings(waiting.pop(0))) not in self._tried:
                self._study.enqueue_trial(self._nearest(settings))
                self._try(self._study.ask(self._space), settings)
        if not self.merits:
            raise InputError("the loss diverged in every trial: lower --lr, or scale the features")
        return max(self.merits, key=self.merits.__getitem__)

    def finish(self) -> Settings:
        """Give all their runs to the trials that were cut but lead the best one, and give the best.

        One lucky run of an early trial can have cut them.
        """
        while self._cut and max(self._cut.values()) > max(self.merits.values()):
            del self._cut[settings := max(self._cut, key=self._cut.__getitem__)]
            count = min(RUNS, settings.runs or RUNS)
            rule, merit = _best_rule([self._scores(settings, index) for index in range(count)])
            self.merits[replace(settings, select=rule)] = merit
            self.report(f"an earlier trial: val {abs(merit):.4g} by {rule} over {count} runs")
        return max(self.merits, key=self.merits.__getitem__)

    def _settings(self, changes: Trial) -> Settings:
        return replace(self.base, **{k: v for k, v in changes.items() if k in self.choices})

    def _proposed(self, positions: dict[str, int]) -> Trial:
        changes = {name: self.choices[name][index] for name, index in positions.items()}
        if "layers" in changes:
            changes["layers"] = min(
                changes["layers"], MOST_LAYERS.get(changes.get("hidden", 0), 10)
            )
        return changes

    def _nearest(self, settings: Settings) -> dict[str, int]:
        def position(values: tuple[Any, ...], value: Any) -> int:
            if _is_ordered(values) and value is not None:
                value = min(values, key=lambda choice: abs(choice - value))
            return values.index(value) if value in values else 0

        return {
            name: position(each, getattr(settings, name)) for name, each in self.choices.items()
        }

    def _try(self, trial: Any, settings: Settings) -> None:
        """A trial that is not among the best 30% after a run gets no further one."""
        is_new, runs = settings not in self._tried, list[Scores]()
        self._tried.add(settings)
        count, is_cut = min(RUNS, settings.runs or RUNS), not is_new
        while not runs or not (is_cut or len(runs) == count):
            runs.append(self._scores(settings, len(runs)))
            rule, merit = _best_rule(runs)
            trial.report(merit, len(runs))
            is_cut = is_cut or merit == -math.inf or (len(runs) < count and trial.should_prune())
        if is_cut:
            self._study.tell(trial, state=self._pruned)
        else:
            self._study.tell(trial, merit)
            self.merits[replace(settings, select=rule)] = merit
        if is_new:
            self._cut |= {settings: merit} if is_cut else {}
            score = f"val {abs(merit):.4g} by {rule} over {len(runs)} of {count} runs"
            self.report(f"trial {len(self._tried)}: {score}")

    def _scores(self, settings: Settings, index: int) -> Scores:
        key = json.dumps([settings.as_dict(), self.rules, index], sort_keys=True)
        if key not in self.scores:
            try:
                scores = self._train(settings, index)
            except Diverged:
                scores = dict.fromkeys(self.rules, -math.inf)
            self.scores[key] = self.ranks.gather(scores)[0]
        return self.scores[key]

    def _train(self, settings: Settings, index: int) -> Scores:
        """A run ends when neither rule has found a better epoch for half the patience."""
        problem, feed = self.load(settings)
        run = Run(replace(settings, patience=0), problem, feed, self.ranks, index)
        curves = _Curves(problem.task)
        run.on_validation = curves.add
        patience = math.ceil(settings.patience / 2) or settings.epochs
        while not run.is_over and self.ranks.gather(curves.stale_epochs())[0] < patience:
            run.advance()
        return {rule: curves.merit(rule) for rule in self.rules}


class _Curves:
    """Validation loss and score after each epoch, as merits summed over random groups of items."""

    def __init__(self, task: Task) -> None:
        self.task, self.sums = task, {"loss": list[Tensor](), "metric": list[Tensor]()}
        self.sizes = torch.ones(1)

    def add(self, logits: Tensor, y: Tensor) -> None:
        losses, scores = self.task.by_item(logits, y)
        if not losses.isfinite().all():
            return
        if scores is None:  # The metric is no mean over items, so there is one group.
            self.sums["loss"].append(-losses.sum().cpu().view(1))
            self.sums["metric"].append(torch.tensor([self.task.score(logits, y)]))
            return
        group = torch.randperm(y.size(0), generator=torch.Generator().manual_seed(0)) % _GROUPS
        self.sizes = group.bincount().float()
        for rule, merits in (("loss", -losses), ("metric", scores)):
            self.sums[rule].append(group.bincount(merits.float().cpu()))

    def stale_epochs(self) -> int:
        if not (count := len(self.sums["loss"])):
            return 0
        return (
            count - 1 - max(int(torch.stack(sums).sum(1).argmax()) for sums in self.sums.values())
        )

    def merit(self, rule: str) -> float:
        """Choose the epoch on half of the groups and score it on the rest, over many halvings.

        The best score over the epochs would favour the settings that train most erratically.
        """
        merits, scores = torch.stack(self.sums[rule]), torch.stack(self.sums["metric"])
        if self.sizes.numel() == 1:
            return float(scores[merits.argmax()])
        halves = torch.rand(len(self.sizes), 100, generator=torch.Generator().manual_seed(0)) < 0.5
        halves = torch.cat([halves, ~halves], dim=1).float()
        held_out = scores[(merits @ halves).argmax(0)].T * (1 - halves)
        return float(held_out.sum() / (self.sizes @ (1 - halves)).sum())


def _best_rule(runs: list[Scores]) -> tuple[str, float]:
    means = {rule: statistics.fmean(run[rule] for run in runs) for rule in runs[0]}
    return max(means.items(), key=lambda item: item[1])


def _choices(base: Settings, fixed: Collection[str]) -> dict[str, tuple[Any, ...]]:
    choices = {k: v for k, v in CHOICES.items() if applies(k, base.model) and k not in fixed}
    if "alpha" in choices and applies("theta", base.model):
        choices["alpha"] = RESIDUAL_SHARES
    if "hidden" in choices:
        most = WIDEST_SGFORMER if base.model in SGFORMERS else math.inf
        choices["hidden"] = tuple(w for w in choices["hidden"] if w <= most and w % base.heads == 0)
    for name, is_idle in (("alpha", base.skip != "nasc"), ("layers", base.fanout is not None)):
        if is_idle:
            choices.pop(name, None)
    return {name: values for name, values in choices.items() if values}


def _is_ordered(values: tuple[Any, ...]) -> bool:
    return all(type(value) in (int, float) for value in values)
