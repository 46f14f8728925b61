"""Gradients stay right when backward meets other conditions than forward did."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import nasc_kernels as nk
from nasc_kernels.backends import cpu
from nasc_kernels.ops.products import linear
from nasc_kernels.runtime.compat import message_hooks
from python_tests.support import (
    LAYERS,
    Square,
    assert_accurate,
    converted,
    device_of,
    on_backends,
    running,
    small_graph,
)

each_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture
def own_product(monkeypatch):
    """The C++ product at every size, on every maker's CPU."""
    monkeypatch.setattr(cpu, "product_pays", lambda left, cols: left.numel() > 0)


@contextmanager
def hooks_on_the_parts(layer):
    parts = [part for part in layer.conv.children() if part is not layer.conv.aggr_module]
    handles = [part.register_forward_hook(lambda *_: None) for part in parts]
    yield
    for handle in handles:
        handle.remove()


CONDITIONS = {
    "hooks on the parts": hooks_on_the_parts,
    "a message hook": lambda layer: layer.conv.register_message_forward_hook(lambda *_: None),
    "another back end": lambda layer: nk.use_backend("reference"),
    "a dispatch mode": lambda layer: FlopCounterMode(display=False),
}


def twice(layer, x, index):
    return layer(layer(x, index).tanh(), index)


WRAPPERS = {
    "plain": partial(checkpoint, twice, use_reentrant=False),
    "reentrant": partial(checkpoint, twice, use_reentrant=True),
    "nested": partial(
        checkpoint, partial(checkpoint, twice, use_reentrant=False), use_reentrant=False
    ),
}


@pytest.mark.sampled
@pytest.mark.usefixtures("own_product")
@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("name", "is_small"), [*((name, False) for name in LAYERS), ("SAGEConv", True)]
)
def test_a_recomputation_takes_the_route_of_its_forward(
    name, is_small, wrapper, condition, during, monkeypatch
):
    monkeypatch.setattr("nasc_kernels.routing.costs.twin_pays", lambda *_: not is_small)
    options = {"dropout": 0.5} if name[:3] in ("GAT", "NAS") else {}
    layer, x, index, grads = Square(name, 8, **options), torch.randn(12, 8), small_graph(), []
    for call in (twice, WRAPPERS[wrapper]):
        torch.manual_seed(3)
        leaves = [x.clone().requires_grad_(), *layer.parameters()]
        layer.zero_grad()
        with CONDITIONS[condition](layer) if during == "forward" else nullcontext():
            with nk.record_calls() as record:
                loss = call(layer, leaves[0], index).sin().sum()
            assert record.fused or is_small or during == "forward"
        with CONDITIONS[condition](layer) if during == "backward" else nullcontext():
            loss.backward()
        grads.append([leaf.grad for leaf in leaves])
    assert message_hooks(layer.conv) is None
    assert_accurate(grads[1], grads[0])


@pytest.mark.usefixtures("own_product")
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("bias", [None, torch.ones(5)])
def test_the_own_product_saves_what_torchs_does(bias, needs):
    x, weight = (
        torch.randn(n, 4, requires_grad=need) for n, need in zip((7, 5), needs, strict=True)
    )
    saved = {linear: [], torch.nn.functional.linear: []}
    for function, seen in saved.items():
        with torch.autograd.graph.saved_tensors_hooks(seen.append, lambda t: t):
            node = function(x, weight, bias).grad_fn
        assert ("_Linear" in type(node).__name__) == (function is linear)
    torch.testing.assert_close(*saved.values())


@each_layer
def test_selective_checkpointing(name):
    layer = Square(name, **{"shared_weights": False} if name == "GCN2Conv" else {})
    x, index = torch.randn(12, 6, requires_grad=True), small_graph()
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    with running("cpu"):
        out = checkpoint(layer, x, index, use_reentrant=False, context_fn=keep)
    found, expected = (
        torch.autograd.grad(y.sin().sum(), x) for y in (out, layer.stock()(x, index))
    )
    assert_accurate(found, expected)


def backward_under(how, out, leaves):
    upstream = torch.randn((3, *out.shape), generator=torch.Generator().manual_seed(0)).to(out)
    grad = partial(torch.autograd.grad, out, leaves, retain_graph=True)
    if how == "vmap":
        return torch.vmap(grad)(upstream)
    if how == "is_grads_batched":
        return grad(upstream, is_grads_batched=True)
    if how == "a symbolic zero":  # The derivative of `sgn` has no memory.
        return torch.autograd.grad(out.sgn().sum(), leaves)
    with forward_ad.dual_level():
        found = grad(forward_ad.make_dual(upstream[0], upstream[1]))
        return [forward_ad.unpack_dual(each).tangent for each in found]


@pytest.mark.sampled
@on_backends
@pytest.mark.usefixtures("own_product")
@pytest.mark.parametrize("how", ["vmap", "is_grads_batched", "forward-mode AD", "a symbolic zero"])
@pytest.mark.parametrize("name", [*LAYERS, "NASCConv in steps"])
def test_backward_under_a_transform_that_forward_did_not_see(backend, name, how):
    options = {"norm": "layer_norm"} if " " in name else {}
    layer = Square(name.split()[0], 8, **options).to(device_of(backend))
    x, index = converted((torch.randn(12, 8), small_graph()), torch.float32, device_of(backend))
    stock = layer.stock()
    with running(backend):
        found = backward_under(how, layer(x, index), [x, *layer.parameters()])
    assert_accurate(found, backward_under(how, stock(x, index), [x, *stock.parameters()]))


@on_backends
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("name", ["GCNConv", "GCN2Conv", "NASCConv"])
def test_edge_weights_may_change_in_place_between_layers(backend, name, learned):
    layer = Square(name).to(device_of(backend))
    x, index, base = converted(
        (torch.randn(12, 6), small_graph(), torch.rand(small_graph().size(1))),
        torch.float32,
        device_of(backend),
    )

    def run(layer):
        weight = base.clone() if learned else base.detach().clone()
        out = layer(layer(x, index, weight), index, weight.add_(1))
        weight.zero_()
        return [out, *torch.autograd.grad(out.sin().sum(), [x, base][: 1 + learned])]

    with running(backend):
        found = run(layer)
    assert_accurate(found, run(layer.stock()))


@pytest.mark.parametrize("case", ["x_0", "sources", "frozen"])
def test_features_that_pyg_does_not_save_may_change_in_place(case):
    conv = nk.nn.GCN2Conv(6, 0.3, shared_weights=False) if case == "x_0" else nk.nn.SAGEConv(6, 6)
    conv.requires_grad_(case != "frozen")
    x, index = torch.randn(12, 6, requires_grad=True), small_graph()

    def run(conv):
        own = x.clone()
        out = conv(*{"x_0": (x, own), "sources": ((own, x),), "frozen": (own,)}[case], index)
        own += out
        return torch.autograd.grad(own.sin().sum(), x)

    with running("cpu"):
        found = run(conv)
    assert_accurate(found, run(nk.unfuse(copy.deepcopy(conv))))
