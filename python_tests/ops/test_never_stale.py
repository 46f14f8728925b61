"""Writes that leave no trace in torch's version counter are seen on every device."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from bench.gpu.kernels.support import INTERPRETED
from python_tests.support import assert_accurate, device_of, on_kernels, running, small_graph


@contextmanager
def on(backend):
    """For Triton, CPU tensors take the GPU's branches."""
    pretends = backend == "triton" and INTERPRETED
    with (
        running(backend),
        mock.patch.object(torch.Tensor, "is_cpu", False) if pretends else nullcontext(),
    ):
        yield


def through_data(tensor, new):
    tensor.data.copy_(new)


def through_dlpack(tensor, new):
    torch.from_dlpack(tensor).copy_(new)


def by_fused_adam(tensor, new):
    parameter = torch.nn.Parameter(tensor)
    parameter.grad = tensor - new
    torch.optim.Adam([parameter], lr=0.1, fused=True).step()


def assert_as_stock(backend, conv, stock, x, given, stock_given=None):
    with on(backend):
        found = conv(x, *given)
        found = [found, *torch.autograd.grad(found.sin().sum(), x)]
    expected = stock(x, *(stock_given or given))
    assert_accurate(found, [expected, *torch.autograd.grad(expected.sin().sum(), x)])


def gcn(backend):
    device = device_of(backend)
    conv, stock = nk.nn.GCNConv(4, 4).to(device), pyg.GCNConv(4, 4).to(device)
    stock.load_state_dict(conv.state_dict())
    x = torch.randn(12, 4, device=device, requires_grad=True)
    index = small_graph(12, 20, device)
    return conv, stock, x, index, torch.rand(index.size(1), device=device) + 0.5


@on_kernels
@pytest.mark.parametrize("write", [through_data, through_dlpack])
def test_edges(backend, write):
    conv, stock, x, index, _ = gcn(backend)
    for _ in range(2):
        assert_as_stock(backend, conv, stock, x, [index])
        write(index, (index * index + 1) % 12)
    write(index, index + 12)
    with pytest.raises(IndexError), on(backend):
        conv(x, index)


@on_kernels
@pytest.mark.parametrize("beside", ["edge_index", "Graph"])
@pytest.mark.parametrize("write", [through_data, by_fused_adam])
def test_constant_weights(backend, write, beside):
    conv, stock, x, index, weight = gcn(backend)
    edges = nk.Graph(index, 12) if beside == "Graph" else index
    for _ in range(2):
        assert_as_stock(backend, conv, stock, x, [edges, weight.detach()], [index, weight])
        write(weight, weight.flip(0))


@on_kernels
@pytest.mark.parametrize("part", ["crow_indices", "col_indices", "values"])
def test_the_parts_of_a_csr_matrix(backend, part):
    _, _, x, index, weight = gcn(backend)
    adj_t = to_torch_csr_tensor(index[:, index[0] > 1], weight[index[0] > 1], 12)
    tensor = getattr(adj_t, part)()
    for _ in range(2):
        assert_as_stock(backend, nk.ops.spmm, lambda x, a: a @ x, x, [adj_t])
        tensor.data[2] = 0.25 if part == "values" else 1 if part == "crow_indices" else 11


class Rewiring(pyg.MessagePassing):
    def __init__(self, rewire):
        super().__init__()
        self.rewire = rewire

    def forward(self, x, edge_index):
        self.rewire(edge_index)
        return self.propagate(edge_index, x=x)


REWIRINGS = {
    "in place": lambda index: index[0].fill_(3),
    ".data": lambda index: index.data[0].fill_(3),
    "new .data": lambda index: setattr(index, "data", index.flip(0)),
    "a narrower .data": lambda index: setattr(index, "data", index[:, :9]),
    "DLPack": lambda index: torch.from_dlpack(index)[0].fill_(3),
    "numpy": lambda index: index.is_cuda or index.numpy()[0].fill(3),
    "only its address": lambda index: index.data_ptr(),
}


@on_kernels
@pytest.mark.parametrize("how", REWIRINGS)
def test_a_layer_that_writes_to_the_edges_of_a_graph(backend, how):
    _, _, x, index, _ = gcn(backend)
    graph, before = nk.Graph(index, 12), index.clone()
    conv, stock = nk.fuse(Rewiring(REWIRINGS[how])), Rewiring(REWIRINGS[how])
    assert_as_stock(backend, conv, stock, x, [graph], [index])
    assert torch.equal(graph.edge_index, before)
