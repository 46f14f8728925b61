"""PyG's GATv2Conv on the attention kernels."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.gatv2_conv import GATv2Conv as Stock
from torch_geometric.typing import Adj, OptTensor, PairTensor

from nasc_kernels.graph.pattern import Edges
from nasc_kernels.nn.attention import Attended, EdgeAttention, attention_reason
from nasc_kernels.nn.linear import project
from nasc_kernels.nn.twin import sides, sized_for_pyg, stock_forward, through_pyg
from nasc_kernels.routing.decision import Route
from nasc_kernels.routing.twins import NodeFeatures, decide
from nasc_kernels.runtime.compat import part


class GATv2Conv(Stock):
    """`Σ_j softmax_j(a · LeakyReLU(W_l x_j + W_r x_i + W_e e)) W_l x_j`, as PyG's `GATv2Conv`.

    It has the same arguments and `state_dict`, and stores nothing of size edges × channels.
    """

    # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)
    # propagate_type: (x: PairTensor, alpha: Tensor)
    propagate = MessagePassing.propagate  # Or PyG would ignore explainers' masks.
    _stock_forward = stock_forward(Stock)

    def forward(
        self,
        x: Tensor | PairTensor,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        return_attention_weights: bool | None = None,
    ) -> Attended:
        if not torch.jit.is_scripting():
            if not isinstance(self, GATv2Conv):  # A wrapper kept this method through `unfuse`.
                return Stock.forward(self, x, edge_index, edge_attr, return_attention_weights)
            return self._routed(x, edge_index, edge_attr, return_attention_weights)
        out: Any = self._stock_forward(x, edge_index, edge_attr, return_attention_weights)
        assert isinstance(out, Tensor), "to script returned attention weights, unfuse the layer"
        return out

    def _routed(
        self, x: NodeFeatures, edge_index: Edges, edge_attr: Tensor | None, returns: bool | None
    ) -> Attended:
        reason = attention_reason(self, x, edge_index, edge_attr, returns)
        decision = decide(self, Stock, x, edge_index, reason)
        if decision.route is not Route.TWIN:
            edge_index, _ = sized_for_pyg(self, decision.route, x, edge_index)
            out = through_pyg(decision, Stock.forward, self, x, edge_index, edge_attr, returns)
            if out is not None:
                return out
        sources, targets = sides(x)
        if targets is None:
            raise ValueError("x[1] is None, but GATv2Conv's score needs the targets' features")
        if edge_attr is not None and self.lin_edge is None:
            raise ValueError("edge_attr was given, but the layer was built with edge_dim=None")
        heads = (self.heads, self.out_channels)
        res = None if (lin := part(self, "res")) is None else project(lin, targets)
        x_src = x_dst = project(part(self, "lin_l"), sources).unflatten(-1, heads)
        if not (self.share_weights and isinstance(x, Tensor)):
            x_dst = project(part(self, "lin_r"), targets).unflatten(-1, heads)

        call = EdgeAttention(self, x_src, x_dst, edge_index)
        edge_proj = None
        if edge_attr is not None:
            edge_attr, edge_proj = call.projected_features(edge_attr)
        return call.run(None, x_dst, part(self, "att"), edge_attr, edge_proj, res, returns)
