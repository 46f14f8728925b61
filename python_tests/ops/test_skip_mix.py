import pytest
import torch

import nasc_kernels as nk
from nasc_kernels.ops.skip_mix import mix
from python_tests.support import BACKENDS, assert_accurate, assert_parity, small_graph


def plain(y, x, h, alpha):
    if isinstance(alpha, torch.Tensor):
        alpha = (torch.cat([x, h], 1) @ alpha.T).sigmoid()
    return y + x + h if alpha is None else y + alpha * x + (1 - alpha) * h


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("width", [1, 7, 40])
@pytest.mark.parametrize("alpha", ["node", "channel", 0.3, None])
def test_values_and_gradients(backend, width, alpha):
    rows = list(torch.randn(3, 9, width))
    if isinstance(alpha, str):
        tensors = [*rows, torch.randn(1 if alpha == "node" else width, 2 * width) / 3]
        assert_parity(backend, nk.ops.skip_mix, plain, tensors)
        fused = lambda *a: mix(*a, relu=True)  # noqa: E731
        assert_parity(backend, fused, lambda y, *a: plain(y.relu(), *a), tensors)
    else:
        fused = lambda *a: nk.ops.skip_mix(*a, alpha)  # noqa: E731
        assert_parity(backend, fused, lambda *a: plain(*a, alpha), rows)


def test_second_derivatives_and_one_tensor_in_every_place():
    x, gate = (torch.randn(n, c).double().requires_grad_() for n, c in ((4, 3), (1, 6)))
    assert torch.autograd.gradgradcheck(lambda x, g: nk.ops.skip_mix(x, x, x.sin(), g), (x, gate))
    assert torch.autograd.gradcheck(lambda x, g: nk.ops.skip_mix(x, x, x, g), (x, gate))


def test_bad_arguments_are_named():
    y = torch.randn(4, 3)
    with pytest.raises(ValueError, match=r"h must have shape \[4, 3\]"):
        nk.ops.skip_mix(y, y, y[:2])
    with pytest.raises(ValueError, match="alpha must have 1 or 3 rows"):
        nk.ops.skip_mix(y, y, y, torch.randn(2, 6))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_it_traces_as_do_returned_attention_weights():
    def step(x, edges):
        heads = nk.ops.skip_mix(x, x.sin(), x.cos(), torch.ones(1, 8)).view(-1, 2, 2)
        out, (_, weights) = nk.ops.gatv2_aggregate(
            heads, heads, torch.ones(2, 2), edges, return_attention_weights=True
        )
        return out, weights

    traced = torch.jit.trace(step, (torch.randn(12, 4), small_graph()))
    other = torch.randn(20, 4), small_graph(20, 70)
    assert_accurate(traced(*other), step(*other))
