"""Timing contenders, with their failures as words instead of crashes."""

import gc
import re
import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nasc_kernels.runtime.measure import is_out_of_memory
from nasc_kernels.runtime.timing import Key, Value, in_turns, timed

OUT_OF_MEMORY = "out of memory"

_DGL_PREFIX = re.compile(r"^\[[\d:]+\] \S+:\d+: ")  # A clock time and a place in its source.


class Unavailable(Exception):
    """A contender cannot run here. The message says why."""


@dataclass(frozen=True)
class Failure:
    reason: str


def attempt(action: Callable[[], Value], *, ours: bool = False) -> Value | Failure:
    """Run `action`, and turn what stops a contender into a reason.

    With `ours`, only a lack of memory is turned: any other error is a fault of this library.
    """
    try:
        return action()
    except Exception as error:
        message = str(error).strip()
        if is_out_of_memory(error):
            failure = Failure(OUT_OF_MEMORY)
        elif ours:
            raise
        elif isinstance(error, Unavailable):
            failure = Failure(message)
        elif "InvalidCxxCompiler" in message:
            failure = Failure("torch.compile found no C++ compiler")
        else:
            first_line = _DGL_PREFIX.sub("", message).partition("\n")[0][:120]
            failure = Failure(f"cannot run: {type(error).__name__}: {first_line}")
    gc.collect()  # The traceback's frames held the failed step's tensors.
    torch.cuda.empty_cache()
    return failure


def interleave(
    steps: Mapping[Key, Callable[[], object]],
    device: torch.device,
    budget: float,
    least: int = 3,
    rivals: Collection[Collection[Key]] = (),
    earlier: Mapping[Key, list[float]] | None = None,
) -> dict[Key, dict[str, Any] | Failure]:
    """A summary of each warmed-up step's times by `in_turns`, or what stopped the step."""
    failures: dict[Key, Failure] = {}

    def seconds(key: Key) -> float | None:
        outcome = attempt(partial(timed, steps[key], device))
        if isinstance(outcome, Failure):
            failures[key] = outcome
            return None
        return outcome[1]

    timers = {key: partial(seconds, key) for key in steps}
    samples = in_turns(timers, budget, least, rivals=rivals, earlier=earlier)
    return {key: failures.get(key) or summarise(samples[key]) for key in steps}


def summarise(values: list[float]) -> dict[str, Any]:
    """The median of some times, with their quartiles and their number."""
    low, median, high = (
        statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    )
    return {"seconds": median, "quartiles": [low, high], "calls": len(values)}
