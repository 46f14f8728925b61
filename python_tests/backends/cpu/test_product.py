"""The fp32 matrix product. It is tested on every CPU, also where the layers leave it to torch."""

import importlib

import pytest
import torch
from hypothesis import strategies as st

import nasc_kernels as nk
from nasc_kernels.backends import cpu
from python_tests.support import (
    LAYERS,
    Square,
    assert_accurate,
    assert_layers_agree,
    explore,
    results,
    small_graph,
    threads,
)

SIZES = st.sampled_from([1, 5, 6, 16, 17, 24, 32, 37, 49, 128, 129, 300])


@pytest.fixture
def products(monkeypatch):
    """Sends every fp32 product to the kernel, and lists the calls."""
    calls, product = [], cpu.product
    monkeypatch.setattr("nasc_kernels.ops.products._OWN_BACKWARD_FROM_VALUES", 0)
    monkeypatch.setattr(cpu, "product_pays", lambda left, cols: left.numel() > 0)
    monkeypatch.setattr(cpu, "product", lambda *args: calls.append(args) or product(*args))
    return calls


def whole_numbers(rows, cols, layout="rows"):
    """Their sums are exact in any order."""
    values = torch.randint(-4, 5, (rows, cols)).float()
    if layout == "gaps":
        return torch.stack([values, values * torch.nan], 2)[..., 0]
    return values if layout == "rows" else values.T.contiguous().T


def test_every_size_layout_and_addend():
    layouts = st.sampled_from(["rows", "columns", "gaps"])

    def check(draw):
        rows, inner, cols = draw(SIZES), draw(SIZES | st.just(9000)), draw(SIZES)
        left = whole_numbers(rows, inner, draw(layouts))
        right = whole_numbers(inner, cols, draw(layouts))
        matrix = whole_numbers(rows, cols)
        addend = draw(st.sampled_from([None, matrix, matrix[0].clone()]))
        expected = left @ right + (0 if addend is None else 0.5 * addend)
        reuse = draw(st.sampled_from([None, matrix]))
        found = cpu.product(left, right, addend, 0.5, reuse)
        assert torch.equal(found, expected) and (reuse is None or found is reuse)

    explore("cpu", check, 200)


def test_long_sums_are_accurate_and_the_same_on_any_threads():
    x, grad, weight = torch.rand(50_000, 40), torch.rand(50_000, 33), torch.rand(40, 33)
    pairs, runs = [(x, weight), (grad.T, x)], []
    for count in (1, 2, 5):
        with threads(count):
            runs.append([cpu.product(*pair, None, 1.0, None) for pair in pairs])
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(run, runs[0], strict=True))
    assert_accurate(runs[0], [a.double() @ b.double() for a, b in pairs], bound=1e-6)


def test_a_nan_stays_in_its_row():
    x = whole_numbers(50, 20)
    x[7, 19], x[49, 0] = torch.nan, torch.inf
    found = cpu.product(x, torch.ones(20, 21), None, 1.0, None)
    assert (~found.isfinite()).any(1).nonzero().view(-1).tolist() == [7, 49]


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        *((name, {}) for name in LAYERS),
        ("GCN2Conv", {"shared_weights": False}),
        ("NASCConv", {"backbone": "sage", "alpha": "channel"}),
        ("NASCConv", {"backbone": "sage", "alpha": 0.3}),
    ],
)
def test_layers_on_the_kernel_agree_with_pygs(products, name, keywords):
    layer = Square(name, 20, **keywords)
    assert_layers_agree("cpu", layer, layer.stock(), torch.randn(45, 20), small_graph(45, 200))
    assert {left.size(1) for left, *_ in products} == {20, 45}  # Both of its ways ran.


def test_second_derivatives(products):
    layer, x, index = Square("GATv2Conv"), torch.randn(12, 6), small_graph()

    def slope_of(layer):
        return lambda x: torch.autograd.grad(layer(x, index).square().sum(), x, create_graph=True)

    found = results(slope_of(layer), [x])
    assert products
    assert_accurate(found, results(slope_of(layer.stock().double()), [x], torch.float64))


def test_hooks_wrong_shapes_and_the_reference_keep_torchs_product(products):
    conv, index, seen = nk.nn.GCNConv(6, 6), small_graph(), []
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        conv(torch.randn(12, 5), index)
    with nk.use_backend("reference"):
        out = conv(torch.randn(12, 6), index)
    out.sum().backward()
    conv.lin.register_forward_hook(lambda *_: seen.append(True))
    conv(torch.randn(12, 6), index)
    assert seen and not products


def test_only_tall_matrices_of_moderate_width_pay(monkeypatch):
    module = importlib.import_module("nasc_kernels.backends.cpu.product")
    monkeypatch.setattr(module.OWN_PRODUCT, "is_on", True)
    tall, wide = torch.empty(4000, 128), torch.empty(128, 4000)
    assert cpu.product_pays(tall, 128) and cpu.product_pays(tall.T, 128)
    assert not cpu.product_pays(wide, 128) and not cpu.product_pays(tall[:500], 128)
    assert not cpu.product_pays(tall, 1) and not cpu.product_pays(tall, 4096)
    assert not cpu.product_pays(torch.empty(4000, 2048), 2048)
    widest = 2048 if cpu.INSTRUCTION_SET == "avx512" else 512
    assert cpu.product_pays(tall, widest) and not cpu.product_pays(tall, widest + 1)
