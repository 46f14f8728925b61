"""PyG's GATConv on the attention kernels."""

from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor

from nasc_kernels.nn.attention import EdgeAttention, attention_reason
from nasc_kernels.nn.links import count_targets, read_links
from nasc_kernels.nn.routing import falls_back, for_pyg, is_flipped, project


class GATConv(pyg.GATConv):
    """`Σ_j softmax_j(LeakyReLU(a_src · W x_j + a_dst · W x_i + a_e · W_e e)) W x_j`.

    It has the arguments and `state_dict` of PyG's `GATConv`.
    """

    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)
    # propagate_type: (x: OptPairTensor, alpha: Tensor)
    propagate = pyg.MessagePassing.propagate  # Or PyG would ignore explainers' masks.

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        returns = return_attention_weights
        reason = attention_reason(self, x, edge_index, edge_attr, returns, size)
        if falls_back(self, pyg.GATConv, x, edge_index, reason):
            return super().forward(x, for_pyg(edge_index), edge_attr, size, returns)
        sources, targets = (x, x) if isinstance(x, Tensor) else x
        heads = (self.heads, self.out_channels)
        res = None if self.res is None or targets is None else project(self.res, targets)
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin,) * 2
        x_src = x_dst = project(lin_src, sources).unflatten(-1, heads)
        if self.lin is None or not isinstance(x, Tensor):
            x_dst = None if targets is None else project(lin_dst, targets).unflatten(-1, heads)

        links = read_links(edge_index)
        num_targets = count_targets(x_src, x_dst, size, links, is_flipped(self))
        call = EdgeAttention(self, x_src, num_targets, links.edges)
        score_src = (x_src * self.att_src).sum(-1)
        if x_dst is None:
            score_dst = score_src.new_zeros(num_targets, self.heads)
        else:
            score_dst = (x_dst * self.att_dst).sum(-1)
        score_edge = None
        if edge_attr is not None and self.lin_edge is not None:
            score_edge = self._edge_scores(call, call.features(edge_attr))
        return call.run(score_src, score_dst, None, score_edge, None, res, returns)

    def _edge_scores(self, call: EdgeAttention, edge_attr: Tensor) -> Tensor:
        projection = call.projection(edge_attr)
        rows = self.lin_edge(edge_attr) if projection is None else projection
        scores = (rows.unflatten(-1, (self.heads, self.out_channels)) * self.att_edge).sum(-1)
        return scores if projection is None else edge_attr @ scores
