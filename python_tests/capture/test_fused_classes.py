"""What works on a stock layer goes on working after `fuse`, and `unfuse` undoes it."""

import copy
import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch_geometric.nn as pyg
from torch.utils.checkpoint import checkpoint
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import nasc_kernels as nk
from nasc_kernels.bench.cases.graphs import molecules
from nasc_kernels.routing.costs import too_small_reason
from python_tests import zoo
from python_tests.support import assert_accurate, results, running, small_graph

each_kind = pytest.mark.parametrize("name", ["GINConv", "TransformerConv", "ResGatedGraphConv"])


def built(name):
    stock = zoo.make_layer(name, 8)
    return nk.fuse(copy.deepcopy(stock)), stock, torch.randn(12, 8), small_graph()


def assert_same(call, stock, x, index):
    assert_accurate(results(lambda x: call(x, index), [x]), results(lambda x: stock(x, index), [x]))


@each_kind
def test_it_passes_for_its_class(name):
    fused, stock, x, index = built(name)
    assert isinstance(fused, type(stock)) and type(fused).__name__ == name
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    for each in (
        nk.fuse(fused),
        copy.copy(fused),
        copy.deepcopy(fused),
        pickle.loads(pickle.dumps(fused)),
    ):
        with running("cpu"):
            assert_same(each, stock, x, index)
    assert type(nk.unfuse(fused)) is type(stock) and b"nasc_kernels" not in pickle.dumps(fused)
    with nk.record_calls() as record:
        assert_same(fused, stock, x, index)
    assert (record.fused, record.fallbacks) == (0, [])


