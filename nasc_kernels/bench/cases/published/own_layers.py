"""Attention and typed messages as users write them, where PyG's layers do not fit."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax


class DotAttention(MessagePassing):
    """`Σ_j softmax_j(q_i · (k_j + e_ij) / √c) (v_j + e_ij)`, on tensors of `[rows, heads, c]`."""

    def __init__(self) -> None:
        super().__init__(aggr="sum", node_dim=0)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, edge_index: Tensor, e: Tensor) -> Tensor:
        return self.propagate(edge_index, q=q, k=k, v=v, e=e)

    def message(
        self, q_i: Tensor, k_j: Tensor, v_j: Tensor, e: Tensor, index: Tensor, size_i: int
    ) -> Tensor:
        score = (q_i * (k_j + e)).sum(dim=-1) / q_i.size(-1) ** 0.5
        return (v_j + e) * softmax(score, index, num_nodes=size_i).unsqueeze(-1)


class AttentionBlock(nn.Module):
    """Projects the edges' features before it calls its layer, as weather models do.

    It is given its queries, keys and values, so that their products on the nodes are not timed.
    """

    def __init__(self, heads: int, channels: int, edge_width: int) -> None:
        super().__init__()
        self.heads, self.channels = heads, channels
        self.lin_edge, self.attend = nn.Linear(edge_width, heads * channels), DotAttention()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, edge_index: Tensor, attr: Tensor) -> Tensor:
        q, k, v, e = (t.view(-1, self.heads, self.channels) for t in (q, k, v, self.lin_edge(attr)))
        return self.attend(q, k, v, edge_index, e).flatten(1)


class OwnGATv2(MessagePassing):
    """`Σ_j softmax_j(a · LeakyReLU(S x_j + T x_i)) S x_j`, for each head."""

    def __init__(self, heads: int, channels: int) -> None:
        super().__init__(aggr="sum", node_dim=0)
        width = heads * channels
        self.source, self.target = nn.Linear(width, width), nn.Linear(width, width)
        self.att = nn.Parameter(torch.randn(1, heads, channels) / channels**0.5)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        shape = -1, *self.att.shape[1:]
        s, t = self.source(x).view(shape), self.target(x).view(shape)
        return self.propagate(edge_index, s=s, t=t).flatten(1)

    def message(self, s_j: Tensor, t_i: Tensor, index: Tensor, size_i: int) -> Tensor:
        score = (functional.leaky_relu(t_i + s_j, 0.2) * self.att).sum(dim=-1)
        return s_j * softmax(score, index, num_nodes=size_i).unsqueeze(-1)


class TypedRows(MessagePassing):
    """`W Σ_j x_j · r[type_ij]`, the DistMult message of knowledge-graph models."""

    def __init__(self, width: int, relations: int) -> None:
        super().__init__(aggr="sum")
        self.rows, self.lin = nn.Parameter(torch.randn(relations, width)), nn.Linear(width, width)

    def forward(self, x: Tensor, edge_index: Tensor, edge_type: Tensor) -> Tensor:
        return self.lin(self.propagate(edge_index, x=x, edge_type=edge_type))

    def message(self, x_j: Tensor, edge_type: Tensor) -> Tensor:
        return x_j * self.rows[edge_type]
