import itertools

import pytest
import torch
from hypothesis import strategies as st
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from nasc_kernels.ops.epilogue import epilogue
from python_tests.ops.plain import NascEquations
from python_tests.support import (
    WIDTHS,
    assert_accurate,
    assert_layers_agree,
    device_of,
    explore,
    graphs,
    largest,
    layer_results,
    on_backends,
    on_kernels,
    running,
    small_graph,
)

ALPHAS = ["node", "channel", 0.3, None]


def check_options(draw, backend, hooked=False, **more):
    index, sources, targets = draw(graphs(backend))
    width = draw(WIDTHS)
    conv = nk.nn.NASCConv(
        width,
        more.pop("out_channels", None),
        alpha=draw(st.sampled_from(ALPHAS)),
        backbone="sage" if targets > sources else draw(st.sampled_from(["gcn", "sage"])),
        skip=draw(st.sampled_from(["nasc", "nasc", "res", "none"])),
        **{"act": draw(st.sampled_from(["relu", None]))} | more,
    )
    x = torch.randn(sources, width)
    if targets > sources or draw(st.booleans()):
        x = (x, torch.randn(targets, width))
    weight = (torch.rand(index.size(1)) + 0.1) / 50 if not conv.normalize else None
    weight = torch.rand(index.size(1)) + 0.1 if weight is None and draw(st.booleans()) else weight
    fused_args = (x, nk.Graph.from_edge_index(index, (sources, targets)), weight)
    equations = NascEquations(conv, targets)
    if not hooked:
        assert_layers_agree(backend, conv, equations, x, index, weight, fused_args=fused_args)
        return
    conv.register_message_forward_hook(lambda *_: None)
    with nk.record_calls() as record:
        found = layer_results(conv, fused_args, dtype=torch.float64)
    assert record.fused == 0 and len(record.fallbacks) == 1
    exact = layer_results(equations, (x, index, weight), dtype=torch.float64)
    assert_accurate(found, exact, bound=1e-9)


EXTRAS = st.sampled_from(
    [
        {"dense": True},
        {"out_channels": 7},
        {"act": "elu"},
        {"normalize": False},
        {"norm": torch.nn.Tanh()},
    ]
)


@on_kernels
def test_as_one_op(backend):
    explore(backend, lambda draw: check_options(draw, backend), 120)


@on_kernels
def test_with_the_other_options(backend):
    explore(backend, lambda draw: check_options(draw, backend, **draw(EXTRAS)))


def test_on_pygs_path():
    explore("cpu", lambda draw: check_options(draw, "reference", True, **draw(EXTRAS)))


@on_kernels
@pytest.mark.parametrize(("alpha", "norm"), list(itertools.product(ALPHAS, [None, "batch_norm"])))
def test_dropout_falls_on_y_alone(backend, alpha, norm):
    conv = nk.nn.NASCConv(16, alpha=alpha, backbone="sage", norm=norm, dropout=0.4)
    x, index, device = torch.randn(12, 16), small_graph(), device_of(backend)
    torch.manual_seed(4)
    mask = epilogue(torch.ones(12, 16, device=device), dropout=0.4).cpu()
    torch.manual_seed(4)
    with running(backend):
        found = layer_results(conv, (x, index), device=device)
    assert_accurate(
        found, layer_results(NascEquations(conv, 12, mask), (x, index), dtype=torch.float64)
    )
    torch.testing.assert_close(conv.eval()(x, index), NascEquations(conv, 12)(x, index))


@on_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("alpha", ALPHAS)
def test_half_precision(backend, dtype, alpha):
    conv = nk.nn.NASCConv(20, alpha=alpha, backbone="sage", act=None).to(dtype)
    args = (torch.randn(12, 20).to(dtype), small_graph())
    exact = layer_results(NascEquations(conv, 12), args, dtype=torch.float64)
    rounded = layer_results(NascEquations(conv, 12), args, dtype=dtype)
    with running(backend):
        found = layer_results(conv, args, dtype=dtype, device=device_of(backend))
    assert_accurate(found, exact, rounded, bound=torch.finfo(dtype).eps)


