"""FDGATII: dynamic attention with an initial residual and identity mapping."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter, functional
from torch.nn.parameter import UninitializedParameter, is_lazy
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.typing import OptTensor
from torch_geometric.utils import add_self_loops, remove_self_loops, scatter, softmax

from nasc_kernels.graph.pattern import Edges, as_edge_index, smaller
from nasc_kernels.nn.attention import EdgeAttention
from nasc_kernels.nn.blocks import (
    LAZY,
    Widths,
    check_widths,
    materialise,
    padded_to,
    pair_of,
    target_features,
    widths_of,
)
from nasc_kernels.nn.linear import project
from nasc_kernels.nn.twin import is_flipped, sides, takes_mean
from nasc_kernels.ops.products import identity_mapped
from nasc_kernels.routing.reasons import Why, record
from nasc_kernels.routing.twins import NodeFeatures, decide
from nasc_kernels.runtime import checks, compat

Weights = tuple[Edges, Tensor]  # The edges with their loops, and each one's attention weight.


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
        channels: The width of `x`, `x_0` and the result; -1 to take it from the first call; or a
            (source, target) pair, of which `x_0` and the result have the second.
        alpha: α, the share of the initial residual.
        theta: The paper's λ. The name is that of PyG's `GCN2Conv`.
        layer: The layer's position, counted from 1.
        variant: The paper's Eq. 3, its Eq. 10, or its ablation without either technique.
        attention: "static" leaves `lin_dst` out, so that all targets rank sources alike.
        dropout: The rate of dropout on the attention weights.
        edge_dim: The number of edge features. As in GATv2, `lin_edge` of them joins the sum inside
            the LeakyReLU, and a loop gets the mean of its node's. `edge_weight` counts as one.
        add_self_loops: Turn it off between two node types.
        flow: "target_to_source" reverses the edges, as in PyG.

    Shapes:
        `x` is `[nodes, channels]` or a (source, target) pair. With one tensor and a `Graph` or
        `adj_t` of fewer targets than sources, the targets are the first rows. `x_0` starts with a
        row for each target. The result is `[targets, channels]`.
    """

    # The options of GATv2Conv that the paper fixes, under the names that `EdgeAttention` reads.
    negative_slope, concat, fill_value, bias = 0.2, True, "mean", None

    def __init__(
        self,
        channels: Widths,
        alpha: float = 0.1,
        theta: float = 0.5,
        layer: int = 1,
        *,
        variant: str = "eq3",
        attention: str = "dynamic",
        dropout: float = 0.6,
        edge_dim: int | None = None,
        add_self_loops: bool = True,
        flow: str = "source_to_target",
    ) -> None:
        check_widths("channels", channels)
        if edge_dim is not None:
            checks.check_width("edge_dim", edge_dim)
        checks.check_width("layer", layer)
        checks.check_fraction("alpha", alpha)
        checks.check_fraction("dropout", dropout)
        checks.check_number("theta", theta)
        if not 0 <= theta < math.inf:
            raise ValueError(f"theta must be finite and at least 0, got {theta}")
        checks.check_choice("variant", variant, ("eq3", "eq10", "none"))
        checks.check_choice("attention", attention, ("dynamic", "static"))
        super().__init__(aggr="sum", node_dim=0, flow=flow)
        self.channels, self.alpha, self.beta = channels, alpha, math.log(theta / layer + 1)
        self.variant, self.attention, self.dropout = variant, attention, dropout
        self.edge_dim, self.add_self_loops = edge_dim, add_self_loops
        sources, width = pair_of(channels)

        def weight(rows: int) -> Tensor:
            return (
                UninitializedParameter() if width == LAZY else Parameter(torch.empty(rows, width))
            )

        def linear(wanted: bool, inputs: int) -> Linear | None:
            return (
                Linear(LAZY if width == LAZY else inputs, abs(width), bias=False)
                if wanted
                else None
            )

        self.lin_src, self.lin_dst = linear(True, sources), linear(attention == "dynamic", width)
        self.lin_edge = linear(edge_dim is not None, edge_dim or 0)
        self.att = weight(1)
        self.weight1 = weight(width) if variant != "none" else None
        self.weight2 = weight(width) if variant == "eq10" else None
        self.reset_parameters()
        if LAZY in (sources, width):
            self.register_load_state_dict_pre_hook(_size_from_state)

    def __setstate__(self, state: dict[str, object]) -> None:
        is_old = "edge_dim" not in state  # A pickle of format version 1.
        if is_old:  # From the stored signatures PyG would generate the whole class's code.
            with torch.device("meta"):
                state = state | {"inspector": FDGATIIConv(1).inspector}
        super().__setstate__(state)
        if is_old:
            self.edge_dim, self.add_self_loops, self.lin_edge = None, True, None

    def reset_parameters(self) -> None:
        sources, width = pair_of(self.channels)
        if LAZY in (sources, width):
            return
        for lin in (self.lin_src, self.lin_dst, self.lin_edge):
            if lin is not None:
                torch.nn.init.xavier_normal_(lin.weight, gain=1.414)
        torch.nn.init.xavier_normal_(self.att, gain=1.414)
        for weight in (self.weight1, self.weight2):
            if weight is not None:
                torch.nn.init.uniform_(weight, -(width**-0.5), width**-0.5)

    def forward(
        self,
        x: NodeFeatures,
        x_0: Tensor | Sequence[Tensor],
        edge_index: Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Weights | None]:
        """Run the layer.

        Args:
            edge_attr: `[edges, edge_dim]`.
            return_attention_weights: As in PyG, return `(out, (edge_index, weights))`: the edges
                with their loops replaced, and the `[edges, 1]` weights after dropout.
            edge_weight: `[edges]`, which becomes the last edge feature.
        """
        sources, targets = sides(x) if isinstance(x, Sequence) else (x, None)
        x_0 = x_0[1] if isinstance(x_0, Sequence) else x_0  # `to_hetero` passes pairs.
        checks.check_features("x", sources)
        if LAZY in pair_of(self.channels):
            self._set_widths(*widths_of(self.channels, sources, targets))
        checks.check_beside("x", sources, sources, (None, pair_of(self.channels)[0]))
        edge_attr = self._edge_features(edge_attr, edge_weight, sources)
        readers = compat.take_attention_hooks(self)  # They would force PyG's path.
        try:
            returns = bool(return_attention_weights or readers)
            h, weights = self._attend(sources, targets, edge_index, edge_attr, returns)
        finally:
            if readers:
                compat.restore_message_hooks(self, readers)
        for read in readers.values():
            assert weights is not None
            read(self, ({"alpha": self._by_given_edge(edge_index, weights)},), None)
        out = self._mix(functional.elu(h), x_0)
        return (out, weights) if return_attention_weights else out

    def edge_update(
        self, x_i: Tensor, x_j: Tensor, index: Tensor, dim_size: int, edge_attr: OptTensor = None
    ) -> Tensor:
        total = x_i + x_j if edge_attr is None else x_i + x_j + edge_attr
        score = (functional.leaky_relu(total, self.negative_slope) * self.att).sum(1, keepdim=True)
        weights = softmax(score, index, num_nodes=dim_size)
        return functional.dropout(weights, self.dropout, self.training)

    def message(self, x_j: Tensor, weights: Tensor) -> Tensor:
        return weights * x_j

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.channels}, alpha={self.alpha}, beta={self.beta:.4g}, "
            f"variant={self.variant!r}, attention={self.attention!r})"
        )

    def _set_widths(self, sources: int, width: int) -> None:
        self.channels = width if sources == width else (sources, width)
        materialise(self.lin_src, sources, width)
        materialise(self.lin_dst, width, width)
        materialise(self.lin_edge, self.edge_dim or 0, width)
        for weight, rows in ((self.att, 1), (self.weight1, width), (self.weight2, width)):
            if isinstance(weight, UninitializedParameter):
                weight.materialize((rows, width))
        self.reset_parameters()

    def _edge_features(
        self, attr: Tensor | None, weight: Tensor | None, x: Tensor
    ) -> Tensor | None:
        parts: list[Tensor] = []
        for name, part in (("edge_attr", attr), ("edge_weight", weight)):
            if part is not None:
                part = part.unsqueeze(1) if isinstance(part, Tensor) and part.dim() == 1 else part
                checks.check_beside(
                    name, part, x, (len(parts[0]) if parts else None, None), checks.FLOATS
                )
                parts.append(part.to(x.dtype))
        if not parts:
            return None
        joined = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        if joined.size(1) != self.edge_dim:
            raise ValueError(
                f"a layer with edge_dim={self.edge_dim} takes no edge_weight and edge_attr that "
                f"give {joined.size(1)} features an edge"
            )
        return joined

    def _attend(
        self,
        sources: Tensor,
        targets: Tensor | None,
        edges: Edges,
        attr: Tensor | None,
        returns: bool,
    ) -> tuple[Tensor, Weights | None]:
        """The weighted sum, and its `Weights` if `returns`."""
        reason = Why.AGGR("mean") if takes_mean(self) else None
        reason = decide(self, FDGATIIConv, (sources, targets), edges, reason).reason
        width = pair_of(self.channels)[1]
        checks.check_optional("x[1]", targets, sources, (None, width))
        targets = target_features(sources, targets, edges, is_flipped(self))
        checks.check_beside("x", targets, sources, (None, width))
        x_src = project(self.lin_src, sources)
        x_dst = (
            x_src.new_zeros(targets.shape)
            if self.lin_dst is None
            else project(self.lin_dst, targets)
        )
        if reason is not None:
            record(self, reason)
            return self._unfused(x_src, x_dst, as_edge_index(edges)[0], attr)
        x_src, x_dst, projection = x_src.unsqueeze(1), x_dst.unsqueeze(1), None
        call = EdgeAttention(self, x_src, x_dst, edges)
        if attr is not None:
            attr, projection = call.projected_features(attr)
        result = call.run(None, x_dst, self.att, attr, projection, None, returns)
        return (result, None) if isinstance(result, Tensor) else result

    def _unfused(
        self, x_src: Tensor, x_dst: Tensor, edge_index: Tensor, attr: Tensor | None
    ) -> tuple[Tensor, Weights]:
        """The same attention through PyG's message passing, for its hooks and explainers."""
        # With sides of unequal size, PyG's reversed flow would size the result by the sources.
        pair = padded_to(x_src, x_dst), padded_to(x_dst, x_src)
        if self.add_self_loops:
            loops = smaller(x_src.size(0), x_dst.size(0))
            edge_index, attr = remove_self_loops(edge_index, attr)
            if attr is not None:
                targets = edge_index[0 if is_flipped(self) else 1]
                attr = torch.cat([attr, scatter(attr, targets, 0, pair[1].size(0), "mean")[:loops]])
            edge_index, _ = add_self_loops(edge_index, num_nodes=loops)
        if attr is not None and self.lin_edge is not None:
            attr = self.lin_edge(attr)
        # edge_updater_type: (x: tuple[Tensor, Tensor], edge_attr: OptTensor)
        weights = self.edge_updater(edge_index, x=pair, edge_attr=attr)
        # propagate_type: (x: tuple[Tensor, Tensor], weights: Tensor)
        out = self.propagate(edge_index, x=pair, weights=weights)
        return out[: x_dst.size(0)], (edge_index, weights)

    def _by_given_edge(self, edges: Edges, found: Weights) -> Tensor:
        """A weight for each edge as it was given. A given loop has that of its replacement."""
        if not self.add_self_loops:
            return found[1]
        sources, targets = as_edge_index(edges)[0]
        is_kept = sources != targets
        return found[1][torch.where(is_kept, is_kept.cumsum(0) - 1, is_kept.sum() + sources)]

    def _mix(self, h: Tensor, x_0: Tensor) -> Tensor:
        if self.weight1 is None:
            return h
        checks.check_beside("x_0", x_0, h, (None, h.size(1)))
        if x_0.size(0) < h.size(0):
            raise ValueError(f"x_0 has {x_0.size(0)} rows, fewer than the {h.size(0)} targets")
        if torch.jit.is_tracing() or x_0.size(0) > h.size(0):
            x_0 = x_0[: h.size(0)]
        if self.weight2 is None:
            mixed = torch.lerp(h, x_0.to(h.dtype), self.alpha)
            return identity_mapped(mixed, self.weight1, self.beta)
        out = identity_mapped(h, self.weight1, self.beta, 1 - self.alpha)
        return out + identity_mapped(x_0, self.weight2, self.beta, self.alpha)


def _size_from_state(conv: FDGATIIConv, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    weight = state.get(f"{prefix}lin_src.weight")
    if LAZY in pair_of(conv.channels) and weight is not None and not is_lazy(weight):
        conv._set_widths(weight.size(1), weight.size(0))
