"""The error that the command line shows as one line."""

from __future__ import annotations

import psutil


class InputError(ValueError):
    """A fault in the user's flags or files. The message says what to do about it."""


class Diverged(InputError):
    """A run's loss was not finite after its first epoch."""


def check_memory(size: int, what: str) -> None:
    """Refuse now what the system would kill the process for later."""
    if size > (total := psutil.virtual_memory().total):
        raise InputError(
            f"{what} would take {size / 2**30:,.0f} GiB, "
            f"and this machine has {total / 2**30:,.0f} GiB of memory"
        )


def summary(error: BaseException) -> str:
    """Another library's error in a few words, to be quoted inside our one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__
