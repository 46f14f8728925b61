import pytest
import torch
from hypothesis import strategies as st
from torch.nn.functional import leaky_relu

import nasc_kernels as nk
from nasc_kernels.graph.pattern import read_edges
from nasc_kernels.ops.attention import attend
from python_tests.ops import plain
from python_tests.support import (
    assert_accurate,
    assert_parity,
    device_of,
    explore,
    graphs,
    on_backends,
    on_kernels,
    results,
    running,
    small_graph,
)

HEADS = st.sampled_from([(4, 32), (1, 1), (1, 47), (3, 5), (8, 8), (2, 16), (5, 2)])
SLOPES = st.sampled_from([0.2, 0.0, 1.5, -0.3])


def gatv2_pair(index, targets, slope=0.2, loops=True):
    def fused(x_src, x_dst, att, bias):
        options = {"negative_slope": slope, "self_loops": loops, "bias": bias}
        return nk.ops.gatv2_aggregate(x_src, x_dst, att, index.to(att.device), **options)

    def unfused(x_src, x_dst, att, bias):
        def score(j, i):
            return (leaky_relu(x_src[j] + x_dst[i], slope) * att).sum(-1)

        return plain.attention(x_src, index, targets, loops, score) + bias.view(att.shape)

    return fused, unfused


def gatv2_tensors(sources, targets, heads):
    features = [torch.randn(sources, *heads), torch.randn(targets, *heads)]
    return [*features, torch.randn(heads) / heads[1] ** 0.5, torch.randn(heads).view(-1)]


@on_backends
def test_gatv2_values_and_gradients(backend):
    def check(draw):
        index, sources, targets = draw(graphs(backend))
        pair = gatv2_pair(index, targets, draw(SLOPES), draw(st.booleans()))
        assert_parity(backend, *pair, gatv2_tensors(sources, targets, draw(HEADS)))

    explore(backend, check)


@on_backends
def test_gat_values_and_gradients(backend):
    def check(draw):
        index, sources, targets = draw(graphs(backend))
        heads, slope, loops = draw(HEADS), draw(SLOPES), draw(st.booleans())

        def fused(*tensors):
            edges = index.to(tensors[0].device)
            return nk.ops.gat_aggregate(*tensors, edges, negative_slope=slope, self_loops=loops)

        def unfused(x, of_src, of_dst):
            score = lambda j, i: leaky_relu(of_src[j] + of_dst[i], slope)  # noqa: E731
            return plain.attention(x, index, targets, loops, score)

        scores = [torch.randn(nodes, heads[0]) for nodes in (sources, targets)]
        assert_parity(backend, fused, unfused, [torch.randn(sources, *heads), *scores])

    explore(backend, check)


@on_backends
@pytest.mark.parametrize("scale", [10, 100, 10_000])
def test_large_scores(backend, scale):
    nodes = 20 if backend == "triton" else 100  # Its interpreter is slow.
    x_src, x_dst, att, bias = gatv2_tensors(nodes, nodes, (4, 16))
    pair = gatv2_pair(small_graph(nodes, 10 * nodes), nodes)
    assert_parity(backend, *pair, [x_src * scale, x_dst * scale, att, bias])


@on_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("heads", [(2, 16), (3, 5)])
def test_half_precision_rounds_once(backend, dtype, heads):
    fused, unfused = gatv2_pair(small_graph(20, 120), 20)
    tensors = [t.to(dtype) for t in gatv2_tensors(20, 20, heads)]
    with running(backend):
        found = results(fused, tensors, device=device_of(backend))
    assert_accurate(found, results(unfused, tensors, torch.float64), bound=torch.finfo(dtype).eps)


@on_backends
def test_dropout_edge_features_and_returned_weights_match_autograd(backend):
    """`create_graph` differentiates the reference's forward instead of using any backward."""

    def check(draw):
        index, sources, targets = draw(graphs(backend))
        heads, loops, device = draw(HEADS), draw(st.booleans()), device_of(backend)
        kind = draw(st.sampled_from(["projected", "direct", "gat", "none"]))
        p, ids = draw(st.sampled_from([0.4, 0.0])), index.size(1) + loops * min(sources, targets)
        x_src, x_dst, att, bias = gatv2_tensors(sources, targets, heads)
        columns = {"projected": draw(st.sampled_from([1, 3, 16])), "gat": heads[0]}
        edge = torch.randn(ids, columns.get(kind, att.numel()))
        tensors = [x_src, x_dst, att, bias, x_dst.flip(0), edge]
        tensors.append(torch.randn(edge.size(1), att.numel()) / edge.size(1) ** 0.5)

        def function(x_src, x_dst, att, bias, addend, edge, proj):
            keys = (x_src[..., 0], x_dst[..., 0], None) if kind == "gat" else (None, x_dst, att)
            pattern, _ = read_edges(
                index.to(device), x_src, x_dst, loops="replace" if loops else "keep"
            )
            return attend(
                *(x_src, *keys, pattern, 0.2, p),
                edge_attr=None if kind == "none" else edge,
                edge_proj=proj if kind == "projected" else None,
                bias=bias,
                addend=addend,
                with_weights=True,
            )

        with nk.use_backend("reference"):
            exact = results(function, tensors, torch.float64, device, create_graph=True)
            rounded = results(function, tensors, torch.float32, device, create_graph=True)
        with running(backend):
            assert_accurate(results(function, tensors, torch.float32, device), exact, rounded)
            if backend != "triton":
                assert_accurate(results(function, tensors, torch.float64), exact, bound=1e-9)

    explore(backend, check)


@pytest.mark.parametrize("shared", [False, True])
def test_first_and_second_derivatives_by_differences(shared):
    index = small_graph(5, 10)
    inputs = [t.double().requires_grad_() for t in gatv2_tensors(5, 5, (2, 2))]

    def function(x_src, x_dst, att, bias):
        torch.manual_seed(5)
        x_dst = x_src if shared else x_dst
        return nk.ops.gatv2_aggregate(x_src, x_dst, att, index, dropout=0.3, bias=bias)

    with running("cpu"):
        assert torch.autograd.gradcheck(function, inputs)
        assert torch.autograd.gradgradcheck(function, inputs)
        assert_accurate(*(results(function, inputs, create_graph=c) for c in (True, False)))


@on_kernels
def test_a_score_of_minus_infinity_masks_its_edge(backend):
    device = device_of(backend)
    x = torch.arange(20.0, device=device).view(20, 1, 1)
    index = torch.stack([torch.arange(20), torch.zeros(20, dtype=torch.long)]).to(device)
    of_src = torch.where(x[:, 0] < 18, -torch.inf, 0.0)
    with running(backend):
        out = nk.ops.gat_aggregate(x, of_src, x.new_zeros(1, 1), index, self_loops=False)
    assert out.item() == 18.5


def test_the_output_may_be_changed_in_place():
    fused, unfused = gatv2_pair(small_graph(), 12)
    pair = (lambda *t: fused(*t).relu_()), (lambda *t: unfused(*t).relu())
    assert_parity("cpu", *pair, gatv2_tensors(12, 12, (2, 4)))
