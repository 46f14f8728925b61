"""Kinds of fault that users of fused GNN libraries have met, on each layer and back end."""

import copy

import pytest
import torch
from torch_geometric.utils import trim_to_layer

import nasc_kernels as nk
from bench.gpu.kernels.support import INTERPRETED
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.runtime.measure import saved_bytes
from python_tests.support import (
    HAS_GPU,
    KERNELS,
    LAYERS,
    Square,
    assert_accurate,
    assert_layers_agree,
    converted,
    device_of,
    layer_results,
    on_backends,
    on_kernels,
    running,
    small_graph,
)

each_layer = pytest.mark.parametrize("name", LAYERS)
attention_layers = pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])


def unit(name, backend, att=0.0, **options):
    """A layer of width 1 with weights 1 and no bias."""
    conv = getattr(nk.nn, name)(1, 1, **options)
    for key, parameter in conv.named_parameters():
        value = att if key.startswith("att") else 0.0 if "bias" in key else 1.0
        torch.nn.init.constant_(parameter, value)
    return conv.to(device_of(backend))


def tensors(backend, *values):
    return [torch.tensor(value, device=device_of(backend)) for value in values]


X, PATH = [[1.0], [2.0], [4.0]], [[0, 1], [1, 2]]


def flat(out):
    return pytest.approx(out.view(-1).tolist(), rel=1e-3)


@on_kernels
@attention_layers
@pytest.mark.parametrize("edge_dim", [None, 2])
def test_nothing_saved_grows_with_edges_times_channels(backend, name, edge_dim):
    device = device_of(backend)

    def saved(edges, width):
        conv = getattr(nk.nn, name)(4, width, edge_dim=edge_dim, dropout=0.5).to(device)
        index = torch.randint(8, (2, edges), device=device)
        attr = edge_dim and torch.randn(edges, edge_dim, device=device, requires_grad=True)
        x = torch.randn(8, 4, device=device, requires_grad=True)
        with running(backend):
            return saved_bytes(lambda: conv(x, index, attr))

    assert saved(80, 32) - saved(40, 32) == saved(80, 8) - saved(40, 8)


@pytest.mark.parametrize(
    ("layer", "units"),
    [(lambda: nk.nn.GATv2Conv(128, 32, 4), 3.1), (lambda: nk.nn.NASCConv(128, dropout=0.5), 2.1)],
)
def test_bytes_saved_for_backward(layer, units):
    x, conv = torch.randn(500, 128, requires_grad=True), layer()
    assert units - 0.1 < saved_bytes(lambda: conv(x, small_graph(500, 5000))) / x.nbytes < units


@on_kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["SAGEConv", "GATConv", "GATv2Conv", "NASCConv"])
def test_half_precision_mean_of_many(backend, name, dtype):
    if (backend, dtype, INTERPRETED) == ("triton", torch.bfloat16, True):
        pytest.skip("the interpreter truncates to bf16 instead of rounding")
    options = {"backbone": "sage", "skip": "none"} if name == "NASCConv" else {}
    options |= {"add_self_loops": False} if name.startswith("GAT") else {}
    conv, device = unit(name, backend, **options).to(dtype), device_of(backend)
    x = torch.full((5000, 1), 20.0, dtype=dtype, device=device)
    index = torch.stack([torch.arange(5000), torch.zeros(5000, dtype=torch.long)]).to(device)
    with running(backend, split_hubs=False):
        assert conv((x, x.new_zeros(1, 1)), index).item() == 20


@on_kernels
@attention_layers
def test_exp_does_not_overflow(backend, name):
    x, index = tensors(backend, X, PATH)
    with running(backend):
        assert flat(unit(name, backend, att=1.0)(x * 1e4, index)) == [1e4, 2e4, 4e4]


@pytest.mark.sampled
@on_backends
@each_layer
@pytest.mark.parametrize("edge", [(3, 0), (0, 3), (-1, 0), (0, 10**12), (2**32, 0)])
def test_index_out_of_range(backend, name, edge):
    layer = Square(name, 1).to(device_of(backend))
    x, bad, good = tensors(backend, X, [[edge[0]], [edge[1]]], PATH)
    with running(backend):
        with pytest.raises(IndexError, match=rf"edge_index.* index {sum(edge)},"):
            layer(x, bad)
        assert layer(x, good).isfinite().all()


