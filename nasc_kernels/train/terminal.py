"""How the commands meet the terminal: one line for a fault, and no work lost to a closed pipe."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn, TextIO

from nasc_kernels.runtime.measure import is_out_of_memory
from nasc_kernels.train.errors import InputError, summary


class OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


class _Forgiving:
    """A stream whose failure, as after `| head`, silences it and stops nothing."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._attempt(lambda: self._stream.write(text.encode(encoding, "replace").decode(encoding)))
        return len(text)

    def flush(self) -> None:
        self._attempt(lambda: self._stream.flush())

    def _attempt(self, action: Callable[[], object]) -> None:
        if self._stream is None:  # The process was started with this stream closed.
            return
        try:
            action()
        except OSError:
            # Python's own flush at exit would fail again.
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def run_command(name: str, action: Callable[[], None], memory_advice: str) -> int:
    """The exit status is 2 for a fault in the input, and 130 after an interruption."""

    def fail(message: str, status: int = 2) -> int:
        print(f"{name}: {' '.join(message.splitlines())}", file=sys.stderr)
        return status

    streams: list[Any] = [_Forgiving(sys.stdout), _Forgiving(sys.stderr)]
    formatted = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"{name}: warning: {message}\n"
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        try:
            action()
        except InputError as error:
            return fail(str(error))
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                return fail(f"out of memory ({summary(error)}): {memory_advice}")
            raise
        except KeyboardInterrupt as interrupt:
            is_first = os.environ.get("RANK", "0") == "0"
            return fail(str(interrupt) or "interrupted", 130) if is_first else 130
        finally:
            warnings.formatwarning = formatted
            sys.stdout.flush()
    return 0
