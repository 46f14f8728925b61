"""Whether a command may go on from a checkpoint, and with which settings."""

from __future__ import annotations

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from nasc_kernels.train.config.settings import Settings, flag_of
from nasc_kernels.train.data.files import Contents
from nasc_kernels.train.data.preparation import Preparation
from nasc_kernels.train.data.problem import Problem
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.loop.migration import Stored

_LIMITS = ("epochs", "patience")


def settings_of(stored: Stored, given: dict[str, Any], path: Path) -> Settings:
    """The checkpoint's own settings, and not the presets, which a later release may change."""
    before = Settings(**stored["settings"])
    for name, value in given.items():
        if name not in ("runs", *_LIMITS) and value != getattr(before, name):
            raise InputError(
                f"{path} was trained with {flag_of(name)} {getattr(before, name)}, not {value}: "
                "repeat the first command with --resume"
            )
    return replace(before, **given)


def check_data(
    stored: Stored, name: str, contents: Contents, problem: Problem, now: Preparation, path: Path
) -> None:
    kept = Preparation.from_dict(stored["preparation"])
    if kept.layout and kept.layout.structure == "positions" and kept.test_targets is not None:
        is_same = kept.has_inputs_of(contents) and kept.test_targets.equal(
            problem.targets("test", 0)
        )
    elif kept.digest:
        is_same = kept.digest == now.digest
    else:
        before = (stored["arguments"][f"{side}_channels"] for side in ("in", "out"))
        is_same = (stored["dataset"], *before) == (name, problem.in_channels, now.task.out_channels)
    if not is_same:
        raise other_data(name, path)


def other_data(name: str, path: Path) -> InputError:
    return InputError(
        f"{path} was trained on other data, with other features, edges, labels or splits than "
        f"{name} has now: restore that data, or start afresh with another --checkpoint"
    )


def reopened(stored: Stored, settings: Settings, total: int) -> tuple[Stored, Settings]:
    """Reopen a lone finished run if the new limits let it go on. Say which runs they leave out."""
    before, finished = Settings(**stored["settings"]), stored["runs"]
    if not finished or all(getattr(before, name) == getattr(settings, name) for name in _LIMITS):
        return stored, settings
    if total > len(finished):
        why = "the new --epochs and --patience hold only for the runs that are not yet finished"
        warnings.warn(why, stacklevel=2)
        return stored, settings
    run = finished[-1]
    if run["diverged"]:
        why = "its loss diverged"
    elif 0 < settings.patience <= run["epochs"] - run["best_epoch"]:
        why = f"it had no better epoch after epoch {run['best_epoch']}; raise --patience too"
    elif run["epochs"] >= settings.epochs:
        why = f"it has had {run['epochs']} epochs already"
    elif len(finished) > 1 or stored["progress"] is None:
        why = "its optimizer's state was not kept; start afresh with another --checkpoint"
    else:
        return stored | {"runs": [], "curves": [], "baselines": None}, settings
    warnings.warn(f"nothing is trained, as the last run is finished: {why}", stacklevel=2)
    return stored, replace(settings, epochs=before.epochs, patience=before.patience)
