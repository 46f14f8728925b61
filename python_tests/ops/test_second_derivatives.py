"""The sums and the edge dot are each other's gradients, so no derivative needs the reference."""

import pytest
import torch
from hypothesis import strategies as st
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

import nasc_kernels as nk
from bench.gpu.kernels.support import sorted_edges
from nasc_kernels.backends import cpu, reference
from nasc_kernels.backends.interface.filters import Filtered, FilterGrads, Smooth
from nasc_kernels.graph.matrix import make_matrix
from nasc_kernels.graph.pattern import read_edges
from nasc_kernels.ops.filtered import filtered_heads
from nasc_kernels.ops.spmm import propagate
from python_tests.derivatives import up_to, without_reference
from python_tests.support import (
    WIDTHS,
    assert_accurate,
    device_of,
    explore,
    graphs,
    on_kernels,
    running,
    small_graph,
    threads,
)

NODES, INDEX = 12, small_graph()
EDGES, (J, TARGETS) = INDEX.size(1), INDEX


def assert_closed(backend, fused, plain, tensors, order=3):
    def run(function, dtype, device="cpu"):
        inputs = [t.to(device, dtype).requires_grad_() for t in tensors]
        return up_to(order, function(*inputs), inputs)

    exact = run(plain, torch.float64)
    with running(backend), without_reference():
        if backend == "cpu":
            assert_accurate(run(fused, torch.float64), exact, bound=1e-9)
        found = run(fused, torch.float32, device_of(backend))
    assert_accurate(found, exact, run(plain, torch.float32))


def summed(messages, how="sum"):
    return scatter(messages, TARGETS, 0, NODES, how)


def with_tail(x, w, bias):
    pattern = read_edges(INDEX.to(x.device), x)[0]
    matrix = make_matrix(pattern, x, w)
    return propagate(x, matrix, scale=0.7, bias=bias, addend=x.cos(), addend_scale=0.2)


def gcn(x):
    (j, i), weight = gcn_norm(INDEX, None, NODES, dtype=x.dtype)
    return scatter(x[j] * weight[:, None], i, 0, NODES)


def by_weights(how, *heads):
    return (
        lambda x, w: nk.ops.aggregate(x, INDEX.to(x.device), reduce=how, edge_weight=w),
        lambda x, w: summed(x[J] * w.unsqueeze(-1), how),
        [(NODES, *heads, 5), (EDGES, *heads)],
    )


