"""A mesh simulator, written as for plain PyG, learns how a wind carries heat over a mesh."""

import torch
from torch import nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

import nasc_kernels as nk

WIDTH, NODES, NEIGHBOURS = 64, 2100, 8
WIND = torch.tensor([0.7, 0.2])


def mlp(inputs):
    return nn.Sequential(
        nn.Linear(inputs, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
    )


class Step(MessagePassing):
    """Each edge's message is added to its target's sum, and to its own state."""

    def __init__(self):
        super().__init__()
        self.edge_mlp, self.node_mlp = mlp(3 * WIDTH), mlp(2 * WIDTH)

    def forward(self, x, edge_index, e):
        total, messages = self.propagate(edge_index, x=x, e=e)
        return x + self.node_mlp(torch.cat([x, total], dim=-1)), e + messages

    def message(self, x_i, x_j, e):
        return self.edge_mlp(torch.cat([x_i, x_j, e], dim=-1))

    def aggregate(self, messages, index, dim_size):
        return scatter(messages, index, dim_size=dim_size), messages


class Simulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.edges = nn.Linear(1, WIDTH), nn.Linear(2, WIDTH)
        self.steps, self.out = nn.ModuleList([Step(), Step()]), nn.Linear(WIDTH, 1)

    def forward(self, heat, edge_index, offset):
        x, e = self.nodes(heat), self.edges(offset)
        for step in self.steps:
            x, e = step(x, edge_index, e)
        return self.out(x)


def generate(use_edges):
    """A new mesh with random heat, and the heat a step later: each node gets it from upwind."""
    pos, heat = torch.rand(NODES, 2) * NODES**0.5, torch.randn(NODES, 1)
    j = torch.cdist(pos, pos).topk(NEIGHBOURS + 1, largest=False).indices[:, 1:].flatten()
    i = torch.arange(NODES).repeat_interleave(NEIGHBOURS)
    offset = pos[i] - pos[j]
    share = torch.exp(-(offset - WIND).square().sum(1, keepdim=True) / 2) / 2
    kept = slice(None if use_edges else 0)
    return (heat, torch.stack([j, i])[:, kept], offset[kept]), scatter(share * heat[j], i)


def main(use_edges=True):
    torch.manual_seed(0)
    model = nk.fuse(Simulator())  # The only change. With recompute=True, larger meshes fit.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    for _ in range(60):
        inputs, later = generate(use_edges)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(*inputs), later).backward()
        optimizer.step()
    inputs, later = generate(use_edges)
    return 1 - (nn.functional.mse_loss(model(*inputs), later) / later.var()).item()


if __name__ == "__main__":
    print(f"R² on a new mesh {main():.3f}; without the edges {main(use_edges=False):.3f}")
