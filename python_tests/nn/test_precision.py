"""The twins keep to the precision rule on the values that users bring, not only on `randn`."""

import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st

from python_tests.precision import AUTOCASTS, FACTOR, HALVES, WHOLE, assert_as_precise, operand
from python_tests.support import (
    DROP_INS,
    assert_accurate,
    converted,
    device_of,
    explore,
    graphs,
    largest,
    layer_results,
    on_backends,
    running,
    small_graph,
    twins,
)

FLAG = st.booleans()
AGGR = st.sampled_from(["sum", "mean"])


def draw_call(draw, name, backend):
    """A layer's arguments and options, those of its call, and the dtype of autocast."""
    autocast = draw(AUTOCASTS)
    own = torch.float32 if autocast else draw(st.sampled_from([torch.float32] * 4 + HALVES))
    of_x, of_edges = [own, autocast or own], [own] * 5 + [torch.float32, *HALVES, *WHOLE]
    index, nodes, _ = draw(graphs(backend, square=True))
    width, edges = draw(st.sampled_from([8, 1, 3, 20, 256])), index.size(1)
    x, keywords = operand(draw, nodes, width, dtypes=of_x), {}
    if name == "SAGEConv":
        sizes, args = (width, 8), [x, index]
        options = {"aggr": draw(AGGR), "root_weight": draw(FLAG), "normalize": draw(FLAG)}
    elif name.startswith("GCN"):
        normalize = draw(FLAG)
        options = {"normalize": normalize, "add_self_loops": normalize and draw(FLAG)}
        options |= {"cached": draw(FLAG)}
        weight = operand(draw, edges, dtypes=of_edges, signed=not normalize) if draw(FLAG) else None
        if name == "GCNConv":
            sizes, args = (width, 8), [x, index, weight]
            options |= {"improved": draw(FLAG), "aggr": draw(AGGR)}
        else:
            sizes = (width, 0.1, *draw(st.sampled_from([(None, None), (0.5, 1), (0.5, 64)])))
            args = [x, operand(draw, nodes, width, dtypes=of_x), index, weight]
            options |= {"shared_weights": draw(FLAG)}
    else:
        sizes = (width, *draw(st.sampled_from([(8, 4), (3, 2), (1, 1), (16, 1)])))
        edge_dim = draw(st.sampled_from([None, None, 1, 3, 20]))
        args = [x, index, edge_dim and operand(draw, edges, edge_dim, dtypes=of_edges)]
        options = {key: draw(FLAG) for key in ("concat", "add_self_loops", "residual")}
        options |= {"edge_dim": edge_dim, "fill_value": draw(st.sampled_from(["mean", 0.5, "max"]))}
        options |= {"negative_slope": draw(st.sampled_from([0.2, 0.0]))}
        options |= {"share_weights": draw(FLAG)} if name == "GATv2Conv" else {}
        keywords = {"return_attention_weights": True} if draw(FLAG) else {}
    layers = [layer.to(own) for layer in twins(name, *sizes, **options)]
    return layers, args, keywords | {"autocast": autocast}


@pytest.mark.sampled
@on_backends
@pytest.mark.parametrize("name", DROP_INS)
def test_twins_are_as_precise_as_stock(name, backend):
    def check(draw):
        layers, args, keywords = draw_call(draw, name, backend)
        is_blank = not args[0].to(keywords["autocast"] or args[0].dtype).any()
        is_known_miss = is_blank and name == "GATv2Conv" and "return_attention_weights" in keywords
        assume(not is_known_miss)  # The next test has it.
        assume(assert_as_precise(backend, *layers, *args, **keywords))

    explore(backend, check, 12 if backend == "triton" else 40)


@pytest.mark.xfail(raises=AssertionError, strict=True, reason="cancelling terms leave a rounding")
def test_a_loss_on_the_weights_between_equal_nodes():
    x, index = torch.zeros(5, 3), torch.tensor([[1, 1, 4], [0, 1, 4]])
    options = {"autocast": torch.float16, "return_attention_weights": True}
    for _ in range(8):
        layers = twins("GATv2Conv", 3, 16, 1, share_weights=True)
        assert assert_as_precise("cpu", *layers, x, index, **options)


