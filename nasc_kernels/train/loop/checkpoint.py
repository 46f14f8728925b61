"""The checkpoint: marked with a version, checked for damage, and free of pickled code.

| key | contents |
|---|---|
| `dataset`, `settings`, `model`, `arguments` | what was asked for, and how to build the model |
| `state_dict` | the best weights of the last finished run, or of the first run so far |
| `runs`, `curves` | each finished run's result, and its figures epoch by epoch |
| `progress` | what `Run.resume` needs for the run numbered `progress["run"]`, or None |
| `preparation` | the fields of a `Preparation` |
| `baselines` | the test scores of simpler guesses, once a model of tables is finished |
"""

from __future__ import annotations

import io
import os
import zipfile
from pathlib import Path

import torch

from nasc_kernels.train.config.build import build_model
from nasc_kernels.train.data.preparation import Preparation
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.loop.migration import Stored, from_version_1, from_version_2
from nasc_kernels.train.outputs import replacing

FORMAT_VERSION = 3

_KEYS = ("dataset", "settings", "model", "arguments", "state_dict", "runs", "progress")


def save(path: Path, contents: Stored) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with replacing(path) as file:
            torch.save({"format_version": FORMAT_VERSION, **contents}, file)
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def load(path: Path) -> Stored:
    """The contents, in the form of the current version."""
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}: check the path, or train to make it")
    try:
        stored = torch.load(_verified(path), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file fails in zipfile, or in torch's unpickler.
        raise InputError(
            f"cannot read {path} ({type(error).__name__}): it is damaged, or is not a file that "
            "nasc-train wrote"
        ) from error
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade nasc_kernels"
        )
    if version not in (1, 2, 3) or any(key not in stored for key in _KEYS):
        raise InputError(f"{path} is not a checkpoint: give a file that nasc-train wrote")
    for migrate in (from_version_1, from_version_2)[version - 1 :]:
        stored = migrate(stored)
    return stored


def load_model(path: str | os.PathLike[str]) -> torch.nn.Module:
    """Rebuild the model in a checkpoint of `nasc-train`, on the CPU and in evaluation mode.

    It has the weights of the last finished run's best epoch. It takes features and edges as they
    were prepared for training, which `load_predictor` does by itself.
    """
    return model_of(load(Path(path)))


def model_of(stored: Stored) -> torch.nn.Module:
    task = Preparation.from_dict(stored["preparation"]).task
    model = build_model(stored["model"], stored["arguments"], task)
    model.load_state_dict(stored["state_dict"])
    return model.eval()


def _verified(path: Path) -> io.BytesIO:
    """A new archive of the entries that match their checksums, which torch does not compare."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for entry in source.infolist():
            target.writestr(entry.filename, source.read(entry))
    copy.seek(0)
    return copy
