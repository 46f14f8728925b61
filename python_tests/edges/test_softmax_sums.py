"""The lowering of a softmax aggregation, called as a program calls it, against PyG's own."""

import pytest
import torch
from torch import nn
from torch_geometric.utils import scatter, softmax

from nasc_kernels.capture.scope import Scope
from nasc_kernels.edges.expression import Held, applied, gather, rows
from nasc_kernels.edges.softmax_sums import softmax_reduced
from python_tests.precision import assert_as_precise
from python_tests.support import small_graph

NODES, C = 12, 20
INDEX = small_graph(NODES, 90)
EDGES = INDEX.size(1)
MESSAGES = {
    "gather": lambda call, j, e: j,
    "rows": lambda call, j, e: e,
    "GENConv": lambda call, j, e: call(torch.add, call(torch.relu, call(torch.add, j, e)), 1e-7),
    "shifted back": lambda call, j, e: call(
        torch.sub, call(torch.relu, call(torch.add, j, e)), 1e4
    ),
    "no form": lambda call, j, e: call(torch.sign, e),
}


def lowered(message, x, e, temperature, is_semi_grad=False):
    scope = Scope(recompute=False, is_forced=True)
    source, target = (scope.ends.index(end, NODES) for end in INDEX)

    def call(function, *args):
        return applied(function.__name__, function, *args)

    expr = message(call, gather(Held(x), x.dim() - 2, source), rows(Held(e), e.dim() - 2))
    return softmax_reduced(expr, temperature, is_semi_grad, target, scope.program._site(True))


class Aggregated(nn.Module):
    def __init__(self, name, temperature, is_semi_grad, is_fused):
        super().__init__()
        self.message, self.is_semi_grad, self.is_fused = MESSAGES[name], is_semi_grad, is_fused
        self.t = nn.Parameter(temperature) if torch.is_tensor(temperature) else temperature

    def forward(self, x, e):
        if self.is_fused:
            out = lowered(self.message, x, e, self.t, self.is_semi_grad)
        else:
            m = self.message(lambda function, *args: function(*args), x[..., INDEX[0], :], e)
            shares = softmax(m * self.t, INDEX[1], num_nodes=NODES, dim=-2)
            out = scatter(
                m * (shares.detach() if self.is_semi_grad else shares), INDEX[1], -2, NODES
            )
        return out, x  # So that there is a gradient, whatever the message reads.


@pytest.mark.parametrize("name", MESSAGES)
@pytest.mark.parametrize(
    ("scale", "offset", "dtype", "batch"),
    [
        (1, 0, torch.float32, (2,)),
        (1, 1e4, torch.float32, ()),
        (1e20, 0, torch.float32, ()),
        (1e-10, 0, torch.float32, ()),
        (3, 0, torch.bfloat16, ()),
    ],
)
def test_the_precision_rule(name, scale, offset, dtype, batch):
    x, e = (torch.randn(*batch, NODES, C) * scale + offset, torch.randn(*batch, EDGES, C) * scale)
    by_channel = torch.linspace(-2, 2, C + 1)[:C].view(1, C)  # One of them is 0.
    for temperature in (1.0, 0.01, torch.tensor([0.7]), by_channel):
        is_semi_grad = temperature == 0.01 if isinstance(temperature, float) else False
        layers = (Aggregated(name, temperature, is_semi_grad, fused) for fused in (True, False))
        assert assert_as_precise("cpu", *layers, x.to(dtype), e.to(dtype))


def test_a_temperature_for_each_edge_is_refused():
    x, e = torch.randn(NODES, C), torch.randn(EDGES, C)
    assert lowered(MESSAGES["gather"], x, e, torch.ones(C)) is not None
    assert lowered(MESSAGES["gather"], x, e, torch.ones(EDGES, 1)) is None
