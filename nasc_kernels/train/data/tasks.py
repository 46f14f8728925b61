"""What is predicted, its loss, and how it is scored."""

from __future__ import annotations

import hashlib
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
_RARE, _MOST_CODES = 0.3, 32  # A rare class has under this part of an even share.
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


def _are_labels(y: Tensor) -> bool:
    return y.size(1) > 1 and bool(((y == 0) | (y == 1)).all())


@dataclass(frozen=True)
class Task:
    """A kind of target, the number of logits that it takes, and a metric.

    Where values are far from unit size, a model learns them less `center` and over `spread`; with a
    `unit`, it so learns asinh(value / unit). `shares` are the classes' shares of the training rows.
    """

    kind: str
    out_channels: int
    metric: str
    center: tuple[float, ...] | None = None
    spread: tuple[float, ...] | None = None
    unit: float | None = None
    is_never_negative: bool = False
    shares: tuple[float, ...] | None = None

    @classmethod
    def of(cls, y: Tensor, metric: str | None) -> Task:
        """Tell the task from the targets in use, `[items, columns]`.

        One column of whole numbers that repeat is classes, and so are one-hot rows. Several columns
        of 0 and 1 are labels. Anything else, or anything scored by "mae", is values.
        """
        if not y.isfinite().all():
            raise InputError("y holds NaN or inf for an item in use: leave it out of the splits")
        kind, width = VALUES, y.size(1)
        if metric is None and width == 1 and are_amounts(y[:, 0], "y"):
            metric = "mae"
        is_binary = _are_labels(y)
        if metric in (None, "accuracy") and is_binary and (y.sum(1) == 1).all():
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

    def settled(self, y: Tensor) -> Task:
        """This task. If its kind is open, whole numbers are classes and one-hot is labels."""
        if self.kind:
            return self
        is_whole = y.size(1) == 1 and bool((y.double() % 1 == 0).all())
        metric = "accuracy" if is_whole else "micro-f1" if _are_labels(y) else "mae"
        return Task.of(y, self.metric or metric)

    def for_table(self, y: Tensor, may_rank: bool) -> Task:
        """The task that suits these training labels. With `may_rank`, ap scores a rare class."""
        if self.kind == CLASSES:
            counts = y[:, 0].bincount(minlength=self.out_channels)
            is_rare = (counts >= 3) & (counts * self.out_channels < _RARE * len(y))
            metric = "ap" if may_rank and len(counts) <= 10 and is_rare.any() else self.metric
            return replace(
                self, metric=metric, shares=tuple((counts.clamp(min=1) / len(y)).tolist())
            )
        y, unit, is_never_negative = y.double(), None, bool((y >= 0).all())
        if is_never_negative and ((y - y.mean()) ** 3).mean() > 2 * y.std(correction=0) ** 3 > 0:
            unit = float(y[y > 0].median()) / 4
            y = (y / unit).asinh()
        center, spread = (float(y.mean()),), (float(y.std(correction=0)) or 1.0,)
        return replace(
            self, center=center, spread=spread, unit=unit, is_never_negative=is_never_negative
        )

    def codes(self, y: Tensor) -> Tensor:
        """A table's targets as a few columns that are centred and about of unit size."""
        if self.shares is None:
            assert self.center is not None and self.spread is not None
            y = y if self.unit is None else (y / self.unit).asinh()
            return ((y - self.center[0]) / self.spread[0]).clamp(-4, 4).float()
        shares, count = torch.tensor(self.shares), self.out_channels
        if count <= _MOST_CODES:
            codes = ((torch.eye(count) - shares) / shares.clamp(min=0.01).sqrt())[
                :, int(count == 2) :
            ]
        else:  # A hash of each class's number gives it signs.
            hashes = (hashlib.sha256(b"%d" % at).digest()[:_MOST_CODES] for at in range(count))
            codes = torch.tensor(list(map(list, hashes))) % 2 * 2.0 - 1
            codes -= shares @ codes
        return codes[y]

    def decide(self, logits: Tensor, leaning: float) -> Tensor:
        """Each item's class. With a `leaning` of 1, as if the classes were equally frequent."""
        if leaning and self.shares is not None:
            logits = logits - leaning * logits.new_tensor(self.shares).log()
        return logits.argmax(1)

    def shown(self, score: float) -> str:
        return f"{score:.{4 if self.metric == 'mae' else 2}f}"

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
        if self.unit is not None:
            logits, y = ((side / self.unit).asinh() for side in (logits, y))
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
            scored = slice(None)
            if self.out_channels == 2:  # The positive one is the rarer where that is known.
                first = int(self.shares is None or self.shares[1] <= self.shares[0])
                scored = slice(first, first + 1)
            y = functional.one_hot(y, self.out_channels)[:, scored]
            logits = logits.double().log_softmax(1)[:, scored]
        columns = torch.nonzero(y.amin(0) < y.amax(0))[:, 0].tolist()
        measure = metrics.average_precision_score if self.metric == "ap" else metrics.roc_auc_score
        return float(sum(measure(y[:, c], logits[:, c]) for c in columns)) / len(columns)
