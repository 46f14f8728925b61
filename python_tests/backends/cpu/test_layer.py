"""The kernel for a whole layer. It is tested on every CPU, also where the layers do not use it."""

import importlib

import pytest
import torch
from hypothesis import strategies as st

import nasc_kernels as nk
from nasc_kernels.backends import cpu
from nasc_kernels.ops.epilogue import epilogue
from python_tests.ops.plain import NascEquations
from python_tests.support import (
    Square,
    assert_accurate,
    assert_layers_agree,
    explore,
    graphs,
    layer_results,
    results,
    small_graph,
    threads,
    twins,
)

WIDTHS = st.sampled_from([8, 16, 24, 40, 48, 136, 144])
SKIPS = [*({"alpha": a} for a in ("node", "channel", 0.3, None)), {"skip": "res"}, {"skip": "none"}]
BOTH_PASSES = ["layer", "layer_backward"]


def test_every_option_on_awkward_graphs(one_kernel_calls):
    def check(draw):
        index, sources, targets = draw(graphs("cpu"))
        width, skip = draw(WIDTHS), draw(st.sampled_from(SKIPS))
        conv = nk.nn.NASCConv(
            width,
            draw(WIDTHS) if skip == {"skip": "none"} else width,
            backbone="sage" if targets > sources else draw(st.sampled_from(["gcn", "sage"])),
            act=draw(st.sampled_from(["relu", None])),
            **skip,
        )
        x = torch.randn(sources, width)
        if targets > sources or draw(st.booleans()):
            x = (x, torch.randn(targets, width))
        weight = torch.rand(index.size(1)) + 0.1 if draw(st.booleans()) else None
        fused_args = (x, nk.Graph.from_edge_index(index, (sources, targets)), weight)
        one_kernel_calls.clear()
        equations = NascEquations(conv, targets)
        assert_layers_agree("cpu", conv, equations, x, index, weight, fused_args=fused_args)
        assert one_kernel_calls == BOTH_PASSES

    explore("cpu", check, 150)


@pytest.mark.sampled(at_most=3)
@pytest.mark.parametrize("backbone", ["gcn", "sage"])
@pytest.mark.parametrize("skip", SKIPS, ids=str)
@pytest.mark.parametrize("width", [72, 80])
def test_many_blocks_with_dropout_on_any_threads(one_kernel_calls, backbone, skip, width):
    conv = nk.nn.NASCConv(width, backbone=backbone, act=None, dropout=0.4, **skip)
    index = small_graph(3001, 30_000)
    index[:, :1500] = torch.stack([torch.arange(1500), torch.full((1500,), 700)])
    args, runs = (torch.randn(3001, width), index), []
    for count in (1, 2, 7):
        torch.manual_seed(4)
        with threads(count):
            runs.append(layer_results(conv, args))
    assert one_kernel_calls == BOTH_PASSES * 3
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(run, runs[0], strict=True))
    torch.manual_seed(4)
    equations = NascEquations(conv, 3001, epilogue(torch.ones(3001, width), dropout=0.4))
    assert_accurate(runs[0], layer_results(equations, args, dtype=torch.float64))


@pytest.mark.parametrize("bias", [True, False])
def test_sage_agrees_with_pygs(one_kernel_calls, bias):
    layers = twins("SAGEConv", 24, 16, bias=bias)
    assert_layers_agree("cpu", *layers, torch.randn(500, 24), small_graph(500, 2000))
    assert one_kernel_calls == BOTH_PASSES


@pytest.mark.parametrize("alpha", ["node", "channel", 0.3])
def test_any_gradient_alone(one_kernel_calls, alpha):
    conv, index = nk.nn.NASCConv(8, alpha=alpha, backbone="sage"), small_graph()
    x, weight = torch.randn(12, 8), torch.rand(index.size(1))
    conv.requires_grad_(False)
    for leaf in (x, weight, *conv.parameters()):
        one_kernel_calls.clear()
        leaf.requires_grad_()
        outputs = conv(x, index, weight), NascEquations(conv, 12)(x, index, weight)
        assert_accurate(*(torch.autograd.grad(out.square().sum(), leaf) for out in outputs))
        assert one_kernel_calls == BOTH_PASSES
        leaf.requires_grad_(False)


def test_second_derivatives_and_a_retained_graph(one_kernel_calls):
    layer, x, index = Square("NASCConv", 8), torch.randn(12, 8), small_graph()

    def slope_of(layer):
        return lambda x: torch.autograd.grad(layer(x, index).square().sum(), x, create_graph=True)

    found = results(slope_of(layer), [x])
    assert one_kernel_calls == BOTH_PASSES
    assert_accurate(found, results(slope_of(layer.stock().double()), [x], torch.float64))
    loss = layer(x.requires_grad_(), index).square().sum()
    first, again = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, again)


def test_a_nan_reaches_only_the_nodes_that_pygs_does(one_kernel_calls):
    layers, x, index = twins("SAGEConv", 8, 8), torch.randn(200, 8), small_graph(200, 300)
    x[7, 3] = torch.nan
    found, expected = (layer_results(layer, (x, index)) for layer in layers)
    assert one_kernel_calls == BOTH_PASSES and found[0].isnan().any()
    assert all(torch.equal(a.isnan(), b.isnan()) for a, b in zip(found, expected, strict=True))


def test_only_fp32_in_whole_vectors_pays(monkeypatch):
    module = importlib.import_module("nasc_kernels.backends.cpu.layer")
    monkeypatch.setattr(module.OWN_PRODUCT, "is_on", True)
    assert cpu.layer_pays(4000, torch.empty(64, 128))
    assert not cpu.layer_pays(100, torch.empty(64, 128))
    assert not cpu.layer_pays(4000, torch.empty(64, 128, dtype=torch.bfloat16))
    for shape in ((100, 128), (128, 100), (8, 128), (128, 1024)):
        assert not cpu.layer_pays(4000, torch.empty(shape))
