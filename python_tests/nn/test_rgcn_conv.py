"""RGCNConv and FastRGCNConv against PyG's."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch_geometric
import torch_geometric.nn as pyg
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex

import nasc_kernels as nk
from nasc_kernels.capture.subclass import fused_class
from nasc_kernels.graph import relations
from nasc_kernels.runtime.compat import retype
from nasc_kernels.runtime.measure import peak_memory
from python_tests import precision
from python_tests.support import (
    assert_accurate,
    assert_layers_agree,
    explore,
    graphs,
    layer_results,
    on_kernels,
    running,
    small_graph,
    threads,
    twins,
)

NAMES = ["RGCNConv", "FastRGCNConv"]
on_layers = pytest.mark.parametrize("name", NAMES)
FORMS = [{}, {"num_bases": 2}, {"num_blocks": 2}]
INDEX = small_graph()
TYPES = torch.arange(INDEX.size(1)) * 7 % 5 % 3


def built(name, **options):
    return *twins(name, 6, 4, 3, **options), torch.randn(12, 6)


@on_kernels
@pytest.mark.parametrize(("name", "side"), [("RGCNConv", 0), ("FastRGCNConv", 1)])
def test_the_pairs_of_either_side(backend, name, side):
    (fused, stock, x), index = built(name), INDEX.clone()
    index[side] %= 2
    assert_layers_agree(backend, fused, stock, x, index, TYPES)


@on_layers
def test_any_options_and_graph(name, monkeypatch):
    def check(draw):
        pick = lambda *choices: draw(st.sampled_from(choices))  # noqa: E731
        monkeypatch.setattr(relations, "CPU_PAIRS", pick(1, 1 << 15))
        flow = pick("source_to_target", "source_to_target", "target_to_source")
        index, sources, targets = draw(graphs("cpu", square=flow != "source_to_target"))
        count, form, (width, out) = pick(5, 1, 3, 60), pick(*FORMS), pick((6, 4), (2, 34), (26, 2))
        types = (torch.rand(index.size(1)) ** pick(1, 4) * count).long()
        types = types.sort().values if (is_sorted := pick(False, True)) else types
        x = torch.randn(sources, width)
        x = x if sources == targets else (x, torch.randn(targets, 3))
        sizes = width if sources == targets else (width, 3)
        if "num_blocks" not in form and pick(False, False, True):
            ids = torch.randint(-45, 45, (sources,)), torch.randint(7, (targets,))
            x, sizes = pick((ids, (45, 7)), ((None, ids[1]), (sources, 7)))
            x, sizes = pick((x, sizes), (None, sources)) if sources == targets else (x, sizes)
        options = {"aggr": pick("mean", "add"), "root_weight": pick(True, False), "flow": flow}
        fused, stock = twins(name, sizes, out, count, is_sorted=is_sorted, **form, **options)
        shape = sources, targets
        edges = pick(index, index.int(), nk.Graph(index, shape))
        own = x, edges, pick(types, types.int(), types.repeat_interleave(2)[::2])
        if index.numel() or name == "RGCNConv":  # PyG's other layer needs an edge.
            assert_layers_agree("cpu", fused, stock, x, index, types, fused_args=own)

    explore("cpu", check, 42)


@on_layers
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("side", [0, 1])
def test_second_derivatives_by_either_sides_pairs(name, form, side):
    fused, stock, x = built(name, **form)
    index = INDEX.clone()
    index[side] %= 2

    def results(conv):
        conv, own = conv.double(), x.double().requires_grad_()
        (force,) = torch.autograd.grad(conv(own, index, TYPES).sin().sum(), own, create_graph=True)
        return torch.autograd.grad(force.square().sum(), [own, *conv.parameters()])

    with running("cpu"):
        found = results(fused)
    assert_accurate(found, results(stock), bound=1e-9)


class TypedByEnds(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, index):
        return self.conv(x, index, index.sum(0) % 3)


@on_layers
def test_precision(name):
    def check(draw):
        dtype = draw(st.sampled_from([torch.float32, torch.float32, *precision.HALVES]))
        options = draw(st.sampled_from(FORMS)) | {"aggr": draw(st.sampled_from(["mean", "add"]))}
        pair = twins(name, 6, 4, 3, bias=draw(st.booleans()), **options)
        index, sources, _ = draw(graphs("cpu", square=True))
        x, autocast = precision.operand(draw, sources, 6, dtypes=[dtype]), draw(precision.AUTOCASTS)
        layers = (TypedByEnds(conv).to(dtype) for conv in pair)
        checked.append(precision.assert_as_precise("cpu", *layers, x, index, autocast=autocast))

    checked = []
    explore("cpu", check, 40)
    assert sum(checked) > len(checked) / 2


@on_layers
@pytest.mark.parametrize("as_graph", [False, True])
def test_changed_types_are_never_stale(name, as_graph):
    fused, stock, x = built(name)
    edges, types = nk.Graph(INDEX, 12) if as_graph else INDEX, TYPES.clone()
    with running("cpu"):
        for change in (lambda: 0, lambda: types[:9].fill_(2), lambda: types.numpy()[9:].fill(1)):
            change()
            torch.testing.assert_close(fused(x, edges, types), stock(x, INDEX, types))


@on_layers
def test_inputs_may_change_before_backward(name):
    def results(conv):
        leaf, index, types = x.clone().requires_grad_(), INDEX.clone(), TYPES.clone()
        own = leaf * 1
        out = conv(own, index, types)
        own.zero_()
        if conv is fused:
            types.zero_(), nk.clear_cache()
        return torch.autograd.grad(out.square().sum(), [leaf, conv.weight])

    fused, stock, x = built(name, root_weight=False)
    with running("cpu"):
        found = results(fused)
    assert_accurate(found, results(stock))


def test_layers_share_one_preparation(monkeypatch):
    (fused, _, x), made, groups = built("RGCNConv"), [], relations._groups
    monkeypatch.setattr(relations, "_groups", lambda *a: made.append(a) or groups(*a))
    index = INDEX.clone()
    with running("cpu"):
        with torch.inference_mode():
            fused(x, index, TYPES.clone())
        for conv in (fused, copy.deepcopy(fused)):
            conv(x, index, TYPES.clone()).sum().backward()
    assert len(made) == 1


@on_layers
@pytest.mark.parametrize("options", [{}, {"aggr": "add"}, {"num_blocks": 2}])
@pytest.mark.parametrize("stray", [-4, -1, 3])
@pytest.mark.parametrize("choice", [None, False])
def test_a_type_out_of_range(name, options, stray, choice, monkeypatch):
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", choice)
    fused, stock, x = built(name, **options)
    types = TYPES.index_fill(0, torch.tensor([2, 7]), stray)
    try:
        stock(x, INDEX, types)
    except (IndexError, RuntimeError):
        with pytest.raises(IndexError, match=rf"edge_type holds the type {stray}, .* \[0, 3\)"):
            fused(x, INDEX, types)
    else:
        assert_layers_agree("cpu", fused, stock, x, INDEX, types)


@pytest.mark.parametrize("choice", [True, None])
def test_with_pyg_lib_the_mean_is_pygs(choice, monkeypatch):
    def segment_matmul(rows, ptr, weight):
        return torch.cat(
            [a @ w for a, w in zip(rows.split(ptr.diff().tolist()), weight, strict=True)]
        )

    library = SimpleNamespace(ops=SimpleNamespace(segment_matmul=segment_matmul))
    monkeypatch.setattr("torch_geometric.nn.conv.rgcn_conv.pyg_lib", library)
    monkeypatch.setattr(torch_geometric.typing, "WITH_SEGMM", True)
    monkeypatch.setattr(torch_geometric.backend, "use_segment_matmul", choice)
    fused, stock, x = built("RGCNConv")
    assert_layers_agree("cpu", fused, stock, x, INDEX, TYPES)


@on_layers
def test_bad_arguments(name):
    fused, _, x = built(name)
    with pytest.raises(IndexError, match="holds the index 12"):
        fused(x, INDEX + 2, TYPES)
    for args in [(x[:, :5], INDEX, TYPES), (x.double(), INDEX, TYPES), (x, INDEX, TYPES[1:])]:
        with pytest.raises((IndexError, RuntimeError)):
            fused(*args)
    with pytest.raises(IndexError, match="6"):
        fused(torch.arange(12) % 7, INDEX % 6, TYPES)


def test_without_edges_each_parameter_gets_a_gradient():
    fused, stock, x = built("RGCNConv", num_bases=2)
    assert_layers_agree("cpu", fused, stock, x, INDEX[:, :0], TYPES[:0])


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("RGCNConv", {"aggr": "max"}, "aggr is max"),
        ("RGCNConv", {"aggr": "std"}, "aggr is std"),
        ("RGCNConv", "hook", "it has message_forward_hooks"),
        ("FastRGCNConv", "hook", "it has message_forward_hooks"),
        ("FastRGCNConv", "message", "message is overridden"),
    ],
)
def test_pygs_path(name, change, reason):
    fused, stock, x = built(name, **change if isinstance(change, dict) else {})
    for conv in (fused, stock):
        if change == "hook":
            conv.register_message_forward_hook(lambda _, __, out: out.sin())
        elif change == "message":
            conv.message = lambda x_j, edge_type, edge_index_j: x_j[:, :4].sin()
    with nk.record_calls() as record:
        found = layer_results(fused, (x, nk.Graph(INDEX, 12) if change == "hook" else INDEX, TYPES))
    assert record.fallbacks == [f"{name}: {reason}"]
    assert_accurate(found, layer_results(stock, (x, INDEX, TYPES)))


@on_layers
def test_a_spectral_norm_takes_as_many_steps_as_in_pyg(name):
    fused, stock, x = built(name)
    for conv in (fused, stock):
        torch.manual_seed(0)
        torch.nn.utils.parametrizations.spectral_norm(conv)
        conv.parametrizations.weight.original.data.normal_()
    assert torch.equal(fused(x, INDEX, TYPES), stock(x, INDEX, TYPES))


@on_layers
@pytest.mark.usefixtures("by_size")
def test_a_small_call_names_a_bad_type_too(name):
    with pytest.raises(IndexError, match="edge_type holds the type 4"):
        built(name)[0](torch.randn(12, 6), INDEX, TYPES + 2)


def test_a_subclass_keeps_its_message():
    def doubling(base):
        class Doubled(base):
            # propagate_type: (x: torch.Tensor, edge_type_ptr: torch.Tensor | None)
            def message(self, x_j, edge_type_ptr):
                return 2 * x_j

        return Doubled(6, 4, 3, root_weight=False, bias=False)

    conv, plain, x = (
        doubling(nk.nn.RGCNConv),
        pyg.RGCNConv(6, 4, 3, root_weight=False, bias=False),
        torch.randn(12, 6),
    )
    plain.load_state_dict(conv.state_dict())
    torch.testing.assert_close(conv(x, INDEX, TYPES), 2 * plain(x, INDEX, TYPES))


@on_layers
def test_swapping_and_storing(name):
    _, stock, x = built(name)
    expected, fused = stock(x, INDEX, TYPES), nk.fuse(copy.deepcopy(stock))
    assert type(fused) is getattr(nk.nn, name) and repr(fused) == repr(stock)
    with running("cpu"):
        for conv in (pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused)):
            torch.testing.assert_close(conv(x, EdgeIndex(INDEX), TYPES), expected)
    torch.testing.assert_close(torch.jit.script(fused)(x, INDEX, TYPES), expected)
    assert type(nk.unfuse(fused)) is type(stock)


@on_layers
def test_a_pickle_of_the_layer_without_a_twin_opens(name):
    _, stock, x = built(name)
    retype(old := copy.deepcopy(stock), fused_class(type(stock)))
    stored = pickle.dumps(old)
    assert b"nasc_kernels.messages.subclass" in stored
    conv = pickle.loads(stored)
    torch.testing.assert_close(conv(x, INDEX, TYPES), stock(x, INDEX, TYPES))
    assert type(nk.fuse(nk.unfuse(conv))) is getattr(nk.nn, name)


@on_layers
def test_compiled_checkpointed_and_transformed(name):
    fused, stock, x = built(name, num_bases=2)

    def results(call, conv, types):
        own = x.clone().requires_grad_()
        out = call(own, INDEX, types)
        return out, *torch.autograd.grad(out.sin().sum(), [own, *conv.parameters()])

    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    for call in (compiled, lambda *a: checkpoint(fused, *a, use_reentrant=False)):
        for types in (TYPES, TYPES.flip(0)):
            with running("cpu"):
                found = results(call, fused, types)
            assert_accurate(found, results(stock, stock, types))
    found, expected = (
        torch.func.grad(lambda x, c=c: c(x, INDEX, TYPES).sin().sum())(x) for c in (fused, stock)
    )
    torch.testing.assert_close(found, expected)


def test_the_same_bits_on_any_threads():
    conv, index = nk.nn.RGCNConv(50, 8, 4), torch.randint(3000, (2, 40_000))
    args, found = (torch.randint(50, (3000,)), index, index.sum(0) % 4), []
    for count in (1, 2):
        with threads(count), running("cpu"):
            found.append(layer_results(conv, args)[:2])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_no_tensor_has_edges_times_channels(monkeypatch):
    monkeypatch.setattr(relations, "CPU_PAIRS", 1)
    conv, x = nk.nn.RGCNConv(64, 64, 100), torch.randn(1000, 64, requires_grad=True)
    args = x, torch.randint(1000, (2, 40_000)), torch.randint(100, (40_000,))
    conv(*args).sum().backward()
    assert peak_memory(lambda: conv(*args).sum().backward(), "cpu") < 40_000 * 64 * 4


@pytest.mark.usefixtures("by_size")
@pytest.mark.parametrize(
    ("name", "edges", "count", "is_fused"),
    [
        ("RGCNConv", 50, 2, False),
        ("RGCNConv", 50, 12, True),
        ("RGCNConv", 30_000, 2, True),
        ("FastRGCNConv", 50, 12, False),
        ("FastRGCNConv", 1000, 3, True),
        ("FastRGCNConv", 1000, 200, False),
    ],
)
def test_small_calls_stay_with_pyg(name, edges, count, is_fused):
    (fused, stock), x = twins(name, 32, 32, count), torch.randn(200, 32)
    args = x, torch.randint(200, (2, edges)), torch.randint(count, (edges,))
    with nk.record_calls() as record:
        torch.testing.assert_close(fused(*args), stock(*args))
    assert record.fused == is_fused
    assert record.fallbacks == [f"{name}: the call is too small to gain"] * (not is_fused)
