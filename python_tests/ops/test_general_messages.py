"""Pairs, tables by kind, a gate inside the activation, a shift and the softmax, against torch."""

import math

import pytest
import torch
from torch_geometric.utils import scatter, softmax

from nasc_kernels.backends.interface import Messages
from nasc_kernels.backends.interface.messages import Activation
from nasc_kernels.graph.pattern import read_edges
from nasc_kernels.ops.messages import REDUCTIONS, reduce_messages
from python_tests.ops.test_messages_saved import activated, saved_by
from python_tests.support import (
    assert_accurate,
    assert_parity,
    device_of,
    on_backends,
    results,
    running,
    small_graph,
    threads,
)

NODES, KINDS = 12, 5
CRYSTAL = {"act": "sigmoid", "second": Activation("softplus", 1.5, 2.0)}
# The operands, where a number is the rank of a projection, and the options.
FORMS = {
    "pair": ("src dst", CRYSTAL),
    "pair with 3 features": ("src dst 3 weight", {"act": "gelu", "second": Activation()}),
    "pair with 41 features": ("src 41", CRYSTAL),
    "pair with a wide term": ("src dst edge", {"act": "relu", "second": Activation("elu", 0.5)}),
    "pair with softmax": ("src dst 2 temperature", CRYSTAL),
    "gate inside": ("src dst gate edge", {"is_gate_inside": True, "act": "gelu_tanh"}),
    "table as gate": ("src gate weight", {"gate_of_kind": True}),
    "table as term": ("src edge", {"edge_of_kind": True}),
    "table beside a gate": ("src dst edge gate", {"edge_of_kind": True, "gate_of_source": True}),
    "both tables": (
        "src dst edge gate",
        {"edge_of_kind": True, "gate_of_kind": True, "is_gate_inside": True, "act": "tanh"},
    ),
    "shift": ("src edge weight", {"act": "leaky_relu", "slope": 0.2, "shift": -0.7}),
    "softmax": ("src 5 temperature", {"act": "relu", "shift": 1e-7}),
    "softmax of all": ("src dst edge gate weight temperature", {"edge_of_kind": True}),
    "semi-gradient": ("src edge temperature", {"act": "relu", "is_semi_grad": True}),
}


