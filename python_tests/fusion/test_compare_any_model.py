"""`compare` works on every model that runs, and tells rounding from a fault."""

import copy
import random
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from nasc_kernels.backends import cpu
from python_tests.support import small_graph


@pytest.fixture(autouse=True)
def _on_the_kernels_and_short(monkeypatch):
    monkeypatch.setattr("nasc_kernels.fusion.compare.peak_memory", lambda *_: 1)  # It is slow.
    with nk.use_backend("cpu"):
        yield


class Model(torch.nn.Module):
    def __init__(self, body, conv=None):
        super().__init__()
        self.conv, self.body, self.state = conv or pyg.SAGEConv(8, 8), body, 0

    def forward(self, *args):
        return self.body(self, *args)


def inputs():
    return torch.randn(12, 8), small_graph()


def break_the_kernel(monkeypatch, factor=1.01):
    right = cpu.propagate
    monkeypatch.setattr(cpu, "propagate", lambda *args: right(*args) * factor)


@dataclass(slots=True, frozen=True)
class Output:
    name: str
    logits: torch.Tensor


def forces(create_graph):
    def body(m, pos, e):
        energy = m.conv(pos.requires_grad_(), e).tanh().sum()
        create = m.training if create_graph is None else create_graph
        return energy, torch.autograd.grad(energy, pos, create_graph=create)[0]

    return body


def recurrent(m, x, e):
    m.state = m.conv(x + m.state, e).tanh()
    return m.state


def changes_its_inputs(m, x, e):
    e.add_(1).numpy()[:] -= 1
    e[0, 0] += 1
    return m.conv(x.mul_(2), e)


def draws(m, x, e):
    x = torch.nn.functional.dropout(x + torch.randn_like(x), training=True)
    return m.conv(x * random.random() + np.random.rand(), e)


def only_trains(m, x, e):
    assert m.training
    return m.conv(x, e)


BODIES = {
    "forces": forces(True),
    "forces in training": forces(None),
    "forces without a graph": forces(False),
    "recurrent": recurrent,
    "changes its inputs": changes_its_inputs,
    "draws": draws,
    "only trains": only_trains,
    "dataclass": lambda m, x, e: Output("a", m.conv(x, e)),
    "namespace": lambda m, x, e: SimpleNamespace(model=m, out=[m.conv(x, e)]),
    "data": lambda m, x, e: Data(m.conv(x, e), e),
    "distribution": lambda m, x, e: torch.distributions.Normal(m.conv(x, e), 1.0),
    "number": lambda m, x, e: m.conv(x, e).square().sum().item(),
    "array": lambda m, x, e: m.conv(x, e).detach().numpy(),
    "complex": lambda m, x, e: torch.fft.rfft(m.conv(x, e)),
    "sparse": lambda m, x, e: m.conv(x, e).to_sparse(),
    "nothing": lambda m, x, e: x.copy_(m.conv(x + 0, e)).tolist() and None,
    "masked": lambda m, x, e: m.conv(x, e).masked_fill(x > 1, -torch.inf),
    "casts": lambda m, x, e: m.conv(x.float() @ torch.eye(8), e).to(torch.float32),
    "checkpoint": lambda m, x, e: checkpoint(m.conv, x.requires_grad_(), e, use_reentrant=True),
}


@pytest.mark.parametrize("name", BODIES)
def test_it_passes_right_kernels_and_notices_a_wrong_one(monkeypatch, name):
    model, args = Model(BODIES[name]), inputs()
    before = copy.deepcopy(args), random.getstate(), np.random.get_state()[1].copy()
    report = nk.compare(model, *args)
    assert report.is_rounding and report.layers == {"conv": 1} and not report.fallbacks
    break_the_kernel(monkeypatch)
    report = nk.compare(model, *args)
    assert report.is_rounding is False and "A FAULT" in str(report)
    assert report.from_fp64.stock_outputs < 1e-5 < 1e-3 < report.from_fp64.fused_outputs
    assert (report.gradient_difference > 1e-3) == (name not in WITHOUT_GRADIENTS)
    torch.testing.assert_close(args, before[0], rtol=0, atol=0)
    assert random.getstate() == before[1] and (np.random.get_state()[1] == before[2]).all()
    assert not args[0].requires_grad and model.state == 0 and model.conv.lin_l.bias.grad is None


WITHOUT_GRADIENTS = ("forces without a graph", "number", "array")


def test_a_force_field_in_evaluation_mode_gets_its_training_gradients_checked():
    report = nk.compare(Model(forces(None)).eval(), *inputs())
    assert report.is_rounding and report.gradient_difference and "training mode" in str(report)


@pytest.mark.parametrize("fused", [False, True])
def test_a_model_that_deepcopy_refuses(fused):
    model, args = Model(recurrent), inputs()
    model.lock, model.library, model.kept = threading.Lock(), np, {}
    model.kept["out"] = (nk.fuse(model) if fused else model)(*args)
    model.adjacency = to_torch_csr_tensor(args[1])
    assert nk.compare(model, *args).is_rounding and model.state is model.kept["out"]


