"""What the messages' op saves, and that the caller's later writes never reach its backward."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn import functional
from torch_geometric.utils import scatter

import nasc_kernels as nk
from nasc_kernels.backends.interface import ACTIVATIONS, Messages
from nasc_kernels.graph.pattern import read_edges
from nasc_kernels.ops.messages import MAX_RANK, REDUCTIONS, reduce_messages
from python_tests.support import (
    assert_accurate,
    assert_parity,
    device_of,
    on_backends,
    results,
    running,
    small_graph,
    threads,
)

NODES, WIDTH = 12, 20
INDEX = small_graph(NODES)
EDGES = INDEX.size(1)
ROWS, WIDE, SIGNS = NODES * WIDTH * 4, EDGES * WIDTH * 4, EDGES * 3  # Bytes.
FORMS = {
    "wide": {"src": (NODES, WIDTH), "dst": (NODES, WIDTH), "edge": (EDGES, WIDTH)},
    "weighted": {"src": (NODES, WIDTH), "edge": (EDGES, WIDTH), "weight": (EDGES, 2)},
    "gated": {"src": (NODES, WIDTH), "edge": (EDGES, WIDTH), "gate": (NODES, WIDTH)},
    "projected": {"src": (NODES, WIDTH), "edge": (EDGES, MAX_RANK), "proj": (MAX_RANK, WIDTH)},
}


def operands(form, learned=("src",), device="cpu", dtype=None):
    return {
        name: torch.randn(shape, dtype=dtype).to(device).requires_grad_(name in learned)
        for name, shape in FORMS[form].items()
    }


def fused(given, act, reduce="sum", index=INDEX, **options):
    pattern, _ = read_edges(index.to(given["src"].device), given["src"])
    return reduce_messages(Messages(**given, act=act, slope=0.25), pattern, reduce, **options)


def activated(z, act, slope, threshold=20.0):
    if act in ("leaky_relu", "elu", "softplus"):
        return getattr(functional, act)(z, *[slope, threshold][: 1 + (act == "softplus")])
    if act.startswith("gelu"):
        return functional.gelu(z, approximate=act[5:] or "none")
    return z if act == "identity" else z * z if act == "square" else getattr(functional, act)(z)


def plain(given, act, reduce="sum", index=INDEX):
    """As a layer of PyG's would write it."""
    z = given["src"][index[0]] + (given["dst"][index[1]] if "dst" in given else 0)
    z = z + (given["edge"] @ given["proj"] if "proj" in given else given["edge"])
    z = activated(z, act, 0.25)
    z = z * given["gate"][index[1]] if "gate" in given else z
    if "weight" in given:
        z = z * given["weight"].repeat_interleave(z.size(1) // given["weight"].size(1), 1)
    return scatter(z, index[1], 0, len(given["src"]), reduce)


def saved_by(call):
    """The sizes in bytes of the distinct storages that a call saves, by address."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        call()
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in kept}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("act", ACTIVATIONS)
@pytest.mark.parametrize("form", FORMS)
def test_later_writes_change_no_gradient(form, act, backend):
    for reduce in REDUCTIONS:
        for learned in (["src"], ["edge"], list(FORMS[form])):
            given, upstream = operands(form, learned), torch.randn(NODES, WIDTH)
            leaves = [given[name] for name in learned]
            expected = torch.autograd.grad(plain(given, act, reduce), leaves, upstream)
            with running(backend):
                out = fused(given, act, reduce)
            for tensor in given.values():
                tensor.detach().numpy()[:] = 7  # Torch would not notice this write,
                tensor.detach().neg_()  # and would refuse backward after this one.
            assert_accurate(torch.autograd.grad(out, leaves, upstream), expected)


@pytest.mark.parametrize("aggr", REDUCTIONS)
def test_gine_whose_edge_features_are_refilled(aggr):
    def gradient(conv):
        torch.manual_seed(0)
        x, buffer = torch.randn(NODES, WIDTH, requires_grad=True), torch.randn(EDGES, WIDTH).numpy()
        attr = torch.from_numpy(buffer)
        out = conv(x, INDEX, attr)
        buffer *= -1
        attr += 1
        return torch.autograd.grad(out.square().sum(), x)

    conv = pyg.GINEConv(torch.nn.Linear(WIDTH, 3), aggr=aggr)
    expected = gradient(conv)
    with running("cpu"):
        assert_accurate(gradient(nk.fuse(conv)), expected)


@pytest.mark.parametrize(
    ("form", "learned", "act", "reduce", "size"),
    [
        ("wide", ["src", "dst", "edge"], "relu", "sum", SIGNS),
        ("wide", ["edge"], "leaky_relu", "mean", SIGNS),
        ("wide", ["src", "dst", "edge"], "identity", "mean", 0),
        ("wide", [], "tanh", "sum", 0),
        ("wide", ["src"], "tanh", "sum", 2 * ROWS + WIDE),
        ("wide", ["src"], "relu", "max", 4 * ROWS + WIDE),
        ("weighted", ["src"], "relu", "sum", EDGES * (4 + 8)),
        ("weighted", ["src"], "identity", "sum", EDGES * 8),
        ("weighted", ["weight"], "relu", "sum", ROWS + WIDE + EDGES * 8),
        ("gated", ["src"], "identity", "sum", 2 * ROWS + WIDE),
        ("projected", ["proj"], "identity", "sum", (EDGES + WIDTH) * MAX_RANK * 4),
    ],
)
def test_saved_bytes(form, learned, act, reduce, size):
    given = operands(form, learned)
    with running("cpu"):
        saved = saved_by(lambda: fused(given, act, reduce))
    assert sum(saved.values()) == size
    assert saved.keys().isdisjoint(tensor.data_ptr() for tensor in given.values())


def test_a_shared_edge_is_saved_as_it_is_and_one_tensor_is_copied_once():
    given = operands("wide")
    with running("cpu"):
        saved = saved_by(lambda: fused(given | {"dst": given["src"]}, "silu", shares_edge=True))
    assert saved.pop(given["edge"].data_ptr()) == WIDE and list(saved.values()) == [ROWS]


@pytest.mark.parametrize(
    ("act", "learns", "options", "copies"),
    [
        ("tanh", False, {}, 0),
        ("relu", True, {}, 0),
        ("identity", True, {}, 0),
        ("tanh", True, {}, 3),
        ("tanh", True, {"dtype": torch.bfloat16}, 3),
    ],
)
def test_nothing_is_copied_twice_or_in_vain(act, learns, options, copies):
    given = operands("wide", ["src"] * learns)
    if copies:
        given["edge"] = given["edge"].T.contiguous().T
    with running("cpu"):
        fused(given, act)  # Prepares the graph.
        with torch.profiler.profile() as profile:
            fused(given, act, **options)
    assert sum(event.name == "aten::copy_" for event in profile.events()) == copies


def test_signs_are_made_only_for_backward(monkeypatch):
    from nasc_kernels.backends import cpu

    kept, messages = [], cpu.messages
    monkeypatch.setattr(cpu, "messages", lambda *a: kept.append(messages(*a)) or kept[-1])
    with running("cpu"):
        fused(operands("wide"), "relu")
        fused(operands("wide", ()), "relu")
        with torch.no_grad():
            fused(operands("wide"), "relu")
    assert [signs is not None for _, signs, _ in kept] == [True, False, False]


@on_backends
@pytest.mark.parametrize("act", ["relu", "leaky_relu", "identity"])
@pytest.mark.parametrize(("heads", "channels"), [(1, 1), (3, 5), (2, 12), (1, 47), (2, 32)])
def test_slopes_by_head_beside_constant_weights(backend, act, heads, channels):
    weight = torch.randn(EDGES, heads)

    def of(function):
        return lambda src, dst, edge: function(
            {"src": src, "dst": dst, "edge": edge, "weight": weight.to(src)}, act, "mean"
        )

    tensors = [torch.randn(rows, heads * channels) for rows in (NODES, NODES, EDGES)]
    assert_parity(backend, of(fused), of(plain), tensors)


@on_backends
def test_a_projection_with_its_bias(backend):
    def of(function):
        return lambda *tensors: function(dict(zip(given, tensors, strict=True)), "silu", "max")

    given = operands("projected", device=device_of(backend))
    assert_parity(backend, of(fused), of(plain), [t.cpu() for t in given.values()])


def test_the_threads_change_no_sign():
    index, runs = (torch.rand(2, 30_000) ** 4 * 500).long(), []
    tensors = [torch.randn(500, 13), torch.randn(30_000, 13)]

    def of(function):
        return lambda src, edge: function({"src": src, "edge": edge}, "relu", index=index)

    for count in (1, 3):
        with threads(count), running("cpu"):
            runs.append(results(of(fused), tensors))
    assert all(map(torch.equal, *runs))
    assert_accurate(runs[0], results(of(plain), tensors, torch.float64))


@pytest.mark.parametrize("act", ["relu", "leaky_relu", "identity"])
@pytest.mark.parametrize("form", ["wide", "weighted", "projected"])
@pytest.mark.parametrize("power", [1, 3])
def test_second_derivatives_without_the_terms(form, act, power):
    learned = [name for name in FORMS[form] if name != "weight"]
    given = operands(form, learned, dtype=torch.float64)
    leaves = [given[name] for name in learned]

    def second(function):
        out = function(given, act, "mean")
        loss = out.sum() if power == 1 and act != "identity" else out.pow(power).sum()
        grads = torch.autograd.grad(loss, leaves, create_graph=True)
        return *grads, *torch.autograd.grad(sum(g.square().sum() for g in grads), leaves)

    with running("cpu"):
        assert_accurate(second(fused), second(plain), bound=1e-9)


def test_the_signs_op_gives_a_weight_its_gradient_too():
    """An exported program keeps the op that it was traced with."""
    given = operands("weighted", ["src", "edge", "weight"])
    src, edge = (given[name].view(-1, 2, WIDTH // 2) for name in ("src", "edge"))
    pattern, options = (INDEX, NODES, NODES, False, "keep"), (False, "relu", 0.0, "sum", "cpu")
    out = torch.ops.nasc_kernels.signed_messages(
        src, None, edge, None, None, given["weight"], *pattern, *options
    )[0]
    pair = out, plain(given, "relu")
    assert_accurate(*(torch.autograd.grad(t.square().sum(), [*given.values()]) for t in pair))


@pytest.mark.parametrize("act", ["relu", None])
def test_compiled(act):
    def function(x, attr):
        return nk.ops.edge_aggregate(x, x, INDEX, edge_attr=attr, act=act)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    x, attr = torch.randn(NODES, WIDTH, requires_grad=True), torch.randn(EDGES, WIDTH)
    out = plain({"src": x, "dst": x, "edge": attr}, act or "identity")
    expected = out, *torch.autograd.grad(out.square().sum(), x)
    with running("cpu"):
        out = compiled(x, attr)
        attr.neg_()
        assert_accurate((out, *torch.autograd.grad(out.square().sum(), x)), expected)
