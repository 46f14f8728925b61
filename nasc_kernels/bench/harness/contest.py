"""The rules that every command follows: prove, compare, weigh, then time in turns."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import nasc_kernels as nk
from nasc_kernels.bench.harness.timing import Failure, attempt, interleave
from nasc_kernels.runtime.measure import peak_memory
from nasc_kernels.runtime.timing import timed

# Largest relative error, by norm, of (outputs, gradients) against fp32. Gradients get more room
# since a ReLU whose input rounds to the other side of zero changes a whole term of them.
TOLERANCES = {
    torch.float32: (1e-4, 1e-2),
    torch.float16: (5e-3, 5e-2),
    torch.bfloat16: (3e-2, 1.5e-1),
}

_ERRORS = ("output_error", "gradient_error")
_LONG_STEP = 0.5  # seconds, beside which the memory profiler's own cost is nothing


class BenchmarkError(Exception):
    """The run cannot give an honest figure. The command prints the message and fails."""


@dataclass
class Entry:
    """A contender in a contest.

    Attributes:
        step: What is timed; None once the contender has dropped out.
        group: Baselines that compute the same thing share one.
        earlier: Times that count in the race although they were taken before it.
        record: Its row of the JSON, which holds "failure" if it has.
    """

    ours: bool
    step: Callable[[], Any] | None = None
    group: str | None = None
    earlier: list[float] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)

    def run(self, action: Callable[[], Any] | None) -> Any:
        """The result of `action`, or None if the contender is out or drops out over it."""
        if action is None or "failure" in self.record:
            return None
        outcome = attempt(action, ours=self.ours)
        if isinstance(outcome, Failure):
            self.drop(outcome)
            return None
        return outcome

    def weigh(self, step: Callable[[], Any], device: torch.device) -> None:
        """Record a step's peak memory. A long step's time is kept too, to spare a call."""
        times = []
        peak = self.run(lambda: peak_memory(lambda: times.append(timed(step, device)[1]), device))
        if peak is not None:
            self.record["peak_bytes"] = peak
            self.earlier = times if times[0] > _LONG_STEP else []

    def drop(self, failure: Failure) -> None:
        self.step = None
        self.record.clear()
        self.record["failure"] = failure.reason


def on_kernels(label: str, step: Callable[[], Any]) -> Any:
    """Run a fused step, and refuse to go on unless all of it ran on the kernels."""
    with nk.record_calls() as calls:
        result = step()
    if calls.fallbacks or not calls.fused:
        reason = calls.fallbacks[0] if calls.fallbacks else "no call reached one"
        raise BenchmarkError(f"{label} did not run on a fused kernel: {reason}")
    return result


def compare(
    label: str,
    entry: Entry,
    found: Sequence[Tensor],
    expected: Sequence[Tensor],
    baselines: Iterable[Entry] = (),
) -> None:
    """Record how far an output and its gradients are from the expected ones.

    A wrong fused result ends the run. An inexact baseline is marked and stays in the contest.
    Where half precision takes even the best of `baselines` near the tolerance, as in a gradient
    that mostly cancels, the fused result may be twice as far off as that one.
    """
    errors = [_relative_error(a, b) for a, b in zip(found, expected, strict=True)]
    worst, agrees = (errors[0], max(errors[1:], default=0.0)), True
    others = [other.record for other in baselines if entry.ours and not other.ours]
    for key, error, limit in zip(_ERRORS, worst, TOLERANCES[found[0].dtype], strict=True):
        best = min((other[key] for other in others if other.get(key) is not None), default=0.0)
        agrees &= error <= max(limit, 2 * best)
        entry.record[key] = error if math.isfinite(error) else None
    entry.record["agrees"] = agrees
    if entry.ours and not agrees:
        raise BenchmarkError(
            f"{label}: the fused result differs from the unfused one, "
            f"by {worst[0]:.1e} in the output and {worst[1]:.1e} in a gradient"
        )


def race(entries: Mapping[Any, Entry], device: torch.device, budget: float, least: int = 3) -> None:
    """Time the entries that are still in, and put the times in their records."""
    steps: dict[Hashable, Callable[[], Any]] = {
        key: entry.step for key, entry in entries.items() if entry.step is not None
    }
    groups = {entry.group for entry in entries.values()} - {None}
    rivals = [[key for key in steps if entries[key].group == group] for group in groups]
    earlier = {key: entry.earlier for key, entry in entries.items()}
    for key, outcome in interleave(steps, device, budget, least, rivals, earlier).items():
        if isinstance(outcome, Failure):
            entries[key].drop(outcome)
        else:
            entries[key].record.update(outcome)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    error = float(torch.dist(found.float(), expected.float()))
    error /= max(float(torch.linalg.vector_norm(expected.float())), 1e-30)
    return math.inf if math.isnan(error) else error
