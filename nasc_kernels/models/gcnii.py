"""GCNII (Chen, Wei, Huang, Ding and Li), the FDGATII paper's baseline."""

from __future__ import annotations

from typing import Any

from nasc_kernels.models.stack import InitialResidualStack
from nasc_kernels.nn import GCN2Conv
from nasc_kernels.nn.skip_layer import Activation
from nasc_kernels.runtime.checks import check_fractions


class GCNII(InitialResidualStack):
    """A deep GCN with an initial residual and identity mapping, on whole graphs.

    Args:
        in_channels: The number of input features, or -1 to take it from the first call.
        hidden_channels: The width of every layer.
        num_layers: The number of `GCN2Conv` layers.
        out_channels: The number of logits; None leaves the last linear layer out.
        alpha: The share of the initial residual.
        theta: The papers' λ: layer l gives its weight the share log(λ / l + 1).
        shared_weights: False gives GCNII*, with a second weight for the initial residual.
        dropout: On the features and before every layer, the last linear one included.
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
        shared_weights: bool = True,
        dropout: float = 0.5,
        act: Activation = "relu",
        act_kwargs: dict[str, Any] | None = None,
    ) -> None:
        def make_conv(index: int) -> GCN2Conv:
            return GCN2Conv(hidden_channels, alpha, theta, index + 1, shared_weights)

        check_fractions(alpha=alpha, dropout=dropout)
        if not theta >= 0:
            raise ValueError(f"theta must be at least 0, got {theta!r}")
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
