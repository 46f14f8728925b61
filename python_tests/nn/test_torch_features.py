"""The layers together with compile, export, autocast, checkpointing and pickling."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import nasc_kernels as nk
from python_tests.support import (
    LAYERS,
    Square,
    assert_accurate,
    converted,
    device_of,
    leaves_of,
    on_kernels,
    running,
    small_graph,
)

each_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def step(call, layer, x, *rest):
    x = x.detach().requires_grad_()
    out = call(x, *rest)
    learned = [t for t in rest if isinstance(t, torch.Tensor) and t.requires_grad]
    return [out, *torch.autograd.grad(out.sin().sum(), [x, *learned, *layer.parameters()])]


def with_edge_data(name):
    """A layer with its most demanding options, and a maker of its inputs."""
    options = {"edge_dim": 3} if name.startswith("GAT") else {}
    options |= {"share_weights": True, "residual": True} if name == "GATv2Conv" else {}

    def inputs(nodes):
        index = small_graph(nodes, 4 * nodes)
        data = torch.rand(index.size(1), *[3] * name.startswith("GAT"), requires_grad=True)
        return (torch.randn(nodes, 6), index, data)[: 2 if name == "SAGEConv" else 3]

    return Square(name, **options), inputs


@pytest.mark.sampled(at_most=3)
@each_layer
@pytest.mark.parametrize("edge_data", [False, True])
def test_compiles_once_for_all_sizes(name, edge_data):
    layer, inputs = with_edge_data(name)
    layer = layer if edge_data else Square(name)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    stock = layer.stock()
    for nodes in (12, 31, 20):
        args = inputs(nodes)[: 2 + edge_data]
        with running("cpu") as record:
            found = step(compiled, layer, *args)
        assert record.fused == 1
        assert_accurate(found, step(stock, stock, *args))
        frames = counter.frame_count if nodes == 12 else frames  # noqa: F821
    assert counter.frame_count == frames


@pytest.mark.parametrize("name", ["NASCConv", "SAGEConv"])
def test_the_one_kernel_layer_compiled_and_checkpointed(name, one_kernel_calls):
    layer, args = Square(name, 8), (torch.randn(12, 8), small_graph())
    compiled, stock = torch.compile(layer, fullgraph=True, backend="aot_eager"), layer.stock()
    expected = step(stock, stock, *args)
    assert_accurate(step(compiled, layer, *args), expected)
    assert one_kernel_calls == ["layer", "layer_backward"]
    assert_accurate(step(partial(checkpoint, layer, use_reentrant=False), layer, *args), expected)
    assert one_kernel_calls[2:] == ["layer", "layer", "layer_backward"]


@pytest.mark.sampled(at_most=2)
@pytest.mark.parametrize(
    ("name", "options", "keywords"),
    [
        ("NASCConv", {"alpha": "channel", "backbone": "sage"}, {}),
        ("NASCConv", {"alpha": "channel", "norm": "layer_norm"}, {}),
        ("NASCConv", {"alpha": 0.3, "dense": True}, {}),
        ("GCNConv", {"cached": True}, {}),
        ("GATv2Conv", {"aggr": "mean", "concat": False}, {"return_attention_weights": True}),
    ],
)
def test_options_compile_whole(name, options, keywords):
    conv, args = Square(name, **options).conv, (torch.randn(12, 6), small_graph())

    def call(*args):
        return torch.cat([t.flatten() for t in leaves_of(conv(*args, **keywords))])

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    # PyG's removal of loops has a shape that depends on the data, which older torch must be told.
    with running("cpu"), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_accurate(step(compiled, conv, *args), step(call, conv, *args))


class Stack(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.layers = torch.nn.ModuleList(map(Square, names))

    def forward(self, x, edge_index):
        for i, layer in enumerate(self.layers):
            # Inductor may build these edges in one buffer, which it does not mark as changed.
            x = layer(x, (edge_index + i) % x.size(0)).tanh()
        return x


@pytest.mark.parametrize(
    "names", [["GATv2Conv", "NASCConv", "NASCConv"], pytest.param(LAYERS, marks=pytest.mark.slow)]
)
def test_inductor_with_edges_made_in_the_graph(names):
    model = Stack(names)
    wide = copy.deepcopy(model).double()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for nodes in (12, 25):
        args = torch.randn(nodes, 6), small_graph(nodes)
        with running("cpu") as record:
            found = step(compiled, model, *args)
        assert record.fused == len(names)
        exact = step(wide, wide, args[0].double(), args[1])
        assert_accurate(found, exact, step(model, model, *args))


@on_kernels
def test_compile_takes_a_graph_and_follows_use_backend(backend):
    device = device_of(backend)
    layer, x = Square("NASCConv").to(device), torch.randn(12, 6, device=device)
    graph = nk.Graph.from_edge_index(small_graph(device=device), 12)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with running(backend):
        found = step(compiled, layer, x, graph)
    assert graph._store.forms  # The op found this graph, and prepared no other.
    with nk.use_backend("reference"), nk.record_calls() as record:
        assert_accurate(found, step(compiled, layer, x, graph))
    assert record.fused == 0


def test_compiled_code_records_each_fallback():
    layer = Square("SAGEConv", aggr="max")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with nk.record_calls() as record:
        for _ in range(3):
            compiled(torch.randn(12, 6), small_graph())
    assert record.fallbacks == ["SAGEConv: aggr is max"] * 3


@each_layer
def test_export_with_gradients(name):
    layer, inputs = with_edge_data(name)
    # Traced with constant edge data, and then used with data that needs a gradient.
    example = tuple(t.detach() for t in inputs(12))
    any_size = torch.export.Dim.AUTO
    shapes = ({0: any_size}, ({1: any_size}, {0: any_size})[: len(example) - 1])
    saved = io.BytesIO()
    torch.export.save(torch.export.export(layer, example, dynamic_shapes=shapes), saved)
    exported, stock, args = torch.export.load(saved).module(), layer.stock(), inputs(20)
    by_name = dict(exported.named_parameters(remove_duplicate=False))
    with running("cpu"):
        found = step(exported, torch.nn.Identity(), *args)
        exported(*args).sin().sum().backward()
    assert_accurate(found, step(stock, torch.nn.Identity(), *args))
    stock(*args).sin().sum().backward()
    if name != "GATv2Conv":  # Loading unties its shared weights.
        pairs = [(by_name[key].grad, p.grad) for key, p in stock.named_parameters()]
        assert_accurate(*zip(*pairs, strict=True))


@on_kernels
@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(backend, name, dtype):
    device = device_of(backend)
    layer, inputs = with_edge_data(name)
    layer, args = layer.to(device), converted(inputs(12), torch.float32, device)
    stock = layer.stock()
    with running(backend):
        found = step(torch.autocast(device, dtype)(layer.forward), layer, *args)
    rounded = step(torch.autocast(device, dtype)(stock.forward), stock, *args)
    assert [t.dtype for t in found] == [t.dtype for t in rounded]
    assert_accurate(found, step(stock, stock, *args), rounded, bound=torch.finfo(dtype).eps)


@on_kernels
@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(backend, name, reentrant):
    device = device_of(backend)
    layer = Square(name, **{"dropout": 0.5} if name[:3] in ("GAT", "NAS") else {}).to(device)
    x, index, grads = torch.randn(12, 6, device=device), small_graph(device=device), []
    for call in (layer, lambda *args: checkpoint(layer, *args, use_reentrant=reentrant)):
        torch.manual_seed(3)
        leaves = [x.clone().requires_grad_(), *layer.parameters()]
        layer.zero_grad()
        with running(backend):
            call(leaves[0], index).sin().sum().backward()
        grads.append([leaf.grad for leaf in leaves])
    assert all(map(torch.equal, *grads))


@each_layer
def test_deepcopy_and_pickle(name):
    layer, args = nk.fuse(nk.unfuse(Square(name))), (torch.randn(12, 6), small_graph())
    expected = layer(*args)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with running("cpu"):
            assert torch.equal(twin(*args), expected)


@each_layer
def test_meta_tensors(name):
    layer = Square(name).to("meta")
    assert layer(torch.empty(12, 6, device="meta"), small_graph(device="meta")).shape == (12, 6)