def test_a_pickle_opens_fused_in_a_new_process(tmp_path):
    fused, stock, x, index = built("GINConv")
    torch.save((fused, x, index, stock(x, index)), tmp_path / "model.pt")
    program = f"""
import torch
layer, x, index, expected = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
import nasc_kernels as nk
with nk.use_backend('cpu'), nk.record_calls() as calls:
    torch.testing.assert_close(layer(x, index), expected)
assert calls.fused == 1
torch.testing.assert_close(torch.jit.script(layer)(x, index), expected)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["GINConv", "APPNP", "ResGatedGraphConv", "ChebConv", "AGNNConv"])
def test_script_trace_and_export_hold_pygs_operations(name):
    fused, stock, x, index = built(name)
    assert_same(torch.jit.script(fused), stock, x, index)
    torch.jit.save(traced := torch.jit.trace(fused, (x, index)), io.BytesIO())
    assert_same(traced, stock, x, index)
    if name in ("GINConv", "ResGatedGraphConv"):
        for strict in (False, True):
            program = torch.export.export(fused, (x, index), strict=strict)
            assert "nasc_kernels" not in program.graph_module.code
            assert_same(program.module(), stock, x, index)


@pytest.mark.sampled(at_most=1)
@pytest.mark.parametrize("name", ["GINConv", "GraphConv", "APPNP", "ChebConv", "TransformerConv"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)  # For PyG's self-loops.
def test_compiled_whole(name):
    fused, stock, x, index = built(name)
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    for edges in (index, index[:, 5:], nk.Graph(index, 12)):
        with nk.record_calls() as record:
            assert_same(compiled, lambda x, e: stock(x, getattr(e, "edge_index", e)), x, edges)
        assert bool(record.fused) != bool(record.fallbacks) == (name == "TransformerConv")


@each_kind
def test_explaining_on_and_off(name):
    fused, stock, x, index = built(name)
    mask = torch.randn(index.size(1))
    for swap in (nk.unfuse, nk.fuse, lambda layer: layer):
        set_masks(stock, mask, index), set_masks(fused, mask, index)
        with nk.record_calls() as record:
            assert_same(swap(fused), stock, x, index)
        assert record.fallbacks == [f"{name}: explain is on"] * (swap is not nk.unfuse)
        clear_masks(stock), clear_masks(fused)
    with running("cpu"):
        assert_same(fused, stock, x, index)
        assert_same(copy.deepcopy(fused), stock, x, index)
    assert b"nasc_kernels" not in pickle.dumps(nk.unfuse(fused))


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_its_route(name, reentrant):
    fused, stock, x, index = built(name)
    with running("cpu"):
        out = checkpoint(fused, x.requires_grad_(), index, use_reentrant=reentrant)
    fused.register_message_forward_hook(lambda *_: None)
    out.sin().sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(stock(x, index).sin().sum(), x)[0])


@each_kind
def test_transforms_fall_back(name):
    fused, stock, x, index = built(name)
    found, expected = (torch.func.grad(lambda x, f=f: f(x, index).sum())(x) for f in (fused, stock))
    torch.testing.assert_close(found, expected)


class TwoLazy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.GraphConv(-1, 8), pyg.TransformerConv(-1, 4)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index), edge_index)


@pytest.mark.parametrize("fuses_first", [False, True])
def test_to_hetero_with_lazy_sizes(fuses_first):
    model = TwoLazy()
    relations = [("a", "to", "b"), ("b", "to", "a")]
    model = pyg.to_hetero(nk.fuse(model) if fuses_first else model, (["a", "b"], relations))
    x, edges = (
        {"a": torch.randn(12, 3), "b": torch.randn(15, 5)},
        dict.fromkeys(relations, small_graph()),
    )
    with running("cpu") as record:
        found = (model if fuses_first else nk.fuse(model))(x, edges)
    assert record.fused == 4
    torch.testing.assert_close(found, nk.unfuse(model)(x, edges))


def test_exclude():
    def fused_names(exclude):
        model = torch.nn.ModuleDict(
            {"gin": pyg.GIN(4, 4, 2), "gcn": pyg.GCNConv(4, 4), "lg": pyg.LGConv()}
        )
        classes = {name: type(layer) for name, layer in model.named_modules()}
        nk.fuse(model, exclude=exclude(model))
        return {name for name, layer in model.named_modules() if type(layer) is not classes[name]}

    assert fused_names(lambda m: pyg.GINConv) == fused_names(lambda m: m["gin"]) == {"gcn", "lg"}
    assert fused_names(lambda m: ["gin.convs.0", pyg.GCNConv, m["lg"]]) == {"gin.convs.1"}
    for bad, error in (
        ("gim", ValueError),
        (pyg.LGConv(), ValueError),
        ([3], TypeError),
        (int, TypeError),
    ):
        with pytest.raises(error, match="exclude"):
            fused_names(lambda m, bad=bad: bad)


class OwnPropagate(pyg.MessagePassing):
    def forward(self, x, edge_index):
        return self.propagate(x, edge_index)

    def propagate(self, x, edges):
        return super().propagate(edges, x=x) + 1


def test_a_warning_when_nothing_can_gain():
    for model, exclude in ((torch.nn.Linear(2, 2), ()), (pyg.LGConv(), pyg.LGConv)):
        with pytest.warns(UserWarning, match="fuse can speed up nothing"):
            nk.fuse(model, exclude)


def test_an_override_of_propagate_is_captured_like_any_code():
    x, index, layer = torch.randn(12, 24), small_graph(), OwnPropagate()
    expected = layer(x, index)
    with running("cpu"):
        torch.testing.assert_close(nk.fuse(layer)(x, nk.Graph(index, 12)), expected)


def test_compare_goes_layer_by_layer():
    names = {"gin": "GINConv", "gen": "GENConv", "pna": "PNAConv"}
    layers = {key: zoo.make_layer(name, 24) for key, name in names.items()}
    layers["gen"].aggr_module = pyg.aggr.MultiAggregation(["sum", "softmax"], mode="sum")
    layers["pna"].pre_nns[0].append(torch.nn.Tanh())  # No kernel takes the variance of that.
    model = pyg.Sequential("x, e", {key: (layer, "x, e -> x") for key, layer in layers.items()})
    report = nk.compare(model, torch.randn(12, 24), small_graph())
    assert report.layers == {"gin": 1, "gen": 2, "pna": 0} and report.gradient_difference < 1e-4
    gin, gen, pna, advice = repr(report).splitlines()[-4:]
    assert gin == "fused: gin" and gen.startswith("partly fused: gen")
    assert "GENConv: the aggregation compares messages" in gen
    assert "linear_of_cat): PNAConv: the aggregation compares messages" in pna
    assert advice.startswith("suggestion: recompute=True would save memory in GENConv, PNAConv")


@each_kind
def test_a_device_without_kernels_is_left_to_pyg(name):
    fused, _, x, index = built(name)
    with nk.record_calls() as record:
        assert fused.to("meta")(x.to("meta"), index.to("meta")).shape == x.shape
    assert record.fallbacks == [f"{name}: there are no kernels for torch.float32 on meta"]


@pytest.mark.thorough
def test_inductor_keeps_a_model_on_the_kernels():
    stock, x, index = pyg.GIN(8, 8, 2), torch.randn(12, 8), small_graph()
    torch.compiler.reset()
    with running("cpu") as record:
        assert_same(torch.compile(nk.fuse(copy.deepcopy(stock)), fullgraph=True), stock, x, index)
    assert record.fused == 2


class OnGpu(torch.Tensor):
    is_cuda = True


def test_a_small_graph_on_a_gpu_is_left_to_pyg():
    edges, x = small_graph(12, 2000), torch.zeros(12, 10_000).as_subclass(OnGpu)
    assert too_small_reason(edges, x[:, :128], 0, True) and not too_small_reason(edges, x, 0, True)
    with nk.use_backend("cpu"):
        assert not too_small_reason(edges, x[:, :128], 0, True)


@each_kind
def test_a_batch_of_molecules_is_left_to_pyg_unless_it_is_a_graph(name):
    (fused, stock, _, _), batch = built(name), molecules(32)
    x = torch.randn(batch.num_nodes, 8)
    with nk.record_calls() as record:
        assert torch.equal(fused(x, batch.edge_index), stock(x, batch.edge_index))
    assert not record.fused and "too small" in record.fallbacks[0]
    with nk.record_calls() as record:
        found = fused(x, nk.Graph(batch.edge_index, batch.num_nodes))
    assert record.fused and not record.fallbacks
    torch.testing.assert_close(found, stock(x, batch.edge_index))
