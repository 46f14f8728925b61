"""NASC (Sancak, Balın and Çatalyürek)."""

from __future__ import annotations

from torch import Tensor

from nasc_kernels.models.stack import Edges, Stack
from nasc_kernels.nn import NASCConv
from nasc_kernels.runtime.checks import check_fractions


class NASC(Stack):
    """A linear layer with ReLU, a stack of `NASCConv` layers, and a linear layer.

    Args:
        in_channels: The number of input features.
        hidden_channels: The width of every layer; with `dense`, what each layer adds to it.
        num_layers: The number of `NASCConv` layers.
        out_channels: The number of logits; None leaves the last linear layer out.
        alpha, backbone, skip, dense, norm, dropout, normalize: As in `NASCConv`.
        input_dropout: Dropout on the features.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        alpha: str | float | None = "node",
        backbone: str = "gcn",
        skip: str = "nasc",
        dense: bool = False,
        norm: str | None = None,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        normalize: bool = True,
    ) -> None:
        growth = hidden_channels if dense and skip != "none" else 0

        def make_conv(index: int) -> NASCConv:
            return NASCConv(
                hidden_channels + index * growth,
                hidden_channels,
                alpha=alpha,
                backbone=backbone,
                skip=skip,
                dense=dense,
                norm=norm,
                dropout=dropout,
                normalize=normalize,
            )

        check_fractions(input_dropout=input_dropout)
        super().__init__(
            in_channels, hidden_channels, num_layers, out_channels, input_dropout, make_conv, growth
        )

    def _layer(
        self, index: int, x: Tensor, x_0: Tensor | None, edges: Edges, weight: Tensor | None
    ) -> Tensor:
        return self.convs[index](x, edges, weight)
