"""PyG's GCNConv on the propagation kernel."""

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.gcn_conv import GCNConv as Stock
from torch_geometric.typing import Adj, OptTensor

from nasc_kernels.graph.pattern import Edges
from nasc_kernels.nn.gcn_edges import gcn_edges_for_pyg, gcn_matrix, gcn_reason
from nasc_kernels.nn.linear import project
from nasc_kernels.nn.twin import is_for_size, scattered, stock_forward, through_pyg
from nasc_kernels.ops.spmm import propagate
from nasc_kernels.routing.decision import Route
from nasc_kernels.routing.sharing import is_heard, known_aggregate, report
from nasc_kernels.routing.twins import decide
from nasc_kernels.runtime.compat import part


class GCNConv(Stock):
    """`Â x Wᵀ + b`, with the arguments and `state_dict` of `torch_geometric.nn.GCNConv`."""

    # propagate_type: (x: Tensor, edge_weight: OptTensor)
    propagate = MessagePassing.propagate  # Or PyG would ignore explainers' masks.
    _stock_forward = stock_forward(Stock)

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: OptTensor = None) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, GCNConv):  # A wrapper kept this method through `unfuse`.
                return Stock.forward(self, x, edge_index, edge_weight)
            return self._routed(x, edge_index, edge_weight)
        return self._stock_forward(x, edge_index, edge_weight)

    def _routed(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None) -> Tensor:
        if (known := known_aggregate(self)) is not None:  # That is Â x, and Â (x Wᵀ) = (Â x) Wᵀ.
            return self._with_bias(project(self.lin, known))
        if not isinstance(x, Tensor):  # PyG's error says what to use for a pair.
            return Stock.forward(self, x, gcn_edges_for_pyg(self, x, edge_index), edge_weight)
        reason = gcn_reason(self, x, edge_index, edge_weight, self.out_channels)
        decision = decide(self, Stock, x, edge_index, reason)
        if decision.route is not Route.TWIN:
            edge_index = gcn_edges_for_pyg(self, x, edge_index)
            is_sum = is_for_size(decision) and not self.normalize
            forward = GCNConv._by_scatter if is_sum else Stock.forward
            out = through_pyg(decision, forward, self, x, edge_index, edge_weight)
            if out is not None:
                return out
        matrix, dtype = gcn_matrix(self, x, edge_index, edge_weight, self.improved)
        x = project(part(self, "lin"), x)
        dtype, bias = torch.promote_types(dtype, x.dtype), part(self, "bias")
        if is_heard(self):
            h = report(self, propagate(x, matrix, out_dtype=dtype), may_change=bias is None)
            return self._with_bias(h)
        if bias is not None:
            dtype = torch.promote_types(dtype, bias.dtype)
        return propagate(x, matrix, bias=bias, out_dtype=dtype)

    def _by_scatter(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None) -> Tensor:
        h = scattered(self, project(part(self, "lin"), x), edge_index, x.size(0), edge_weight)
        return self._with_bias(report(self, h))

    def _with_bias(self, out: Tensor) -> Tensor:
        return out if (bias := part(self, "bias")) is None else out + bias
