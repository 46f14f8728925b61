import math

import pytest
import torch
from torch_geometric.nn.models.sgformer import SGModule

import nasc_kernels as nk
from nasc_kernels.models import FDGATII, GCNII, NASC, SGFormerNASC, SparseFeatures
from python_tests.models import dense
from python_tests.models.dense import NODES, assert_same_function

MODELS = [FDGATII, GCNII, NASC, SGFormerNASC]
FEATURES, WIDTH, LAYERS, CLASSES = 11, 6, 3, 4


def build(cls, **options):
    return cls(FEATURES, WIDTH, LAYERS, CLASSES, **options).double().eval()


def inputs():
    return torch.randn(NODES, FEATURES, dtype=torch.float64, requires_grad=True), dense.edges()


def embed(model, x):
    return (x @ model.lin_in.weight + model.lin_in.bias).relu()


def assert_fused_and_equal(model, x, edge_index, expected):
    with nk.record_calls() as calls:
        out = model(x, edge_index)
    assert (calls.fused, calls.fallbacks) == (LAYERS, [])
    assert_same_function(out, expected, [x, *model.parameters()])


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (FDGATII, {"variant": "eq3"}),
        (FDGATII, {"variant": "eq10", "attention": "static"}),
        (FDGATII, {"variant": "none"}),
        (GCNII, {"shared_weights": True}),
        (GCNII, {"shared_weights": False}),
    ],
)
def test_initial_residual_models_match_the_equations(cls, options):
    model, (x, edge_index) = build(cls, alpha=0.2, theta=1.5, **options), inputs()
    hidden = x_0 = embed(model, x)
    for layer, conv in enumerate(model.convs, start=1):
        beta = math.log(1.5 / layer + 1)
        if cls is FDGATII:
            hidden = dense.fdgatii(conv, hidden, x_0, edge_index, 0.2, beta).relu()
        else:
            h = dense.propagation(edge_index, NODES) @ hidden
            hidden = dense.identity_mapped(h, x_0, conv.weight1, conv.weight2, 0.2, beta).relu()
    assert (model.convs[0].weight2 is not None) == (
        options.get("variant") == "eq10" or options.get("shared_weights") is False
    )
    assert_fused_and_equal(model, x, edge_index, model.lin_out(hidden))


@pytest.mark.parametrize("backbone", ["gcn", "sage"])
@pytest.mark.parametrize(
    "options",
    [
        {"alpha": "node"},
        {"alpha": "channel"},
        {"alpha": 0.3},
        {"alpha": None},
        {"skip": "res"},
        {"skip": "none"},
        {"dense": True},
        {"dense": True, "skip": "res"},
        {"dense": True, "skip": "none"},
        {"norm": "batch_norm"},
    ],
    ids=str,
)
def test_nasc_matches_the_equations(backbone, options):
    model, (x, edge_index) = build(NASC, backbone=backbone, **options).train(), inputs()
    alpha, kind = options.get("alpha", "node"), options.get("skip", "nasc")
    hidden = embed(model, x)
    for conv in model.convs:
        h = dense.propagation(edge_index, NODES, backbone) @ hidden
        y = conv.lin(h) + (conv.lin_root(hidden) if backbone == "sage" else 0)
        y = (conv.norm(y) if "norm" in options else y).relu()
        if kind != "nasc" or alpha is None:
            skip = hidden + h if kind == "nasc" else hidden
        else:
            share = alpha if alpha == 0.3 else conv.lin_gate(torch.cat([hidden, h], 1)).sigmoid()
            skip = share * hidden + (1 - share) * h
        hidden = y if kind == "none" else torch.cat([y, skip], 1) if conv.dense else y + skip
    assert_fused_and_equal(model, x, edge_index, model.lin_out(hidden))


