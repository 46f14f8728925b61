"""Timing several steps in turns, so that a machine's drift favours none of them."""

import math
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_ROUNDS = 5


def timed(action: Callable[[], Value], device: torch.device) -> tuple[Value, float]:
    """The result of one call, and its seconds from an idle device to an idle device."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    result = action()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start


def in_turns(
    timers: Mapping[Key, Callable[[], float | None]],
    budget: float,
    least: int = 3,
    most: float = math.inf,
    rivals: Collection[Collection[Key]] = (),
    earlier: Mapping[Key, list[float]] | None = None,
) -> dict[Key, list[float]]:
    """The times of each step, which gets about `budget` seconds over five rounds.

    Args:
        timers: Each makes one call and returns its seconds, or None to be left out altogether.
        least, most: Bounds on a step's calls, whatever the budget.
        rivals: Groups in which only the fastest step matters, so that one that takes 1.5 times as
            long as another may stop at one call.
        earlier: Times that count as calls made already.
    """
    samples = {key: [*(earlier or {}).get(key, ())] for key in timers}

    def take_turn(key: Key, share: float) -> None:
        times = samples[key]
        spent = sum(times)
        while (seconds := timers[key]()) is not None:
            times.append(seconds)
            spent += seconds
            if spent >= share * budget or len(times) >= share * most:
                return
        del samples[key]

    def is_done(key: Key) -> bool:
        times = samples[key]
        if not times or sum(times) < budget:
            return False
        group = next((group for group in rivals if key in group), ())
        others = [each for other in group for each in samples.get(other, ())]
        return len(times) >= least or min(times) > 1.5 * min(others or times)

    for round_ in range(1, _ROUNDS + 1):
        for key in list(samples):
            if not is_done(key):
                take_turn(key, round_ / _ROUNDS)
    return samples
