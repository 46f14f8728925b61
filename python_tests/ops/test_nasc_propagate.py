import pytest
import torch
from hypothesis import strategies as st

import nasc_kernels as nk
from python_tests.ops import plain
from python_tests.support import (
    WIDTHS,
    assert_parity,
    device_of,
    explore,
    graphs,
    on_backends,
    on_kernels,
    running,
    small_graph,
)


@on_backends
def test_values_and_gradients(backend):
    def check(draw):
        index, sources, targets = draw(graphs(backend))
        width, norm = draw(WIDTHS), draw(st.sampled_from(["sym", "mean", None]))
        alpha = draw(st.sampled_from(["node", "channel", 0.3, 0.0, 1.0, None]))
        paired, weighted = targets > sources or draw(st.booleans()), draw(st.booleans())
        used = draw(st.sampled_from([slice(0, 2), slice(0, 1), slice(1, 2)]))
        # Keeps the gate out of saturation, where unnormalised hubs would otherwise put it.
        gate = torch.randn(1 if alpha == "node" else width, 2 * width) / width**0.5
        gate /= 1 if norm else 1 + index.size(1) / 10
        tensors = [torch.randn(sources, width), torch.randn(targets, width), gate]
        tensors.append(torch.rand(index.size(1)) + 0.1)

        def fused(x, x_dst, gate, weight):
            return nk.ops.nasc_propagate(
                (x, x_dst) if paired else x,
                nk.Graph.from_edge_index(index.to(x.device), (sources, targets)),
                gate if isinstance(alpha, str) else alpha,
                norm=norm,
                edge_weight=weight if weighted else None,
            )[used]

        def unfused(x, x_dst, gate, weight):
            h = plain.spmm(x, index, targets, norm, norm == "sym", weight if weighted else None)
            x_dst = x_dst if paired else x[:targets]
            a = (torch.cat([x_dst, h], 1) @ gate.T).sigmoid() if isinstance(alpha, str) else alpha
            return (h, x_dst + h if a is None else a * x_dst + (1 - a) * h)[used]

        assert_parity(backend, fused, unfused, tensors)

    explore(backend, check, 120)


@pytest.mark.parametrize("rows", [1, 3])
def test_first_and_second_derivatives_by_differences(rows):
    index = small_graph(6, 14)
    inputs = [torch.randn(6, 3), torch.randn(rows, 6), torch.rand(index.size(1)) + 0.5]
    inputs = [t.double().requires_grad_() for t in inputs]

    def function(x, gate, weight):
        return nk.ops.nasc_propagate(x, index, gate, edge_weight=weight)

    with running("cpu"):
        assert torch.autograd.gradcheck(function, inputs)
        assert torch.autograd.gradgradcheck(function, inputs)


@on_kernels
def test_a_saturated_gate_picks_a_side(backend):
    device = device_of(backend)
    x = torch.tensor([[1.0], [-2], [4]], device=device, requires_grad=True)
    index = torch.tensor([[0, 1], [1, 2]], device=device)
    gate = torch.tensor([[1e6, 0.0]], device=device, requires_grad=True)
    with running(backend):
        _, skip = nk.ops.nasc_propagate(x, index, gate, norm="mean")
        skip.sum().backward()
    assert skip.view(-1).tolist() == [1, 1, 4]
    assert x.grad.view(-1).tolist() == [2, 0, 1] and gate.grad.tolist() == [[0, 0]]
