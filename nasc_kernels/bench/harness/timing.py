"""Interleaved timing under a budget, and failures as words instead of crashes."""

import gc
import re
import statistics
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

OUT_OF_MEMORY = "out of memory"

_ROUNDS = 5
_DGL_PREFIX = re.compile(r"^\[[\d:]+\] \S+:\d+: ")  # A clock time and a place in its source.
_MEMORY_MESSAGES = ("can't allocate memory", "out of memory", "bad_alloc", "not enough memory")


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
        if isinstance(error, MemoryError) or any(text in message for text in _MEMORY_MESSAGES):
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


def timed(action: Callable[[], Value], device: torch.device) -> tuple[Value, float]:
    """The result of one call, and its seconds from an idle device to an idle device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    result = action()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start


def interleave(
    steps: Mapping[Key, Callable[[], object]],
    device: torch.device,
    budget: float,
    least: int = 3,
    rivals: Collection[Collection[Key]] = (),
    earlier: Mapping[Key, list[float]] | None = None,
) -> dict[Key, dict[str, Any] | Failure]:
    """Time warmed-up steps in turns, giving each about `budget` seconds over five rounds.

    A step that is too slow for that still gets `least` calls. In a group of `rivals` only the
    fastest decides a ratio, so one that takes 1.5 times as long as another may stop at one call.
    `earlier` holds times that count as calls made already.
    """
    samples: dict[Key, list[float]] = {key: [*(earlier or {}).get(key, ())] for key in steps}
    failures: dict[Key, Failure] = {}

    def take_turn(key: Key, until: float) -> None:
        times = samples[key]
        spent = sum(times)
        while True:
            times.append(timed(steps[key], device)[1])
            spent += times[-1]
            if spent >= until:
                return

    def is_done(key: Key) -> bool:
        times = samples[key]
        if sum(times) < budget:
            return False
        group = next((group for group in rivals if key in group), ())
        others = [each for other in group if other not in failures for each in samples[other]]
        return len(times) >= least or min(times) > 1.5 * min(others or times)

    for round_ in range(1, _ROUNDS + 1):
        for key in steps:
            if key not in failures and not (samples[key] and is_done(key)):
                outcome = attempt(partial(take_turn, key, budget * round_ / _ROUNDS))
                if isinstance(outcome, Failure):
                    failures[key] = outcome
    return {key: failures.get(key) or summarise(times) for key, times in samples.items()}


def summarise(values: list[float]) -> dict[str, Any]:
    """The median of some times, with their quartiles and their number."""
    low, median, high = (
        statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    )
    return {"seconds": median, "quartiles": [low, high], "calls": len(values)}
