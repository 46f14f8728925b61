"""`aggregate`, `edge_dot` and `edge_aggregate` against their formulas in plain PyTorch."""

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional
from torch_geometric.utils import scatter

import nasc_kernels as nk
from nasc_kernels.runtime.measure import peak_memory
from python_tests.support import (
    WIDTHS,
    assert_parity,
    device_of,
    explore,
    graphs,
    on_backends,
    results,
    running,
    small_graph,
    threads,
)

REDUCTIONS = st.sampled_from(["sum", "mean", "max", "min"])


def coarse(*shape):
    """Multiples of a quarter: they tie often, and alike in every precision."""
    return (torch.randn(shape) * 4).round() / 4


@on_backends
def test_aggregate(backend):
    def check(draw):
        (index, sources, targets), reduce = draw(graphs(backend)), draw(REDUCTIONS)
        heads = draw(st.sampled_from([(), (1,), (3,)]))
        weight_shape = draw(st.sampled_from([None, (), heads]))
        tensors = [coarse(sources, *heads, draw(WIDTHS))]
        tensors += [] if weight_shape is None else [coarse(index.size(1), *weight_shape)]

        def fused(x, weight=None):
            options = {"reduce": reduce, "edge_weight": weight, "num_targets": targets}
            return nk.ops.aggregate(x, index.to(x.device), **options)

        def plain(x, weight=None):
            rows = x[index[0]]
            rows = (
                rows if weight is None else rows * weight[(..., *[None] * (x.dim() - weight.dim()))]
            )
            return scatter(rows, index[1], 0, targets, reduce)

        assert_parity(backend, fused, plain, tensors)

    explore(backend, check, 120)


@on_backends
def test_edge_dot(backend):
    def check(draw):
        index, *sizes = draw(graphs(backend))
        shape = (*draw(st.sampled_from([(), (1,), (3,)])), draw(WIDTHS))
        assert_parity(
            backend,
            lambda a, b: nk.ops.edge_dot(a, b, index.to(a.device)),
            lambda a, b: (a[index[0]] * b[index[1]]).sum(-1),
            [torch.randn(rows, *shape) for rows in sizes],
        )

    explore(backend, check)


@on_backends
def test_edge_aggregate(backend):
    def check(draw):
        (index, sources, targets), reduce, width = (
            draw(graphs(backend)),
            draw(REDUCTIONS),
            draw(WIDTHS),
        )
        act = draw(st.sampled_from(["relu", "leaky_relu", "sigmoid", "tanh", "silu", None]))
        rank, gate = (
            draw(st.sampled_from([None, 0, 1, 16])),
            draw(st.sampled_from([None, "gate_src", "gate_dst"])),
        )
        given = {"x_src": coarse(sources, width) / 4}
        given |= {"x_dst": coarse(targets, width) / 4} if draw(st.booleans()) else {}
        given |= {} if rank is None else {"edge_attr": coarse(index.size(1), rank or width) / 4}
        given |= {"edge_proj": coarse(rank, width) / 4} if rank else {}
        # Powers of two, so that no product comes close to another without being equal to it.
        given |= (
            {gate: coarse(sources if gate == "gate_src" else targets, width).sign()} if gate else {}
        )
        if reduce in ("max", "min") and act not in ("relu", None):
            given["x_src"] += torch.rand(sources, width)  # Torch rounds equal arguments unequally.
            index, given = unique_edges(index, given)

        def fused(*tensors):
            named = {"x_dst": None} | dict(zip(given, tensors, strict=True))
            options = {"act": act, "reduce": reduce, "num_targets": targets}
            return nk.ops.edge_aggregate(edge_index=index.to(tensors[0].device), **named, **options)

        def plain(*tensors):
            named = dict(zip(given, tensors, strict=True))
            z = named["x_src"][index[0]] + (named["x_dst"][index[1]] if "x_dst" in named else 0)
            z = z + (named["edge_attr"] @ named["edge_proj"] if rank else named.get("edge_attr", 0))
            z = z if act is None else getattr(functional, act)(z)
            z = z * named[gate][index[int(gate == "gate_dst")]] if gate else z
            return scatter(z, index[1], 0, targets, reduce)

        assert_parity(backend, fused, plain, list(given.values()))

    explore(backend, check, 180)


