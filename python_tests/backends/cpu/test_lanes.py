"""Every way for a row to fill vectors, and for a node's edges to fill an attention tile."""

import importlib
from functools import partial

import pytest
import torch

import nasc_kernels as nk
from nasc_kernels.backends.cpu.extension import VECTOR_BYTES, launch
from nasc_kernels.graph.matrix import make_matrix
from nasc_kernels.graph.pattern import read_edges
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.ops.spmm import propagate
from python_tests.support import assert_accurate, layer_results, results, running

WIDTHS = [*range(1, 42), 47, 48, 56, 63, 64, 65]
NODES = 36


def every_degree(nodes):
    """Node i below `NODES` has i edges in, and as many out."""
    i, j = torch.triu_indices(NODES, NODES, 1)
    return nk.Graph.from_edge_index(torch.stack([NODES - 1 - i, j]), nodes)


def assert_as_the_reference(function, tensors, dtype):
    """The reference runs in fp64 on the same values, and with the same dropout."""
    tensors = [tensor.to(dtype) for tensor in tensors]
    with running("cpu"):
        found = results(function, tensors)
    with nk.use_backend("reference"):
        exact, rounded = results(function, tensors, torch.float64), results(function, tensors)
    assert_accurate(found, exact, rounded)


def seeded(op, *args, **keywords):
    torch.manual_seed(1)
    return op(*args, **keywords)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("nodes", [NODES, 200], ids=["padded once", "padded by edge"])
def test_attention(nodes, dtype):
    graph = every_degree(nodes)

    def function(x_src, x_dst, att, of_src, of_dst):
        options = {"self_loops": False, "dropout": 0.3}
        return (
            seeded(nk.ops.gatv2_aggregate, x_src, x_dst, att, graph, **options),
            seeded(nk.ops.gat_aggregate, x_src * 2, of_src, of_dst, graph, **options),
        )

    for width in WIDTHS:
        att = torch.randn(2, width) / width**0.5
        tensors = [*torch.randn(2, nodes, 2, width), att, *torch.randn(2, nodes, 2)]
        assert_as_the_reference(function, tensors, dtype)


@pytest.fixture
def launches(monkeypatch):
    """The name of each C++ kernel that runs, with its last argument."""
    seen = []
    for name in ("attention", "propagate"):
        module = importlib.import_module(f"nasc_kernels.backends.cpu.{name}")
        monkeypatch.setattr(module, "launch", lambda *a: seen.append((a[0], a[-1])) or launch(*a))
    return seen


def with_hubs(sources, targets):
    """Every degree below `NODES`, then a target and a source that are summed in pieces."""
    hub = torch.randint(min(sources, targets), (2, 1300))
    hub[1, :1100], hub[0, 600:] = targets - 1, 3
    return nk.Graph(torch.cat([every_degree(NODES).edge_index, hub], 1), (sources, targets))


