import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data

import nasc_kernels as nk
from nasc_kernels.runtime.measure import peak_memory
from python_tests.support import small_graph


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = pyg.GATv2Conv(-1, 16, 2, dropout=0.5)
        self.norm = torch.nn.BatchNorm1d(32)
        self.pooling = pyg.SAGEConv(32, 32, aggr="median")
        self.nasc = nk.nn.NASCConv(32, dropout=0.5)
        self.other = pyg.GraphConv(32, 4)

    def forward(self, data, scale=1.0):
        data.x = self.norm(self.attention(data.x, data.edge_index))
        for layer in (self.pooling, self.nasc, self.other):
            data.x = layer(data.x, data.edge_index)
        return {"logits": data.x * scale}


def test_report_of_a_mixed_model_which_is_left_as_it_was():
    model, data = Mixed(), Data(torch.randn(100, 8, requires_grad=True), small_graph(100, 20_000))
    state, generator = copy.deepcopy(model.norm.state_dict()), torch.get_rng_state()
    report = nk.compare(model, data, scale=2.0)
    assert report.output_difference < 1e-4 and 0 < report.gradient_difference < 1e-5
    assert report.fused == 3 and list(report.fallbacks) == ["pooling"]
    assert report.layers == {"attention": 1, "pooling": 0, "nasc": 1, "other": 1}
    assert (
        report.fused_bytes < report.stock_bytes
        and min(report.stock_seconds, report.fused_seconds) > 0
    )
    assert "not fused: pooling: SAGEConv: " in str(report)

    assert type(model.attention) is pyg.GATv2Conv and model.training
    assert torch.nn.parameter.is_lazy(model.attention.lin_l.weight)
    assert all(p.grad is None for p in model.nasc.parameters())
    assert data.x.shape == (100, 8) and data.x.grad is None
    torch.testing.assert_close(model.norm.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("kernel", ["epilogue_backward", "epilogue"])
def test_it_notices_a_wrong_kernel(monkeypatch, kernel):
    from nasc_kernels.backends import cpu

    right = getattr(cpu, kernel)
    monkeypatch.setattr(cpu, kernel, lambda first, *rest: right(first * 2, *rest))
    graph = nk.Graph.from_edge_index(small_graph(), 12)
    report = nk.compare(nk.nn.NASCConv(6), torch.randn(12, 6), graph)
    assert (report.output_difference > 0.01) == (kernel == "epilogue")
    assert report.gradient_difference > 0.01


def test_peak_memory_counts_what_is_alive_together():
    def call():
        torch.empty(3000)
        return torch.empty(1000), torch.empty(2500)

    assert peak_memory(call, "cpu") == 4 * 3500
