"""What a checkpoint keeps of the data, to know it again and to prepare other data alike."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from nasc_kernels.train.data.files import Contents, graphs_in
from nasc_kernels.train.data.identity import INPUTS, digest
from nasc_kernels.train.data.problem import Problem
from nasc_kernels.train.data.tables.graph import Layout
from nasc_kernels.train.data.tasks import Task


@dataclass(frozen=True)
class Preparation:
    """Beside these, the settings say how edges and features were changed."""

    digest: str  # Of all the data.
    input_digest: str  # Of the part that the model reads.
    task: Task
    literal: bool  # As in `Task.of`.
    pooled: bool
    is_weighted: bool
    class_names: list[str] | None
    layout: Layout | None  # If the data came from tables.
    parts: Tensor | None = None  # The split of the stored model, as `Problem.parts_of` gives it.
    test_targets: Tensor | None = None

    @classmethod
    def of(cls, contents: Contents, problem: Problem, literal: bool) -> Preparation:
        _, first = next(graphs_in(contents))
        return cls(
            digest(contents),
            digest(contents, INPUTS),
            problem.task,
            literal,
            problem.pooled,
            problem.is_weighted,
            getattr(first, "class_names", None),
            getattr(first, "layout", None),
        )

    def on_split(self, problem: Problem, split: int) -> Preparation:
        parts, targets = problem.parts_of(split), problem.targets("test", split)
        return replace(self, parts=parts, test_targets=targets)

    def as_dict(self) -> dict[str, Any]:
        layout = None if self.layout is None else self.layout.as_dict()
        return vars(self) | {"task": asdict(self.task), "layout": layout}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Preparation:
        layout = stored["layout"] and Layout.from_dict(stored["layout"])
        return replace(cls(**stored), task=Task(**stored["task"]), layout=layout)
