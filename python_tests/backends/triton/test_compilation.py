"""Every launch compiles for real GPUs, and well at the benchmark shapes."""

import json
import os
import subprocess
import sys

import pytest

TARGETS = ["sm_80", "sm_90", "gfx942"]


@pytest.fixture(scope="module")
def compile_offline(pytestconfig):
    def run(suites, targets=TARGETS):
        jobs = [f"{target}:{suite}" for target in targets for suite in suites]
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


@pytest.fixture(scope="module")
def report(compile_offline):
    return compile_offline(["fp32", "bf16", "edge_options", "message_forms", "preparation"])


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_is_launched(report, target):
    jobs = [kernels for job, kernels in report["kernels"].items() if job.startswith(target)]
    assert sorted({kernel["name"] for kernels in jobs for kernel in kernels}) == report["entries"]


@pytest.mark.parametrize("suite", ["fp32", "bf16"])
@pytest.mark.parametrize("target", TARGETS)
def test_no_spills_and_wide_loads(report, target, suite):
    for kernel in report["kernels"][f"{target}:{suite}"]:
        assert kernel["spilled"] == 0, kernel
        if not kernel["merge"]:  # A merge reads fp32 pieces, and sizes its tile for them.
            assert kernel["wide_loads"] > 0 and min(kernel["feature_load_bits"]) >= 128, kernel


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_other_options_and_widths(compile_offline, target):
    suites = ["other_options", "odd_widths", "widths", "dot_widths"]
    for kernels in compile_offline(suites, [target])["kernels"].values():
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
