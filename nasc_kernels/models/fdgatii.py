"""FDGATII (Kulatilleke, Portmann, Ko and Chandra)."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Module

from nasc_kernels.models.stack import Context, InitialResidualStack
from nasc_kernels.nn.fdgatii_conv import FDGATIIConv
from nasc_kernels.nn.skip_layer import Activation
from nasc_kernels.runtime.checks import check_fractions


class FDGATII(InitialResidualStack):
    """Dynamic attention with GCNII's initial residual and identity mapping.

    Args:
        in_channels: The number of input features, or -1 to take it from the first call.
        hidden_channels: The width of every layer.
        num_layers: The number of `FDGATIIConv` layers.
        out_channels: The number of logits; None leaves the last linear layer out.
        alpha, theta, variant, attention, edge_dim, add_self_loops, flow: As in `FDGATIIConv`.
        dropout: On the features and before every layer, the last linear one included.
        attention_dropout: On the attention weights.
        act, act_kwargs: The activation, as in `NASCConv`.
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
        act: Activation = "relu",
        act_kwargs: dict[str, Any] | None = None,
        edge_dim: int | None = None,
        add_self_loops: bool = True,
        flow: str = "source_to_target",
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
                edge_dim=edge_dim,
                add_self_loops=add_self_loops,
                flow=flow,
            )

        check_fractions(dropout=dropout, attention_dropout=attention_dropout)
        super().__init__(
            in_channels,
            hidden_channels,
            num_layers,
            out_channels,
            dropout,
            make_conv,
            act,
            act_kwargs,
        )
        self.edge_dim = edge_dim

    def _convolve(self, conv: Module, x: Tensor, x_0: Tensor | None, context: Context) -> Tensor:
        return conv(x, x_0, context.edges, edge_attr=context.attr, edge_weight=context.weight)
