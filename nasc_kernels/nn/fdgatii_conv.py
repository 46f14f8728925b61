"""FDGATII: dynamic attention with an initial residual and identity mapping."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.utils import add_self_loops, remove_self_loops, softmax

from nasc_kernels.graph.pattern import (
    Edges,
    as_edge_index,
    read_edges,
    smaller,
)
from nasc_kernels.nn.blocks import padded_to, target_features
from nasc_kernels.nn.linear import (
    identity_mapped,
    project,
)
from nasc_kernels.nn.routing import (
    NodeFeatures,
    falls_back,
    is_flipped,
    sides,
    takes_mean,
)
from nasc_kernels.ops.attention import attend
from nasc_kernels.runtime import checks

_SLOPE = 0.2


class FDGATIIConv(MessagePassing):
    """The layer of Kulatilleke, Portmann, Ko and Chandra's FDGATII.

    ::

        h   = ELU(Σ_j softmax_j(att · LeakyReLU(lin_src(x_j) + lin_dst(x_i))) lin_src(x_j))
        β   = log(theta / layer + 1),   M(W) = (1 − β) I + β W
        out = ((1 − α) h + α x_0) M(weight1)                    "eq3"
        out = (1 − α) h M(weight1) + α x_0 M(weight2)           "eq10"
        out = h                                                 "none"

    The sum runs over a node's incoming edges and one self-loop.

    Args:
        channels: The width of `x`, `x_0` and the result.
        alpha: α, the share of the initial residual.
        theta: The paper's λ. The name is that of PyG's `GCN2Conv`.
        layer: The layer's position, counted from 1.
        variant: The paper's Eq. 3, its Eq. 10, or its ablation without either technique.
        attention: "static" leaves `lin_dst` out, so that all targets rank sources alike.
        dropout: The rate of dropout on the attention weights.

    Shapes:
        `x` is `[nodes, channels]` or a (source, target) pair. With one tensor and a `Graph` or
        `adj_t` of fewer targets than sources, the targets are the first rows. `x_0` starts with a
        row for each target. The result is `[targets, channels]`.
    """

    def __init__(
        self,
        channels: int,
        alpha: float = 0.1,
        theta: float = 0.5,
        layer: int = 1,
        *,
        variant: str = "eq3",
        attention: str = "dynamic",
        dropout: float = 0.6,
    ) -> None:
        checks.check_width("channels", channels)
        checks.check_width("layer", layer)
        checks.check_fraction("alpha", alpha)
        checks.check_fraction("dropout", dropout)
        checks.check_number("theta", theta)
        if not 0 <= theta < math.inf:
            raise ValueError(f"theta must be finite and at least 0, got {theta}")
        checks.check_choice("variant", variant, ("eq3", "eq10", "none"))
        checks.check_choice("attention", attention, ("dynamic", "static"))
        super().__init__(aggr="sum", node_dim=0)
        self.channels, self.alpha, self.beta = channels, alpha, math.log(theta / layer + 1)
        self.variant, self.attention, self.dropout = variant, attention, dropout
        self.lin_src = Linear(channels, channels, bias=False)
        self.lin_dst = Linear(channels, channels, bias=False) if attention == "dynamic" else None
        self.att = Parameter(torch.empty(1, channels))
        self.weight1 = Parameter(torch.empty(channels, channels)) if variant != "none" else None
        self.weight2 = Parameter(torch.empty(channels, channels)) if variant == "eq10" else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for lin in (self.lin_src, self.lin_dst):
            if lin is not None:
                torch.nn.init.xavier_normal_(lin.weight, gain=1.414)
        torch.nn.init.xavier_normal_(self.att, gain=1.414)
        for weight in (self.weight1, self.weight2):
            if weight is not None:
                torch.nn.init.uniform_(weight, -(self.channels**-0.5), self.channels**-0.5)

    def forward(self, x: NodeFeatures, x_0: Tensor | Sequence[Tensor], edge_index: Edges) -> Tensor:
        sources, targets = sides(x) if isinstance(x, Sequence) else (x, None)
        x_0 = x_0[1] if isinstance(x_0, Sequence) else x_0  # `to_hetero` passes pairs.
        checks.check_features("x", sources)
        checks.check_beside("x", sources, sources, (None, self.channels))
        reason = self._own_reason()
        unfused = falls_back(self, FDGATIIConv, x, edge_index, reason, may_defer=False) is not None
        checks.check_optional("x[1]", targets, sources, (None, self.channels))
        targets = target_features(sources, targets, edge_index, is_flipped(self))

        x_src = project(self.lin_src, sources)
        if self.lin_dst is None:
            x_dst = x_src.new_zeros(targets.shape)
        else:
            x_dst = project(self.lin_dst, targets)
        if unfused:
            h = self._unfused(x_src, x_dst, as_edge_index(edge_index)[0])
        else:
            dropout = self.dropout if self.training else 0.0
            pattern, _ = read_edges(edge_index, x_src, x_dst, None, is_flipped(self), "replace")
            operands = (x_src.unsqueeze(1), None, x_dst.unsqueeze(1), self.att)
            h = attend(*operands, pattern, _SLOPE, dropout)[0].squeeze(1)
        return self._mix(functional.elu(h), x_0)

    def edge_update(self, x_i: Tensor, x_j: Tensor, index: Tensor, dim_size: int) -> Tensor:
        score = (functional.leaky_relu(x_i + x_j, _SLOPE) * self.att).sum(1, keepdim=True)
        weights = softmax(score, index, num_nodes=dim_size)
        return functional.dropout(weights, self.dropout, self.training)

    def message(self, x_j: Tensor, weights: Tensor) -> Tensor:
        return weights * x_j

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.channels}, alpha={self.alpha}, beta={self.beta:.4g}, "
            f"variant={self.variant!r}, attention={self.attention!r})"
        )

    def _own_reason(self) -> str | None:
        return "aggr is mean" if takes_mean(self) else None

    def _unfused(self, x_src: Tensor, x_dst: Tensor, edge_index: Tensor) -> Tensor:
        """The same attention through PyG's message passing, for its hooks and explainers."""
        edge_index, _ = remove_self_loops(edge_index)
        edge_index, _ = add_self_loops(edge_index, num_nodes=smaller(x_src.size(0), x_dst.size(0)))
        # With sides of unequal size, PyG's reversed flow would size the result by the sources.
        pair = padded_to(x_src, x_dst), padded_to(x_dst, x_src)
        # edge_updater_type: (x: tuple[Tensor, Tensor])
        weights = self.edge_updater(edge_index, x=pair)
        # propagate_type: (x: tuple[Tensor, Tensor], weights: Tensor)
        return self.propagate(edge_index, x=pair, weights=weights)[: x_dst.size(0)]

    def _mix(self, h: Tensor, x_0: Tensor) -> Tensor:
        if self.weight1 is None:
            return h
        checks.check_beside("x_0", x_0, h, (None, self.channels))
        if x_0.size(0) < h.size(0):
            raise ValueError(f"x_0 has {x_0.size(0)} rows, fewer than the {h.size(0)} targets")
        if torch.jit.is_tracing() or x_0.size(0) > h.size(0):
            x_0 = x_0[: h.size(0)]
        if self.weight2 is None:
            mixed = torch.lerp(h, x_0.to(h.dtype), self.alpha)
            return identity_mapped(mixed, self.weight1, self.beta)
        out = identity_mapped(h, self.weight1, self.beta, 1 - self.alpha)
        return out + identity_mapped(x_0, self.weight2, self.beta, self.alpha)
