"""What a score is worth: simpler guesses beside it, and the results class by class."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.ops import spmm
from nasc_kernels.train.data.problem import OneGraph
from nasc_kernels.train.data.tasks import CLASSES, Task

BASELINES = {
    "constant": "the constant guess",
    "vote": "the neighbours' vote",
    "without_links": "the same model without links",
}
_CLASSES_SHOWN, _CLASSES_AT_ONCE = 30, 64


def constant_score(problem: OneGraph, part: str) -> float:
    """That of the most frequent training class, or of the median amount."""
    y = problem.targets(part, 0)
    return problem.task.score(_constant(problem).expand(len(y), -1), y)


def vote_score(problem: OneGraph) -> float:
    """The test score of the neighbours' training labels. The constant guess settles a tie."""
    train, test = (problem.masks[part][:, 0] for part in ("train", "test"))
    y, guess = problem.y, _constant(problem)

    def summed(x: Tensor) -> Tensor:
        return spmm(x.float().where(train[:, None], 0), problem.graph, edge_weight=problem.weight)[
            test
        ]

    voters = summed(train[:, None])
    if problem.task.kind != CLASSES:
        return problem.task.score((summed(y) / voters).where(voters > 0, guess), y[test])
    groups = torch.arange(problem.task.out_channels).split(_CLASSES_AT_ONCE)
    votes = torch.cat([summed(y[:, None] == classes) for classes in groups], dim=1)
    return problem.task.score((votes.double() + 1e-3 * guess.exp()).log(), y[test])


def best_leaning(task: Task, logits: Tensor, y: Tensor) -> float:
    """The `leaning` of `Task.decide` with the best mean F1 over all classes but the largest."""
    if task.shares is None or task.metric not in ("ap", "roc-auc"):
        return 0.0
    is_small = torch.arange(task.out_channels) != torch.tensor(task.shares).argmax()

    def merit(leaning: float) -> float:
        right, predicted, true = _counts(task, task.decide(logits, leaning), y)
        return float((right / (predicted + true).clamp(min=1))[is_small].sum())

    return max((step / 20 for step in range(31)), key=merit)


def by_class(task: Task, predicted: Tensor, y: Tensor) -> list[dict[str, float | None]]:
    """Precision and recall in percent, or None where there is nothing to count."""
    return [
        {
            "precision": 100 * right / guessed if guessed else None,
            "recall": 100 * right / rows if rows else None,
            "rows": rows,
        }
        for right, guessed, rows in _counts(task, predicted, y).T.tolist()
    ]


def report(task: Task, summary: dict[str, Any], names: Sequence[str] | None) -> Iterator[str]:
    scores = {"the model": summary["test_mean"]}
    scores |= {BASELINES[key]: score for key, score in summary["baselines"].items()}
    yield f"test {task.metric}, where {'lower' if task.metric == 'mae' else 'higher'} is better:"
    yield from (f"  {name:<30}{task.shown(score):>12}" for name, score in scores.items())
    if names is None or (classes := summary["runs"][-1].get("classes")) is None:
        return
    width = min(max(map(len, [*names, "class"])), 40)
    yield f"  {'class':<{width}}  precision  recall  test rows"
    for name, row in list(zip(names, classes, strict=True))[:_CLASSES_SHOWN]:
        precision, recall = (
            "-" if v is None else f"{v:.1f}" for v in (row["precision"], row["recall"])
        )
        yield f"  {name:<{width}}  {precision:>9}  {recall:>6}  {row['rows']:>9,}"
    if len(names) > _CLASSES_SHOWN:
        yield f"  and {len(names) - _CLASSES_SHOWN:,} more, which --json lists"


def verdict(task: Task, summary: dict[str, Any]) -> str | None:
    scores = summary["baselines"].items()
    unbeaten = [
        BASELINES[k] for k, score in scores if not task.is_better(summary["test_mean"], score)
    ]
    return f"the model does not beat {', nor '.join(unbeaten)}" if unbeaten else None


def _constant(problem: OneGraph) -> Tensor:
    y = problem.targets("train", 0)
    if problem.task.kind != CLASSES:
        return y.median(0, keepdim=True).values
    return ((y.bincount(minlength=problem.task.out_channels) + 0.5) / len(y)).log()[None]


def _counts(task: Task, predicted: Tensor, y: Tensor) -> Tensor:
    """For each class: the rows that are rightly predicted, that are predicted, and that have it."""
    rows = (y[predicted == y], predicted, y)
    return torch.stack([each.bincount(minlength=task.out_channels) for each in rows]).cpu()
