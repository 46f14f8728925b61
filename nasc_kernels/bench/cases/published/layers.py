"""The equivariant layer and the gated layer, which PyG does not ship."""

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter


class Equivariant(nn.Module):
    """The E(n)-equivariant layer, in plain indexing.

    m_ij = φ_e(h_i, h_j, |p_i - p_j|²)
    p'_i = p_i + mean_j (p_i - p_j) φ_p(m_ij)
    h'_i = h_i + φ_h(h_i, Σ_j m_ij)
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.phi_e = nn.Sequential(
            nn.Linear(2 * width + 1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.phi_p = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1, False))
        self.phi_h = nn.Sequential(nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, h: Tensor, pos: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        j, i = edge_index
        offset = pos[i] - pos[j]
        m = self.phi_e(torch.cat([h[i], h[j], (offset**2).sum(1, keepdim=True)], dim=1))
        shift = scatter(offset * self.phi_p(m), i, dim=0, dim_size=len(h), reduce="mean")
        total = m.new_zeros(h.shape)
        total.scatter_add_(0, i.unsqueeze(1).expand(-1, m.size(1)), m)
        return h + self.phi_h(torch.cat([h, total], dim=1)), pos + shift


class GatedGCN(MessagePassing):
    """Gated sums, whose gate's argument is also the edge's output.

    g_ij = D x_i + E x_j + C e_ij
    e'_ij = e_ij + relu(BatchNorm(g_ij))
    x'_i = x_i + relu(BatchNorm(A x_i + Σ_j σ(g_ij) B x_j / (Σ_j σ(g_ij) + ε)))
    """

    gate: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.A, self.B, self.C, self.D, self.E = (nn.Linear(width, width) for _ in range(5))
        self.node_norm, self.edge_norm = nn.BatchNorm1d(width), nn.BatchNorm1d(width)

    def forward(self, x: Tensor, edge_index: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.propagate(edge_index, b=self.B(x), d=self.D(x), s=self.E(x), c=self.C(e))
        gate = self.gate
        del self.gate
        return x + self.node_norm(self.A(x) + mean).relu(), e + self.edge_norm(gate).relu()

    def message(self, d_i: Tensor, s_j: Tensor, c: Tensor) -> Tensor:
        self.gate = d_i + s_j + c
        return torch.sigmoid(self.gate)

    def aggregate(self, share: Tensor, index: Tensor, b_j: Tensor, dim_size: int) -> Tensor:
        total = scatter(share * b_j, index, 0, dim_size)
        return total / (scatter(share, index, 0, dim_size) + 1e-6)
