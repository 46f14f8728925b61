"""The messages' op is at most four times as far from fp64 as torch's own steps in its dtype."""

import math

import pytest
import torch

from nasc_kernels.backends.interface import ACTIVATIONS
from nasc_kernels.ops.messages import MAX_RANK, REDUCTIONS
from python_tests.ops.test_messages_saved import fused, plain
from python_tests.support import device_of, largest, on_backends, on_kernels, running

NODES, WIDTH, EDGES = 16, 45, 64
SHAPES = {
    "src": (NODES, WIDTH),
    "dst": (NODES, WIDTH),
    "edge": (EDGES, WIDTH),
    "gate": (NODES, WIDTH),
    "weight": (EDGES, 1),
}


def differentiated(function, given, upstream, dtype, device="cpu"):
    leaves = {name: t.to(device, dtype, copy=True).requires_grad_() for name, t in given.items()}
    out = function(leaves)
    grads = torch.autograd.grad(out, [*leaves.values()], upstream.to(out))
    values = [t.detach().cpu().double() for t in (out, *grads)]
    return dict(zip(["out", *given], values, strict=True))


def three_ways(backend, given, upstream, act, reduce, index, dtype=torch.float32):
    """Each result's name, and its value from the op, from torch, and from torch in fp64."""
    if act == "elu" and not torch.nn.functional.elu(torch.full((16,), -1e-20).double()).all():
        pytest.skip("this torch's ELU cancels near zero, so it cannot be the reference")
    given = {name: tensor.to(dtype) for name, tensor in given.items()}
    stock, exact = (
        differentiated(lambda t: plain(t, act, reduce, index), given, upstream.to(dtype), each)
        for each in (dtype, torch.float64)
    )
    with running(backend):
        found = differentiated(
            lambda t: fused(t, act, reduce, index), given, upstream, dtype, device_of(backend)
        )
    return [(name, found[name], stock[name], exact[name]) for name in found]


def assert_rule(*args, dtype=torch.float32):
    """Torch can be exact by luck, so a unit in the last place of the largest entry passes too."""
    info = torch.finfo(dtype)
    for name, found, stock, exact in three_ways(*args, dtype):
        known = stock.isfinite()
        assert found[known].isfinite().all(), name
        mine, stocks = (largest((t - exact)[known]) for t in (found, stock))
        floor = info.eps * max(largest(exact[known]), info.smallest_normal)
        assert mine <= max(4 * stocks, floor), f"{name}: {mine:.2g}, and torch {stocks:.2g}"


def drawn(names, scale=1.0, offset=0.0, rank=0):
    """The ends' offsets cancel, as in a difference of positions."""
    given = {name: torch.randn(SHAPES[name], dtype=torch.float64) for name in names}
    if rank:
        given |= {"edge": torch.randn(EDGES, rank), "proj": torch.randn(rank, WIDTH) / rank**0.5}
    for name, sign in (("src", 1), ("dst", -1), ("edge", 0)):
        if name in given:
            given[name] = given[name] * scale + sign * offset
    return given


