"""What the attention layers share around the attention kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter

from nasc_kernels.graph.pattern import (
    Edges,
    Loops,
    Sizes,
    count_loops,
    edge_tensor,
    is_adjacency,
    own_size,
    read_edges,
)
from nasc_kernels.nn.linear import is_plain_linear
from nasc_kernels.nn.twin import is_flipped, reversed_bipartite, takes_mean
from nasc_kernels.ops.attention import MAX_PROJECTED_EDGE_DIM, WithWeights, attend, in_pyg_order
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.routing.sharing import is_heard, report
from nasc_kernels.routing.twins import NodeFeatures, size_reason
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.compat import part
from nasc_kernels.runtime.replay import as_in_forward

IS_PYG_2_7 = torch_geometric.__version__.startswith("2.7.")
_WHOLE_NUMBERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)

# The output, or with it the edges and their attention weights. TorchScript takes only the first.
if TYPE_CHECKING:
    Attended: TypeAlias = Tensor | WithWeights
else:
    Attended = Tensor


def attention_reason(
    conv: MessagePassing,
    x: NodeFeatures,
    edge_index: Edges,
    edge_attr: Tensor | None,
    returns: bool | None,
    size: Sizes = None,
) -> Reason | None:
    """The reasons to fall back that only attention layers have."""
    if is_adjacency(edge_index) and (edge_attr is not None or returns):
        return Why.ADJACENCY_WITH_EDGE_VALUES()
    if returns is False and IS_PYG_2_7:
        return Why.RETURNS_ANYWAY()
    if (
        size is not None
        and isinstance(edge_index, EdgeIndex)
        and tuple(size) != own_size(edge_index)
    ):
        return Why.OTHER_SIZE()
    if isinstance(edge_attr, Tensor) and not torch.jit.is_tracing():
        if edge_attr.dim() > 2 or edge_attr.layout != torch.strided:
            return Why.EDGE_ATTR_LAYOUT()
        is_one = edge_attr.shape[:1] == (1,)
        if is_one and isinstance(edge_index, Tensor) and edge_index.numel() != 2:
            return Why.BROADCAST("edge_attr")
    if size is not None or is_flipped(conv):
        return reversed_bipartite(conv, x, edge_index, size)
    return size_reason(x, edge_index, conv.heads * conv.out_channels)


def _is_mean(fill: object) -> bool:
    return isinstance(fill, str) and fill == "mean"


class EdgeAttention:
    """One call of an attention layer: its checked edges, their features and its last steps."""

    def __init__(
        self,
        conv: MessagePassing,
        x_src: Tensor,
        x_dst: Tensor | None,
        edge_index: Edges,
        size: Sizes = None,
    ) -> None:
        self.conv, self.x_src, self.given = conv, x_src, edge_index
        loops: Loops = "replace" if conv.add_self_loops else "keep"
        self.pattern, _ = read_edges(edge_index, x_src, x_dst, size, is_flipped(conv), loops)

    def features(self, edge_attr: Tensor) -> Tensor:
        """`edge_attr` as a matrix, followed by the rows of the added loops."""
        if isinstance(edge_attr, Tensor) and edge_attr.dim() == 1:
            edge_attr = edge_attr.unsqueeze(1)
        sources, targets = edge_tensor(self.pattern.edges)
        is_whole = isinstance(edge_attr, Tensor) and edge_attr.dtype in _WHOLE_NUMBERS
        if is_whole and sources.size(0) == 0:
            edge_attr, is_whole = edge_attr.to(self.x_src.dtype), False
        # PyG takes whole numbers where the loops' mean makes floats of them.
        is_promoted = is_whole and self.conv.add_self_loops and _is_mean(self.conv.fill_value)
        dtypes = _WHOLE_NUMBERS if is_promoted else None
        checks.check_beside("edge_attr", edge_attr, self.x_src, (sources.size(0), None), dtypes)
        if not self.conv.add_self_loops:
            return edge_attr
        fill, spare = self.conv.fill_value, self.pattern.num_targets
        shape, is_loop = (count_loops(self.pattern), edge_attr.size(1)), sources == targets
        # The loops that are being removed must not reach a gradient, even as zero times infinity.
        edge_attr = edge_attr.masked_fill(is_loop.unsqueeze(1), 1)
        if isinstance(fill, str):
            index = torch.where(is_loop, spare, targets).long()
            of_loops = scatter(edge_attr, index, 0, spare + 1, fill)[: shape[0]]
        elif isinstance(fill, Tensor):
            of_loops = fill.to(edge_attr).expand(shape)
        else:
            of_loops = edge_attr.new_full(shape, 1.0 if fill is None else fill)
        return torch.cat([edge_attr, of_loops])

    def projection(self, edge_attr: Tensor) -> Tensor | None:
        """`lin_edge` as a `[edge_dim, heads * channels]` matrix, unless it has to be called."""
        lin = self.conv.lin_edge
        if not as_in_forward("plain", lin, is_plain_linear(lin) and lin.bias is None):
            return None
        checks.check_beside("edge_attr", edge_attr, self.x_src, (None, lin.weight.size(1)))
        return lin.weight.T

    def private(self, features: Tensor) -> Tensor:
        """Features that any gradient may read. In PyG only `lin_edge`'s reads the user's."""
        is_users = not self.conv.add_self_loops
        return features.clone() if is_users and torch.is_grad_enabled() else features

    def projected_features(self, edge_attr: Tensor) -> tuple[Tensor, Tensor | None]:
        """For GATv2's score: few features with their projection, or else `lin_edge` of them."""
        edge_attr = self.features(edge_attr)
        is_narrow = 0 < edge_attr.size(1) <= MAX_PROJECTED_EDGE_DIM
        projection = self.projection(edge_attr) if is_narrow else None
        if projection is None:
            return self.conv.lin_edge(edge_attr), None
        return self.private(edge_attr), projection

    def run(
        self,
        key_src: Tensor | None,
        key_dst: Tensor,
        att: Tensor | None,
        edge_attr: Tensor | None,
        edge_proj: Tensor | None,
        res: Tensor | None,
        returns: bool | None,
    ) -> Attended:
        """Aggregate, then join the heads and add the residual and the bias, as PyG does."""
        conv, heads = self.conv, self.x_src.shape[1:]
        is_mean = takes_mean(conv)
        in_kernel = conv.concat and not is_mean and not is_heard(conv)
        out, weights = attend(
            self.x_src,
            key_src,
            key_dst,
            att,
            self.pattern,
            float(conv.negative_slope),
            float(conv.dropout) if conv.training else 0.0,
            edge_attr=edge_attr,
            edge_proj=edge_proj,
            bias=part(conv, "bias") if in_kernel else None,
            addend=res.unflatten(1, heads) if in_kernel and res is not None else None,
            with_weights=bool(returns),
        )
        if is_mean:
            out = (out / self._degree().clamp(min=1).view(-1, 1, 1)).to(out.dtype)
        out = out if in_kernel else report(conv, out, may_change=False)
        out = out.flatten(1) if conv.concat else out.mean(dim=1)
        if not in_kernel:
            out = out if res is None else out + res
            out = out if conv.bias is None else out + conv.bias
        return out if weights is None else (out, in_pyg_order(self.given, self.pattern, weights))

    def _degree(self) -> Tensor:
        ends = edge_tensor(self.pattern.edges)
        counts = torch.ones_like(ends[0], dtype=torch.float32)
        degree = counts.new_zeros(self.pattern.num_targets)
        if self.conv.add_self_loops:
            counts = counts * (ends[0] != ends[1])
            degree[: count_loops(self.pattern)] = 1
        return degree.index_add(0, ends[0 if self.pattern.flip else 1], counts)
