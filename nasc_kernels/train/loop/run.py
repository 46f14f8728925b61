"""One training run on one split: epochs, early stopping, and the test at the best epoch."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nasc_kernels.train.config.build import arguments_for, build_model
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.problem import OneGraph, Problem
from nasc_kernels.train.data.tasks import CLASSES
from nasc_kernels.train.errors import Diverged, InputError
from nasc_kernels.train.loop import judging
from nasc_kernels.train.loop.feeds import Batch, Feed
from nasc_kernels.train.loop.optimizer import make_optimizer, set_rate, take_step
from nasc_kernels.train.loop.prefetch import Carrier, load_ahead
from nasc_kernels.train.ranks import Ranks

Curves = list[tuple[int, float, float, float]]  # Epoch, training loss, validation loss and score.

_PROGRESS = ("epoch", "best_epoch", "best_loss", "best_score", "best_weights", "seconds", "curves")


class Run:
    """Run number `index` of an experiment.

    All randomness of an epoch follows from the seed, the run and the epoch, so a run that is
    resumed between epochs goes on exactly as it would have.
    """

    def __init__(
        self, settings: Settings, problem: Problem, feed: Feed, ranks: Ranks, index: int
    ) -> None:
        self.settings, self.task, self.feed, self.ranks = settings, problem.task, feed, ranks
        self.index, self.split = index, index % problem.num_splits
        self.epoch, self.best_epoch, self.seconds = 0, 0, 0.0
        self.best_loss = self.best_score = math.nan
        self.best_weights: dict[str, Tensor] = {}
        self.diverged = False
        # A small table's score peaks at once, long before its probabilities are of any use.
        self._breaks_ties = isinstance(problem, OneGraph) and problem.is_table
        self.curves: Curves = []
        self._losses: list[Tensor] = []
        self.on_validation: Callable[[Tensor, Tensor], None] | None = None  # Takes logits and y.
        self._reseed()
        arguments = arguments_for(settings, problem)
        if feed.gcn_norm:
            arguments["normalize"] = False
        self.model = build_model(settings.model, arguments, self.task).to(ranks.device)
        self.optimizer = make_optimizer(self.model, settings)
        self._wrapped = ranks.wrap(self.model)
        self._items = feed.items(self.split)

    @property
    def is_over(self) -> bool:
        stale = 0 < self.settings.patience <= self.epoch - self.best_epoch
        return stale or self.diverged or self.epoch >= self.settings.epochs

    def advance(self) -> None:
        """Train for an epoch, validate, and keep the weights if they are the best so far."""
        start = time.perf_counter()
        self.epoch += 1
        order = self._reseed()
        self.model.train()
        self._losses = []
        set_rate(self.optimizer, self.settings, self.epoch)
        for batch, counts in self._batches(order):
            self.optimizer.zero_grad()
            self.backward(batch, counts)
            take_step(self.optimizer, self.settings)
        self.ranks.align_buffers(self.model)
        loss, score = self._evaluate("val")
        self._judge(loss, score)
        self.curves.append((self.epoch, torch.stack(self._losses).mean().item(), loss, score))
        self.seconds += time.perf_counter() - start

    def backward(self, batch: Batch, counts: bool = True) -> None:
        """Add the gradient of the mean loss over all processes' batches, whatever their sizes."""
        try:
            logits, y = self.feed.forward(self._wrapped, batch)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InputError("batch norm needs 2 nodes a batch: raise --batch-size") from error
        loss = self.task.loss_sum(logits, y) * counts / self.ranks.mean(y.size(0) * counts)
        loss.backward()
        self._losses.append(loss.detach())

    def finish(self) -> dict[str, Any]:
        """Go back to the best epoch and test it. No choice is made by the test split."""
        self.model.load_state_dict(self.best_weights)
        return {
            "run": self.index,
            "split": self.split,
            "epochs": self.epoch,
            "best_epoch": self.best_epoch,
            "diverged": self.diverged,
            "val": self.best_score,
            "test": self._evaluate("test")[1],
            "seconds": self.seconds,
            "parameters": sum(weight.numel() for weight in self.model.parameters()),
        }

    @torch.no_grad()
    def details(self, problem: OneGraph) -> dict[str, Any]:
        """More of a finished run's result, for tables."""

        def predict(part: str, shows_labels: bool = True) -> tuple[Tensor, Tensor]:
            return self.feed.predict(self.model.eval(), part, 0, self.ranks, shows_labels)

        found: dict[str, Any] = {}
        if problem.known is not None:
            found["val_constant"] = judging.constant_score(problem, "val")
            found["val_without_labels"] = self.task.score(*predict("val", shows_labels=False))
        if self.task.kind == CLASSES:
            found["leaning"] = leaning = judging.best_leaning(self.task, *predict("val"))
            logits, y = predict("test")
            found["classes"] = judging.by_class(self.task, self.task.decide(logits, leaning), y)
        return found

    def progress(self) -> dict[str, Any]:
        """What `resume` needs."""
        state = {"run": self.index} | {name: getattr(self, name) for name in _PROGRESS}
        return {**state, "weights": self._weights(), "optimizer": self.optimizer.state_dict()}

    def resume(self, progress: dict[str, Any]) -> None:
        for name in _PROGRESS:
            setattr(self, name, progress[name])
        self.model.load_state_dict(progress["weights"])
        self.optimizer.load_state_dict(progress["optimizer"])

    def _batches(self, order: torch.Generator) -> Iterator[tuple[Batch, bool]]:
        """This process's batches for an epoch, each with whether it counts.

        Beside a GPU they are made ahead. That changes no result, since sampling then draws from
        the CPU's generator and dropout from the GPU's.
        """

        def load(job: tuple[Tensor, bool], carry: Carrier) -> Batch:
            return self.feed.load(job[0], self.split, carry)

        items, device = self.feed.begin_epoch(self._items, self.split, order), self.ranks.device
        jobs = self.ranks.deal(items, self.settings.batch_size, order)
        if self.feed.loads_on_host and device.type == "cuda":
            return ((batch, job[1]) for job, batch in load_ahead(load, jobs, device))
        return ((load(job, Carrier(device)), job[1]) for job in jobs)

    def _reseed(self) -> torch.Generator:
        """Seed this process's dropout and sampling; return a generator that all processes share."""
        sequence = np.random.SeedSequence([self.settings.seed, self.index, self.epoch])
        shared, *_, own = sequence.generate_state(self.ranks.rank + 2).tolist()
        torch.default_generator.manual_seed(own)  # `torch.manual_seed` takes a millisecond.
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(own)
        return torch.Generator().manual_seed(shared)

    @torch.no_grad()
    def _evaluate(self, part: str) -> tuple[float, float]:
        logits, y = self.feed.predict(self.model.eval(), part, self.split, self.ranks)
        if part == "val" and self.on_validation is not None:
            self.on_validation(logits, y)
        loss = self.task.loss_sum(logits, y).item() / y.size(0)
        score = self.task.score(logits, y) if math.isfinite(loss) else math.nan
        # Unlike hardware may round differently, and all processes must stop at the same epoch.
        return self.ranks.gather((loss, score))[0]

    def _judge(self, loss: float, score: float) -> None:
        if not math.isfinite(loss):
            if not self.best_epoch:
                raise Diverged(
                    f"the loss is {loss} after the first epoch: lower --lr, or scale the features"
                )
            self.diverged = True
            return
        by_loss = self.settings.select == "loss"
        better = loss < self.best_loss if by_loss else self.task.is_better(score, self.best_score)
        better |= self._breaks_ties and score == self.best_score and loss < self.best_loss
        if better or not self.best_epoch:
            self.best_epoch, self.best_loss, self.best_score = self.epoch, loss, score
            self.best_weights = self._weights()

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}