class Case:
    def __init__(self, form, index, width=6, reduce="sum", nodes=NODES):
        (names, self.options), self.index, self.reduce = FORMS[form], index, reduce
        edges, terms = index.size(1), width * (1 + ("second" in self.options))
        self.kinds = torch.randint(KINDS - 1, (edges,))  # The last has no edges.
        shapes = {
            **dict.fromkeys(["src", "dst"], (nodes, terms)),
            "edge": (KINDS if "edge_of_kind" in self.options else edges, terms),
            "gate": (KINDS if "gate_of_kind" in self.options else nodes, terms),
            "weight": (edges, 1 if "second" in self.options or width % 2 else 2),
            "temperature": (width,),
        }
        self.given = {name: torch.randn(shapes[name]) for name in names.split() if name in shapes}
        for rank in map(int, filter(str.isdigit, names.split())):
            self.given |= {
                "edge": torch.randn(edges, rank),
                "proj": torch.randn(rank, terms) / rank,
            }
        self.tensors = list(self.given.values())

    def fused(self, *tensors):
        inputs = Messages(**dict(zip(self.given, tensors, strict=True)), **self.options)
        if inputs.edge_of_kind or inputs.gate_of_kind:
            inputs = inputs._replace(third=self.kinds.to(inputs.src.device))
        pattern, _ = read_edges(self.index.to(inputs.src.device), inputs.src)
        return reduce_messages(inputs, pattern, self.reduce)

    def plain(self, *tensors):
        m = Messages(**dict(zip(self.given, tensors, strict=True)), **self.options)
        j, i = self.index
        gate = 1 if m.gate is None else m.gate[(i, j, self.kinds)[m.gate_side]]
        z = m.src[j] * (gate if m.is_gate_inside else 1) + (0 if m.dst is None else m.dst[i])
        if m.edge is not None:
            edge = m.edge[self.kinds] if m.edge_of_kind else m.edge
            z = z + (edge if m.proj is None else edge @ m.proj)
        if m.second:
            z, second = z.chunk(2, 1)
            gate = activated(second, *m.second)
        out = activated(z, *m.activation) * (1 if m.is_gate_inside else gate)
        if m.weight is not None:
            out = out * m.weight.repeat_interleave(out.size(1) // m.weight.size(1), 1)
        out = out + m.shift
        if m.temperature is not None:
            shares = softmax(out * m.temperature, i, num_nodes=len(m.src))
            out = out * (shares.detach() if m.is_semi_grad else shares)
        return scatter(out, i, 0, len(m.src), self.reduce)


def general_case(form):
    case = Case(form, small_graph(NODES))
    return case.fused(*(tensor.requires_grad_() for tensor in case.tensors))


def with_hubs(edges):
    index = torch.randint(NODES - 1, (2, edges))
    index[0, : edges // 2], index[1, edges // 3 : -edges // 6] = 3, 4
    return index


@on_backends
@pytest.mark.parametrize("form", FORMS)
def test_parity(backend, form):
    index = with_hubs(40 if backend == "triton" else 2400)
    for width in [6] if backend != "cpu" else [6, 16, 77, 304]:
        case = Case(form, index[:, :: 1 if width < 300 else 40], width)
        assert_parity(backend, case.fused, case.plain, case.tensors)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("form", [form for form in FORMS if "temperature" not in FORMS[form][0]])
def test_other_reductions(backend, form):
    """No edge comes twice, since torch may round equal arguments unequally and break their tie."""
    pairs = torch.randperm(NODES * (NODES - 1))[:70]
    for reduce in REDUCTIONS[1:]:
        case = Case(form, torch.stack([pairs % NODES, pairs // NODES]), 10, reduce)
        assert_parity(backend, case.fused, case.plain, case.tensors)


@pytest.mark.parametrize("form", FORMS)
def test_threads_and_later_writes_change_no_bit(form):
    case, found = Case(form, with_hubs(9000), 32), []
    for count in (1, 3):
        leaves, kinds = [t.clone().requires_grad_() for t in case.tensors], case.kinds.clone()
        with threads(count), running("cpu"):
            out = case.fused(*leaves)
            for tensor in (*leaves, case.kinds) if count > 1 else ():
                tensor.detach().numpy()[:] = 1
            found.append([out, *torch.autograd.grad(out, leaves, out.detach().cos())])
        case.kinds = kinds
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("form", ["pair with 3 features", "both tables", "softmax"])
def test_nothing_of_the_messages_size_is_saved(form):
    case = Case(form, with_hubs(600), 33)
    with running("cpu"):
        saved = saved_by(lambda: case.fused(*(t.requires_grad_() for t in case.tensors)))
    assert sum(saved.values()) < 600 * 33 * 4 / 3


@pytest.mark.parametrize("form", ["pair with softmax", "both tables", "semi-gradient"])
def test_second_derivatives(form):
    case = Case(form, small_graph(NODES))

    def slope_of(function):
        def slope(*tensors):
            loss = function(*tensors).sin().sum()
            return torch.autograd.grad(loss, tensors[0], create_graph=True)

        return results(slope, case.tensors, torch.float64)

    with running("cpu"):
        found = slope_of(case.fused)
    assert_accurate(found, slope_of(case.plain), bound=1e-9)


@on_backends
@pytest.mark.parametrize("form", ["pair with softmax", "both tables"])
def test_no_edges(backend, form):
    case = Case(form, torch.zeros(2, 0, dtype=torch.long))
    with running(backend):
        found = results(case.fused, case.tensors, device=device_of(backend))
    assert found[0].shape == (NODES, 6) and not any(tensor.any() for tensor in found)


@on_backends
def test_a_softmax_of_large_and_equal_messages_has_exact_gradients(backend):
    """Torch's own rounds the mean at the messages' size, and so the gradients too."""
    src = torch.tensor([[1e10, 1e6 + 1], [1e10, 1e6 + 1], [1e10, 1e6 + 1], [-1e10, 1e6 - 300]])
    index = torch.tensor([[3, 0, 1, 2], [0] * 4], device=device_of(backend))

    def summed(x):
        inputs = Messages(x, temperature=torch.ones_like(x[0]))
        return reduce_messages(inputs, read_edges(index, x)[0], "sum")[0].sum()

    with running(backend):
        summed(x := src.to(index.device).requires_grad_()).backward()
    torch.testing.assert_close(x.grad.cpu(), torch.tensor([[1 / 3] * 2] * 3 + [[0.0] * 2]))


@on_backends
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_softmax_hides_no_infinity(backend, value):
    case = Case("semi-gradient", with_hubs(30))
    case.options = {}
    case.given["edge"][[0, 12, 29], [0, 1, 2]] = value
    with running(backend):
        found = results(case.fused, case.tensors, device=device_of(backend))
    for mine, stocks in zip(found, results(case.plain, case.tensors), strict=True):
        alike = (t.nan_to_num(99, 99, 99) for t in (mine, stocks))
        torch.testing.assert_close(*alike, rtol=1e-4, atol=1e-5)
