"""Machines that cannot run the kernels, with stand-ins for their cards."""

import shutil
import sys
import sysconfig
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch_geometric.nn as pyg
import triton

import nasc_kernels as nk
from nasc_kernels import backends
from nasc_kernels.backends.triton import readiness
from python_tests.support import LAYERS, Square, assert_accurate, small_graph

CARDS = [("H100", (9, 0)), ("Tesla P100", (6, 0)), ("V100", (7, 0))]


def forget():
    for cached in ("load", "select", "_missing_kernels", "_fault_of", "_warn_once"):
        getattr(backends, cached).cache_clear()


def on_card(index, dtype=torch.float32):
    device = torch.device("cuda", index)
    return SimpleNamespace(device=device, dtype=dtype, is_cpu=False, is_cuda=True)


@pytest.fixture
def machine(monkeypatch):
    """Three cards. Gives the trials that have been launched."""
    trials = []
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: CARDS[device.index][0])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: CARDS[device.index][1])
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(readiness, "launch_trial", lambda: trials.append(1))
    monkeypatch.delenv("CC", raising=False)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        forget()
        yield trials
    forget()


def refuse():
    raise RuntimeError("libcuda.so cannot be found")


FAULTS = {
    "C compiler, and there is none": lambda patch: patch.setattr(shutil, "which", lambda _: None),
    "CC names 'no-such-cc'": lambda patch: patch.setenv("CC", "no-such-cc"),
    "Python's C headers": lambda patch: patch.setattr(sysconfig, "get_path", lambda *_: "/none"),
    "libcuda.so": lambda patch: patch.setattr(readiness, "launch_trial", refuse),
    "sm_61": lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1)),
    "Triton 3.3.1": lambda patch: patch.setattr(triton, "__version__", "3.3.1"),
    "cannot be loaded": lambda patch: patch.setitem(sys.modules, "triton", None),
}


def calls():
    x, index = torch.randn(12, 6, requires_grad=True), small_graph()
    for name in LAYERS:
        layer = Square(name)
        yield layer, layer.stock(), (x, index)
    layer, stock = nk.nn.FDGATIIConv(6).eval(), nk.nn.FDGATIIConv(6).eval()
    stock.load_state_dict(layer.state_dict())
    stock.register_propagate_forward_pre_hook(lambda *_: None)
    yield layer, stock, (x, x, index)
    stock = pyg.SimpleConv("max")  # A tensor of so few edges would stay on PyG's path anyway.
    yield nk.fuse(pyg.SimpleConv("max")), lambda x, _: stock(x, index), (x, nk.Graph(index, 12))


@pytest.mark.parametrize("fault", FAULTS)
def test_every_layer_takes_pygs_path_with_the_reason_and_one_warning(machine, monkeypatch, fault):
    real, card = backends._missing_kernels, torch.device("cuda", 0)
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        FAULTS[fault](patch)
        patch.setattr(backends, "_missing_kernels", lambda _, dtype: real(card, dtype))
        for layer, stock, args in calls():
            with nk.record_calls() as record:
                found = layer(*args)
            assert record.fused == 0 and record.fallbacks
            assert all(fault in reason for reason in record.fallbacks), record.fallbacks
            expected = stock(*args)
            grads = [torch.autograd.grad(out.sin().sum(), args[0]) for out in (found, expected)]
            assert_accurate([found, *grads[0]], [expected, *grads[1]])
        with nk.record_calls() as record:
            nk.ops.spmm(torch.ones(12, 1, dtype=torch.bfloat16), small_graph())
        assert record.fallbacks == ["spmm: on the reference back end"]
    (warning,) = [str(each.message) for each in warned if "nasc_kernels" in str(each.message)]
    assert fault in warning


def test_each_card_gets_its_own_answer_and_one_trial(machine):
    with pytest.warns(UserWarning, match="the Tesla P100 is sm_60") as warned:
        reasons = [backends.missing_kernels(on_card(index)) for index in (0, 1, 2, 0, 1, 2)]
    assert [reason is None for reason in reasons] == [True, False, True] * 2 and len(warned) == 1
    for index, name in enumerate(["triton", "reference", "triton"]):
        tensor = on_card(index, torch.bfloat16)
        assert backends.for_features(tensor, "auto") is backends.load(name)
        assert backends.for_indices(tensor) is backends.load(name)
    assert len(machine) == 2


@pytest.mark.filterwarnings("error")
def test_fp64_has_a_reason_without_a_warning_and_a_chosen_back_end_has_none(machine):
    assert "no kernels for torch.float64" in backends.missing_kernels(on_card(0, torch.float64))
    with nk.use_backend("reference"):
        assert backends.missing_kernels(on_card(1)) is None


def test_a_compiled_layer_takes_pygs_path_too(machine, monkeypatch):
    monkeypatch.setattr(backends, "_fault_of", lambda device: "no compiler")
    torch.compiler.reset()
    layer, x, index = Square("SAGEConv"), torch.randn(12, 6), small_graph()
    with pytest.warns(UserWarning, match="no compiler"), nk.record_calls() as record:
        found = torch.compile(layer, fullgraph=True, backend="eager")(x, index)
    monkeypatch.undo()
    assert (record.fused, record.fallbacks) == (0, ["SAGEConv: no compiler"])
    torch.testing.assert_close(found, layer.stock()(x, index))
