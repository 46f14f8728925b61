"""Each private name that the package reads exists, means what it takes it to, and may go."""

import subprocess
import sys

import pytest
import torch
import torch_geometric.nn as pyg
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from nasc_kernels.runtime import compat
from python_tests.support import small_graph


@pytest.mark.parametrize("name", compat.REQUIRED)
def test_a_name_is_there_and_its_absence_is_noticed(name, monkeypatch):
    assert name not in compat.MISSING
    monkeypatch.setattr(compat, "REQUIRED", (name, name + "_renamed"))
    assert compat.find_missing() == (name + "_renamed",)


def test_modes():
    x, seen = torch.ones(2), []
    assert not (compat.is_traced(x) or compat.in_transform() or compat.in_export())
    with FlopCounterMode(display=False):
        assert compat.is_traced(x)
    with forward_ad.dual_level():
        assert compat.in_transform()

    def inside(row):
        with compat.outside_modes():
            seen.append(torch.ones(1))
        assert compat.in_transform() and not compat.has_memory(row)
        return row.sum()

    torch.func.grad(inside)(x)
    assert compat.has_memory(seen[0])

    class Asks(torch.nn.Module):
        def forward(self, x):
            return x * (2 if compat.in_export() else 3)

    assert torch.export.export(Asks(), (x,)).module()(x)[0] == 2
    assert torch.compile(Asks(), backend="eager", fullgraph=True)(x)[0] == 3


def test_tensors():
    x = torch.nn.Parameter(torch.ones(2, 2), requires_grad=False)
    assert compat.version_of(x) + 1 == compat.version_of(x.add_(1))
    assert compat.is_view_of_parameter(x.T) and not compat.is_view_of_parameter(x + 1)
    with torch.inference_mode():
        assert compat.version_of(torch.ones(1)) is None
    assert compat.emulated_cpu_dtypes() <= {torch.bfloat16, torch.float16}
    assert callable(torch.ops.mkldnn._is_mkldnn_bf16_supported)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_and_its_recomputation_are_found(reentrant):
    seen = []

    def function(x):
        seen.append((compat.may_be_checkpointed(), *compat.enclosing_checkpoints()))
        return x.sin().sin()

    checkpoint(
        function, torch.ones(2, requires_grad=True), use_reentrant=reentrant
    ).sum().backward()
    (first, (region, again)), (second, (same, recomputation)) = seen
    assert first and second and region is same and again is None and recomputation is not None
    assert not list(compat.enclosing_checkpoints())


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_module_hooks(kind):
    module = torch.nn.Linear(2, 2)
    with getattr(module, f"register_{kind}_hook")(print):
        assert compat.has_hooks(module) and not compat.has_global_hooks()
    with getattr(torch_module, f"register_module_{kind}_hook")(print):
        assert compat.has_global_hooks() and not compat.has_hooks(module)
    assert list(compat.own_parameters(module)) == ["weight", "bias"]


@pytest.mark.parametrize(
    "method", [name for name in vars(pyg.MessagePassing) if "register" in name]
)
def test_every_hook_of_pygs_is_known(method):
    conv = pyg.GCNConv(2, 2)
    getattr(conv, method)(print)
    assert compat.message_hooks(conv) == method.removeprefix("register_") + "s"


def test_pygs_cache():
    conv = pyg.GCNConv(2, 2, cached=True)
    conv(torch.ones(12, 2), small_graph())
    assert len(getattr(conv, compat.gcn_cache_name(False))) == 2
    assert getattr(conv, compat.gcn_cache_name(True)) is None


def test_without_a_name_everything_runs_on_pygs_path_with_a_warning():
    code = """
import torch, torch_geometric.nn as pyg, warnings
x, edges = torch.randn(12, 4, requires_grad=True), torch.randint(12, (2, 40))
stock = pyg.GraphSAGE(4, 4, 2)
expected = stock(x, edges)
del torch._C._len_torch_dispatch_stack, torch._C._is_fwd_grad_enabled
import nasc_kernels as nk
with nk.record_calls() as record:
    assert torch.equal(nk.fuse(stock)(x, nk.Graph(edges, 12)), expected)
    for name in ("NASC", "FDGATII", "GCNII", "SGFormerNASC"):
        getattr(nk.models, name)(4, 4, 2, 3)(x, edges).sum().backward()
    assert torch.allclose(nk.ops.spmm(x, edges), pyg.SimpleConv()(x, edges))
assert record.fused == 0 and all("lacks torch._C._" in why for why in record.fallbacks)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("UserWarning: nasc_kernels runs no kernels, because") == 1
