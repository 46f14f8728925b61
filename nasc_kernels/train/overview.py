"""The few lines in which `nasc-train` says what it understood of the data."""

from __future__ import annotations

from collections.abc import Iterator

from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.files import Contents
from nasc_kernels.train.data.problem import OneGraph, Problem
from nasc_kernels.train.data.splits import PARTS
from nasc_kernels.train.data.tasks import CLASSES, VALUES

_DIRECTIONS = {
    "given": "directed as given",
    "flipped": "directed against the given way",
    "undirected": "undirected, so each link counts twice",
}
_CLASSES_SHOWN = 8


def overview(name: str, contents: Contents, problem: Problem, settings: Settings) -> Iterator[str]:
    task = problem.task
    yield f"{name}: {problem}, {problem.in_channels:,} features, {task.kind}"
    yield from (f"  {note}" for note in getattr(contents, "notes", ()))
    yield f"  edges: {_DIRECTIONS[settings.edges]}{'; weighted' * problem.is_weighted}"
    goal = f"{task.out_channels:,} {'values' if task.kind == VALUES else 'labels'} at once"
    if task.kind == CLASSES:
        names = getattr(contents, "class_names", None) or []
        shown = ", ".join(names[:_CLASSES_SHOWN]) + ", ..." * (len(names) > _CLASSES_SHOWN)
        goal = f"one of {task.out_channels:,} classes" + f" ({shown})" * bool(names)
        if len(names) > _CLASSES_SHOWN and all(name.isdecimal() for name in names):
            goal += ", or with --metric mae an amount"
    elif task.kind == VALUES and task.out_channels == 1:
        goal = "an amount" + " that is skewed" * (task.unit is not None)
    metric = task.metric
    if metric == "ap" and task.shares is not None and len(task.shares) == 2:
        rare = int(task.shares[1] <= task.shares[0])
        metric += f", the average precision for {names[rare]} ({task.shares[rare]:.1%} of the rows)"
    yield f"  task: predict {goal}, scored by {metric}"
    rest, *counts = (problem.parts_of(0).long() + 1).bincount(minlength=4).tolist()
    sizes = ", ".join(f"{count:,} {part}" for count, part in zip(counts, PARTS, strict=True))
    first = f" 1 of {problem.num_splits}" * (problem.num_splits > 1)
    others = "to predict" if isinstance(problem, OneGraph) and problem.is_table else "in no part"
    yield f"  split{first}: {sizes}" + f"; {rest:,} {others}" * (rest > 0)