CASES = {
    "weighted sum": by_weights("sum"),
    "weighted mean": by_weights("mean"),
    "sum by head": by_weights("sum", 3),
    "mean by head": by_weights("mean", 3),
    "with a tail": (
        with_tail,
        lambda x, w, bias: 0.7 * summed(x[J] * w[:, None]) + bias + 0.2 * x.cos(),
        [(NODES, 5), (EDGES,), (5,)],
    ),
    "gcn": (lambda x: nk.ops.spmm(x, INDEX.to(x.device), norm="sym"), gcn, [(NODES, 5)]),
    "edge dot": (
        lambda a, b: nk.ops.edge_dot(a, b, INDEX.to(a.device)),
        lambda a, b: (a[J] * b[TARGETS]).sum(-1),
        [(NODES, 2, 5), (NODES, 2, 5)],
    ),
    "edge dot of one tensor": (
        lambda a: nk.ops.edge_dot(a, a, INDEX.to(a.device)),
        lambda a: (a[J] * a[TARGETS]).sum(-1),
        [(NODES, 5)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_three_derivatives_on_kernels(name):
    fused, plain, shapes = CASES[name]
    assert_closed("cpu", fused, plain, [torch.randn(shape) for shape in shapes])


@on_kernels
def test_a_mean_by_head_twice(backend):
    fused, plain, shapes = CASES["mean by head"]
    assert_closed(backend, fused, plain, [torch.randn(shape) for shape in shapes], order=2)


@pytest.mark.parametrize("name", CASES)
def test_a_batch_of_second_derivatives(name):
    *functions, shapes = CASES[name]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    batch = torch.randn(3, *shapes[0], dtype=torch.float64)

    def rows(function):
        (first,) = torch.autograd.grad(function(*inputs).sin().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(first, inputs, batch, is_grads_batched=True)

    assert_accurate(*map(rows, functions), bound=1e-9)


def test_weights_under_the_symmetric_norm_keep_their_second_derivatives():
    inputs = [torch.rand(s, dtype=torch.float64, requires_grad=True) for s in ((NODES, 3), EDGES)]
    assert torch.autograd.gradgradcheck(
        lambda x, w: nk.ops.spmm(x, INDEX, norm="sym", edge_weight=w + 1), inputs, fast_mode=True
    )


def assert_filters_closed(backend, edges, channels, rank, heads, order):
    (j, i), (of_src, of_weight) = edges[0], heads
    tensors = [torch.randn(edges[1], of_src, channels), torch.randn(len(j), rank or channels)]
    tensors += [torch.randn(rank, channels) / rank**0.5] if rank else []
    tensors += [torch.randn(len(j), of_weight)] if of_weight else []

    def fused(x, basis, *rest):
        pattern = read_edges(edges[0].to(x.device), x, x.new_empty(edges[2], 0))[0]
        matrix, weight = rest[0] if rank else None, rest[-1] if of_weight else None
        return filtered_heads(x, basis, pattern, matrix, weight)

    def plain(x, basis, *rest):
        messages = x[j] * (basis @ rest[0] if rank else basis)[:, None]
        return scatter(messages * rest[-1][..., None] if of_weight else messages, i, 0, edges[2])

    assert_closed(backend, fused, plain, tensors, order)


def test_filters_of_any_shape():
    def check(draw):
        edges = draw(graphs("cpu").filter(lambda each: each.index.numel()))
        rank = draw(st.sampled_from([21, 0, 1, 8, 13, 65]))
        heads = draw(st.sampled_from([(1, 1), (1, 0), (3, 0), (1, 3), (9, 9)]))
        assert_filters_closed("cpu", edges, draw(WIDTHS), rank, heads, order=2)

    explore("cpu", check, 25)


@on_kernels
def test_a_filter_by_a_direction(backend):
    edges = small_graph(5, 12), 5, 5
    assert_filters_closed(backend, edges, 4, 2, (1, 2), order=3 if backend == "cpu" else 2)


@pytest.mark.parametrize("edges", [0, 5000])
@pytest.mark.parametrize(
    ("rank", "dtype"), [(21, torch.float32), (0, torch.bfloat16), (0, torch.float16)]
)
def test_a_pass_does_not_depend_on_the_threads(edges, rank, dtype):
    row = torch.randint(40, (edges,)) * (torch.rand(edges) < 0.4) + 2
    csr = sorted_edges(cpu, row, torch.randint(30, (edges,)), 45, 30).csr
    features = (torch.randn(s).to(dtype) for s in ((45, 3, 47), (30, 1, 47), (edges, rank or 47)))
    inputs = Filtered(*features, torch.randn(rank, 47) if rank else None, torch.randn(edges, 3))
    names = [name for name in FilterGrads._fields if getattr(inputs, name) is not None]

    def run(backend, count=1):
        with threads(count):
            passes = [
                backend.filter_pass(csr, inputs, each)
                for each in (names, *([name] for name in names))
            ]
        return [grad.double() for grads in passes for grad in grads if grad is not None]

    assert all(map(torch.equal, run(cpu), run(cpu, 3)))
    assert_accurate(run(cpu), run(reference), bound=max(1e-5, torch.finfo(dtype).eps))


@pytest.mark.parametrize("act", ["softplus", "silu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_smooth_activations_are_accurate_in_their_tails(act, dtype):
    z = torch.cat([torch.linspace(-80, 80, 1601) + 0.01, torch.tensor([0, -1e30, 1e30])]).to(dtype)
    exact = [getattr(torch.nn.functional, act)(own := z.double().requires_grad_())]
    for _ in range(2):
        exact += torch.autograd.grad(exact[-1].sum(), own, create_graph=True)
    for order, truth in enumerate(exact):
        found = cpu.smooth(z, Smooth(act), order, None, None).double()
        # SiLU's derivatives cross 0 between -3 and 3, and torch's lose digits above 0.
        room = 8 * torch.finfo(dtype).eps * torch.where(z < -3, truth.abs(), truth.abs() + 1)
        assert ((found - truth).abs() <= room * (8 if dtype == torch.float64 else 1)).all()
        assert cpu.smooth(z * torch.nan, Smooth(act), order, None, None).isnan().all()
