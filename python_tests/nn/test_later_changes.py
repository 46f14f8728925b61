"""What the user does to a tensor after a call changes a gradient only where it changes stock's."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg

import nasc_kernels as nk
from python_tests.support import leaves_of, randomised, running, small_graph

N, C = 12, 6
WEIGHTED, FEATURED = ("x", "edge_index", "edge_weight"), ("x", "edge_index", "edge_attr")
INITIAL = ("x", "x_0", "edge_index", "edge_weight")
RETURNS = {"return_attention_weights": True}


def attention(name, **options):
    return lambda: getattr(nk.nn, name)(C, 3, 2, **options)


# A layer, its arguments by name, and its other options.
CASES = {
    "GCN": (lambda: nk.nn.GCNConv(C, C), WEIGHTED, {}),
    "GCN, raw": (lambda: nk.nn.GCNConv(C, C, normalize=False), WEIGHTED, {}),
    "GCN, cached": (lambda: nk.nn.GCNConv(C, C, cached=True), WEIGHTED, {}),
    "GCN, cached without loops": (
        lambda: nk.nn.GCNConv(C, C, cached=True, add_self_loops=False),
        WEIGHTED,
        {},
    ),
    "GCN, adj_t": (lambda: nk.nn.GCNConv(C, C), ("x", "adj_t"), {}),
    "GCN2": (lambda: nk.nn.GCN2Conv(C, 0.2, 0.5, 2), INITIAL, {}),
    "GCN2, two weights": (lambda: nk.nn.GCN2Conv(C, 0.2, 0.5, 2, False), INITIAL, {}),
    "SAGE": (lambda: nk.nn.SAGEConv(C, C), WEIGHTED[:2], {}),
    "SAGE, no root": (lambda: nk.nn.SAGEConv(C, C, root_weight=False), WEIGHTED[:2], {}),
    "SAGE, adj_t": (lambda: nk.nn.SAGEConv(C, C), ("x", "adj_t"), {}),
    **{
        f"{name}, {edge_dim} features, {loops=}": (
            attention(name, edge_dim=edge_dim, add_self_loops=loops, residual=loops),
            FEATURED,
            RETURNS,
        )
        for name, edge_dim in [("GATConv", 3), ("GATv2Conv", 3), ("GATv2Conv", 20)]
        for loops in (True, False)
    },
    **{
        f"NASC, {options}": (lambda options=options: nk.nn.NASCConv(C, C, **options), WEIGHTED, {})
        for options in [
            {},
            {"alpha": 0.3},
            {"alpha": "channel"},
            {"skip": "res"},
            {"backbone": "sage"},
            {"norm": "layer_norm"},
            {"skip": "res", "norm": "layer_norm"},
        ]
    },
    "NASC, with α": (lambda: nk.nn.NASCConv(C, C), WEIGHTED, {"return_alpha": True}),
    **{
        f"FDGATII, {variant}": (
            lambda variant=variant: nk.nn.FDGATIIConv(C, variant=variant, edge_dim=3),
            ("x", "x_0", "edge_index", "edge_attr"),
            RETURNS,
        )
        for variant in ("eq3", "eq10")
    },
    **{
        f"WithNASC, {name}, {options}": (
            lambda name=name, options=options: nk.nn.WithNASC(
                nk.fuse(getattr(pyg, name)(C, C)), C, **options
            ),
            WEIGHTED if name == "GCNConv" else WEIGHTED[:2],
            {},
        )
        for name in ("GCNConv", "SAGEConv", "GATv2Conv")
        for options in [{}, {"neighbors": "own"}, {"alpha": 0.3}]
    },
}


def on_pygs_path(layer):
    layer = nk.unfuse(copy.deepcopy(layer))
    for module in layer.modules():
        if isinstance(module, pyg.MessagePassing):
            module.register_propagate_forward_pre_hook(lambda *_: None)
    return layer


def gradients(layer, names, options, learned, changed=None, how=None):
    """The gradients after a change to one tensor, or None if torch refuses them."""
    torch.manual_seed(1)
    layer, index = copy.deepcopy(layer), small_graph(N)
    edges, edge_dim = index.size(1), getattr(layer, "edge_dim", None) or 1
    shapes = {"x": (N, C), "x_0": (N, C), "edge_weight": (edges,), "edge_attr": (edges, edge_dim)}
    leaves = {n: torch.rand(shapes[n], requires_grad=learned) for n in names if n in shapes}
    tensors = {name: leaf + 0.5 for name, leaf in leaves.items()} | {"edge_index": index}
    if "adj_t" in names:
        tensors["adj_t"] = (torch.rand(N, N) - 0.5).relu().to_sparse_csr()
    result = layer(*(tensors[name] for name in names), **options)
    outputs = leaves_of(result)
    loss = sum((t * torch.randn(t.shape)).sum() for t in outputs)
    tensors |= {f"output {i}": t for i, t in enumerate(outputs)}
    if "adj_t" in names:
        tensors["adj_t"] = tensors["adj_t"].values()
    if options is RETURNS:
        tensors["returned edges"] = result[1][0]
    if (tensor := tensors.get(changed)) is not None:
        buffer = tensor.detach().numpy() if how == "numpy" else tensor
        buffer *= 0 if tensor.dtype == torch.int64 else 3
    try:
        inputs = [*layer.parameters(), *(leaves.values() if learned else ())]
        return torch.autograd.grad(loss, inputs, materialize_grads=True)
    except RuntimeError as error:
        assert "modified" in str(error)
        return None


def are_same(found, expected):
    return found is not None and all(map(torch.equal, found, expected))


@pytest.mark.sampled
@pytest.mark.parametrize("learned", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_later_changes_reach_only_the_gradients_that_they_reach_in_stock(
    case, learned, monkeypatch
):
    monkeypatch.setattr("nasc_kernels.backends.cpu.scatter_pays", lambda edges, x: False)
    build, names, options = CASES[case]
    fused = randomised(build())
    stock, call = on_pygs_path(fused), (names, options, learned)
    of_stock, faults = gradients(stock, *call), []
    with running("cpu"):
        of_fused = gradients(fused, *call)
    for changed in (*names, "output 0", *["output 1", "returned edges"] * bool(options)):
        for how in ("in place", "numpy"):
            in_stock = gradients(stock, *call, changed, how)
            with running("cpu"):
                found = gradients(fused, *call, changed, how)
            if in_stock is None:
                is_right = found is None or are_same(found, of_fused)
            else:
                is_right = found is not None and all(
                    torch.equal(a, b) or not torch.equal(c, d)
                    for a, b, c, d in zip(found, of_fused, in_stock, of_stock, strict=True)
                )
            faults += [] if is_right else [f"{changed}, {how}"]
    assert faults == []
