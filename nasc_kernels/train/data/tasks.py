"""What is predicted, its loss, and how it is scored."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels.train.errors import InputError

CLASSES, LABELS, VALUES = "single-label", "multi-label", "regression"

# The metrics that each kind of target admits; the first is its default.
_ADMITTED = {
    CLASSES: ("accuracy", "micro-f1", "roc-auc", "ap"),
    LABELS: ("micro-f1", "roc-auc", "ap"),
    VALUES: ("mae",),
}
_FEW = 20  # So many different whole numbers are always taken for classes.
METRICS = _ADMITTED[CLASSES] + _ADMITTED[VALUES]


def are_amounts(values: Tensor, name: str) -> bool:
    """Whether numbers measure something, as opposed to naming classes."""
    if (values.double() % 1 != 0).any():
        return True
    if not values.numel():
        return False
    count = values.unique().numel()
    is_numbering = values.min() >= 0 and values.max() < 1.25 * count <= 0.75 * values.numel()
    if count <= _FEW or is_numbering:
        return False
    if count > values.numel() // 5:
        return True
    if float(values.max()) - float(values.min()) > 2 * count:
        raise InputError(
            f"{name} holds {count:,} different whole numbers up to {int(values.max()):,}: add "
            "--metric mae if they are amounts to predict, or --metric accuracy if they are classes"
        )
    return False


@dataclass(frozen=True)
class Task:
    """A kind of target, the number of logits that it takes, and a metric.

    Where values are far from unit size, a model learns them less `center` and over `spread`.
    """

    kind: str
    out_channels: int
    metric: str
    center: tuple[float, ...] | None = None
    spread: tuple[float, ...] | None = None

    @classmethod
    def of(cls, y: Tensor, metric: str | None, literal: bool = False) -> Task:
        """Tell the task from the targets in use, `[items, columns]`.

        One column of whole numbers is classes, and several of 0 and 1 are labels. Anything else,
        or anything scored by "mae", is values. Unless `literal` or a metric says otherwise, one-hot
        rows are classes too, and whole numbers that seldom repeat are values.
        """
        if not y.isfinite().all():
            raise InputError("y holds NaN or inf for an item in use: leave it out of the splits")
        kind, width = VALUES, y.size(1)
        if metric is None and width == 1 and not literal and are_amounts(y[:, 0], "y"):
            metric = "mae"
        is_binary = width > 1 and bool(((y == 0) | (y == 1)).all())
        if metric in (None, "accuracy") and is_binary and not literal and (y.sum(1) == 1).all():
            kind = CLASSES
        elif (
            metric != "mae" and width == 1 and (not y.is_floating_point() or (y == y.round()).all())
        ):
            kind, width = CLASSES, max(int(y.long().max()) + 1, 2)
            stray = int(y.long().min()) if (y < 0).any() else width - 1
            if not 0 <= stray <= max(y.size(0), 2**16):
                raise InputError(
                    f"y holds the class {stray} for an item in use: number the classes from 0, "
                    "leave unlabelled items out of the splits, or add --metric mae for regression"
                )
        elif metric != "mae" and is_binary:
            kind = LABELS
        if metric is not None and metric not in _ADMITTED[kind]:
            raise InputError(
                f"--metric {metric} cannot score {kind} targets: use {' or '.join(_ADMITTED[kind])}"
            )
        return cls(kind, width, metric or _ADMITTED[kind][0])

    def scaled_for(self, y: Tensor) -> Task:
        """The task with the center and spread of these training targets, if they call for that."""
        if self.kind != VALUES:
            return self
        spread, center = torch.std_mean(y.double(), 0, correction=0)
        spread = spread.masked_fill(spread == 0, 1)
        if ((spread > 0.1) & (spread < 3) & (center.abs() < 3)).all():
            return self
        return replace(self, center=tuple(center.tolist()), spread=tuple(spread.tolist()))

    def targets(self, y: Tensor) -> Tensor:
        """`[items, columns]` targets in the form that `loss_sum` and `score` take."""
        if self.kind != CLASSES:
            return y.float()
        return y[:, 0].long() if y.size(1) == 1 else y.float().argmax(1)

    def check_outcomes(self, y: Tensor, where: str) -> None:
        """Refuse targets on which the metric has no value."""
        if self.metric in ("roc-auc", "ap") and (y == y[0]).all():
            raise InputError(
                f"{self.metric} needs both outcomes in each split, but {where} has one: "
                "mend the splits, or choose another --metric"
            )

    def loss_sum(self, logits: Tensor, y: Tensor) -> Tensor:
        """The loss summed over the items, each being the mean over its columns."""
        if self.kind == CLASSES:
            return functional.cross_entropy(logits, y, reduction="sum")
        loss = functional.l1_loss
        if self.kind == LABELS:
            loss = functional.binary_cross_entropy_with_logits  # type: ignore[assignment]
        if self.spread is not None:  # So that the weight decay means the same in any unit.
            logits, y = (side / side.new_tensor(self.spread) for side in (logits, y))
        return loss(logits, y, reduction="sum") / self.out_channels

    def score(self, logits: Tensor, y: Tensor) -> float:
        """The metric, in percent except for "mae"."""
        if self.metric == "mae":
            return (logits - y).abs().mean().item()
        if self.metric in ("roc-auc", "ap"):
            return 100 * self._ranking_score(logits.cpu(), y.cpu())
        if self.kind == CLASSES:  # With one label an item, micro-F1 is the accuracy.
            return 100 * int((logits.argmax(1) == y).sum()) / y.size(0)
        predicted, true = logits > 0, y > 0
        return 200 * int((predicted & true).sum()) / max(int(predicted.sum() + true.sum()), 1)

    def by_item(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each item's loss and, if the metric is a mean over items, its merit: higher is better."""
        if self.kind == CLASSES:
            losses = functional.cross_entropy(logits, y, reduction="none")
            is_mean = self.metric in ("accuracy", "micro-f1")
            return losses, 100.0 * (logits.argmax(1) == y) if is_mean else None
        if self.kind == LABELS:
            losses = functional.binary_cross_entropy_with_logits(logits, y, reduction="none")
            return losses.mean(1), None
        errors = (logits - y).abs().mean(1)
        return errors, -errors

    def is_better(self, score: float, than: float) -> bool:
        return score < than if self.metric == "mae" else score > than

    def _ranking_score(self, logits: Tensor, y: Tensor) -> float:
        """The mean over the columns that have both outcomes, as OGB's evaluators take it."""
        from sklearn import metrics  # Importing it takes a second, and most runs do not need it.

        self.check_outcomes(y, "this one")
        if self.kind == CLASSES:
            first = int(self.out_channels == 2)  # Of two classes, class 1 is the positive one.
            y = functional.one_hot(y, self.out_channels)[:, first:]
            logits = logits.double().log_softmax(1)[:, first:]
        columns = torch.nonzero(y.amin(0) < y.amax(0))[:, 0].tolist()
        measure = metrics.average_precision_score if self.metric == "ap" else metrics.roc_auc_score
        return float(sum(measure(y[:, c], logits[:, c]) for c in columns)) / len(columns)
