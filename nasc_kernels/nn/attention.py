"""What GATConv and GATv2Conv share around the attention kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import add_self_loops, remove_self_loops, scatter

from nasc_kernels.graph import Graph
from nasc_kernels.graph.prepare import edge_tensor, resolve
from nasc_kernels.nn.links import reversed_bipartite
from nasc_kernels.nn.routing import for_pyg, is_adjacency, is_flipped, is_plain_linear, takes_mean
from nasc_kernels.ops.attention import attend
from nasc_kernels.runtime import checks


def attention_reason(
    conv: Any, x: Any, edge_index: Any, edge_attr: Tensor | None, returns: Any, size: Any = None
) -> str | None:
    """The reasons to fall back that only attention layers have."""
    if is_adjacency(edge_index) and (edge_attr is not None or returns):
        return "adj_t with edge_attr or returned attention"
    return reversed_bipartite(is_flipped(conv), x, size)


class EdgeAttention:
    """One call of an attention layer: its checked edges, their features and its last steps."""

    def __init__(self, conv: Any, x_src: Tensor, num_targets: int, edges: Tensor | Graph) -> None:
        self.conv, self.x_src, self.num_targets, self.given = conv, x_src, num_targets, edges
        self.flip = is_flipped(conv)
        self.edges = resolve(edges, x_src, x_src.size(0), num_targets, self.flip)
        self.num_loops = torch.sym_min(x_src.size(0), num_targets)

    def features(self, edge_attr: Tensor) -> Tensor:
        """`edge_attr` as a matrix, followed by the rows of the added loops."""
        if isinstance(edge_attr, Tensor) and edge_attr.dim() == 1:
            edge_attr = edge_attr.unsqueeze(1)
        sources, targets = edge_tensor(self.edges)
        checks.check_beside("edge_attr", edge_attr, self.x_src, (sources.size(0), None))
        if not self.conv.add_self_loops:
            return edge_attr
        fill, shape = self.conv.fill_value, (self.num_loops, edge_attr.size(1))
        if isinstance(fill, str):
            # A spare row takes the loops that are being removed.
            index = torch.where(sources == targets, self.num_targets, targets).long()
            of_loops = scatter(edge_attr, index, 0, self.num_targets + 1, fill)[: self.num_loops]
        elif isinstance(fill, Tensor):
            of_loops = fill.to(edge_attr).expand(shape)
        else:
            of_loops = edge_attr.new_full(shape, 1.0 if fill is None else fill)
        return torch.cat([edge_attr, of_loops])

    def projection(self, edge_attr: Tensor) -> Tensor | None:
        """`lin_edge` as a `[edge_dim, heads * channels]` matrix, unless it has to be called."""
        lin = self.conv.lin_edge
        if not is_plain_linear(lin) or lin.bias is not None:
            return None
        checks.check_beside("edge_attr", edge_attr, self.x_src, (None, lin.weight.size(1)))
        return lin.weight.T

    def run(
        self,
        key_src: Tensor | None,
        key_dst: Tensor,
        att: Tensor | None,
        edge_attr: Tensor | None,
        edge_proj: Tensor | None,
        res: Tensor | None,
        returns: Any,
    ) -> Any:
        """Aggregate, then join the heads and add the residual and the bias, as PyG does."""
        conv, heads = self.conv, self.x_src.shape[1:]
        in_kernel = conv.concat and not takes_mean(conv)
        out, weights = attend(
            self.x_src,
            key_src,
            key_dst,
            att,
            self.edges,
            conv.negative_slope,
            conv.dropout if conv.training else 0.0,
            conv.add_self_loops,
            flip=self.flip,
            edge_attr=edge_attr,
            edge_proj=edge_proj,
            bias=conv.bias if in_kernel else None,
            addend=res.unflatten(1, heads) if in_kernel and res is not None else None,
            with_weights=bool(returns),
        )
        if takes_mean(conv):
            out = (out / self._degree().clamp(min=1).view(-1, 1, 1)).to(out.dtype)
        out = out.flatten(1) if conv.concat else out.mean(dim=1)
        if not in_kernel:
            out = out if res is None else out + res
            out = out if conv.bias is None else out + conv.bias
        return out if weights is None else (out, self._in_pyg_order(weights))

    def _degree(self) -> Tensor:
        ends = edge_tensor(self.edges)
        counts = torch.ones_like(ends[0], dtype=torch.float32)
        degree = counts.new_zeros(self.num_targets)
        if self.conv.add_self_loops:
            counts = counts * (ends[0] != ends[1])
            degree[: self.num_loops] = 1
        return degree.index_add(0, ends[0 if self.flip else 1], counts)

    def _in_pyg_order(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        edge_index = for_pyg(self.given)
        if not self.conv.add_self_loops:
            return edge_index, weights
        num_edges = edge_index.size(1)
        edge_index, kept = remove_self_loops(edge_index, weights[:num_edges])
        edge_index, _ = add_self_loops(edge_index, num_nodes=self.num_loops)
        return edge_index, torch.cat([kept, weights[num_edges:]])
