"""Without a gate or a root weight a NASC layer does not keep x, also for second derivatives."""

import copy

import pytest
import torch

import nasc_kernels as nk
from nasc_kernels.runtime.measure import saved_bytes
from python_tests.support import assert_accurate, randomised, running, small_graph

OPTIONS = [
    {"alpha": 0.3},
    {"alpha": None, "act": None},
    {"alpha": 0.0},
    {"skip": "res"},
    {"skip": "none", "out_channels": 5},
]


def derivatives(layer, leaves, edges, weight):
    """The result and three orders of derivative. The inputs are overwritten before the first."""
    inputs = [leaf + 0 for leaf in leaves]
    out = layer(inputs[0] if len(inputs) == 1 else tuple(inputs), edges, weight)
    for tensor in inputs:
        tensor.detach().fill_(torch.nan)
    found, last, by = [out], [out], [*leaves, *layer.parameters()]
    for order in range(3):
        loss = sum(each.sin().sum() for each in last)
        last = torch.autograd.grad(loss, by, create_graph=order < 2, materialize_grads=True)
        found += last
    return found


@pytest.mark.parametrize("shape", ["square", "block", "pair"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_derivatives_after_a_change_to_x(options, shape):
    fused = randomised(nk.nn.NASCConv(6, **options)).double()
    plain, edges = copy.deepcopy(fused), small_graph()
    plain.register_propagate_forward_pre_hook(lambda *_: None)
    rows = (12, 7) if shape == "pair" else (12,)
    leaves = [torch.randn(n, 6, dtype=torch.float64, requires_grad=True) for n in rows]
    edges = edges if shape == "square" else edges[:, edges[1] < 7]
    weight = torch.rand(edges.size(1), dtype=torch.float64) + 0.5
    edges = nk.Graph(edges, (12, 7)) if shape == "block" else edges
    with running("cpu"):
        found = derivatives(fused, leaves, edges, weight)
    assert_accurate(found, derivatives(plain, leaves, edges, weight))


def test_a_second_derivative_of_a_linear_loss_is_zero():
    x = torch.randn(12, 6, requires_grad=True)
    with running("cpu"):
        out = nk.nn.NASCConv(6, skip="res")(x, small_graph())
    (grad,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    assert not torch.autograd.grad(grad.sum(), x)[0].any()


def test_it_keeps_one_matrix_of_the_nodes():
    x, layer = torch.randn(12, 32, requires_grad=True), nk.nn.NASCConv(32, alpha=0.5)
    with running("cpu"):
        assert saved_bytes(lambda: layer(x, small_graph())) == x.nbytes + x.numel() // 8