@on_kernels
@each_layer
@pytest.mark.parametrize("nodes", [3, 0])
def test_no_edges_and_no_nodes(backend, name, nodes):
    layer, x, index = Square(name), torch.randn(nodes, 6), torch.empty(2, 0, dtype=torch.long)
    fused = copy.deepcopy(layer).to(device_of(backend))
    with running(backend):
        out = fused(*converted((x, index), x.dtype, device_of(backend)))
        out.sum().backward()
    assert out.shape == (nodes, 6)
    assert all(p.grad is not None and p.grad.isfinite().all() for p in fused.parameters())
    if nodes:
        assert_layers_agree(backend, layer, layer.stock(), x, index)


@on_kernels
@each_layer
def test_strided_inputs_and_an_expanded_gradient(backend, name):
    layer = Square(name).to(device_of(backend))
    x, index = (
        torch.randn(6, 12, device=device_of(backend)).T,
        small_graph(device=device_of(backend)),
    )

    def run(layer, x, index):
        x = x.detach().requires_grad_()
        out = layer(x, index)
        return [out.detach(), *torch.autograd.grad(out.sum(), [x, *layer.parameters()])]

    with running(backend):
        found = run(layer, x, index.T.contiguous().T)
    assert_accurate(found, run(layer.stock(), x.contiguous(), index))


@pytest.mark.slow
@pytest.mark.parametrize("backend", KERNELS[: 1 + HAS_GPU])
def test_rows_that_start_past_element_two_to_the_31(backend):
    rows, width, device = 2**21 + 8, 1024, device_of(backend)
    x = torch.zeros(rows, width, dtype=torch.bfloat16, device=device)
    x[-1] = torch.arange(width) % 16
    x.requires_grad_()
    index = torch.tensor([[rows - 1], [rows - 2]], device=device)
    att = x.new_zeros(1, width)
    calls = [
        lambda: nk.ops.spmm(x, index),
        lambda: nk.ops.gat_aggregate(
            x[:, None], *[x.new_zeros(rows, 1)] * 2, index, self_loops=False
        ),
        lambda: nk.ops.gatv2_aggregate(
            x[:, None], x.detach()[:, None], att, index, self_loops=False
        ),
    ]
    for call in calls:
        with running(backend, split_hubs=False):
            out = call().view(rows, width)
            assert torch.equal(out[-2], x[-1]) and not out[:16].any()
            (grad,) = torch.autograd.grad(out, x, out.detach())
        assert torch.equal(grad[-1], x[-1]) and not grad[:16].any()
        del out, grad
    with running(backend, split_hubs=False), torch.no_grad():
        _, skip = nk.ops.nasc_propagate(x, index, x.new_zeros(1, 2 * width), norm=None)
        assert torch.equal(skip[-2:], x[-1].expand(2, -1) / 2)
        del _
        assert torch.equal(epilogue(skip, relu=True, addend=x)[-1], x[-1] * 1.5)


@on_kernels
@each_layer
def test_gradient_penalty(backend, name):
    def penalised(layer, x, index):
        (grad,) = torch.autograd.grad(layer(x, index).square().sum(), x, create_graph=True)
        inputs = [x, *layer.parameters()]
        return torch.autograd.grad(grad.square().sum(), inputs, materialize_grads=True)

    layer = Square(name).to(device_of(backend))
    args = converted((torch.randn(12, 6), small_graph()), torch.float32, device_of(backend))
    with running(backend):
        found = penalised(layer, *args)
    exact = penalised(layer.stock().double(), *converted(args, torch.float64, args[0].device))
    assert_accurate(found, exact, penalised(layer.stock(), *args))


@each_layer
def test_gradgradcheck(name):
    layer, index = Square(name, 2).double(), small_graph(5, 10)
    x = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    with running("cpu"):
        assert torch.autograd.gradgradcheck(lambda x: layer(x, index), x)


@on_kernels
@each_layer
@pytest.mark.parametrize("change", ["in place", "numpy", "trimmed"])
def test_no_stale_graph(backend, name, change):
    device = device_of(backend)
    if change == "numpy" and device != "cpu":
        pytest.skip("only CPU tensors share memory with NumPy")
    layer, x, index = (
        Square(name).to(device),
        torch.randn(12, 6, device=device),
        small_graph(device=device),
    )
    with running(backend):
        before = layer(x, index)
        if change == "trimmed":
            _, index, _ = trim_to_layer(1, [12, 0], [20, 9], x, index)
        else:
            (index.numpy() if change == "numpy" else index)[:, 0] = 11
            (index.numpy() if change == "numpy" else index)[0, 0] = 3
        after = layer(x, index)
    assert not torch.allclose(before, after)
    torch.testing.assert_close(after, layer.stock()(x, index))


