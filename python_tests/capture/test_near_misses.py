"""Messages that come near a kernel's pattern give stock's results, on a kernel or not."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional
from torch_geometric.utils import softmax

import nasc_kernels as nk
from python_tests.support import running, small_graph

N, H, C, D = 12, 3, 8, 5
F = H * C
EDGES = small_graph(N, 100)
E = EDGES.size(1)
KINDS = torch.arange(E) % 2


class Own(pyg.MessagePassing):
    """Its messages are `body(self, x_i, x_j, e, softmax over each target's edges)`."""

    def __init__(self, body):
        super().__init__("sum", node_dim=0)
        self.body, self.att = body, nn.Parameter(torch.randn(H, C))
        self.wide, self.pair, self.single = nn.Linear(D, F), nn.Linear(2, 2), nn.Linear(2, 1)
        self.tables = nn.Parameter(torch.randn(2, 2, F))

    def forward(self, x, edge_index, e):
        return self.propagate(edge_index, x=x, e=e)

    def message(self, x_i, x_j, e, index, size_i):
        return self.body(self, x_i, x_j, e, lambda scores: softmax(scores, index, None, size_i))


def results(layer, dtype):
    generator = torch.Generator().manual_seed(0)
    x, e = (
        torch.randn(shape, generator=generator, dtype=dtype, requires_grad=True)
        for shape in ((N, F), (E, D))
    )
    out = layer(x, EDGES, e)
    upstream = torch.randn(out.shape, generator=generator, dtype=out.dtype)
    return out, *torch.autograd.grad(out, [x, e, *layer.parameters()], upstream, allow_unused=True)


def assert_as_stock(body, dtype=torch.float64, recompute=False):
    """In values, in dtypes, and in which gradients are None."""
    torch.manual_seed(0)
    stock = Own(body).to(dtype)
    fused = nk.fuse(copy.deepcopy(stock), recompute=recompute)
    bound = 1e-9 if dtype == torch.float64 else 1e-4
    torch.testing.assert_close(results(fused, dtype), results(stock, dtype), rtol=bound, atol=bound)


def heads(rows):
    return rows.view(-1, H, C)


def dot(i, j):
    return (heads(i) * heads(j)).sum(-1)


def gatv2(s, i, j):
    return (functional.leaky_relu(heads(i) + heads(j)) * s.att).sum(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("other", [torch.bool, torch.int64, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "weights",
    [
        lambda s, i, j, soft, mask: soft(dot(i, j)) * mask,
        lambda s, i, j, soft, mask: soft(dot(i, j) + mask),
        lambda s, i, j, soft, mask: soft(gatv2(s, i, j)) * mask,
    ],
    ids=["factor", "bias", "gatv2's factor"],
)
def test_attention_takes_masks_of_any_dtype(weights, other, dtype):
    def body(s, i, j, e, soft):
        return weights(s, i, j, soft, KINDS[:, None].to(other))[..., None] * heads(j)

    with running("cpu"):
        assert_as_stock(body, dtype)


def by_channel(s, j, e):
    return torch.stack([s.wide(e), j], -1)


NEAR = {
    "a filter from a map of each channel": lambda s, i, j, e, soft: (
        j[..., None] * s.single(by_channel(s, j, e))
    ),
    "a filter from a network on each channel": lambda s, i, j, e, soft: (
        j[..., None] * s.single(functional.silu(s.pair(by_channel(s, j, e))))
    ),
    "a number times a matrix of one row": lambda s, i, j, e, soft: (
        soft((i * j).sum(-1)).view(-1, 1, 1) @ s.wide(e)[:, None]
    ),
    "a sum over a leading dimension": lambda s, i, j, e, soft: (
        torch.stack([i, j]) * torch.stack([j, s.wide(e)])
    ).sum(0),
    "add with its factor in the middle": lambda s, i, j, e, soft: (
        torch.add(s.tables[0][KINDS], 2, s.tables[1][1 - KINDS]) + j
    ),
    "a detached filter": lambda s, i, j, e, soft: j * s.wide(e).detach() * KINDS[:, None],
    "a filter that only masks": lambda s, i, j, e, soft: (i + j).tanh() * (s.wide(e) > 0),
    "a detached copy beside the value": lambda s, i, j, e, soft: (
        j * (wide := s.wide(e)).detach() + wide.sin()
    ),
}


@pytest.mark.filterwarnings("ignore:This overload of add is deprecated")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", NEAR)
def test_near_misses_equal_stock(name, recompute, monkeypatch):
    monkeypatch.setattr("nasc_kernels.edges.matrices.matrices_pay", lambda *sizes: True)
    assert_as_stock(NEAR[name], recompute=recompute)
