"""PyG's GATConv on the attention kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.gat_conv import GATConv as Stock
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size

from nasc_kernels.backends.interface import cast, wide_dtype
from nasc_kernels.graph.pattern import Edges, Sizes
from nasc_kernels.nn.attention import Attended, EdgeAttention, attention_reason
from nasc_kernels.nn.linear import project
from nasc_kernels.nn.twin import sides, sized_for_pyg, stock_forward, through_pyg
from nasc_kernels.ops.products import linear
from nasc_kernels.routing.decision import Route
from nasc_kernels.routing.twins import NodeFeatures, decide
from nasc_kernels.runtime.compat import in_autocast
from nasc_kernels.runtime.registration import takes_registered_op

_PRODUCT_FROM_VALUES, _PRODUCT_TO_HEADS = 1 << 17, 16


class GATConv(Stock):
    """`Σ_j softmax_j(LeakyReLU(a_src · W x_j + a_dst · W x_i + a_e · W_e e)) W x_j`.

    It has the arguments and `state_dict` of PyG's `GATConv`.
    """

    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)
    # propagate_type: (x: OptPairTensor, alpha: Tensor)
    propagate = MessagePassing.propagate  # Or PyG would ignore explainers' masks.
    _stock_forward = stock_forward(Stock)

    def forward(
        self,
        x: Tensor | OptPairTensor,
        edge_index: Adj,
        edge_attr: OptTensor = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Attended:
        if not torch.jit.is_scripting():
            if not isinstance(self, GATConv):  # A wrapper kept this method through `unfuse`.
                return Stock.forward(self, x, edge_index, edge_attr, size, return_attention_weights)
            return self._routed(x, edge_index, edge_attr, size, return_attention_weights)
        out: Any = self._stock_forward(x, edge_index, edge_attr, size, return_attention_weights)
        assert isinstance(out, Tensor), "to script returned attention weights, unfuse the layer"
        return out

    def _routed(
        self,
        x: NodeFeatures,
        edge_index: Edges,
        edge_attr: Tensor | None,
        size: Sizes,
        returns: bool | None,
    ) -> Attended:
        reason = attention_reason(self, x, edge_index, edge_attr, returns, size)
        decision = decide(self, Stock, x, edge_index, reason)
        if decision.route is not Route.TWIN:
            edge_index, size = sized_for_pyg(self, decision.route, x, edge_index, size)
            out = through_pyg(
                decision, Stock.forward, self, x, edge_index, edge_attr, size, returns
            )
            if out is not None:
                return out
        sources, targets = sides(x)
        heads = (self.heads, self.out_channels)
        res = None if self.res is None or targets is None else project(self.res, targets)
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin,) * 2
        x_src: Tensor = project(lin_src, sources).unflatten(-1, heads)
        x_dst: Tensor | None = x_src
        if self.lin is None or not isinstance(x, Tensor):
            x_dst = None if targets is None else project(lin_dst, targets).unflatten(-1, heads)

        call = EdgeAttention(self, x_src, x_dst, edge_index, size)
        if x_dst is x_src:
            score_src, score_dst = _scores(x_src, self.att_src, self.att_dst)
        elif x_dst is None:
            (score_src,) = _scores(x_src, self.att_src)
            score_dst = score_src.new_zeros(call.pattern.num_targets, self.heads)
        else:
            (score_src,), (score_dst,) = _scores(x_src, self.att_src), _scores(x_dst, self.att_dst)
        score_edge = None
        if edge_attr is not None and self.lin_edge is not None:
            score_edge = self._edge_scores(call, call.features(edge_attr))
        return call.run(score_src, score_dst, None, score_edge, None, res, returns)

    def _edge_scores(self, call: EdgeAttention, edge_attr: Tensor) -> Tensor:
        projection, heads = call.projection(edge_attr), (self.heads, self.out_channels)
        if projection is None:
            return (self.lin_edge(edge_attr).unflatten(-1, heads) * self.att_edge).sum(-1)
        wide = wide_dtype(call.x_src.dtype)
        edge_attr = cast(call.private(edge_attr), wide)
        terms = cast(projection, wide).unflatten(-1, heads) * self.att_edge
        if not in_autocast(edge_attr):
            return _summed_scores(edge_attr, terms)
        with torch.autocast(edge_attr.device.type, enabled=False):
            return _summed_scores(edge_attr, terms)


def _summed_scores(edge_attr: Tensor, terms: Tensor) -> Tensor:
    """`Σ_kc edge_attr[e, k] terms[k, h, c]`, summed over the channels first.

    An infinite feature makes PyG's score NaN unless its terms share a sign. So a second product,
    too small to change a finite score, multiplies it by the number nearest zero in their range.
    """
    lowest, highest = torch.aminmax(terms.detach(), dim=-1)
    of_infinities = edge_attr.detach() @ torch.minimum(lowest.relu_(), highest)
    return torch.addmm(of_infinities, edge_attr, terms.sum(-1), beta=2.0**-40)


def _scores(x: Tensor, *atts: Tensor) -> Sequence[Tensor]:
    """`(x * att).sum(-1)` for each `att`.

    For many nodes that is one product with a block-diagonal matrix, which needs no temporaries as
    large as `x`. A compiler avoids those itself, and autocast would round the product.
    """
    heads = x.size(1)
    as_it_is = (
        in_autocast(x) or any(att.dtype != x.dtype for att in atts) or heads > _PRODUCT_TO_HEADS
    )
    if as_it_is or takes_registered_op(x) or x.numel() < _PRODUCT_FROM_VALUES:
        return [(x * att).sum(-1) for att in atts]
    eye = torch.eye(heads, dtype=x.dtype, device=x.device)
    matrix = torch.cat(atts).unsqueeze(1) * eye.unsqueeze(2)
    return linear(x.flatten(1), matrix.reshape(len(atts) * heads, -1)).split(heads, dim=1)
