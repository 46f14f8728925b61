"""PyG's SAGEConv on the propagation kernel."""

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.nn.conv.sage_conv import SAGEConv as Stock
from torch_geometric.typing import Adj, OptPairTensor, Size, SparseTensor

from nasc_kernels.capture.propagate import plain_reduction
from nasc_kernels.capture.session import wants_recompute
from nasc_kernels.graph.matrix import make_matrix
from nasc_kernels.graph.pattern import Edges, Pattern, Sizes, is_adjacency, read_edges
from nasc_kernels.nn.linear import products_are_plain, project
from nasc_kernels.nn.twin import (
    densified,
    is_flipped,
    is_for_size,
    reversed_bipartite,
    scattered,
    sides,
    sized_for_pyg,
    stock_forward,
    takes_mean,
    through_pyg,
    unfused_adjacency,
)
from nasc_kernels.ops.aggregate import reduce_rows
from nasc_kernels.ops.nasc_layer import nasc_layer
from nasc_kernels.ops.skip import skip_args
from nasc_kernels.ops.spmm import is_tiny, propagate
from nasc_kernels.routing.decision import Route
from nasc_kernels.routing.sharing import is_heard, known_aggregate, report
from nasc_kernels.routing.twins import NodeFeatures, decide, is_replaced, size_reason
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.compat import is_traced, part
from nasc_kernels.runtime.replay import as_in_forward

_FEW_ROWS = 512  # Up to here a product's call takes longer than its arithmetic.


class SAGEConv(Stock):
    """`W₁ mean_j x_j + W₂ x_i`, with the arguments and `state_dict` of PyG's `SAGEConv`."""

    # propagate_type: (x: OptPairTensor)
    propagate = MessagePassing.propagate  # Or PyG would ignore explainers' masks.
    _stock_forward = stock_forward(Stock)

    def forward(self, x: Tensor | OptPairTensor, edge_index: Adj, size: Size = None) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, SAGEConv):  # A wrapper kept this method through `unfuse`.
                return Stock.forward(self, x, edge_index, size)
            return self._routed(x, edge_index, size)
        return self._stock_forward(x, edge_index, size)

    def _routed(self, x: NodeFeatures, edge_index: Edges, size: Sizes) -> Tensor:
        if (known := known_aggregate(self)) is not None:
            return self._normalised(self._linear(known, sides(x)[1]))
        reason = reversed_bipartite(self, x, edge_index, size)
        reason = reason or unfused_adjacency(self, edge_index)
        if reason is None and size is None:
            reason = size_reason(x, edge_index, is_plain_sum=True)
        decision = decide(self, Stock, x, edge_index, reason)
        is_program = decision.route is Route.EDGE_PROGRAM and reason is None and size is None
        if is_program and (out := self._by_extreme(x, edge_index)) is not None:
            return out
        if decision.route is not Route.TWIN:
            edge_index, size = sized_for_pyg(self, decision.route, x, edge_index, size)
            forward = SAGEConv._by_scatter if is_for_size(decision) else Stock.forward
            out = through_pyg(decision, forward, self, x, edge_index, size)
            if out is not None:
                return out
        x_src, x_dst = sides(x)
        x_src = self._sources(x_src)
        sizing = None if is_adjacency(edge_index) else x_dst  # PyG broadcasts it beside `adj_t`.
        pattern, stored = read_edges(edge_index, x_src, sizing, size, is_flipped(self))
        weight = None if isinstance(edge_index, SparseTensor) else stored
        matrix = make_matrix(pattern, x_src, weight, mean=takes_mean(self))
        lin_l, lin_r = part(self, "lin_l"), part(self, "lin_r") if self.root_weight else None
        is_one_op = lin_r is not None and _is_one_op(x_src, x_dst, pattern, lin_l, lin_r)
        if lin_r is None or not as_in_forward("one op", self, is_one_op) or is_heard(self):
            out = self._linear(report(self, propagate(x_src, matrix), may_change=False), x_dst)
        else:
            checks.check_features("x", x_src)
            skip, root = skip_args(x_src, x_dst, matrix, (0.0, 0.0)), part(lin_r, "weight")
            out = nasc_layer(
                skip, part(lin_l, "weight"), root_weight=root, bias=part(lin_l, "bias")
            )
        return self._normalised(out)

    def _by_scatter(self, x: NodeFeatures, edge_index: Tensor, size: Sizes) -> Tensor:
        x_src, x_dst = sides(x)
        assert x_dst is not None
        h = scattered(self, self._sources(x_src), edge_index, x_dst.size(0))
        h, lin_l = report(self, h, may_change=False), part(self, "lin_l")
        if self.root_weight and x_dst.layout == torch.strided and h.size(0) < _FEW_ROWS:
            lin_r = part(self, "lin_r")
            # The second product adds the first.
            if as_in_forward("plain", self, products_are_plain(h, lin_l, lin_r)):
                out = functional.linear(h, part(lin_l, "weight"), part(lin_l, "bias"))
                return self._normalised(torch.addmm(out, x_dst, part(lin_r, "weight").T))
        return self._normalised(self._linear(h, x_dst))

    def _by_extreme(self, x: NodeFeatures, edge_index: Edges) -> Tensor | None:
        """The edge program of a plain maximum or minimum, which is not worth recording."""
        how, (x_src, x_dst) = plain_reduction(self), sides(x)
        if how not in ("max", "min") or type(self) is not SAGEConv or wants_recompute(self):
            return None
        if x_dst is None or is_adjacency(edge_index) or is_replaced(self, "propagate"):
            return None
        if not x_src.dim() == x_dst.dim() == 2 or x_src.dtype not in checks.FLOATS:
            return None
        if self.node_dim not in (0, -2) or not x_src.size(1):
            return None
        x_src = self._sources(x_src)
        pattern, _ = read_edges(edge_index, x_src, x_dst, None, is_flipped(self))
        h = report(self, reduce_rows(x_src, None, pattern, how), may_change=False)
        return self._normalised(self._linear(h, x_dst))

    def _sources(self, x: Tensor) -> Tensor:
        return densified(self.lin(x).relu() if self.project and hasattr(self, "lin") else x)

    def _linear(self, h: Tensor, x_dst: Tensor | None) -> Tensor:
        out = project(part(self, "lin_l"), h)
        if self.root_weight and x_dst is not None:
            return out + project(part(self, "lin_r"), x_dst)
        return out

    def _normalised(self, out: Tensor) -> Tensor:
        return functional.normalize(out, dim=-1) if self.normalize else out


def _is_one_op(
    x_src: Tensor, x_dst: Tensor | None, pattern: Pattern, lin_l: Linear, lin_r: Linear
) -> bool:
    """Whether this call is a NASC layer without activation or skip, which sums in place."""
    if x_dst is None or is_tiny(pattern, x_src):  # There torch's backward is the faster.
        return False
    if x_dst.layout != torch.strided or not products_are_plain(x_src, lin_l, lin_r):
        return False
    if x_dst.shape != (pattern.num_targets, x_src.size(1)) or x_dst.dtype != x_src.dtype:
        return False
    if x_dst.device != x_src.device:
        return False
    # That op saves both sides for backward. PyG saves only the targets, and only for `lin_r`,
    # which leaves its caller free to change the rest in place.
    if not torch.is_grad_enabled() or is_traced(x_src):
        return True
    is_shared = x_dst is x_src or x_dst.untyped_storage() is x_src.untyped_storage()
    return is_shared and part(lin_r, "weight").requires_grad
