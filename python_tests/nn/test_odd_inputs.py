"""Whatever PyG's layer accepts, ours accepts, with the same values, dtype and gradients."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.utils.parametrizations import spectral_norm
from torch_geometric.nn.aggr import MeanAggregation
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from python_tests.support import (
    Square,
    assert_accurate,
    assert_layers_agree,
    device_of,
    on_backends,
    running,
    small_graph,
    twins,
)

INDEX = small_graph()
E = INDEX.size(1)
UNIQUE = INDEX.unique(dim=1)
ADJ_T = to_torch_csr_tensor(UNIQUE.flip(0), torch.arange(1.0, UNIQUE.size(1) + 1), size=12)
RAW, NO_LOOPS = {"normalize": False}, {"add_self_loops": False}


def rand(*shape, dtype=torch.float32):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(len(shape))) * 3 + 1
    return values.to(dtype).requires_grad_(dtype.is_floating_point)


X = (rand(12, 6) - 2.5).detach().requires_grad_()
# The layer, its options, its arguments, and whether a kernel runs.
CASES = {
    "fp64 weights": ("GCNConv", {}, (X, INDEX, rand(E, dtype=torch.float64)), True),
    "fp64 weights, cached": ("GCNConv", {"cached": True}, (X, INDEX, rand(E).double()), True),
    "fp64 weights, raw": ("GCNConv", RAW, (X, INDEX, rand(E, dtype=torch.float64)), True),
    "a column of weights": ("GCNConv", {}, (X, INDEX, rand(E, 1)), True),
    "a cached column": ("GCNConv", NO_LOOPS | {"cached": True}, (X, INDEX, rand(E, 1)), True),
    "a cached column, GCN2": (
        "GCN2Conv",
        NO_LOOPS | {"cached": True},
        (X, X, INDEX, rand(E, 1)),
        True,
    ),
    "a row of weights": ("GCNConv", RAW, (X, INDEX, rand(1, E)), True),
    "one weight for all": ("GCNConv", RAW, (X, INDEX, rand()), True),
    "whole weights": ("GCNConv", RAW, (X, INDEX, rand(E, dtype=torch.int64)), True),
    "a mask as weights": ("GCN2Conv", RAW, (X, X, INDEX, rand(E) > 2), True),
    "complex weights": ("GCNConv", RAW, (X, INDEX, rand(E, dtype=torch.cfloat)), False),
    "a stored loop and the mean": ("GCNConv", {"aggr": "mean"}, (X, ADJ_T), True),
    "the same, improved": ("GCNConv", {"aggr": "mean", "improved": True}, (X, ADJ_T), True),
    "adj_t without PyG's product": ("SAGEConv", {"aggr": MeanAggregation()}, (X, ADJ_T), False),
    "one row as x_0": ("GCN2Conv", {}, (X, rand(1, 6), INDEX), False),
    "one column as x_0": ("GCN2Conv", {}, (X, rand(12, 1), INDEX), False),
    "an fp64 x_0": ("GCN2Conv", {}, (X, X.double(), INDEX), False),
    "whole features": ("SAGEConv", {"root_weight": False}, (X.long(), INDEX), False),
    "a list as the pair": ("SAGEConv", {}, ([X, X], INDEX), True),
    "one target row beside adj_t": ("SAGEConv", {}, ((X, rand(1, 6)), ADJ_T), True),
    "a size from NumPy": ("SAGEConv", {}, ((X, None), INDEX, (None, np.int64(13))), True),
    "a size that adj_t overrules": ("SAGEConv", {}, (X, ADJ_T, (3, 3)), True),
    "options of other types": (
        "GATConv",
        {"dropout": False, "negative_slope": torch.tensor(0.3)},
        (X, INDEX),
        True,
    ),
    "edge_attr with a spare axis": ("GATConv", {"edge_dim": 2}, (X, INDEX, rand(E, 1, 2)), False),
    "one edge_attr for all": (
        "GATv2Conv",
        NO_LOOPS | {"edge_dim": 2},
        (X, INDEX, rand(1, 2)),
        False,
    ),
    "edge_attr without edge_dim": ("GATConv", {}, (X, INDEX, rand(E, 2)), True),
}


@pytest.mark.parametrize("case", CASES)
def test_the_same_result(case):
    name, options, args, is_fused = CASES[case]
    Square(name).stock()  # PyG generates a class's code for whichever `aggr` it meets first.
    layers = twins(name, 6, 0.2 if name == "GCN2Conv" else 4, **options)

    def run(layer):
        out = layer(*args)
        given = [t for t in args if getattr(t, "requires_grad", False)]
        leaves = [*given, *layer.parameters()]
        return [out, *torch.autograd.grad(out.abs().sum(), leaves, materialize_grads=True)]

    with nk.record_calls() as record:
        found, expected = map(run, layers)
    assert (record.fused, len(record.fallbacks)) == (is_fused, not is_fused)
    assert [t.dtype for t in found] == [t.dtype for t in expected]
    assert_accurate(found, expected)


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv"])
def test_no_output_channels(name):
    assert getattr(nk.nn, name)(6, 0)(X, INDEX).shape == (12, 0)


@on_backends
@pytest.mark.parametrize("fill", ["mul", "max", "mean"])
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_the_features_of_removed_loops_reach_nothing(backend, name, fill):
    index = torch.cat([INDEX, torch.full((2, 200), 3)], dim=1)
    attr = torch.cat([torch.rand(E, 2), torch.full((200, 2), 3.0)])
    attr[-1] = torch.inf
    layers = twins(name, 6, 4, edge_dim=2, fill_value=fill)
    assert_layers_agree(backend, *layers, torch.randn(12, 6), index, attr)


@on_backends
@pytest.mark.parametrize(
    ("name", "part"),
    [("GCNConv", "lin"), ("SAGEConv", "lin_l"), ("GATv2Conv", "lin_l"), ("NASCConv", "lin")],
)
def test_a_parametrization_is_computed_once_a_call(backend, name, part):
    layer = Square(name).to(device_of(backend))
    spectral_norm(getattr(layer.conv, part))
    vector = getattr(layer.conv, part).parametrizations.weight[0]._u.normal_()
    stock, args = layer.stock(), (X.to(vector.device), INDEX.to(vector.device))
    with running(backend):
        found = layer(*args)
    torch.testing.assert_close(found, stock(*args))
    torch.testing.assert_close(layer.state_dict(), copy.deepcopy(stock).state_dict())
