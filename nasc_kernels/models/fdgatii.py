"""FDGATII (Kulatilleke, Portmann, Ko and Chandra)."""

from __future__ import annotations

from torch import Tensor

from nasc_kernels.models.stack import Edges, InitialResidualStack
from nasc_kernels.nn.fdgatii_conv import FDGATIIConv
from nasc_kernels.runtime.checks import check_fractions


class FDGATII(InitialResidualStack):
    """Dynamic attention with GCNII's initial residual and identity mapping.

    Args:
        in_channels: The number of input features.
        hidden_channels: The width of every layer.
        num_layers: The number of `FDGATIIConv` layers.
        out_channels: The number of logits; None leaves the last linear layer out.
        alpha, theta, variant, attention: As in `FDGATIIConv`.
        dropout: On the features and before every layer, the last linear one included.
        attention_dropout: On the attention weights.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        alpha: float = 0.1,
        theta: float = 0.5,
        variant: str = "eq3",
        attention: str = "dynamic",
        dropout: float = 0.5,
        attention_dropout: float = 0.6,
    ) -> None:
        def make_conv(index: int) -> FDGATIIConv:
            return FDGATIIConv(
                hidden_channels,
                alpha,
                theta,
                index + 1,
                variant=variant,
                attention=attention,
                dropout=attention_dropout,
            )

        check_fractions(dropout=dropout, attention_dropout=attention_dropout)
        super().__init__(in_channels, hidden_channels, num_layers, out_channels, dropout, make_conv)

    def _layer(
        self, index: int, x: Tensor, x_0: Tensor | None, edges: Edges, weight: Tensor | None
    ) -> Tensor:
        if weight is not None:
            raise ValueError("FDGATII takes no edge_weight: its attention weighs the edges")
        return super()._layer(index, x, x_0, edges, None)
