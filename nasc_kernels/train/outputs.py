"""Writing the commands' files: checked before the work begins, and replaced whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from nasc_kernels.runtime.files import atomically, draft_of
from nasc_kernels.train.errors import InputError, summary


def check_outputs(outputs: Mapping[str, Path | None], inputs: Mapping[str, Path | None]) -> None:
    """Fail now, and not after hours of training. The keys are the flags that gave the paths."""
    taken = {os.path.realpath(path): flag for flag, path in inputs.items() if path is not None}
    for flag, path in outputs.items():
        if path is None:
            continue
        if (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
            raise InputError(f"{other} and {flag} are the same file: rename one")
        try:
            target = path.resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists() and not target.is_file():  # A device or a pipe would be destroyed.
                raise InputError(f"{path} is not a regular file: name one")
            probe = draft_of(target) if target.exists() else target
            probe.touch(exist_ok=False)
            probe.unlink()
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or summary(error)
            raise InputError(f"cannot write {path} ({cause}): choose another path") from error


def check_kind(path: Path | None, flag: str, is_its_kind: Callable[[Path], bool]) -> None:
    """A flag replaces only a file of the kind that it writes."""
    if path is None or not path.exists() or not path.stat().st_size:
        return
    with suppress(OSError, InputError):
        if is_its_kind(path):
            return
    raise InputError(
        f"{path} exists, and is not a file that {flag} wrote: choose another path, or remove it"
    )


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """`atomically`, with an error that tells the user what to do."""
    try:
        with atomically(path) as draft:
            yield draft
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError.
        raise InputError(
            f"cannot write {path} ({summary(error)}); any earlier version is intact: free some "
            "space or choose another path"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """`drafting`, as an open file."""
    with drafting(path) as draft, draft.open("wb") as file:
        yield file