@pytest.mark.parametrize("shape", [(4, 4), (4, 32), (4, 12), (8, 8), (8, 4), (8, 20)], ids=str)
@pytest.mark.parametrize(("dropout", "slope", "scale"), [(0, 0.2, 1), (0.4, -0.3, 1), (0, 1.5, 9)])
def test_interleaved_attention(launches, shape, dropout, slope, scale):
    graph = with_hubs(40, 45)

    def function(x_src, x_dst, att, bias):
        options = {"dropout": dropout, "negative_slope": slope, "self_loops": False, "bias": bias}
        call = partial(seeded, nk.ops.gatv2_aggregate, x_src, x_dst, att, graph, **options)
        out, (_, weights) = call(return_attention_weights=True)
        return call(), out, weights

    att = scale * torch.randn(shape) / shape[1] ** 0.5
    tensors = [torch.randn(40, *shape), torch.randn(45, *shape), att, torch.randn(att.numel())]
    assert_as_the_reference(function, tensors, torch.float32)
    assert {"interleaved" in name for name, _ in launches} == {4 * shape[0] <= VECTOR_BYTES}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_interleaved_attention_spreads_no_nan_further_than_the_reference(value):
    graph, (x_src, x_dst) = with_hubs(40, 45), torch.randn(2, 45, 4, 8)
    x_src[30, 1, 2] = value
    function = partial(nk.ops.gatv2_aggregate, edge_index=graph, self_loops=False)
    tensors = [x_src[:40], x_dst, torch.rand(4, 8)]
    with running("cpu"):
        found = results(function, tensors)
    with nk.use_backend("reference"):
        expected = results(function, tensors)
    assert torch.equal(found[0].isfinite(), expected[0].isfinite())
    assert all((a.isfinite() >= b.isfinite()).all() for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("width", [192, 200, 225])
def test_panels_give_the_bits_of_whole_rows(launches, monkeypatch, request, width):
    if width % 8 == 0:
        request.getfixturevalue("one_kernel_calls")
    graph, x = with_hubs(40, 40), torch.randn(40, width)
    nasc = [nk.nn.NASCConv(width, backbone="sage", norm=norm) for norm in (None, "batch_norm")]
    layers = [*nasc, nk.nn.GCNConv(width, width)]
    deep = nk.nn.GCN2Conv(width, 0.3)
    torch.nn.init.normal_(layers[-1].bias)

    def run():
        found = [each for layer in layers for each in layer_results(layer, (x, graph))]
        return [*found, *layer_results(deep, (x, x.flip(0), graph))]

    expected, module = run(), importlib.import_module("nasc_kernels.backends.cpu.propagate")
    monkeypatch.setattr(module, "_MIN_ELEMENTS", 0)
    launches.clear()
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    panels = [last for name, last in launches if name == "propagate"]
    assert len(panels) == 2 * len(layers) + 2 and None not in panels


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("nodes", [NODES + 2, 140_000], ids=["cached", "requested ahead"])
def test_narrow_rows(width, nodes):
    """Every degree, a hub, and rows without edges before and after an infinite term."""
    hub = torch.stack([torch.randint(1, nodes, (1100,)), torch.full((1100,), NODES - 1)])
    index = torch.cat([every_degree(nodes).edge_index, hub], dim=1)

    def function(x, addend, bias, weight):
        matrix = make_matrix(read_edges(index, x)[0], x, weight, mean=True)
        return nk.ops.spmm(x, index), propagate(x, matrix, scale=0.5, bias=bias, addend=addend)

    tensors = [*torch.randn(2, nodes, width), torch.randn(width), torch.randn(index.size(1))]
    assert_as_the_reference(function, tensors, torch.float32)
    tensors[0][hub[0, -1]] = torch.inf
    with running("cpu"):
        found = nk.ops.spmm(tensors[0], index)
    with nk.use_backend("reference"):
        assert torch.equal(found.isfinite(), nk.ops.spmm(tensors[0], index).isfinite())


def test_a_tiny_graph_is_not_sorted_for_backward(launches):
    graph = nk.Graph(torch.randint(9, (2, 40)), (9, 11))
    for width in WIDTHS:
        function = partial(nk.ops.spmm, edge_index=graph, norm="mean" if width % 2 else None)
        assert_as_the_reference(function, [torch.randn(9, width)], torch.float32)
    assert [name for name, _ in launches] == ["propagate", "scatter"] * len(WIDTHS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("by_channel", [False, True])
def test_gates_edge_weights_and_the_epilogue(by_channel, dtype):
    graph = every_degree(NODES)

    def function(x, gate, weight, y):
        h, skip = nk.ops.nasc_propagate(x, graph, gate, edge_weight=weight, norm=None)
        return h, skip, seeded(epilogue, y, relu=True, dropout=0.3)

    for width in WIDTHS:
        x, y = torch.randn(2, NODES, width)
        gate = torch.randn(width if by_channel else 1, 2 * width) / (4 * width)
        assert_as_the_reference(function, [x, gate, torch.rand(graph.num_edges), y], dtype)
