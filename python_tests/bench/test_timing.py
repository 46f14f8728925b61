"""The timing rules, on a clock that only the steps advance."""

import sys
from types import SimpleNamespace

import pytest
import torch

from nasc_kernels.bench.harness import power
from nasc_kernels.bench.harness.timing import OUT_OF_MEMORY, Failure, attempt, interleave
from nasc_kernels.runtime import timing

CPU = torch.device("cpu")


@pytest.fixture
def costing(monkeypatch):
    clock = SimpleNamespace(now=0.0, order=[])
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def step(name, seconds):
        def run():
            clock.now += seconds
            clock.order.append(name)

        return run

    return step, clock.order


def test_steps_take_turns_within_the_budget(costing):
    step, order = costing
    found = interleave({"a": step("a", 1), "b": step("b", 2)}, CPU, budget=10)
    assert "".join(order) == "aab" * 5
    assert found["b"] == {"seconds": 2, "quartiles": [2, 2], "calls": 5}


def test_only_slow_steps_that_decide_nothing_are_cut_short(costing):
    step, _ = costing
    costs = {"fused": 2, "best": 20, "close": 25, "far": 60}
    steps = {name: step(name, cost) for name, cost in costs.items()}
    found = interleave(steps, CPU, budget=1, rivals=[["best", "close", "far"]])
    assert [record["calls"] for record in found.values()] == [3, 3, 3, 1]


def test_quick_steps_stop_at_the_most_calls_and_still_take_turns():
    order = []
    timers = {name: lambda name=name: order.append(name) or 0.001 for name in "ab"}
    assert timing.in_turns(timers, budget=1, most=10)["a"] == [0.001] * 10
    assert "".join(order) == "aabb" * 5


def test_an_earlier_time_spares_a_call(costing):
    step, order = costing
    found = interleave({"a": step("a", 4)}, CPU, budget=1, earlier={"a": [6]})
    assert order == ["a", "a"] and found["a"] == {"seconds": 4, "quartiles": [4, 5], "calls": 3}


def test_a_step_that_runs_out_of_memory_leaves_the_others_timed(costing):
    step, _ = costing
    found = interleave({"big": lambda: torch.empty(2**58), "a": step("a", 1)}, CPU, budget=5)
    assert found["big"] == Failure(OUT_OF_MEMORY) and found["a"]["calls"] == 5


def test_a_baselines_error_is_a_reason_but_ours_is_raised():
    assert attempt(lambda: 1 / 0) == Failure("cannot run: ZeroDivisionError: division by zero")
    with pytest.raises(ZeroDivisionError):
        attempt(lambda: 1 / 0, ours=True)
    assert attempt(lambda: bytearray(sys.maxsize), ours=True) == Failure(OUT_OF_MEMORY)


def test_power_is_the_mean_of_readings_under_load():
    readings, steps = iter([100, 200, 300, 400, 500]), []
    assert power.mean_watts(lambda: steps.append(1), readings.__next__, CPU, settle=0.05) == 300
    assert steps and power.meter(CPU) is None
