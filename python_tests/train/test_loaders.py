"""The layers on batches of PyG's and DGL's real loaders. PyG's needs pyg-lib or torch-sparse."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric import typing as available
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.utils import trim_to_layer

import nasc_kernels as nk
from nasc_kernels.models import FDGATII, NASC
from python_tests.models import dense
from python_tests.models.dense import assert_same_function

NODES, WIDTH, SEEDS = 200, 6, torch.tensor([3, 150, 1, 199, 42, 8, 77])

needs_loader = pytest.mark.skipif(not available.WITH_PYG_LIB, reason="needs pyg-lib")

# Layers whose result for a node depends on nothing but its sampled neighbourhood.
LOCAL = {
    "nasc": lambda: nk.nn.NASCConv(WIDTH, backbone="sage"),
    "nasc-channel": lambda: nk.nn.NASCConv(WIDTH, backbone="sage", alpha="channel"),
    "fdgatii": lambda: nk.nn.FDGATIIConv(WIDTH, variant="eq10"),
    "sage": lambda: nk.nn.SAGEConv(WIDTH, WIDTH),
    "gat": lambda: nk.nn.GATConv(WIDTH, 3, heads=2),
    "gatv2": lambda: nk.nn.GATv2Conv(WIDTH, 3, heads=2),
}
STOCK = {
    "gcn": lambda: pyg.GCNConv(WIDTH, WIDTH),
    "gcn2": lambda: pyg.GCN2Conv(WIDTH, 0.2, 1.0, 1),
    "sage": lambda: pyg.SAGEConv(WIDTH, WIDTH),
    "gat": lambda: pyg.GATConv(WIDTH, 3, heads=2),
    "gatv2": lambda: pyg.GATv2Conv(WIDTH, 3, heads=2),
}


@pytest.fixture
def graph():
    x = torch.randn(NODES, WIDTH, dtype=torch.float64, requires_grad=True)
    return x, dense.edges(NODES, 600).unique(dim=1).contiguous()


def stack(make):
    return torch.nn.ModuleList(make() for _ in range(3)).double().eval()


def call(conv, x, x_0, edges):
    takes_initial = isinstance(conv, nk.nn.FDGATIIConv | pyg.GCN2Conv)
    return (conv(x, x_0, edges) if takes_initial else conv(x, edges)).tanh()


def run(convs, x, edges, batch=None):
    x_0 = x
    for layer, conv in enumerate(convs):
        if batch is not None:
            hops = (batch.num_sampled_nodes, batch.num_sampled_edges)
            x, edges, _ = trim_to_layer(layer, *hops, x, edges)
        x = call(conv, x, x_0, edges)
    return x


def loader(edge_index, fanout):
    data = Data(edge_index=edge_index, num_nodes=NODES)
    return NeighborLoader(data, [fanout] * 3, input_nodes=SEEDS, batch_size=4)


@needs_loader
@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("name", LOCAL)
def test_pyg_batches_of_all_neighbours_give_the_full_batch_result(graph, name, trim):
    (x, edge_index), convs = graph, stack(LOCAL[name])
    for batch in loader(edge_index, -1):
        with nk.record_calls() as calls:
            out = run(convs, x[batch.n_id], batch.edge_index, batch if trim else None)
        assert (calls.fused, calls.fallbacks) == (3, [])
        assert (out.size(0) < batch.num_nodes) == trim
        expected = run(convs, x, edge_index)[batch.n_id[: batch.batch_size]]
        assert_same_function(out[: batch.batch_size], expected, [x, *convs.parameters()])


@needs_loader
@pytest.mark.parametrize("name", STOCK)
def test_trimmed_pyg_batches_give_the_stock_layers_result(graph, name):
    (x, edge_index), convs = graph, stack(STOCK[name])
    for batch in loader(edge_index, 2):
        expected = run(nk.unfuse(convs), x[batch.n_id], batch.edge_index, batch)
        with nk.record_calls() as calls:
            out = run(nk.fuse(convs), x[batch.n_id], batch.edge_index, batch)
        assert (calls.fused, calls.fallbacks) == (3, [])
        assert_same_function(out, expected, [x, *convs.parameters()])


@needs_loader
def test_trimmed_pyg_batches_suit_nascs_gcn_backbone(graph):
    (x, edge_index), convs = graph, stack(lambda: nk.nn.NASCConv(WIDTH))
    batch = next(iter(loader(edge_index, 2)))
    with nk.record_calls() as calls:
        out = run(convs, x[batch.n_id], batch.edge_index, batch)
        for conv in convs:  # A hook sends a layer down PyG's own path.
            conv.register_message_forward_hook(lambda *_: None)
        expected = run(convs, x[batch.n_id], batch.edge_index, batch)
    assert (calls.fused, len(calls.fallbacks)) == (3, 3)
    assert_same_function(out, expected, [x, *convs.parameters()])


@needs_loader
def test_pygs_own_model_trims_fused_layers(graph):
    (x, edge_index), model = graph, pyg.GraphSAGE(WIDTH, 8, 3, 2).double()
    batch = next(iter(loader(edge_index, 3)))
    hops = {
        "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
        "num_sampled_edges_per_hop": batch.num_sampled_edges,
    }
    expected = model(x[batch.n_id], batch.edge_index, **hops)
    with nk.record_calls() as calls:
        out = nk.fuse(model)(x[batch.n_id], batch.edge_index, **hops)
    assert (calls.fused, calls.fallbacks) == (3, [])
    assert_same_function(out, expected, [x, *model.parameters()])


def dgl_blocks(edge_index):
    dgl = pytest.importorskip("dgl")
    whole = dgl.graph(tuple(edge_index), num_nodes=NODES)
    sampler = dgl.dataloading.NeighborSampler([-1] * 3)
    for sources, seeds, blocks in dgl.dataloading.DataLoader(whole, SEEDS, sampler, batch_size=4):
        yield sources, seeds, [nk.Graph.from_dgl(block) for block in blocks]


@pytest.mark.filterwarnings("ignore:Dataloader CPU affinity")
@pytest.mark.parametrize("name", LOCAL)
def test_dgl_blocks_of_all_neighbours_give_the_full_batch_result(graph, name):
    (x, edge_index), convs = graph, stack(LOCAL[name])
    for sources, seeds, blocks in dgl_blocks(edge_index):
        out = x_0 = x[sources]
        with nk.record_calls() as calls:
            for conv, block in zip(convs, blocks, strict=True):
                out = call(conv, (out, out[: block.num_targets]), x_0, block)
        assert (calls.fused, calls.fallbacks) == (3, [])
        assert_same_function(out, run(convs, x, edge_index)[seeds], [x, *convs.parameters()])


@pytest.mark.filterwarnings("ignore:Dataloader CPU affinity")
@pytest.mark.parametrize(("cls", "options"), [(NASC, {"backbone": "sage"}), (FDGATII, {})])
def test_the_models_take_dgl_blocks(graph, cls, options):
    (x, edge_index), model = graph, cls(WIDTH, 8, 3, 2, **options).double().eval()
    for sources, seeds, blocks in dgl_blocks(edge_index):
        out, expected = model(x[sources], blocks), model(x, edge_index)[seeds]
        assert_same_function(out, expected, [x, *model.parameters()])
