"""A program traced from the public ops is the reference's forward, and holds on other graphs."""

import pytest
import torch

import nasc_kernels as nk
from nasc_kernels import ops
from python_tests.support import assert_accurate, running

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


class Ops(torch.nn.Module):
    """The options that the models of `nn/test_production.py` leave out."""

    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.randn(6, 12))

    def forward(self, x, edges, weight):
        heads, gate, few = x.view(-1, 2, 3), self.gate, x.size(0) - 2
        out, (_, attention) = ops.gat_aggregate(
            heads, x[:, :2], x[:, 2:4], edges, return_attention_weights=True
        )
        return (
            out,
            attention,
            ops.spmm(x, edges, norm="sym", edge_weight=weight, num_targets=few),
            ops.spmm(x, edges, norm="sym", self_loops=False),
            ops.aggregate(-x.abs(), edges, reduce="max"),
            ops.aggregate(x.abs(), edges, reduce="min", edge_weight=weight),
            ops.edge_aggregate(x, x, edges, edge_attr=x[edges[0]] * 0.5, reduce="mean"),
            ops.edge_aggregate(x, None, edges, edge_attr=weight[:, None], edge_proj=gate[:1, :6]),
            *ops.nasc_propagate((x, x[:few]), edges, gate, norm="mean"),
            ops.skip_mix(x.sin(), x, x.cos(), gate),
            ops.skip_mix(x.sin(), x, x.cos(), gate[:1]),
        )


def inputs(nodes, loops):
    """The last two nodes are no targets, and the first `loops` have a loop."""
    edges = torch.stack(
        [torch.randint(nodes, (4 * nodes,)), torch.randint(nodes - 2, (4 * nodes,))]
    )
    edges = torch.cat([edges[:, edges[0] != edges[1]], torch.arange(loops).expand(2, -1)], 1)
    return torch.randn(nodes, 6), edges, torch.rand(edges.size(1)) + 0.5


def with_grads(run, x, edges, weight):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    outs = run(x, edges, weight)
    return [*outs, *torch.autograd.grad(sum(out.sin().sum() for out in outs), (x, weight))]


def test_a_trace_without_loops_or_gradients_holds_with_both():
    model, other = Ops(), inputs(50, 5)
    with torch.no_grad():
        traced = torch.jit.trace(model, inputs(20, 0), check_trace=False)
    program = str(traced.inlined_graph)
    assert "nasc_kernels::" not in program and "aten::sort" not in program
    with running("cpu"):
        expected = with_grads(model, *other)
    assert_accurate(with_grads(traced, *other), expected)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnx(dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, other, names = Ops().eval(), inputs(50, 5), {"x": 0, "edges": 1, "weight": 0}
    options = {"dynamic_axes": {name: {axis: name} for name, axis in names.items()}}
    if dynamo:
        options = {"dynamic_shapes": [{axis: torch.export.Dim.AUTO} for axis in names.values()]}
    options |= {"input_names": list(names), "opset_version": 18, "dynamo": dynamo, "verbose": False}
    torch.onnx.export(model, inputs(20, 0), tmp_path / "ops.onnx", **options)
    feed = {name: tensor.numpy() for name, tensor in zip(names, other, strict=True)}
    found = runtime.InferenceSession(tmp_path / "ops.onnx").run(None, feed)
    with running("cpu"), torch.no_grad():
        assert_accurate([torch.tensor(out) for out in found], model(*other))


class Dropping(torch.nn.Module):
    def forward(self, x, edges):
        scores = torch.zeros_like(x[:, :1])
        return ops.gat_aggregate(x[:, None], scores, scores, edges, dropout=0.25, self_loops=False)


def assert_drops_anew(run):
    x, edges = torch.ones(4000, 1), torch.arange(4000).expand(2, -1).contiguous()
    first, second = run(x, edges), run(x, edges)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.mean().item() == pytest.approx(1, abs=0.05) and not first.equal(second)


def test_dropout_is_drawn_in_each_run(tmp_path):
    example = torch.ones(20, 1), inputs(20, 0)[1]
    assert_drops_anew(torch.jit.trace(Dropping(), example, check_trace=False))
    runtime = pytest.importorskip("onnxruntime")
    options = {"input_names": ["x", "edges"], "dynamic_axes": {"x": {0: "n"}, "edges": {1: "e"}}}
    path = tmp_path / "dropping.onnx"
    torch.onnx.export(Dropping(), example, path, opset_version=18, dynamo=False, **options)
    run = runtime.InferenceSession(path).run
    assert_drops_anew(lambda x, e: torch.tensor(run(None, {"x": x.numpy(), "edges": e.numpy()})[0]))


@pytest.mark.parametrize("index", [-1, 20])
def test_a_traced_program_refuses_an_index_out_of_range(index):
    x, edges, _ = inputs(20, 0)
    traced = torch.jit.trace(lambda x, edges: nk.ops.spmm(x, edges, norm="sym"), (x, edges))
    for side in (0, 1):
        stray = edges.clone()
        stray[side, 0] = index
        with pytest.raises(RuntimeError, match="out of"):
            traced(x, stray)
