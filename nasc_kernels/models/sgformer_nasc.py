"""SGFormer (Wu et al.) with a NASC stack as its local branch: Eq. 8 of the NASC paper."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.attention import SGFormerAttention
from torch_geometric.nn.inits import reset

from nasc_kernels.models.features import Features, InputLayer
from nasc_kernels.models.nasc import NASC
from nasc_kernels.models.stack import Edges
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.runtime.checks import check_fractions, check_positive


class SGFormerNASC(torch.nn.Module):
    """`linear((1 - θ) global(x) + θ local(x, edges))`, with linear attention over all nodes.

    Args:
        in_channels: The number of input features.
        hidden_channels: The width of both branches.
        num_layers: The number of `NASCConv` layers in the local branch.
        out_channels: The number of logits; None leaves the last linear layer out.
        graph_weight: θ, the local branch's share.
        global_layers: The number of attention layers.
        heads: Their heads, which are averaged. It must divide `hidden_channels`.
        global_dropout: Dropout after each step of the global branch.
        input_dropout: Dropout on the features, in both branches.
        **local: Further keywords of `NASC`.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        graph_weight: float = 0.8,
        global_layers: int = 1,
        heads: int = 1,
        global_dropout: float = 0.0,
        input_dropout: float = 0.0,
        **local: Any,
    ) -> None:
        super().__init__()
        width = hidden_channels
        projection = width if local.get("dense") else None  # A dense stack ends wider.
        self.local = NASC(
            in_channels, width, num_layers, projection, input_dropout=input_dropout, **local
        )
        check_fractions(graph_weight=graph_weight, global_dropout=global_dropout)
        check_positive(global_layers=global_layers, heads=heads)
        if width % heads:
            raise ValueError(f"heads must divide hidden_channels, got {heads} and {width}")
        self.graph_weight = graph_weight
        self.global_dropout = global_dropout
        self.lin_in = InputLayer(in_channels, width, input_dropout)
        self.attentions = torch.nn.ModuleList(
            SGFormerAttention(width, heads, width) for _ in range(global_layers)
        )
        self.norms = torch.nn.ModuleList(
            torch.nn.LayerNorm(width) for _ in range(global_layers + 1)
        )
        self.lin_out: torch.nn.Module = torch.nn.Identity()
        if out_channels is not None:
            check_positive(out_channels=out_channels)
            self.lin_out = torch.nn.Linear(width, out_channels)

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def forward(
        self,
        x: Features,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
    ) -> Tensor:
        """Compute `[nodes, out_channels]` logits.

        Args:
            x: `[nodes, in_channels]`: dense, torch-sparse or `SparseFeatures`.
            edge_index: The graph.
            edge_weight: `[edges]`.
            batch: Each node's graph, ascending, to keep attention within the graphs of a batch.
        """
        if isinstance(edge_index, (tuple, list)):
            raise TypeError("edge_index must be one graph: global attention cannot run on blocks")
        dropout = self.global_dropout if self.training else 0.0
        z = epilogue(self.norms[0](self.lin_in(x)), relu=True, dropout=dropout)
        for attention, norm in zip(self.attentions, self.norms[1:], strict=True):
            z = epilogue(norm((z + _attend(attention, z, batch)) / 2), relu=True, dropout=dropout)
        local = self.local(x, edge_index, edge_weight)
        return self.lin_out(torch.add((1 - self.graph_weight) * z, local, alpha=self.graph_weight))


def _attend(attention: SGFormerAttention, z: Tensor, batch: Tensor | None) -> Tensor:
    if batch is None:
        return attention(z[None])[0]
    if batch.shape != z.shape[:1] or (batch.diff() < 0).any():
        raise ValueError(
            f"batch must be ascending and of shape [{z.size(0)}], as PyG's loaders give"
        )
    # A graph at a time: PyG's masked form counts the padding, so that graphs would affect others.
    sizes = batch.unique_consecutive(return_counts=True)[1].tolist()
    return torch.cat([attention(part[None])[0] for part in z.split(sizes)])
