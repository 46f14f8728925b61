import gc
import importlib
import importlib.util
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

from python_tests import interpreter, sampling

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("DGLBACKEND", "pytorch")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Or it tries each set in a new process.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
    phases=[Phase.generate],
)
settings.load_profile("seeded")
# Hypothesis mixes in literals from whichever modules are loaded, so examples would vary by worker.
if hasattr(providers, "_get_local_constants"):
    providers._get_local_constants = providers.Constants


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    for item in sampling.left_out(items):
        item.add_marker(pytest.mark.thorough)


def pytest_collection_finish():
    """Each full collection of garbage would walk all of torch's modules, and every test."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton's bindings would report leaks at exit.


@pytest.fixture(autouse=True, scope="session")
def _faster_interpreter():
    with pytest.MonkeyPatch.context() as monkeypatch:
        if importlib.util.find_spec("triton"):
            interpreter.speed_up(monkeypatch)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _few_timings(monkeypatch):
    """No test reads the times that `compare` takes, so it need not repeat them for two seconds."""
    monkeypatch.setattr("nasc_kernels.fusion.compare._BUDGET_SECONDS", 0)


@pytest.fixture
def by_size():
    """Costs choose the twins' routes, as they do for users."""


@pytest.fixture(autouse=True)
def _twins_on_kernels(request, monkeypatch):
    """Most tests of the twins have toy graphs, and are about the kernels."""
    if "by_size" not in request.fixturenames:
        monkeypatch.setattr("nasc_kernels.routing.costs.twin_pays", lambda *_: True)
        monkeypatch.setattr("nasc_kernels.routing.costs.relations_pay", lambda *_: True)


@pytest.fixture
def any_size():
    """Toy graphs take the kernels, as they do under a chosen back end."""
    with importlib.import_module("nasc_kernels").use_backend("cpu"):
        yield


@pytest.fixture
def without_pyg_lib(monkeypatch):
    """Its softmax fails in fp64 and on empty graphs, so stock could not serve as the reference."""
    for name in ("WITH_SOFTMAX", "WITH_SEGMM"):
        monkeypatch.setattr(f"torch_geometric.typing.{name}", False)


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """A scratch copy of the real data sets in $NASC_DATA, which has the layout of PyG's loaders."""
    source = os.environ.get("NASC_DATA")
    if not source or not Path(source).is_dir():
        pytest.skip("set NASC_DATA to a folder of data sets")
    root = tmp_path_factory.mktemp("data")
    shutil.copytree(source, root, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for folder in (root, *root.rglob("*/")):
        folder.chmod(0o755)
    return root


@pytest.fixture
def one_kernel_calls(monkeypatch):
    """Sends every fp32 NASC layer to the CPU's kernel for all its steps, and lists the passes."""
    cpu, seen = importlib.import_module("nasc_kernels.backends.cpu"), []
    monkeypatch.setattr(cpu, "layer_pays", lambda rows, weight: weight.dtype == torch.float32)
    monkeypatch.setattr(cpu, "scatter_pays", lambda edges, x: False)
    for name in ("layer", "layer_backward"):
        real = getattr(cpu, name)
        monkeypatch.setattr(cpu, name, lambda *a, n=name, f=real: seen.append(n) or f(*a))
    return seen