@pytest.mark.parametrize("frozen", ["x", "parameters"])
@pytest.mark.parametrize("alpha", ALPHAS)
def test_only_the_gradients_that_are_needed(frozen, alpha):
    conv = nk.nn.NASCConv(6, alpha=alpha, backbone="sage").requires_grad_(frozen == "x")
    x, index = torch.randn(12, 6, requires_grad=frozen != "x"), small_graph()
    wanted = list(conv.parameters()) if frozen == "x" else [x]
    with running("cpu"):
        outputs = conv(x, index), NascEquations(conv, 12)(x, index)
    assert_accurate(*(torch.autograd.grad(out.square().sum(), wanted) for out in outputs))


@pytest.mark.parametrize("part", ["lin", "lin_root", "lin_gate", "act"])
def test_hooks_on_its_parts_take_effect(part):
    conv, args = nk.nn.NASCConv(6, backbone="sage"), (torch.randn(12, 6), small_graph())
    getattr(conv, part).register_forward_hook(lambda module, args, out: out + 1)
    with nk.record_calls() as record:
        found = layer_results(conv, args)
    assert bool(record.fused) == (part != "lin_gate")
    assert_accurate(found, layer_results(NascEquations(conv, 12), args))


@pytest.mark.parametrize("backbone", ["gcn", "sage"])
def test_adj_t(backbone):
    conv, x, index = nk.nn.NASCConv(6, backbone=backbone), torch.randn(12, 6), small_graph()
    index = index.unique(dim=1)
    weight = torch.rand(index.size(1))
    with running("cpu"):
        out = conv(x, to_torch_csr_tensor(index.flip(0), weight, 12))
    torch.testing.assert_close(out, NascEquations(conv, 12)(x, index, weight))


def test_reset_parameters_changes_every_weight():
    conv = nk.nn.NASCConv(4, 5, backbone="sage", norm="batch_norm")
    for parameter in conv.parameters():
        torch.nn.init.constant_(parameter, 9.0)
    conv.reset_parameters()
    assert all(largest(parameter) < 9 for parameter in conv.parameters())


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("alpha", value) for value in ("edge", 1.5, True)),
        *(("in_channels", value) for value in (0, -2, 2.0)),
        ("out_channels", 2**21),
        ("backbone", "gin"),
        ("skip", "dense"),
        ("dropout", -0.1),
    ],
)
def test_bad_options_are_named(option, value):
    with pytest.raises((ValueError, TypeError), match=f"{option} must .* got '?{value}"):
        nk.nn.NASCConv(**{"in_channels": 4} | {option: value})


def test_bad_inputs_are_named():
    conv, index = nk.nn.NASCConv(6), small_graph()
    with pytest.raises(ValueError, match=r"x must have shape \[any, 6\], got \[12, 5\]"):
        conv(torch.randn(12, 5), index)
    with pytest.raises(TypeError, match=r"float32 but the features have torch\.float64"):
        conv(torch.randn(12, 6).double(), index)
    with pytest.raises(ValueError, match="15 targets and 12 sources; use backbone='sage'"):
        conv((torch.randn(12, 6), torch.randn(15, 6)), index)


@on_backends
@pytest.mark.parametrize("backbone", ["gcn", "sage"])
@pytest.mark.parametrize("alpha", ALPHAS)
def test_backward_in_several_blocks(backend, backbone, alpha, monkeypatch):
    monkeypatch.setattr("nasc_kernels.ops.nasc_layer._BLOCK_BYTES", {True: 0, False: 0})
    monkeypatch.setattr("nasc_kernels.ops.nasc_layer._MIN_ROWS", 5)
    conv = nk.nn.NASCConv(6, alpha=alpha, backbone=backbone)
    assert_layers_agree(backend, conv, NascEquations(conv, 12), torch.randn(12, 6), small_graph())