@each_layer
def test_backward_uses_the_graph_of_its_forward(name):
    layer, x, index = Square(name), torch.randn(12, 6, requires_grad=True), small_graph()
    (expected,) = torch.autograd.grad(layer.stock()(x, index).sum(), x)
    out = layer(x, index)
    index.zero_()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], expected)


@on_kernels
@each_layer
@pytest.mark.parametrize("made_inside", [False, True])
def test_training_after_inference_mode(backend, name, made_inside):
    device = device_of(backend)
    layer, x = Square(name).to(device), torch.randn(12, 6, device=device, requires_grad=True)
    with running(backend):
        with torch.inference_mode(made_inside):
            index = small_graph(device=device)
        with torch.inference_mode():
            inferred = layer(x, index)
        found = [inferred, *torch.autograd.grad(layer(x, index).square().sum(), x)]
    out = layer.stock()(x, index.clone())
    assert_accurate(found, [out.detach(), *torch.autograd.grad(out.square().sum(), x)])


@on_kernels
def test_known_gcn_values(backend):
    x, index, negative, ones = tensors(backend, X, PATH, [-0.5, 1.0], [1.0, 1.0])
    with running(backend):
        assert flat(unit("GCNConv", backend)(x, index, negative)) == [1, 3.293, 4]
        assert flat(unit("GCNConv", backend)(x, index[:, :0])) == [1, 2, 4]
        improved = unit("GCNConv", backend, improved=True)
        assert flat(improved(x, index)) == [1, 1.707, 3]
        assert flat(improved(x, index, ones)) == [1, 1.742, 3.333]
        (dense,) = tensors(backend, [[0.0, 0, 0], [1, 1, 0], [0, 1, 0]])
        assert flat(unit("GCNConv", backend)(x, dense.to_sparse_csr())) == [1, 1.911, 2.817]


@on_kernels
@pytest.mark.parametrize("name", ["GCNConv", "GCN2Conv", "NASCConv"])
def test_negative_edge_weights(backend, name):
    layer, args = Square(name), (torch.randn(3, 6), torch.tensor(PATH), torch.tensor([-0.5, 1.0]))
    assert_layers_agree(backend, layer, layer.stock(), *args)


@on_kernels
@attention_layers
def test_attention_is_matched_to_its_edges(backend, name):
    x, index = tensors(backend, X, [[2, 1, 0], [0, 1, 2]])
    with running(backend):
        _, (edges, weights) = unit(name, backend)(x, index, return_attention_weights=True)
    assert edges.tolist() == [[2, 0, 0, 1, 2], [0, 2, 0, 1, 2]] and edges.dtype == torch.int64
    assert flat(weights) == [0.5, 0.5, 0.5, 1, 0.5]


@on_kernels
@pytest.mark.parametrize("name", ["SAGEConv", "GATConv", "GATv2Conv"])
def test_fewer_sources_than_targets(backend, name):
    x, x_dst, index = tensors(backend, X[:2], [[0.0]] * 4, [[0, 1, 1, 1], [0, 1, 2, 3]])
    with running(backend):
        assert flat(unit(name, backend)((x, x_dst), index)) == [1, 2, 2, 2]


@on_kernels
@each_layer
def test_one_seed_gives_the_same_bits(backend, name):
    layer = Square(name, **{"dropout": 0.5} if name[:3] in ("GAT", "NAS") else {})
    index = torch.randint(30, (2, 40_000 if backend == "cpu" else 100))
    index[1, ::2] = 0
    x, runs = torch.randn(30, 6), []
    for _ in range(2):
        torch.manual_seed(7)
        with running(backend):
            runs.append(layer_results(layer, (x, index.clone()), device=device_of(backend)))
    assert all(map(torch.equal, *runs))


@on_kernels
@each_layer
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_and_inf_reach_only_the_nodes_that_pygs_do(backend, name, poison):
    layer, x, index = Square(name, 10), torch.randn(40, 10), small_graph(40, 70)
    x[5] = poison
    with running(backend):
        found = layer_results(layer, (x, index), device=device_of(backend))
    for mine, theirs in zip(found[:2], layer_results(layer.stock(), (x, index)), strict=False):
        clean = theirs.isfinite().all(1)
        assert torch.equal(mine.isfinite().all(1), clean) and clean.any()
        assert_accurate([mine[clean]], [theirs[clean]])
