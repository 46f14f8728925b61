"""One step of a mesh network, in four of the styles that people write it in.

    m_ij = LayerNorm(MLP(x_i, x_j, e_ij))
    e'_ij = e_ij + m_ij
    x'_i = x_i + LayerNorm(MLP(x_i, Σ_j m_ij))

Each takes `x` of `[..., nodes, width]`, `edge_index` and `e` of `[..., edges, width]`, and returns
`x'` and `e'`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

Activation = Callable[[], nn.Module]


def mlp(inputs: int, width: int, act: Activation) -> nn.Sequential:
    hidden = [nn.Linear(inputs, width), act(), nn.Linear(width, width), act()]
    return nn.Sequential(*hidden, nn.Linear(width, width), nn.LayerNorm(width))


class _Networks(MessagePassing):
    def __init__(self, width: int, act: Activation) -> None:
        super().__init__(aggr="sum")
        self.edge_mlp, self.node_mlp = mlp(3 * width, width, act), mlp(2 * width, width, act)


class ReturnsMessages(_Networks):
    """`aggregate` returns the messages beside their sums. `x` may be two sets of nodes."""

    def forward(
        self, x: Tensor | tuple[Tensor, Tensor], edge_index: Tensor, e: Tensor
    ) -> tuple[Tensor, Tensor]:
        total, messages = self.propagate(edge_index, x=x, e=e)
        x_dst = x[1] if isinstance(x, tuple) else x
        return x_dst + self.node_mlp(torch.cat([x_dst, total], dim=-1)), e + messages

    def message(self, x_i: Tensor, x_j: Tensor, e: Tensor) -> Tensor:
        return self.edge_mlp(torch.cat([x_i, x_j, e], dim=-1))

    def aggregate(self, inputs: Tensor, index: Tensor, dim_size: int) -> tuple[Tensor, Tensor]:
        return scatter(inputs, index, self.node_dim, dim_size, reduce="sum"), inputs


class UpdatesEdges(_Networks):
    """`edge_updater` makes the messages, and `propagate` only sums them."""

    def forward(self, x: Tensor, edge_index: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        messages = self.edge_updater(edge_index, x=x, e=e)
        total = self.propagate(edge_index, messages=messages, size=(x.size(-2), x.size(-2)))
        return x + self.node_mlp(torch.cat([x, total], dim=-1)), e + messages

    def edge_update(self, x_i: Tensor, x_j: Tensor, e: Tensor) -> Tensor:
        return self.edge_mlp(torch.cat([x_i, x_j, e], dim=-1))

    def message(self, messages: Tensor) -> Tensor:
        return messages


class StoresState(_Networks):
    """`message` leaves the edges' next state on the module, where `forward` picks it up."""

    state: Tensor

    def forward(self, x: Tensor, edge_index: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        x = self.propagate(edge_index, x=x, e=e)
        e = self.state
        del self.state
        return x, e

    def message(self, x_i: Tensor, x_j: Tensor, e: Tensor) -> Tensor:
        messages = self.edge_mlp(torch.cat([x_i, x_j, e], dim=-1))
        self.state = e + messages
        return messages

    def update(self, total: Tensor, x: Tensor) -> Tensor:
        return x + self.node_mlp(torch.cat([x, total], dim=-1))


class Indexes(nn.Module):
    """No `MessagePassing`: `x[row]` and PyG's `scatter`, on matrices only."""

    def __init__(self, width: int, act: Activation) -> None:
        super().__init__()
        self.edge_mlp, self.node_mlp = mlp(3 * width, width, act), mlp(2 * width, width, act)

    def forward(self, x: Tensor, edge_index: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        row, col = edge_index
        messages = self.edge_mlp(torch.cat([x[col], x[row], e], dim=1))
        total = scatter(messages, col, dim=0, dim_size=len(x))
        return x + self.node_mlp(torch.cat([x, total], dim=1)), e + messages


class Selects(Indexes):
    """No PyG at all: `index_select` and `index_add`."""

    def forward(self, x: Tensor, edge_index: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        ends = x.index_select(-2, edge_index[1]), x.index_select(-2, edge_index[0])
        messages = self.edge_mlp(torch.cat([*ends, e], dim=-1))
        total = messages.new_zeros(x.shape).index_add(-2, edge_index[1], messages)
        return x + self.node_mlp(torch.cat([x, total], dim=-1)), e + messages
