import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nasc_kernels as nk
from nasc_kernels import backends
from python_tests.support import needs_triton, small_graph

INSTRUCTION_SETS = ["baseline", "avx2", "avx512"]
CALL = "nk.ops.spmm(torch.ones(2, 1), torch.tensor([[0], [1]]))"


def python(code, **options):
    done = subprocess.run([sys.executable, *code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_use_backend_nests_and_belongs_to_its_thread():
    def fused():
        with nk.record_calls() as record:
            nk.ops.spmm(torch.ones(12, 1), small_graph())
        return record.fused

    elsewhere = []
    with nk.record_calls() as outer, nk.use_backend("reference"):
        with nk.use_backend("cpu"):
            assert fused() == 1
        assert fused() == 0
        thread = threading.Thread(target=lambda: elsewhere.append(fused()))
        thread.start()
        thread.join()
    assert (fused(), elsewhere) == (1, [1])
    assert (outer.fused, outer.fallbacks) == (1, ["spmm: on the reference back end"])


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("where", ["another thread", "after the block"])
def test_a_recomputation_uses_the_back_ends_of_its_forward(where, is_reentrant, monkeypatch):
    used, conv = [], nk.nn.SAGEConv(3, 3)
    x, index = torch.randn(12, 3, requires_grad=True), small_graph()

    def spy(name, kernel):
        real = getattr(backends.load(name), kernel)
        monkeypatch.setattr(backends.load(name), kernel, lambda *a: used.append(name) or real(*a))

    for name in ("cpu", "reference"):
        for kernel in ("survey", "same_contents", "propagate"):
            spy(name, kernel)

    def region(x):
        x = conv(x, index.clone())
        with nk.use_backend("cpu"):
            x = nk.ops.spmm(x, index)
        return nk.ops.spmm(x, index).sin()

    with nk.use_backend("reference"):
        loss = checkpoint(region, x, use_reentrant=is_reentrant).sum()
        forward = used.copy()
        if where == "another thread":  # As autograd's own, in which a GPU's backward runs.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(loss.backward).result()
    if where == "after the block":
        loss.backward()
    assert forward == ["reference"] * 2 + ["cpu"] * 2 + ["reference"] * 2
    assert used[6:12] == forward


def test_an_unknown_back_end():
    with (
        pytest.raises(ValueError, match=r"name must be one of .* got 'cuda'"),
        nk.use_backend("cuda"),
    ):
        pass


@needs_triton
def test_triton_refuses_fp64():
    with nk.use_backend("triton"), pytest.raises(TypeError, match=r"got torch\.float64"):
        nk.ops.spmm(torch.ones(12, 1).double(), small_graph())


def test_without_the_extension_it_warns_once_and_without_triton_it_says_so():
    code = f"""
import sys, warnings
sys.modules["nasc_kernels._C"] = sys.modules["triton"] = None
import torch, nasc_kernels as nk
warnings.simplefilter("always")
print({CALL}.tolist(), {CALL}.double().tolist())
from nasc_kernels.__main__ import main
main()
"""
    done = python(["-c", code])
    assert done.stdout.startswith("[[0.0], [1.0]] [[0.0], [1.0]]")
    assert done.stderr.count("slow path") == 1 and "C++17 compiler" in done.stderr
    assert "the triton back end cannot be loaded" in done.stdout


@pytest.mark.thorough
@needs_triton
def test_a_triton_that_is_too_old_means_the_reference_and_one_warning():
    code = """
import warnings, torch, triton
from nasc_kernels import backends
if not triton.__version__.startswith("3.3."):
    triton.__version__ = "3.3.1"
warnings.simplefilter("always")
for dtype in (torch.float32, torch.bfloat16):
    assert backends.select("auto", "cuda", dtype) is backends.load("reference")
"""
    warned = python(["-c", code]).stderr
    assert warned.count("slow path") == 1 and "Triton 3.3.1 cannot compile" in warned


@pytest.mark.thorough
def test_a_binary_from_other_sources_is_refused():
    code = f"""
import torch, nasc_kernels as nk, nasc_kernels._C
nasc_kernels._C.INTERFACE += 1
print({CALL}.tolist())
"""
    done = python(["-c", code])
    assert done.stdout.startswith("[[0.0], [1.0]]")
    assert "built from another version" in done.stderr and "reinstall" in done.stderr


@pytest.mark.thorough
def test_the_cpu_path_needs_no_triton_and_the_report_names_its_instruction_set():
    code = f"""
import runpy, sys
sys.modules["triton"] = None
import torch, nasc_kernels as nk
with nk.record_calls() as record:
    {CALL}
assert record.fused == 1 and not any("backends.triton" in name for name in sys.modules)
runpy.run_module("nasc_kernels", run_name="__main__")
"""
    report = python(["-c", code]).stdout
    assert torch.__version__.split("+")[0] in report
    assert any(f"ready ({name}," in report for name in INSTRUCTION_SETS)


@pytest.mark.thorough
def test_the_instruction_set_can_be_lowered_and_a_wrong_name_is_an_error(monkeypatch):
    def run_with(name, code):
        monkeypatch.setenv("NASC_INSTRUCTION_SET", name)
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    # The extension chooses as it loads. Loading it alone spares each process the import of torch.
    alone = f"import sys; sys.path += {nk.__path__}; import _C; print(_C.INSTRUCTION_SET)"
    found = [run_with(name, alone).stdout.strip() for name in INSTRUCTION_SETS]
    best = INSTRUCTION_SETS.index(found[-1])
    assert found == [INSTRUCTION_SETS[min(i, best)] for i in range(3)]
    refused = run_with("avx3", "import nasc_kernels.backends.cpu").stderr
    assert "NASC_INSTRUCTION_SET is 'avx3'" in refused
