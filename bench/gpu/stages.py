"""What the stages run, the most valuable first."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from bench.gpu.runner import Stage

# The most seconds that each may take. With the start-up, any one ends within 8 minutes.
SECONDS = {
    "parity": 240,
    "steps": 420,
    "benchmarks": 420,
    "train": 240,
    "overhead": 420,
    "tests": 420,
    "compiled": 450,
    "products": 450,
    "sweep": 450,
    "sanitizer": 300,
}
NAMES = tuple(SECONDS)

_TESTS = "python_tests/backends/triton"
_ANY_LAYER = "GINConv TransformerConv SAGEConv-max GINEConv"
_DTYPES = ("float32", "bfloat16")
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_TRAININGS = {
    "whole": "",
    "prefetched": "--batch-size 100",
    "on-device": "--batch-size 100 --data-on-device",
    "fdgatii": "--model fdgatii",
}


def plan(out: Path, root: Path | None) -> list[Stage]:
    """All stages. With `root`, tolokers is the real graph under it."""

    def bench(name: str, words: str, *more: str) -> dict[str, list[str]]:
        command = [*_python("nasc_kernels.bench"), *words.split(), *more, "--device", "cuda"]
        return {name: [*command, "--json", str(out / f"{name}.json")]}

    def layers(name: str, dtype: str, against: str, graphs: list[str]) -> dict[str, list[str]]:
        words = f"layers --layers GATv2Conv NASCConv spmm --budget 0.3 --dtype {dtype}"
        return bench(f"{name}-{dtype}", f"{words} --against {against} --dataset", *graphs)

    def in_each_dtype(name: str, against: str, graphs: list[str]) -> dict[str, list[str]]:
        return {k: v for dtype in _DTYPES for k, v in layers(name, dtype, against, graphs).items()}

    graphs = ["arxiv-like", *(["tolokers", "--root", str(root)] if root else ["tolokers-like"])]
    compiled = in_each_dtype("compiled", "pyg-compiled csr-compiled", graphs)
    compiled |= bench("compiled-steps", "steps --budget 0.3 --ways compiled")
    train = [*_python("nasc_kernels.train"), "--device", "cuda", "--runs", "1", "--epochs", "20"]
    commands = {
        "parity": {"parity": _python("bench.gpu.parity")},
        "steps": bench("steps", "steps --budget 0.3 --ways new sampled autocast captured"),
        "benchmarks": in_each_dtype("layers", "pyg csr", graphs)
        | bench("any-layer", f"layers --layers {_ANY_LAYER} --budget 0.3 --against pyg csr"),
        "train": {
            f"train-{name}": [*train, *words.split(), "--json", str(out / f"train-{name}.json")]
            for name, words in _TRAININGS.items()
        },
        "overhead": bench("overhead", "overhead --scale 0.25"),
        "tests": {"tests": _pytest(12, _TESTS, f"--ignore={_TESTS}/test_compilation.py")},
        "compiled": compiled,
        "products": in_each_dtype("products", "pyg csr pyg-compiled", ["products-like"]),
        "sweep": {
            "sweep": [*_python("bench.gpu.sweep"), "--out", str(out)],
            "parity-after-sweep": _python("bench.gpu.parity"),
        },
    }
    options: dict[str, dict] = {
        "tests": {"environment": _ONE_THREAD, "skip": _lacking_pytest()},
        "compiled": {"warm_ups": {f"warm-up-{k}": _untimed(v) for k, v in compiled.items()}},
    }
    stages = [
        Stage(name, SECONDS[name], commands[name], **options.get(name, {})) for name in commands
    ]
    return [*stages, _sanitizer()]


def _python(module: str) -> list[str]:
    return [sys.executable, "-m", module]


def _untimed(command: list[str]) -> list[str]:
    """A benchmark that only fills the compilers' caches. Its last two words name its result."""
    return [*command[:-2], "--budget", "0.01"]


def _pytest(workers: int, *words: str) -> list[str]:
    """The tests' time is nearly all compilation, which takes a core."""
    workers = min(workers, os.cpu_count() or 1)
    parallel = ["-n", str(workers)] if find_spec("xdist") else []
    return [*_python("pytest"), "-q", "-rfEs", *parallel, *words]


def _lacking_pytest() -> str | None:
    absent = [name for name in ("pytest", "hypothesis") if not find_spec(name)]
    return f"{absent[0]} is not installed" if absent else None


def _sanitizer() -> Stage:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    tool = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    seconds = SECONDS["sanitizer"]
    if tool is None:
        return Stage(
            "sanitizer", seconds, {}, skip=f"compute-sanitizer is not on PATH or in {toolkit}"
        )
    checked = [tool, "--tool", "memcheck", "--error-exitcode", "1", "--target-processes", "all"]
    # Within one of the caching allocator's blocks, a stray access would go unseen.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} | _ONE_THREAD
    commands = {"sanitizer": [*checked, *_python("bench.gpu.parity")]}
    # Some hosts refuse the tool, even on a program that runs none of our kernels.
    probe = [*checked, sys.executable, "-c", "import torch; torch.ones(1, device='cuda').sum()"]
    return Stage("sanitizer", seconds, commands, environment=environment, probe=probe)