def unique_edges(index, given):
    index = index.unique(dim=1)
    return index, {k: t[: index.size(1)] if k == "edge_attr" else t for k, t in given.items()}


@on_backends
@pytest.mark.parametrize("reduce", ["max", "min"])
def test_ties_infinities_nan_and_no_edges(backend, reduce):
    x = torch.tensor(
        [[2.0, 0, -torch.inf, 1], [2, 0, -torch.inf, torch.nan]], device=device_of(backend)
    )
    index = torch.tensor([[0, 1], [0, 0]], device=x.device)
    with running(backend):
        out = nk.ops.aggregate(x.requires_grad_(), index, reduce=reduce)
        (grad,) = torch.autograd.grad(out[:, :3].sum(), x)
    expected = scatter(x, index[1], 0, 2, reduce)
    torch.testing.assert_close(out, expected, equal_nan=True)
    torch.testing.assert_close(grad[:, :3], torch.autograd.grad(expected[:, :3].sum(), x)[0][:, :3])


@on_backends
def test_tanh_keeps_its_digits_near_zero(backend):
    x = torch.logspace(-8, 1, 200, device=device_of(backend)).view(1, -1)
    with running(backend):
        out = nk.ops.edge_aggregate(
            x, None, torch.zeros(2, 1, dtype=torch.long, device=x.device), act="tanh"
        )
    torch.testing.assert_close(out, x.tanh(), rtol=2e-6, atol=0)


INDEX = small_graph(5, 12)
CALLS = {
    "heads": lambda x, w: nk.ops.aggregate(x.view(-1, 2, 2), INDEX, edge_weight=w, reduce="mean"),
    "max": lambda x, w: nk.ops.aggregate(x, INDEX, edge_weight=w[:, 0], reduce="max"),
    "dot": lambda x, w: nk.ops.edge_dot(x, x, INDEX),
    "form": lambda x, w: nk.ops.edge_aggregate(
        x, x, INDEX, edge_attr=w, edge_proj=x[:2], gate_src=x, act="silu"
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives(name):
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((5, 4), (INDEX.size(1), 2))
    ]
    with running("cpu"):
        assert torch.autograd.gradgradcheck(CALLS[name], inputs)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_the_threads_change_no_bit_and_no_message_is_made(reduce):
    index = (torch.rand(2, 60_000) ** 4 * 500).long()
    tensors, runs = [torch.randn(500, 64), torch.randn(60_000, 2), torch.randn(2, 64)], []

    def function(x, attr, proj):
        options = {"edge_attr": attr, "edge_proj": proj, "gate_src": x, "reduce": reduce}
        out = nk.ops.edge_aggregate(x, x, index, **options).view(-1, 2, 32)
        return nk.ops.aggregate(
            out, index, edge_weight=nk.ops.edge_dot(out, out, index), reduce=reduce
        )

    for count in (1, 3):
        with threads(count), running("cpu"):
            runs.append(results(function, tensors))
    assert all(map(torch.equal, *runs))
    assert peak_memory(lambda: results(function, tensors), "cpu") < 60_000 * 64 * 4 / 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_mean_of_many(dtype):
    x, index = (
        torch.full((5000, 1), 20.0, dtype=dtype),
        torch.arange(5000) * torch.tensor([[1], [0]]),
    )
    with running("cpu"):
        assert nk.ops.edge_aggregate(x, None, index, reduce="mean", num_targets=1).item() == 20


def test_arguments_that_exclude_each_other():
    x, attr = torch.ones(5, 4), torch.ones(INDEX.size(1), 17)
    for options, message in [
        ({"gate_src": x, "gate_dst": x}, "gate_src and gate_dst are both given"),
        ({"edge_proj": x}, "edge_proj is given without edge_attr"),
        ({"edge_attr": attr, "edge_proj": torch.ones(17, 4)}, "edge_proj must have 1 to 16 rows"),
        ({"gate_dst": x, "num_targets": 6}, r"gate_dst must have shape \[6, 4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            nk.ops.edge_aggregate(x, None, INDEX, **options)
