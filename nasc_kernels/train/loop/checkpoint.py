"""The trainer's files: written atomically, marked with a version, and free of pickled code."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from nasc_kernels.train.config.build import CLASSES
from nasc_kernels.train.errors import InputError, summary

FORMAT_VERSION = 1

_KEYS = ("dataset", "settings", "model", "arguments", "state_dict", "runs", "progress")


def check_writable(path: Path) -> None:
    """Fail now, and not after hours of training."""
    if path.exists() and not path.is_file():  # Replacing a device or a pipe would destroy it.
        raise InputError(f"{path} is not a regular file: name one")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path} ({summary(error)}): choose another path") from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    path = path.resolve()  # Write through a symbolic link, and not over it.
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
        raise InputError(
            f"cannot write {path} ({summary(error)}); any earlier version is intact: free some "
            "space or choose another path"
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def save(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **contents}, file)


def load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}: check the path, or train to make it")
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file fails in torch's zip reader or its unpickler.
        raise InputError(
            f"cannot read {path} ({type(error).__name__}): give a file that nasc-train wrote"
        ) from error
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade nasc_kernels"
        )
    if version != FORMAT_VERSION or any(key not in stored for key in _KEYS):
        raise InputError(f"{path} is not a checkpoint: give a file that nasc-train wrote")
    return stored


def load_model(path: str | os.PathLike[str]) -> torch.nn.Module:
    """Rebuild the model in a checkpoint of `nasc-train`, on the CPU and in evaluation mode.

    It has the weights of the latest run's best epoch, and takes whole graphs.
    """
    stored = load(Path(path))
    model = CLASSES[stored["model"]](**stored["arguments"])
    model.load_state_dict(stored["state_dict"])
    return model.eval()
