"""Seeded draws of layer × options × edge format × sizes × wrapper × route, against PyG's path."""

import copy
import warnings
from functools import partial

import pytest
import torch
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from python_tests.support import (
    LAYERS,
    assert_accurate,
    converted,
    device_of,
    explore,
    graphs,
    leaves_of,
    on_backends,
    randomised,
    running,
    with_gradients,
)

WIDTH = 8
FORMATS = {
    "int64": lambda index, size: index,
    "int32": lambda index, size: index.int(),
    "strided": lambda index, size: index.T.contiguous().T,
    "EdgeIndex": lambda index, size: EdgeIndex(index, sparse_size=size),
    "Graph": nk.Graph,
    "adj_t": lambda index, size: to_torch_csr_tensor(index.flip(0), size=size[::-1]),
}


def build(draw, name, square):
    def flags(*names):
        return {name: draw(st.booleans()) for name in names}

    aggr = {"aggr": draw(st.sampled_from(["sum", "mean"]))}
    if name == "GCNConv":
        return nk.nn.GCNConv(WIDTH, 5, **aggr, **flags("improved", "normalize", "bias"))
    if name == "GCN2Conv":
        return nk.nn.GCN2Conv(WIDTH, 0.2, 0.5, 2, **aggr, **flags("shared_weights", "normalize"))
    if name == "SAGEConv":
        return nk.nn.SAGEConv(WIDTH, 5, **aggr, **flags("root_weight", "project", "bias"))
    if name == "NASCConv":
        alpha = draw(st.sampled_from(["node", "channel", 0.3]))
        backbone = draw(st.sampled_from(["gcn", "sage"])) if square else "sage"
        return nk.nn.NASCConv(WIDTH, alpha=alpha, backbone=backbone, **flags("dense"))
    if name == "FDGATIIConv":
        return nk.nn.FDGATIIConv(WIDTH, variant=draw(st.sampled_from(["eq3", "eq10"])), dropout=0.0)
    options = flags("concat", "add_self_loops", "residual")
    return getattr(nk.nn, name)(WIDTH, 3, 2, **aggr, **options)


def checkpointed(call, conv, args):
    """With a hook that is gone by the time of backward."""
    parts = [part for part in conv.children() if part is not conv.aggr_module]
    handles = [part.register_forward_hook(lambda *_: None) for part in parts[:1]]
    out = checkpoint(call, *args, use_reentrant=False)
    for handle in handles:
        handle.remove()
    return out


def offloaded(call, conv, args):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        return call(*args)


def with_a_message_hook(call, conv, args):
    with conv.register_propagate_forward_pre_hook(lambda *_: None):
        return call(*args)


def traced(call, conv, args):
    module = torch.nn.Module()
    module.conv, module.forward = conv, call
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(module, args, check_trace=False)(*args)


def penalised(call, conv, args):
    """The output plus a first derivative, so that the second is compared too."""
    out = call(*args)
    (grad,) = torch.autograd.grad(out.square().sum(), args[0], create_graph=True)
    return out, grad


# Each wrapper, and whether a kernel runs under it.
WRAPPERS = {
    "none": (lambda call, conv, args: call(*args), True),
    "checkpoint": (checkpointed, True),
    "saved-tensor hooks": (offloaded, True),
    "second derivative": (penalised, True),
    "registered op": (lambda call, conv, args: make_fx(call)(*args)(*args), True),
    "message hook": (with_a_message_hook, False),
    "vmap": (lambda call, conv, args: torch.vmap(call)(*(t[None] for t in args))[0], False),
    "jit.trace": (traced, False),
}
ONLY_PLAIN_EDGES = ("registered op", "vmap", "jit.trace", "second derivative")


@pytest.mark.sampled(at_most=4)
@on_backends
@pytest.mark.parametrize("name", [*LAYERS, "FDGATIIConv"])
def test_values_and_gradients_are_pygs(backend, name, without_pyg_lib):
    device = device_of(backend)

    def check(draw):
        index, *size = draw(graphs(backend, square=name.startswith("GCN")))
        wrapper = draw(st.sampled_from(list(WRAPPERS)))
        kinds = [k for k in FORMATS if wrapper not in ONLY_PLAIN_EDGES or k[0] not in "Ea"]
        if name.startswith("GAT") and size[0] < size[1] and "adj_t" in kinds:
            kinds.remove("adj_t")  # PyG's own loops fail on it.
        kind, size = draw(st.sampled_from(kinds)), tuple(size)
        index = index.unique(dim=1) if kind == "adj_t" else index
        conv = randomised(build(draw, name, size[0] == size[1]))
        is_pair = not name.startswith("GCN") and (size[0] != size[1] or draw(st.booleans()))
        is_weighted = name[:3] in ("GCN", "NAS") and kind != "adj_t" and draw(st.booleans())
        tensors = [torch.randn(rows, WIDTH) for rows in size]
        tensors += [torch.rand(index.size(1)) + 0.1] * is_weighted

        def run(conv, kind, wrap, dtype, device="cpu"):
            conv, given = copy.deepcopy(conv).to(device, dtype), converted(tensors, dtype, device)
            edges = FORMATS[kind](index.to(device), size)
            edges = edges.to(dtype) if kind == "adj_t" else edges

            def call(x, x_dst, *weight):
                initial = [x_dst] * (name in ("GCN2Conv", "FDGATIIConv"))
                return conv((x, x_dst) if is_pair else x, *initial, edges, *weight)

            return with_gradients(leaves_of(wrap(call, conv, given)), [*given, *conv.parameters()])

        stock = nk.unfuse(copy.deepcopy(conv))
        stock.register_propagate_forward_pre_hook(lambda *_: None)
        wrap, is_fused = WRAPPERS[wrapper]
        plain = wrap if wrapper == "second derivative" else WRAPPERS["none"][0]
        on_pyg = partial(run, stock, "adj_t" if kind == "adj_t" else "int64", plain)
        with running(backend) if is_fused else nk.record_calls() as record:
            found = run(conv, kind, wrap, torch.float32, device)
        assert is_fused or (record.fallbacks and not record.fused)
        assert_accurate(found, on_pyg(torch.float64), on_pyg(torch.float32))

    explore(backend, check)