@pytest.mark.parametrize("is_dense", [False, True])
def test_sgformer_mixes_pygs_global_branch_with_nasc(is_dense):
    model = SGFormerNASC(
        FEATURES, WIDTH, LAYERS, CLASSES, graph_weight=0.7, global_layers=2, heads=2, dense=is_dense
    )
    stock = SGModule(FEATURES, WIDTH, 2, 2, dropout=0.0)
    stock.bns = model.norms
    for theirs, ours in zip(stock.attns, model.attentions, strict=True):
        theirs.load_state_dict(ours.state_dict(keep_vars=True), assign=True)
    stock.fcs[0].load_state_dict({"weight": model.lin_in.weight.t(), "bias": model.lin_in.bias})
    x, edge_index = torch.randn(NODES, FEATURES, requires_grad=True), dense.edges()
    z = stock(x, torch.zeros(NODES, dtype=torch.long))
    expected = model.lin_out(0.3 * z + 0.7 * model.local(x, edge_index))
    with nk.record_calls() as calls:
        out = model(x, edge_index)
    assert (calls.fused, calls.fallbacks) == (LAYERS, [])
    assert_same_function(out, expected, [x, *model.attentions.parameters()])


def test_sgformer_keeps_the_graphs_of_a_batch_apart():
    model = SGFormerNASC(FEATURES, WIDTH, 1, CLASSES)
    x, edge_index = torch.randn(NODES + 9, FEATURES), dense.edges()
    batch = (torch.arange(NODES + 9) >= NODES).long()
    out = model(x, edge_index, batch=batch)
    torch.testing.assert_close(out[:NODES], model(x[:NODES], edge_index))
    torch.testing.assert_close(out[NODES:], model(x[NODES:], edge_index[:, :0]))
    with pytest.raises(ValueError, match="batch must be ascending"):
        model(x, edge_index, batch=batch.flip(0))


@pytest.mark.parametrize("cls", [FDGATII, GCNII])
def test_dropout_comes_before_every_layer_and_spares_x_0(cls):
    model = cls(FEATURES, 64, 2, CLASSES, dropout=0.5)
    torch.nn.init.constant_(model.lin_in.bias, 100.0)  # No ReLU then gives a zero of its own.
    seen = []
    for module in (*model.convs, model.lin_out):
        module.register_forward_pre_hook(lambda _, args: seen.append(args))
    for conv in model.convs:
        conv.register_forward_hook(lambda _, args, out: out.abs() + 1)
    model(torch.randn(NODES, FEATURES), dense.edges())
    assert [(args[0] == 0).float().mean() for args in seen] == pytest.approx([0.5] * 3, abs=0.05)
    assert all((args[1] > 0).all() for args in seen[:2])


@pytest.mark.parametrize("cls", MODELS)
@pytest.mark.parametrize("sparse", [SparseFeatures, torch.Tensor.to_sparse_csr])
def test_sparse_features_give_the_dense_result(cls, sparse):
    model, edge_index = cls(FEATURES, WIDTH, LAYERS, CLASSES).eval(), dense.edges()
    x = torch.randn(NODES, FEATURES) * (torch.rand(NODES, FEATURES) < 0.2)
    assert_same_function(model(sparse(x), edge_index), model(x, edge_index), model.parameters())


@pytest.mark.parametrize("cls", MODELS)
def test_reset_parameters_draws_new_weights(cls):
    model = build(cls)
    for parameter in model.parameters():
        parameter.data.fill_(7.0)
    model.reset_parameters()
    assert not any((parameter == 7).any() for parameter in model.parameters())


@pytest.mark.parametrize("cls", MODELS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"in_channels": 0},
        {"hidden_channels": -1},
        {"num_layers": 0},
        {"num_layers": 1.5},
        {"out_channels": 0},
        {"dropout": 2.0},
        {"alpha": -0.5},
    ],
    ids=str,
)
def test_bad_arguments_are_named(cls, arguments):
    sizes = {"in_channels": 3, "hidden_channels": 4, "num_layers": 1, "out_channels": 2}
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        cls(**{**sizes, **arguments})


def test_bad_inputs_are_named():
    x, edge_index = inputs()
    blocks = [nk.Graph.from_edge_index(edge_index, NODES)] * 2
    with pytest.raises(ValueError, match=r"x must have shape \[nodes, 11\], got \[40, 3\]"):
        build(NASC)(x[:, :3], edge_index)
    with pytest.raises(ValueError, match="lists 2 blocks, but the model has 3 layers"):
        build(NASC)(x, blocks)
    with pytest.raises(ValueError, match="takes no edge_weight"):
        build(FDGATII)(x, edge_index, torch.ones(edge_index.size(1)))
    with pytest.raises(TypeError, match="cannot run on blocks"):
        build(SGFormerNASC)(x, blocks)
