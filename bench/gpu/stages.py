"""What the four stages run."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from bench.gpu.runner import Stage

NAMES = ("tests", "sanitizer", "sweep", "benchmarks")

_TESTS = "python_tests/backends/triton"
_DTYPES = ("float32", "bfloat16")


def plan(out: Path, root: Path | None) -> list[Stage]:
    """All stages. With `root`, tolokers is the real graph under it."""
    graphs = ["arxiv-like", *(["tolokers", "--root", str(root)] if root else ["tolokers-like"])]
    benchmarks = {f"layers-{dtype}": _benchmark(dtype, graphs) for dtype in _DTYPES}
    # torch.compile takes longer than the measurements. Its cache is filled while nothing is timed.
    warm_ups = {
        f"warm-up-{name}": [*words, "--budget", "0.01"] for name, words in benchmarks.items()
    }
    for dtype in _DTYPES:
        against = ["--against", "pyg", "pyg-compiled", "csr"]
        benchmarks[f"products-{dtype}"] = [*_benchmark(dtype, ["products-like"]), *against]
    for name, words in benchmarks.items():
        words += ["--budget", "0.3", "--json", str(out / f"{name}.json")]
    tests = _pytest(12, _TESTS, f"--ignore={_TESTS}/test_compilation.py")
    sweep = [sys.executable, "-m", "bench.gpu.sweep", "--out", str(out)]
    return [
        Stage("tests", 110, {"tests": tests}, warm_ups, {"OMP_NUM_THREADS": "1"}),
        _sanitizer(),
        Stage("sweep", 85, {"sweep": sweep}),
        Stage("benchmarks", 220, benchmarks),
    ]


def _pytest(workers: int, *words: str) -> list[str]:
    """The tests' time is nearly all compilation, which takes a core."""
    workers = min(workers, os.cpu_count() or 1)
    parallel = ["-n", str(workers)] if find_spec("xdist") else []
    return [sys.executable, "-m", "pytest", "-q", "-rfEs", *parallel, *words]


def _benchmark(dtype: str, graphs: list[str]) -> list[str]:
    command = [sys.executable, "-m", "nasc_kernels.bench", "--device", "cuda", "--dtype", dtype]
    return [*command, "--layers", "GATv2Conv", "NASCConv", "spmm", "--dataset", *graphs]


def _sanitizer() -> Stage:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if tool is None:
        return Stage("sanitizer", 50, {}, skip=f"compute-sanitizer is not on PATH or in {toolkit}")
    files = [f"{_TESTS}/test_{family}.py" for family in ("propagate", "epilogue", "attention")]
    options = ["--tool", "memcheck", "--error-exitcode", "1", "--target-processes", "all"]
    # Within one of the caching allocator's blocks, a stray access would go unseen.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    command = [tool, *options, *_pytest(8, *files)]
    return Stage("sanitizer", 50, {"sanitizer": command}, environment=environment)
