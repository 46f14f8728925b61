"""What a checkpoint keeps of the data, to know it again and to prepare other data alike."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.train.data.files import Contents, graphs_in
from nasc_kernels.train.data.identity import INPUTS, digest
from nasc_kernels.train.data.problem import OneGraph, Problem
from nasc_kernels.train.data.tables.layout import Layout
from nasc_kernels.train.data.tasks import Task


@dataclass(frozen=True)
class Preparation:
    """Beside these, the settings say how edges and features were changed."""

    digest: str  # Of all the data, or empty if the checkpoint's version recorded none.
    input_digest: str  # Of the part that the model reads.
    task: Task
    pooled: bool
    is_weighted: bool
    class_names: list[str] | None
    layout: Layout | None  # If the data came from tables.
    parts: Tensor | None = None  # The split of the stored model, as `Problem.parts_of` gives it.
    test_targets: Tensor | None = None
    labels: Tensor | None = None  # Those of no validation or test row, if the model reads labels.

    @classmethod
    def of(cls, contents: Contents, problem: Problem) -> Preparation:
        _, first = next(graphs_in(contents))
        return cls(
            digest(contents),
            digest(contents, INPUTS),
            problem.task,
            problem.pooled,
            problem.is_weighted,
            getattr(first, "class_names", None),
            getattr(first, "layout", None),
        )

    def has_inputs_of(self, contents: Contents) -> bool:
        """Whether the model would read what it read in training."""
        if self.layout is None or self.layout.structure != "positions" or self.parts is None:
            return digest(contents, INPUTS) == self.input_digest
        # Version 2 hashed these features with their rounding. Their training means are known too.
        x = next(graphs_in(contents))[1].x
        return len(x) == len(self.parts) and bool(x[self.parts == 0].mean(0).abs().max() < 1e-3)

    def on_split(self, problem: Problem, split: int) -> Preparation:
        parts, targets = problem.parts_of(split), problem.targets("test", split)
        labels = None
        if isinstance(problem, OneGraph) and problem.known is not None:
            y = problem.y.flatten()
            labels = y.masked_fill(parts > 0, torch.nan if y.is_floating_point() else -1)
        return replace(self, parts=parts, test_targets=targets, labels=labels)

    def as_dict(self) -> dict[str, Any]:
        layout = None if self.layout is None else self.layout.as_dict()
        return vars(self) | {"task": asdict(self.task), "layout": layout}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Preparation:
        layout = stored["layout"] and Layout.from_dict(stored["layout"])
        return replace(cls(**stored), task=Task(**stored["task"]), layout=layout)
