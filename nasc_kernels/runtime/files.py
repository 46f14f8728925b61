"""Replacing a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """The path of a draft that takes the place of `path` once it is complete and on the disk."""
    path = path.resolve()  # Write through a symbolic link, and not over it.
    draft = draft_of(path)
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def draft_of(path: Path) -> Path:
    return path.with_name(f".nasc-{secrets.token_hex(6)}.tmp")
