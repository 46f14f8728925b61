"""Every launch compiles for real GPUs, and well at the benchmark shapes."""

import json
import os
import subprocess
import sys

import pytest

TARGETS = ["sm_80", "sm_90", "gfx942"]
EVERY_KERNEL = ["fp32", "edge_options", "message_forms", "preparation"]


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.fixture(scope="module")
def compile_offline(pytestconfig):
    def run(suites, target):
        jobs = [f"{target}:{suite}" for suite in suites]
        result = subprocess.run(
            [sys.executable, "-m", "python_tests.backends.triton.offline", *jobs],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr[-4000:]
        return json.loads(result.stdout.splitlines()[-1])

    return run


@pytest.mark.parametrize("target", ["sm_90", thorough("sm_80"), thorough("gfx942")])
def test_every_kernel_is_launched(compile_offline, target):
    report = compile_offline(EVERY_KERNEL, target)
    names = {kernel["name"] for kernels in report["kernels"].values() for kernel in kernels}
    assert sorted(names) == report["entries"]


@pytest.mark.parametrize(
    ("target", "suite"),
    [
        *[("sm_90", "fp32"), thorough("sm_80", "fp32"), thorough("gfx942", "fp32")],
        *[thorough("sm_90", "bf16"), thorough("sm_80", "bf16"), ("gfx942", "bf16")],
    ],
)
def test_no_spills_and_wide_loads(compile_offline, target, suite):
    (kernels,) = compile_offline([suite], target)["kernels"].values()
    assert kernels
    for kernel in kernels:
        assert kernel["spilled"] == 0, kernel
        if not kernel["merge"]:  # A merge reads fp32 pieces, and sizes its tile for them.
            assert kernel["wide_loads"] > 0 and min(kernel["feature_load_bits"]) >= 128, kernel


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_other_options_and_widths(compile_offline, target):
    suites = ["other_options", "odd_widths", "widths", "dot_widths"]
    for kernels in compile_offline(suites, target)["kernels"].values():
        assert kernels and all(kernel["registers"] > 0 for kernel in kernels)
        assert [kernel for kernel in kernels if kernel["spilled"]] == []


def test_no_kernel_exchanges_atomically(pytestconfig):
    """Triton 3.6 cannot compile that for gfx942 or gfx950, though later versions can."""
    sources = list((pytestconfig.rootpath / "nasc_kernels/backends/triton").glob("*.py"))
    assert sources and [path.name for path in sources if "atomic_xchg" in path.read_text()] == []


def test_every_kernel_that_is_kept_is_the_jits_choice(pytestconfig):
    result = subprocess.run(
        [sys.executable, "-m", "python_tests.backends.triton.relaunch"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert "every launch agrees" in result.stdout, result.stderr[-4000:]
