"""A force field in plain PyTorch learns a Morse potential from its forces, in little memory."""

import torch
from torch import nn

import nasc_kernels as nk

WIDTH, CUTOFF = 32, 1.6
CENTRES = torch.linspace(0.6, CUTOFF, 12)


class Interaction(nn.Module):
    """No `MessagePassing`: it gathers and sums by itself."""

    def __init__(self):
        super().__init__()
        self.filter = nn.Sequential(
            nn.Linear(len(CENTRES), WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, x, pos, edge_index):
        j, i = edge_index
        distance = (pos[i] - pos[j]).norm(dim=1, keepdim=True)
        basis = torch.exp(-30 * (distance - CENTRES) ** 2)
        return x.index_add(0, i, x[j] * self.filter(basis))


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.interaction = nn.Embedding(2, WIDTH), Interaction()
        self.energy = nn.Linear(WIDTH, 1)

    def forward(self, element, pos, edge_index):
        return self.energy(self.interaction(self.embed(element), pos, edge_index)).sum()


def morse(element, pos, edge_index):
    j, i = edge_index
    depth = 0.1 + 0.05 * (element[i] + element[j])
    return (depth * (1 - torch.exp(2 * (1.1 - (pos[i] - pos[j]).norm(dim=1)))) ** 2).sum()


def forces(potential, element, pos, edge_index):
    return -torch.autograd.grad(potential(element, pos, edge_index), pos, create_graph=True)[0]


def generate(use_edges):
    """A shaken crystal of two elements, and the forces on its atoms."""
    pos = torch.cartesian_prod(*[torch.arange(5.0)] * 3) + 0.07 * torch.randn(125, 3)
    edge_index = (torch.cdist(pos, pos) < CUTOFF).fill_diagonal_(False).nonzero().t()
    atoms = torch.randint(2, (125,)), pos.requires_grad_()
    target = forces(morse, *atoms, edge_index).detach()
    return (*atoms, edge_index if use_edges else edge_index[:, :0]), target


def main(use_edges=True):
    torch.manual_seed(0)
    model = nk.fuse(Potential(), include=[Interaction], recompute=True)  # The only change.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(60):
        inputs, target = generate(use_edges)
        optimizer.zero_grad()
        nn.functional.mse_loss(forces(model, *inputs), target).backward()
        optimizer.step()
    inputs, target = generate(use_edges)
    return 1 - (nn.functional.mse_loss(forces(model, *inputs), target) / target.var()).item()


if __name__ == "__main__":
    print(f"R² of a new crystal's forces {main():.3f}; without the edges {main(False):.3f}")
