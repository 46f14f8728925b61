"""A fused model is traced, scripted and exported as it is, and holds on other graphs."""

import io

import pytest
import torch
import torch_geometric.nn as pyg

import nasc_kernels as nk
from nasc_kernels.nn.attention import IS_PYG_2_7
from python_tests.support import Square, assert_accurate, running, small_graph

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


class Typed(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.conv(x, edge_index)


class WithInitial(Typed):
    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        return self.conv(x, x, edge_index)


class OnBlock(Typed):
    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        half = x.size(0) // 2
        return self.conv((x, x[:half]), edge_index[:, edge_index[1] < half])


class OwnLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.randn(1, 12))

    def forward(self, x, edge_index):
        weight = x[edge_index[0], 0].sigmoid()
        h, skip = nk.ops.nasc_propagate(x, edge_index, self.gate, edge_weight=weight)
        h = nk.ops.edge_aggregate(h, x, edge_index, act="tanh", gate_src=skip)
        h = nk.ops.aggregate(h, edge_index, edge_weight=nk.ops.edge_dot(x, h, edge_index).sigmoid())
        h = nk.ops.spmm(h, edge_index, norm="mean").view(-1, 2, 3)
        h = nk.ops.gatv2_aggregate(h, skip.view(-1, 2, 3), self.gate.view(4, 3)[:2], edge_index)
        return nk.ops.gat_aggregate(h, x[:, :2], x[:, 2:4], edge_index, self_loops=False).flatten(1)


SCRIPTABLE = {
    "GCN": lambda: Typed(pyg.GCN(6, 8, 2)),
    "GraphSAGE": lambda: Typed(pyg.GraphSAGE(6, 8, 2)),
    "GCN2Conv": lambda: WithInitial(pyg.GCN2Conv(6, 0.1)),
    "SAGEConv on a block": lambda: OnBlock(pyg.SAGEConv(6, 4)),
}
MODELS = SCRIPTABLE | {
    "GAT": lambda: Typed(pyg.GAT(6, 8, 2, heads=2)),
    "GAT without loops": lambda: Typed(pyg.GAT(6, 8, 2, heads=2, add_self_loops=False)),
    "GATv2": lambda: Typed(pyg.GAT(6, 8, 2, heads=2, v2=True)),
    "NASC": lambda: Typed(nk.models.NASC(6, 8, 2, 3)),
    "NASCConv on a block": lambda: OnBlock(nk.nn.NASCConv(6)),
    "FDGATII": lambda: Typed(nk.models.FDGATII(6, 8, 2, 3)),
    "GCNII": lambda: Typed(nk.models.GCNII(6, 8, 2, 3)),
    "the ops": OwnLayer,
}


def inputs(nodes):
    return torch.randn(nodes, 6), small_graph(nodes, 4 * nodes)


def step(model, x, index):
    x = x.detach().requires_grad_()
    out = model(x, index)
    return [out, *torch.autograd.grad(out.sin().sum(), x)]


def assert_holds_on_other_graphs(run, model):
    for nodes in (60, 9):
        args = inputs(nodes)
        with running("cpu"):  # The user's model is still fused.
            expected = step(model, *args)
        found = run(*args)
        assert_accurate(found, expected[: len(found)])


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.jit.save(program, file)
    assert "nasc_kernels::" not in str(program.inlined_graph)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", MODELS)
def test_trace(name):
    model = nk.fuse(MODELS[name]()).eval()
    with nk.record_calls() as record:
        traced = saved_and_loaded(torch.jit.trace(model, inputs(30), check_trace=False))
    assert record.fused == 0 and all("torch.jit.trace" in why for why in record.fallbacks)
    assert_holds_on_other_graphs(lambda *args: step(traced, *args), model)


@pytest.mark.parametrize(
    "name", [*SCRIPTABLE, *["GAT", "GATv2"] * IS_PYG_2_7]
)  # As the stock ones.
def test_script(name):
    model = nk.fuse(MODELS[name]()).eval()
    layers = list(model.modules())
    scripted = torch.jit.script(model)
    if "SAGE" in name:  # Torch cannot load a scripted stock GCN either.
        scripted = saved_and_loaded(scripted)
    assert list(model.modules()) == layers
    assert_holds_on_other_graphs(lambda *args: step(scripted, *args), model)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
def test_script_of_a_layer_by_itself(name):
    conv = Square(name).conv
    assert_holds_on_other_graphs(lambda *args: step(torch.jit.script(conv), *args), conv)


# The newer exporter fails on the stock GAT with loops too.
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        pytest.param(name, new, marks=[pytest.mark.thorough] * new)
        for name in MODELS
        for new in (False, True)
        if (name, new) != ("GAT", True)
    ],
)
def test_onnx(name, dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, path, any_size = (
        nk.fuse(MODELS[name]()).eval(),
        tmp_path / "m.onnx",
        torch.export.Dim.AUTO,
    )
    shapes = {"dynamic_axes": {"x": {0: "nodes"}, "edges": {1: "edges"}}}
    if dynamo:
        shapes = {"dynamic_shapes": ({0: any_size}, {1: any_size}), "verbose": False}
    options = {"input_names": ["x", "edges"], "opset_version": 18, "dynamo": dynamo}
    torch.onnx.export(model, inputs(30), path, **options, **shapes)
    session = runtime.InferenceSession(path)

    def run(x, index):
        return [torch.tensor(session.run(None, {"x": x.numpy(), "edges": index.numpy()})[0])]

    assert_holds_on_other_graphs(run, model)
