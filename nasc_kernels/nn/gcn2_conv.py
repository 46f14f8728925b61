"""PyG's GCN2Conv, with the initial residual in the propagation kernel."""

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.gcn2_conv import GCN2Conv as Stock
from torch_geometric.typing import Adj, OptTensor

from nasc_kernels.backends.interface import wide_dtype
from nasc_kernels.graph.pattern import Edges
from nasc_kernels.nn.gcn_edges import gcn_edges_for_pyg, gcn_matrix, gcn_reason
from nasc_kernels.nn.twin import densified, stock_forward, through_pyg
from nasc_kernels.ops.products import identity_mapped
from nasc_kernels.ops.spmm import kept_for_weights, propagate
from nasc_kernels.routing.decision import Route
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.routing.twins import decide
from nasc_kernels.runtime import checks


class GCN2Conv(Stock):
    """`((1 − α) Â x + α x₀) ((1 − β) I + β W)`, as `torch_geometric.nn.GCN2Conv`."""

    # propagate_type: (x: Tensor, edge_weight: OptTensor)
    propagate = MessagePassing.propagate  # Or PyG would ignore explainers' masks.
    _stock_forward = stock_forward(Stock)

    def forward(
        self, x: Tensor, x_0: Tensor, edge_index: Adj, edge_weight: OptTensor = None
    ) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, GCN2Conv):  # A wrapper kept this method through `unfuse`.
                return Stock.forward(self, x, x_0, edge_index, edge_weight)
            return self._routed(x, x_0, edge_index, edge_weight)
        return self._stock_forward(x, x_0, edge_index, edge_weight)

    def _routed(
        self, x: Tensor, x_0: Tensor, edge_index: Edges, edge_weight: Tensor | None
    ) -> Tensor:
        reason = self._own_reason(x, x_0) or gcn_reason(self, x, edge_index, edge_weight)
        decision = decide(self, Stock, x, edge_index, reason, reports=False)
        if decision.route is not Route.TWIN:
            edges = gcn_edges_for_pyg(self, x, edge_index)
            out = through_pyg(decision, Stock.forward, self, x, x_0, edges, edge_weight)
            if out is not None:
                return out
        x, x_0 = densified(x), densified(x_0)
        matrix, dtype = gcn_matrix(self, x, edge_index, edge_weight, improved=False)
        rows, alpha = matrix.pattern.num_targets, float(self.alpha)
        if x_0.size(0) > rows:
            x_0 = x_0[:rows]
        checks.check_beside("x_0", x_0, x, (rows, x.size(-1)))
        is_shared, dtype = self.weight2 is None, torch.promote_types(dtype, x.dtype)
        x, addend = kept_for_weights(x, matrix), x_0 if is_shared else None
        h = propagate(
            x, matrix, scale=1 - alpha, addend=addend, addend_scale=alpha, out_dtype=dtype
        )
        out = identity_mapped(h, self.weight1, self.beta)
        # As in PyG, backward keeps a scaled copy, so the caller may change x_0.
        return out if is_shared else out + identity_mapped(alpha * x_0, self.weight2, self.beta)

    def _own_reason(self, x: Tensor, x_0: Tensor) -> Reason | None:
        if isinstance(self.alpha, Tensor):
            return Why.TENSOR_ALPHA()
        if not (isinstance(x, Tensor) and isinstance(x_0, Tensor)) or torch.jit.is_tracing():
            return None
        if x_0.dim() != 2 or any(
            a == 1 != b for a, b in zip(x_0.shape, x.shape[-2:], strict=False)
        ):
            return Why.BROADCAST("x_0")
        if not x_0.is_floating_point() or wide_dtype(x_0.dtype) != wide_dtype(x.dtype):
            return Why.DTYPE("x_0", x_0.dtype)
        return None