@on_backends
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
@pytest.mark.parametrize(("nodes", "edges"), [(30, 60), (12, 1500)])
def test_an_offset_does_not_multiply_the_softmaxs_rounding(name, nodes, edges, backend):
    """Every source is the same, so no score has a gradient. Stock's are far from zero here."""
    fused, _ = twins(name, 4, 8, 4)
    edges = min(edges, 40) if backend == "triton" else edges  # Its hubs are split sooner.
    index = torch.randint(nodes, (2, edges))
    index[1, : edges // 2] = 0
    device = device_of(backend)
    x = torch.full((nodes, 4), 100.0, device=device), torch.randn(nodes, 4, device=device)
    with running(backend):
        out = fused.to(device)(x, index.to(device))
        (out * torch.randn_like(out)).sum().backward()
    assert all(p.grad.abs().max() < 1e-5 for n, p in fused.named_parameters() if "att" in n)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("GCN2Conv", (256, 0.1, 0.5, 64), {}),
        ("GCN2Conv", (256, 0.1, 0.5, 64), {"shared_weights": False}),
        ("GCNConv", (128, 128), {}),
        ("SAGEConv", (128, 128), {}),
        ("GATConv", (4, 256, 2), {}),
        ("GATv2Conv", (128, 32, 4), {}),
    ],
)
@pytest.mark.parametrize("offset", [0, 1e4])
def test_at_sizes_where_the_products_are_our_own(name, sizes, options, offset):
    layers, index = twins(name, *sizes, **options), torch.randint(2100, (2, 6000))
    features = [torch.randn(2100, sizes[0]) + offset] * (2 if name == "GCN2Conv" else 1)
    assert assert_as_precise("cpu", *layers, *features, index)


@on_backends
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
@pytest.mark.parametrize("channels", [1, 8])
def test_an_edge_feature_that_is_not_finite_spoils_what_it_spoils_in_stock(name, channels, backend):
    fused, stock = twins(name, 4, channels, 4, edge_dim=3, add_self_loops=False)
    args = torch.randn(12, 4), small_graph(), torch.randn(small_graph().size(1), 3)
    args[2][5:8, 1], device = torch.tensor([torch.inf, -torch.inf, torch.nan]), device_of(backend)
    with running(backend):
        found = fused.to(device)(*(t.to(device) for t in args))
    torch.testing.assert_close(found.cpu(), stock(*args), equal_nan=True)


@on_backends
def test_weights_too_small_for_a_normal_float(backend):
    layers, index = twins("GCNConv", 4, 4, add_self_loops=False), small_graph()
    args, device = (
        (torch.randn(12, 4), index, torch.rand(index.size(1)) * 1e-40),
        device_of(backend),
    )
    with running(backend):
        found = layers[0].to(device)(*(t.to(device) for t in args))
    torch.testing.assert_close(found.cpu(), layers[1](*args))


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_a_differentiable_gradient_of_a_source_with_many_repeated_edges(name):
    def gradient(layer, dtype):
        x_src, x_dst = converted(x, dtype, "cpu")
        out = layer.to(dtype)((x_src, x_dst), index)
        return torch.autograd.grad(out.square().sum(), x_src, create_graph=True)[0].detach()

    errors = []
    for _ in range(40):
        fused, stock = twins(name, 8, 3, 2, aggr="mean")
        index = torch.stack([(torch.arange(4000) < 60).long(), torch.randint(9, (4000,))])
        x, index = (torch.randn(2, 8), torch.randn(9, 8)), index[:, torch.randperm(4000)]
        with running("cpu"):
            found = gradient(fused, torch.float32)
        rounded, exact = gradient(stock, torch.float32), gradient(stock, torch.float64)
        errors.append([largest(each - exact) / largest(exact) for each in (found, rounded)])
    mine, stocks = torch.tensor(errors).median(0).values
    assert mine <= FACTOR * stocks


def test_half_precision_degrees_do_not_overflow():
    """PyG's do, and it then drops all edges of such a node."""
    fused, stock = twins("GCNConv", 4, 4)
    index = torch.randint(12, (2, 300))
    x, weight = torch.randn(12, 4), (9000 * torch.rand(300)).half()
    with running("cpu"):
        found = fused(x, index, weight)
    torch.testing.assert_close(found, stock(x, index, weight.float()))
    assert not torch.allclose(found, stock(x, index, weight), atol=0.1)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
@pytest.mark.parametrize("dtype", WHOLE[:3])
def test_whole_edge_features_are_taken_where_pyg_takes_them(name, dtype):
    index = small_graph()
    args = torch.randn(12, 4), index, torch.randint(5, (index.size(1), 3), dtype=dtype)
    assert assert_as_precise("cpu", *twins(name, 4, 4, 2, edge_dim=3), *args)
    fused, stock = twins(name, 4, 4, 2, edge_dim=3, fill_value=0.5)
    with pytest.raises(RuntimeError):
        stock(*args)
    with pytest.raises(TypeError, match=f"edge_attr must be float.*{dtype}"):
        fused(*args)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("dtype", WHOLE)
def test_whole_weights_count_as_floats(cached, dtype):
    (fused, stock), index = twins("GCNConv", 4, 4, cached=cached), small_graph()
    x, weight = torch.randn(12, 4), torch.randint(4, index.shape[1:]).to(dtype)
    with running("cpu"):
        found = layer_results(fused, (x, index, weight))
        assert fused.bfloat16()(x.bfloat16(), index, weight).dtype == torch.bfloat16
    exact = layer_results(stock, (x, index), {"edge_weight": weight.double()}, torch.float64)
    assert_accurate(found, exact)
