"""Stages of commands, each under its own clock."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
DEADLINE = "NASC_DEADLINE"  # In a command's environment: the `time.time()` at which it is stopped.

LONGEST = 540  # The seconds to which spare time may stretch a stage.

PASSED, SKIPPED, FAILED, OUT_OF_TIME = "passed", "not run", "failed", "out of time"


@dataclass(frozen=True)
class Stage:
    """Commands that run one after another.

    Attributes:
        seconds: The time for all that it runs.
        commands: By name, which is also the stem of the command's log.
        warm_ups: Commands that first run side by side, for up to half the time, to fill caches.
            How they end does not count.
        skip: Why the stage cannot run here, if so.
        probe: A command that fails where the stage cannot run.
    """

    name: str
    seconds: float
    commands: dict[str, list[str]]
    warm_ups: dict[str, list[str]] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    skip: str | None = None
    probe: list[str] | None = None


class Outcome(NamedTuple):
    name: str
    status: str
    seconds: float = 0.0
    detail: str = ""


def run_stages(
    stages: Sequence[Stage], out: Path, scale: float = 1.0, spare: float = 0.0
) -> Generator[Outcome, None, None]:
    """One outcome a command. A failure stops nothing, since time on a GPU may be hard to get.

    A stage has its share, and up to `LONGEST` also `spare` and the time that earlier ones left.
    """
    due = time.time() + spare
    for stage in stages:
        start, skip, share = time.time(), stage.skip, scale * stage.seconds
        due += share
        deadline = start + max(share, min(due - start, LONGEST))
        environment = os.environ | stage.environment | {DEADLINE: str(deadline)}
        if stage.probe and not skip:
            probed = _run("", stage.probe, out / f"{stage.name}-probe.log", environment, deadline)
            skip = None if probed.status == PASSED else f"this machine refuses it: {probed.detail}"
        if skip:
            yield Outcome(stage.name, SKIPPED, detail=skip)
            continue
        with contextlib.ExitStack() as stack, contextlib.suppress(subprocess.TimeoutExpired):
            helpers = [
                stack.enter_context(_started(command, out / f"{name}.log", environment))
                for name, command in stage.warm_ups.items()
            ]
            for helper in helpers:
                helper.wait((start + deadline) / 2 - time.time())
        for name, command in stage.commands.items():
            yield _run(name, command, out / f"{name}.log", environment, deadline)


def _run(
    name: str, command: list[str], log: Path, environment: dict[str, str], deadline: float
) -> Outcome:
    start = time.time()
    if start >= deadline:
        return Outcome(name, OUT_OF_TIME, detail="not started")
    try:
        with _started(command, log, environment) as process:
            code = process.wait(deadline - start)
    except subprocess.TimeoutExpired:
        return Outcome(name, OUT_OF_TIME, time.time() - start, f"see {log.name}")
    except OSError as error:
        return Outcome(name, FAILED, detail=str(error))
    if code:
        return Outcome(name, FAILED, time.time() - start, f"exit status {code}; see {log.name}")
    return Outcome(name, PASSED, time.time() - start)


@contextlib.contextmanager
def _started(
    command: list[str], log: Path, environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """A running command. On the way out it is stopped, with every process that it started."""
    with log.open("w") as file:
        print("$", shlex.join(command), file=file, flush=True)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