def some_edges():
    """No edge comes twice, since torch may round equal arguments unequally and break their tie."""
    pairs = torch.randperm(NODES * NODES)[:EDGES]
    return torch.stack([pairs // NODES, pairs % NODES])


@pytest.mark.sampled(at_most=6)
@on_backends
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_offsets_and_scales(backend, act):
    sizes = [(1, 1e6), (1e-20, 0), (1e20, 0), (1e-3, 100), (0.1, 0), (1, 0), (30, 1e4)]
    forms = [(["src", "dst", "edge"], 0), (["src"], MAX_RANK), (list(SHAPES), 0), (SHAPES, 3)]
    for i, (scale, offset) in enumerate(sizes):
        for j, (names, rank) in enumerate(forms):
            if backend == "triton" and (i > 3 or i != j):  # Its interpreter is slow.
                continue
            given, upstream = drawn(names, scale, offset, rank), torch.randn(NODES, WIDTH)
            is_flat = act in ("sigmoid", "tanh") and (scale, offset) != (1, 0)  # Rounding ties.
            for reduce in REDUCTIONS[: 1 if backend == "triton" else 2 if is_flat else 4]:
                assert_rule(backend, given, upstream, act, reduce, some_edges())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("act", ACTIVATIONS)
def test_half_precision(act, dtype):
    for scale, offset in [(1, 0), (1, 100), (1e-3, 0), (100, 1e4)]:
        for names, rank in [(["src", "dst", "edge"], 0), (SHAPES, 3)]:
            given, upstream = drawn(names, scale, offset, rank), torch.randn(NODES, WIDTH)
            assert_rule("cpu", given, upstream, act, "mean", some_edges(), dtype=dtype)


ONE_EDGE = torch.zeros(2, 1, dtype=torch.long)


@on_backends
def test_the_projection_is_summed_before_it_meets_a_large_row(backend):
    given = {
        "src": torch.full((1, 8), 2.0**20),
        "edge": torch.full((1, 16), 2.0**-5),
        "proj": torch.ones(16, 8),
    }
    (_, found, _, _), *_ = three_ways(backend, given, torch.ones(1, 8), "relu", "sum", ONE_EDGE)
    assert found.tolist() == [[2**20 + 0.5] * 8]


@on_backends
@pytest.mark.parametrize("act", ["sigmoid", "tanh", "silu", "elu", "softplus"])
def test_an_activation_in_each_range(backend, act):
    """Each narrow range is judged alone, so that no error hides behind a larger value's."""
    centres = torch.tensor(
        [1e-20, 1e-6, 0.01, 0.1, 0.21, 0.4, 0.6, 0.7, 1.3, 3, 9, 20, 40, 80, 1e20]
    )
    z = torch.cat([centres, -centres])[:, None] * (1 + torch.rand(30, 64) / 16)
    given = {"src": z.view(1, -1), "edge": torch.zeros(1, z.numel())}
    upstream = torch.randn(1, z.numel()).sign()
    for name, *values in three_ways(backend, given, upstream, act, "sum", ONE_EDGE):
        found, stock, exact = (t.view_as(z) for t in values)
        mine, stocks = ((t - exact).abs().amax(1) for t in (found, stock))
        allowed = torch.maximum(4 * stocks, 2.0**-23 * exact.abs().amax(1))
        if name != "out":  # Even in fp64, torch's 1 - y cancels to 0 where the slope is below this.
            allowed[exact.abs().amax(1) == 0] = 2.0**-52
        assert (mine <= allowed).all(), (name, z[mine > allowed, 0])


@on_kernels
@pytest.mark.parametrize("act", ["gelu", "gelu_tanh"])
def test_gelu_keeps_its_digits_in_the_tail(backend, act):
    """Torch's own cancels there, even in fp64. Each value may be off by the rounding of z³."""
    z = torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([1e-20, -1e-6, 1e20, -1e20])])[None]

    def truth(given):
        z = given["src"]
        if act == "gelu":
            return z * (-z / 2**0.5).erfc() / 2
        return z * ((8 / math.pi) ** 0.5 * (z + 0.044715 * z**3)).sigmoid()

    given, ones = {"src": z, "edge": torch.zeros_like(z)}, torch.ones_like(z)
    out, slope = (each[1] for each in three_ways(backend, given, ones, act, "sum", ONE_EDGE)[:2])
    exact = differentiated(truth, {"src": z}, ones, torch.float64)
    tail = -z.clamp(-9, 0)
    allowed = 2.0**-23 * (3 + tail**2 + tail**3 / 8)
    assert ((out - exact["out"]).abs() <= allowed * exact["out"].abs()).all()
    terms = exact["src"].abs() + exact["out"].abs()  # The slope passes through 0.
    assert ((slope - exact["src"]).abs() <= allowed * terms).all()


@on_backends
@pytest.mark.parametrize("act", ACTIVATIONS)
@pytest.mark.parametrize("reduce", ["sum", "max"])
@pytest.mark.parametrize("names", [[], ["gate"]], ids=["bare", "gated"])
def test_nan_and_infinities_are_where_torch_has_them(backend, act, reduce, names):
    special = torch.tensor([-2, 0, 1.5, math.inf, -math.inf, math.nan])
    z, upstream, gate = torch.cartesian_prod(special, special, special).T[:, None]
    given = {"src": z, "edge": torch.cat([torch.zeros_like(z), torch.full_like(z, -0.25)])}
    given |= dict.fromkeys(names, gate)
    for name, found, stock, _ in three_ways(
        backend, given, upstream, act, reduce, ONE_EDGE.repeat(1, 2)
    ):
        torch.testing.assert_close(found, stock, equal_nan=True, rtol=1e-5, atol=0, msg=name)


@on_backends
@pytest.mark.parametrize("name", ["edge", "weight"])
def test_an_infinity_does_not_meet_the_padding(backend, name):
    given = {"src": torch.ones(1, 3), "proj": torch.ones(1, 3)}
    given |= {
        each: torch.full((1, 1), math.inf if each == name else 1) for each in ("edge", "weight")
    }
    for _, found, stock, _ in three_ways(backend, given, torch.ones(1, 3), "tanh", "sum", ONE_EDGE):
        torch.testing.assert_close(found, stock, equal_nan=True, rtol=1e-5, atol=0)
