"""PyG's classes may be replaced by name, as in `torch_geometric.nn.SAGEConv = nk.nn.SAGEConv`."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch_geometric.nn as pyg

import nasc_kernels as nk
from python_tests.support import assert_accurate, results, running, small_graph

STOCK = {n: getattr(pyg, n) for n in ("GCNConv", "GCN2Conv", "SAGEConv", "GATConv", "GATv2Conv")}
each_twin = pytest.mark.parametrize("name", STOCK)


@pytest.fixture(autouse=True)
def _patched(monkeypatch):
    for name in STOCK:
        for home in (pyg, pyg.conv):
            monkeypatch.setattr(home, name, getattr(nk.nn, name))


def pair(name, **options):
    sizes = (8, 0.1) if name == "GCN2Conv" else (8, 8)
    stock, patched = STOCK[name](*sizes, **options), getattr(pyg, name)(*sizes, **options)
    patched.load_state_dict(stock.state_dict())
    return patched, stock


def arguments(name, x, index):
    return (x, x, index) if name == "GCN2Conv" else (x, index)


def assert_same(name, layer, stock):
    x, index = torch.randn(12, 8), small_graph()
    found, expected = (
        results(lambda x, f=f: f(*arguments(name, x, index)), [x]) for f in (layer, stock)
    )
    assert_accurate(found, expected)


@each_twin
def test_calls_on_the_kernels_and_off_them(name):
    patched, stock = pair(name)
    with running("cpu"):
        assert_same(name, patched, stock)
    assert_same(name, *pair(name, aggr="var"))
    patched.register_message_forward_hook(lambda *_: None)
    with nk.record_calls() as record:
        assert_same(name, patched, stock)
    assert not record.fused and len(record.fallbacks) == 1


@each_twin
def test_fuse_unfuse_compare_and_pickle(name):
    patched, stock = pair(name)
    assert type(nk.fuse(copy.deepcopy(stock))) is type(nk.fuse(patched)) is getattr(nk.nn, name)
    with running("cpu"):
        assert_same(name, pickle.loads(pickle.dumps(patched)), stock)
    with nk.use_backend("cpu"):
        report = nk.compare(patched, *arguments(name, torch.randn(12, 8), small_graph()))
    assert report.fused == 1 and report.gradient_difference < 1e-5
    stored = pickle.dumps(nk.unfuse(patched))
    assert b"nasc_kernels" not in stored and type(pickle.loads(stored)) is STOCK[name]


@pytest.mark.parametrize("name", ["GCNConv", "GCN2Conv", "SAGEConv"])  # As PyG 2.8's own.
def test_scripting(name):
    patched, stock = pair(name)
    assert_same(name, torch.jit.script(patched), stock)


@pytest.mark.parametrize(("name", "neighbors"), [("GCNConv", "sym"), ("SAGEConv", "mean")])
@pytest.mark.parametrize("is_stock", [False, True])
def test_with_nasc_still_sweeps_the_edges_once(name, neighbors, is_stock):
    layer = nk.fuse(nk.nn.WithNASC(pair(name)[is_stock], 8, neighbors=neighbors))
    watched = copy.deepcopy(layer)
    watched.conv.register_message_forward_hook(lambda *_: None)
    x, index = torch.randn(12, 8), small_graph()
    with running("cpu") as record:
        found = layer(x, index)
    torch.testing.assert_close(found, watched(x, index))
    assert record.fused == 1


@pytest.mark.thorough
def test_a_name_that_was_patched_before_our_import():
    program = """
import torch_geometric.nn as pyg
stock = pyg.SAGEConv
pyg.SAGEConv = pyg.conv.SAGEConv = type("SAGEConv", (stock,), {})
import nasc_kernels as nk
assert nk.nn.SAGEConv.__bases__ == (stock,) and type(nk.fuse(stock(2, 2))) is nk.nn.SAGEConv
"""
    subprocess.run([sys.executable, "-c", program], check=True)
