"""Force fields: the energy of each atom, from the atoms' elements and positions."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import MessagePassing

CUTOFF, ELEMENTS = 2.0, 8
_BASIS, _INTERACTIONS = 20, 2


def _envelope(distance: Tensor) -> Tensor:
    return 0.5 * (torch.cos(distance * math.pi / CUTOFF) + 1)


class ShiftedSoftplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.softplus(x) - math.log(2)


class SchNetInteraction(MessagePassing):
    """`x_i + MLP(Σ_j W x_j · filter(d_ij))`, with the filter made before `propagate`."""

    def __init__(self, width: int) -> None:
        super().__init__(aggr="sum")
        act = ShiftedSoftplus()
        self.filter = nn.Sequential(nn.Linear(_BASIS, width), act, nn.Linear(width, width))
        self.before = nn.Linear(width, width, bias=False)
        self.after = nn.Sequential(nn.Linear(width, width), act, nn.Linear(width, width))

    def forward(self, x: Tensor, edge_index: Tensor, distance: Tensor, basis: Tensor) -> Tensor:
        weight = self.filter(basis) * _envelope(distance).view(-1, 1)
        return x + self.after(self.propagate(edge_index, x=self.before(x), weight=weight))

    def message(self, x_j: Tensor, weight: Tensor) -> Tensor:
        return x_j * weight


class SchNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.energy = nn.Embedding(ELEMENTS, width), nn.Linear(width, 1)
        self.interactions = nn.ModuleList(SchNetInteraction(width) for _ in range(_INTERACTIONS))

    def forward(self, element: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        distance = (pos[edge_index[0]] - pos[edge_index[1]]).norm(dim=-1)
        centres = torch.linspace(0, CUTOFF, _BASIS, dtype=pos.dtype, device=pos.device)
        basis = torch.exp(-0.5 * (_BASIS / CUTOFF) ** 2 * (distance.view(-1, 1) - centres) ** 2)
        x = self.embed(element)
        for interaction in self.interactions:
            x = interaction(x, edge_index, distance, basis)
        return self.energy(x)


class PaiNNInteraction(nn.Module):
    """Messages between scalars `s` and vectors `v` of `[atoms, 3, width]`, in plain indexing.

    a, b, c = φ(s_j) · filter(d_ij)
    s'_i = s_i + Σ_j a
    v'_i = v_i + Σ_j (b v_j + c direction_ij)
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.phi = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 3 * width))
        self.filter = nn.Linear(_BASIS, 3 * width)

    def forward(
        self, s: Tensor, v: Tensor, edge_index: Tensor, offset: Tensor, basis: Tensor
    ) -> tuple[Tensor, Tensor]:
        j, i = edge_index
        distance = offset.norm(dim=1, keepdim=True)
        weight = self.filter(basis) * _envelope(distance)
        a, b, c = torch.split(self.phi(s)[j] * weight, s.size(1), dim=-1)
        vectors = b.unsqueeze(1) * v[j] + c.unsqueeze(1) * (offset / distance).unsqueeze(2)
        return s.index_add(0, i, a), v + torch.zeros_like(v).index_add_(0, i, vectors)


class PaiNN(nn.Module):
    """PaiNN's interactions, without the updates between them, which read no edge."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.energy = nn.Embedding(ELEMENTS, width), nn.Linear(2 * width, 1)
        self.interactions = nn.ModuleList(PaiNNInteraction(width) for _ in range(_INTERACTIONS))

    def forward(self, element: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        offset = pos[edge_index[0]] - pos[edge_index[1]]
        distance = offset.norm(dim=1, keepdim=True)
        waves = torch.arange(1, _BASIS + 1, dtype=pos.dtype, device=pos.device) * math.pi / CUTOFF
        basis = torch.sin(distance * waves) / distance
        s = self.embed(element)
        v = s.new_zeros(len(s), 3, s.size(1))
        for interaction in self.interactions:
            s, v = interaction(s, v, edge_index, offset, basis)
        return self.energy(torch.cat([s, v.square().sum(1)], dim=1))
