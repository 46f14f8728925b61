"""What NASC, FDGATII and GCNII have in common: an input layer, graph layers and a head."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.inits import reset

from nasc_kernels.graph import Graph
from nasc_kernels.models.features import Features, InputLayer
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.runtime.checks import check_positive

Edges = Tensor | Graph


class Stack(torch.nn.Module):
    """A model in stages, so that inference can run one layer at a time over all nodes."""

    _keeps_initial = False  # Whether the layers read the input layer's output, x_0.

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None,
        input_dropout: float,
        make_conv: Callable[[int], torch.nn.Module],
        growth: int = 0,
    ) -> None:
        """`make_conv` takes a layer's index; each layer widens its input by `growth` columns."""
        super().__init__()
        check_positive(
            in_channels=in_channels, hidden_channels=hidden_channels, num_layers=num_layers
        )
        if out_channels is not None:
            check_positive(out_channels=out_channels)
        width = hidden_channels + num_layers * growth
        self.lin_in = InputLayer(in_channels, hidden_channels, input_dropout)
        self.convs = torch.nn.ModuleList(map(make_conv, range(num_layers)))
        self.lin_out = (
            torch.nn.Identity() if out_channels is None else torch.nn.Linear(width, out_channels)
        )

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def forward(
        self,
        x: Features,
        edge_index: Edges | Sequence[Graph],
        edge_weight: Tensor | Sequence[Tensor | None] | None = None,
    ) -> Tensor:
        """Compute logits.

        Args:
            x: `[nodes, in_channels]`: dense, torch-sparse or `SparseFeatures`.
            edge_index: One graph for all layers, or a list of blocks, one a layer. A block is a
                `Graph` whose targets are the first of its sources, and are the next one's sources.
            edge_weight: `[edges]`, or for blocks a list of such.

        Returns:
            `[nodes, out_channels]`; for blocks, a row for each target of the last one.
        """
        graphs = self._by_layer("edge_index", edge_index)
        weights = self._by_layer("edge_weight", edge_weight)
        hidden = self._embed(x)
        x_0 = hidden if self._keeps_initial else None
        for index in range(len(self.convs)):
            hidden = self._layer(index, hidden, x_0, graphs[index], weights[index])
        return self.lin_out(hidden)

    def _by_layer(self, name: str, value: Any) -> Sequence[Any]:
        if not isinstance(value, (tuple, list)):
            return [value] * len(self.convs)
        if len(value) != len(self.convs):
            raise ValueError(
                f"{name} lists {len(value)} blocks, but the model has {len(self.convs)} layers"
            )
        return value

    def _embed(self, x: Features) -> Tensor:
        return epilogue(self.lin_in(x), relu=True)

    def _layer(
        self, index: int, x: Tensor, x_0: Tensor | None, edges: Edges, weight: Tensor | None
    ) -> Tensor:
        raise NotImplementedError


class InitialResidualStack(Stack):
    """Dropout, linear, ReLU (giving x_0); per layer dropout, the layer, ReLU; dropout, linear."""

    _keeps_initial = True

    def _layer(
        self, index: int, x: Tensor, x_0: Tensor | None, edges: Edges, weight: Tensor | None
    ) -> Tensor:
        # Each dropout but the first runs in the kernel of the ReLU before it.
        dropout = self.lin_in.dropout if self.training else 0.0
        if index == 0 and dropout > 0:
            x = epilogue(x, dropout=dropout)
        weights = () if weight is None else (weight,)
        return epilogue(self.convs[index](x, x_0, edges, *weights), relu=True, dropout=dropout)