def test_closures_follow_the_copy(monkeypatch):
    conv, calls = pyg.GraphConv(8, 8), []
    inner = conv.forward
    conv.forward = lambda *args: inner(*args)
    model = Model(lambda _, x, e, first=conv: conv(first(x, e), e), conv)
    conv.lin_rel.register_forward_hook(lambda module, *_: calls.append(module))
    break_the_kernel(monkeypatch)
    report = nk.compare(model, *inputs())
    assert report.fused == 2 and report.is_rounding is False
    assert calls and conv.lin_rel not in calls and conv.lin_rel.weight.grad is None


@pytest.mark.parametrize(
    "edges",
    [
        lambda e: EdgeIndex(e, sparse_size=(12, 12)),
        lambda e: nk.Graph(e, 12),
        lambda e: to_torch_csr_tensor(e, size=(12, 12)),
    ],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_edges_of_any_kind_also_on_the_model(edges, is_stored):
    model = Model(lambda m, x, e=None: m.conv(x, m.state if e is None else e), pyg.GCNConv(8, 8))
    x, index = inputs()
    model.state = edges(index)
    report = nk.compare(model, x, *[model.state] * (not is_stored))
    assert report.is_rounding and report.fused == 1


def test_batches_and_inputs_from_an_encoder():
    x, index = inputs()
    encoded = torch.nn.Linear(8, 8)(x)
    hetero = HeteroData({"a": {"x": encoded}, ("a", "a"): {"edge_index": index}})
    for body, data in (
        (
            lambda m, d: m.conv(d.x.relu_(), d.edge_index),
            Batch.from_data_list([Data(encoded, index)]),
        ),
        (lambda m, d: m.conv(d["a"].x, d["a", "a"].edge_index), hetero),
    ):
        assert nk.compare(Model(body), data).is_rounding
    encoded.sum().backward()  # Its graph is still there.


def test_a_tensor_from_outside_the_model_gets_no_gradient():
    scale = torch.ones(8, requires_grad=True)
    report = nk.compare(Model(lambda m, x, e: m.conv(x * scale, e)), *inputs())
    assert report.is_rounding and not report.notes and scale.grad is None


def test_the_route_is_that_of_training():
    def body(m, x, e):
        return m.conv(x if torch.is_grad_enabled() else x[:, :0], e)

    with torch.no_grad():
        assert nk.compare(Model(body), *inputs()).layers == {"conv": 1}
    layer, args = nk.nn.WithNASC(nk.nn.SAGEConv(8, 8), 8, neighbors="mean"), inputs()
    with nk.record_calls() as record:
        layer(*args)
    assert nk.compare(layer, *args).layers == {"model": record.fused}


@pytest.mark.parametrize("factor", [1, 1.2])
@pytest.mark.parametrize("by_autocast", [False, True])
def test_half_precision_is_not_taken_for_a_fault(monkeypatch, factor, by_autocast):
    dtype = torch.float32 if by_autocast else torch.bfloat16
    model, x = pyg.GCN(8, 8, 2, act="tanh").to(dtype), torch.randn(50, 8)
    break_the_kernel(monkeypatch, factor)
    with torch.autocast("cpu", torch.bfloat16, by_autocast):
        report = nk.compare(model, x.to(dtype), small_graph(50, 400))
    assert report.is_rounding == (factor == 1) and report.from_fp64.stock_outputs > 1e-3
    assert "outputs from fp64" in str(report)


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_model_that_does_not_run_in_fp64(monkeypatch, factor):
    def body(m, x, e):
        assert x.dtype == torch.float32, "fp32 only"
        return m.conv(x, e)

    break_the_kernel(monkeypatch, factor)
    report = nk.compare(Model(body), *inputs())
    assert report.from_fp64 is None and "fp32 only" in str(report)
    assert report.is_rounding is (True if factor == 1 else None)
    assert torch.get_default_dtype() == torch.float32


def test_dropout_that_stays_on_is_named():
    model = Model(lambda m, x, e: m.conv.train()(x, e), pyg.GATConv(8, 8, dropout=0.5))
    report = nk.compare(model, *inputs())
    assert report.is_rounding is None and "other random numbers" in str(report)


def test_a_relu_that_rounding_flips_is_no_fault(monkeypatch):
    model = Model(lambda m, x, e: (m.conv(x, e) - m.state).relu(), pyg.GCNConv(8, 8))
    x, index = inputs()
    model.state = model.conv(x, index).detach()
    model.state[0] = model.state[0] + 1e-6 * model.state[0].abs()
    model.state[1:] -= 1
    break_the_kernel(monkeypatch, 1 + 4e-6)
    report = nk.compare(model, x, index)
    assert report.gradient_difference > 1e-3 and report.is_rounding and "tie" in str(report)


@pytest.mark.thorough
def test_a_compiled_model():
    torch.compiler.reset()
    report = nk.compare(torch.compile(pyg.GraphSAGE(8, 8, 1), backend="eager"), *inputs())
    assert report.is_rounding and report.fused == 1
