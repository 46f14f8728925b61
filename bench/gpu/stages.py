"""What the stages run, the most valuable first."""

import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from bench.gpu.runner import Stage

# Each stage's share of a whole run. With the start-up, the first three end within 10 minutes, and
# all within 30. What a stage leaves goes to the next ones.
SECONDS = {
    "parity": 210,
    "headline": 140,
    "compiled": 220,
    "edge-kernels": 180,
    "break-even": 100,
    "steps": 170,
    "edges": 80,
    "benchmarks": 100,
    "train": 60,
    "sanitizer": 90,
    "tests": 80,
    "products": 80,
    "overhead": 60,
    "sweep": 200,
}
NAMES = tuple(SECONDS)

_HEADLINE = "GATv2Conv GATConv GCNConv SAGEConv GCN2Conv NASCConv"
_TESTS = "python_tests/backends/triton"
_ANY_LAYER = "GINConv TransformerConv SAGEConv-max GINEConv"
_FAMILIES = "GATv2Conv NASCConv spmm"
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
_TRAININGS = {
    "whole": "",
    "prefetched": "--batch-size 100",
    "on-device": "--batch-size 100 --data-on-device",
    "fdgatii": "--model fdgatii",
}


def plan(out: Path, root: Path | None) -> list[Stage]:
    """All stages. With `root`, tolokers is the real graph under it."""
    from nasc_kernels.bench.cases.published import KERNEL_CASES  # torch belongs on the clock.

    def bench(name: str, words: str, *more: str) -> dict[str, list[str]]:
        command = [*_python("nasc_kernels.bench"), *words.split(), *more, "--device", "cuda"]
        return {name: [*command, "--json", str(out / f"{name}.json")]}

    def layers(name: str, names: str, against: str, graphs: str) -> dict[str, list[str]]:
        words = f"layers --layers {names} --budget 0.2 --against {against} --dataset {graphs}"
        return bench(name, words, *(["--root", str(root)] if root else []))

    def edge_kernels(name: str, cases: str) -> dict[str, list[str]]:
        return bench(name, f"edges --cases {cases} --budget 0.2 --copies 8 --against compiled")

    edge_parity = _python("bench.gpu.edge_parity")
    large = "tolokers arxiv-like" if root else "tolokers-like arxiv-like"
    rivals, graphs = "pyg csr pyg-compiled csr-compiled", f"cora-like {large}"
    compiled_steps = bench("compiled-steps", "steps --budget 0.2 --ways compiled")
    train = [*_python("nasc_kernels.train"), "--device", "cuda", "--runs", "1", "--epochs", "20"]
    commands = {
        "parity": {"parity": _python("bench.gpu.parity")},
        "headline": layers("headline", _HEADLINE, "pyg csr", graphs),
        "compiled": layers("compiled", _HEADLINE, rivals, graphs),
        "edge-kernels": {"edge-kernel-parity": [*edge_parity, "kernels"]}
        | edge_kernels("edge-kernels", "kernels"),
        "break-even": {"break-even": [*_python("bench.gpu.break_even"), "--out", str(out)]},
        "steps": bench("steps", "steps --budget 0.2 --ways new sampled autocast captured")
        | compiled_steps,
        "edges": {"edge-parity": [*edge_parity, "networks"]}
        | bench("edges", "edges --cases networks --budget 0.2 --copies 16 --against checkpointed"),
        "benchmarks": layers("bfloat16", f"{_FAMILIES} --dtype bfloat16", "pyg csr", large)
        | layers("any-layer", f"spmm {_ANY_LAYER}", "pyg csr", large),
        "train": {
            f"train-{name}": [*train, *words.split(), "--json", str(out / f"train-{name}.json")]
            for name, words in _TRAININGS.items()
        },
        "tests": {"tests": _pytest(12, _TESTS, f"--ignore={_TESTS}/test_compilation.py")},
        "products": layers("products", _FAMILIES, "pyg csr", "products-like"),
        "overhead": bench("overhead", "overhead --scale 0.25"),
        "sweep": {
            "sweep": [*_python("bench.gpu.sweep"), "--out", str(out)],
            "parity-after-sweep": _python("bench.gpu.parity"),
            "edge-parity-after-sweep": [*edge_parity, "kernels"],
        },
    }
    compiling = {
        name: _untimed(command)
        for layer in _HEADLINE.split()
        for rival in ("pyg-compiled", "csr-compiled")[: 1 if layer.startswith("GAT") else 2]
        for name, command in layers(f"warm-up-{layer}-{rival}", layer, rival, graphs).items()
    }
    compiling_edges = {
        name: _untimed(command)
        for case in KERNEL_CASES
        for name, command in edge_kernels(f"warm-up-{case}", case).items()
    }
    options: dict[str, dict] = {
        "tests": {"environment": _ONE_THREAD, "skip": _lacking_pytest()},
        "compiled": {"warm_ups": compiling},
        "edge-kernels": {"warm_ups": compiling_edges},
    }
    stages = {
        name: Stage(name, SECONDS[name], commands[name], **options.get(name, {}))
        for name in commands
    }
    return [stages.get(name) or _sanitizer() for name in NAMES]


def shown(name: str, out: Path) -> str | None:
    """The table that is printed after a command, from as much as it has measured."""
    from bench.gpu import break_even  # These import torch, which belongs on the clock.
    from nasc_kernels.bench.commands.layer_tables import summary

    # Where both are there, the partial file is from the later run.
    paths = [path for end in ("partial.json", "json") if (path := out / f"{name}.{end}").exists()]
    if not paths or name not in ("headline", "compiled", "break-even"):
        return None
    found = json.loads(paths[0].read_text(encoding="utf-8"))
    table = break_even.table(found["series"]) if name == "break-even" else summary(found["rows"])
    return table.text()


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
