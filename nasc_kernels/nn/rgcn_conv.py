"""PyG's RGCNConv and FastRGCNConv, in one pass for all relations."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch_geometric
from torch import Tensor
from torch.nn.utils import parametrize
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.rgcn_conv import FastRGCNConv as FastStock
from torch_geometric.nn.conv.rgcn_conv import RGCNConv as Stock
from torch_geometric.typing import Adj, OptTensor

from nasc_kernels.backends.interface import cast, wide_dtype
from nasc_kernels.capture.session import wants_recompute
from nasc_kernels.graph import Graph
from nasc_kernels.graph.pattern import Edges, edge_tensor, for_pyg, is_adjacency, read_edges
from nasc_kernels.graph.relations import INDEX_DTYPES, Mean, Strays, make_relations
from nasc_kernels.nn.twin import (
    is_flipped,
    reversed_bipartite,
    sized_for_pyg,
    stock_forward,
    takes_mean,
    through_pyg,
)
from nasc_kernels.ops.products import linear
from nasc_kernels.ops.typed import typed_sum
from nasc_kernels.routing.costs import edge_program_pays, is_open_to_choice
from nasc_kernels.routing.decision import Decision, Route
from nasc_kernels.routing.reasons import Reason, Why, record
from nasc_kernels.routing.twins import decide, typed_size_reason
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import in_autocast, in_capture, is_plainly_eager, is_traced, part

Features = Tensor | tuple[Tensor | None, Tensor] | None


class RGCNConv(Stock):
    """`Σ_r mean_j x_j W_r + x_i W`, with the arguments and `state_dict` of PyG's `RGCNConv`."""

    # propagate_type: (x: Tensor, edge_type_ptr: OptTensor)
    propagate = MessagePassing.propagate  # Or PyG would ignore explainers' masks.
    _stock_forward = stock_forward(Stock)

    def forward(
        self, x: OptTensor | tuple[OptTensor, Tensor], edge_index: Adj, edge_type: OptTensor = None
    ) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, RGCNConv):  # A wrapper kept this method through `unfuse`.
                return Stock.forward(self, x, edge_index, edge_type)
            return _routed(self, Stock, _by_masks, x, edge_index, edge_type)
        return self._stock_forward(x, edge_index, edge_type)


class FastRGCNConv(FastStock):
    """The same sum, with the arguments and `state_dict` of PyG's `FastRGCNConv`."""

    # propagate_type: (x: Tensor, edge_type: OptTensor)
    propagate = MessagePassing.propagate
    _stock_forward = stock_forward(FastStock)

    def forward(
        self, x: OptTensor | tuple[OptTensor, Tensor], edge_index: Adj, edge_type: OptTensor = None
    ) -> Tensor:
        if not torch.jit.is_scripting():
            if not isinstance(self, FastRGCNConv):
                return FastStock.forward(self, x, edge_index, edge_type)
            return _routed(self, FastStock, _by_edge, x, edge_index, edge_type)
        return self._stock_forward(x, edge_index, edge_type)


class _Manner(NamedTuple):
    """The points in which PyG's ways of making the sum differ."""

    x: Tensor
    mean: Mean
    strays: Strays
    dtype: torch.dtype


def _by_masks(conv: Stock, x: Tensor, edge_type: Tensor, dtype: torch.dtype) -> _Manner:
    """RGCNConv adds to zeros of the default dtype, and sees a stray type only by counting."""
    choice, is_mean = torch_geometric.backend.use_segment_matmul, takes_mean(conv)
    if _takes_segments(conv, x, edge_type):
        return _Manner(x, "target" if is_mean else "none", "refuse", x.dtype)
    strays: Strays = "refuse" if conv.num_blocks is None and choice is None else "drop"
    dtype = torch.promote_types(dtype, torch.get_default_dtype())
    return _Manner(x, "type" if is_mean else "none", strays, dtype)


def _takes_segments(conv: Stock, x: Tensor, edge_type: Tensor) -> bool:
    """Whether PyG would call pyg-lib. Its mean is then over the edges of all types together."""
    if not torch_geometric.typing.WITH_SEGMM or torch.compiler.is_compiling() or x.is_meta:
        return False
    if conv.num_bases is not None or conv.num_blocks is not None or x.dim() == 1:
        return False
    if (choice := torch_geometric.backend.use_segment_matmul) is not None:
        return bool(choice)
    most = int(edge_type.clamp(0, conv.num_relations).bincount(minlength=1).max())
    sizes = conv.num_relations, most, x.size(1), conv.out_channels
    return bool(torch_geometric.backend.use_segment_matmul_heuristic(*sizes))


def _by_edge(conv: Stock, x: Tensor, edge_type: Tensor, dtype: torch.dtype) -> _Manner:
    """FastRGCNConv indexes its weights by type, and without features by the source's number."""
    x = torch.arange(len(x), device=x.device) if x.dim() == 1 else x
    if conv.aggr != "mean":
        return _Manner(x, "none", "wrap", dtype)
    # A GPU's autocast takes the reciprocals of the counts in fp32.
    return _Manner(
        x, "type", "refuse", wide_dtype(dtype) if x.is_cuda and in_autocast(x) else dtype
    )


def _routed(
    conv: Stock,
    base: type[Stock],
    manner_of: Callable[[Stock, Tensor, Tensor, torch.dtype], _Manner],
    x: Features,
    edge_index: Edges,
    edge_type: Tensor | None,
) -> Tensor:
    if parametrize.is_parametrized(conv):  # Each read may change it, as under a spectral norm.
        record(conv, Why.PARAMETRIZED())
        return base.forward(conv, x, for_pyg(edge_index), edge_type)
    weight = part(conv, "weight")
    x_src, x_dst = x if isinstance(x, tuple) else (x, None)
    if x_src is None:
        x_src = torch.arange(conv.in_channels_l, device=weight.device)
    x_dst = x_dst if isinstance(x, tuple) else x_src
    if not (isinstance(x_src, Tensor) and isinstance(x_dst, Tensor)):
        return base.forward(conv, x, for_pyg(edge_index), edge_type)
    small = typed_size_reason(x_src, x_dst, edge_index, weight, conv, base is Stock)
    if small is not None and is_plainly_eager(x_src) and not wants_recompute(conv):
        decision, small = Decision(Route.STOCK, small), None  # The other checks would show.
        if (out := through_pyg(decision, base.forward, conv, x, edge_index, edge_type)) is not None:
            return out
    sides, is_lookup = (x_src, x_dst), x_src.dtype in INDEX_DTYPES
    reason = (
        _features_reason(conv, base, x_src, x_dst, weight)
        or _edges_reason(edge_index, edge_type, x_src)
        or reversed_bipartite(conv, sides, edge_index, None)
        or small
    )
    features = weight.flatten(0, -2) if is_lookup else sides
    decision = decide(conv, base, features, edge_index, reason, reports=False)
    is_program = decision.route is Route.EDGE_PROGRAM
    if is_program and base is Stock and not _masks_pay(conv, x_src, edge_index):
        decision = Decision(Route.STOCK, decision.reason)
    if decision.route is not Route.TWIN:
        edges, _ = sized_for_pyg(conv, decision.route, sides, edge_index)
        if (out := through_pyg(decision, base.forward, conv, x, edges, edge_type)) is not None:
            return out
    assert edge_type is not None
    pattern, _ = read_edges(edge_index, x_src, x_dst, None, is_flipped(conv))
    matrices, root, bias = _matrices(conv, weight), part(conv, "root"), part(conv, "bias")
    dtype = matrices.dtype
    if not is_lookup and dtype != torch.float64 and in_autocast(x_src):
        dtype = torch.get_autocast_dtype(x_src.device.type)
    given, mean, strays, out_dtype = manner_of(conv, x_src, edge_type, dtype)
    if torch.is_grad_enabled() and not is_lookup:
        # The op saves both factors. PyG saves copies, unless the root's product saves the same.
        is_kept = (
            x_src is x_dst and root is not None and root.requires_grad and dtype == x_src.dtype
        )
        given = given if is_kept or not matrices.requires_grad else given.clone()
        matrices = matrices.clone() if base is FastStock and given.requires_grad else matrices
    if not is_lookup:  # The sums on the way could leave the range of fp16.
        matrices = cast(matrices, dtype if dtype == torch.bfloat16 else wide_dtype(dtype))
    relations = make_relations(pattern, edge_type, mean, strays)
    out = cast(typed_sum(given, matrices, relations), out_dtype)
    if root is not None:
        out = out + (root[x_dst] if is_lookup else linear(x_dst, root.T))
    return out if bias is None else out + bias


def _masks_pay(conv: Stock, x: Tensor, edge_index: Edges) -> bool:
    """Whether an average relation's edges repay an edge program."""
    if wants_recompute(conv) or not is_open_to_choice(edge_index) or x.dim() != 2:
        return True
    edges = edge_tensor(edge_index).size(1) // max(conv.num_relations, 1)
    return edge_program_pays(len(x), edges, x.size(1), x.is_cuda)


def _matrices(conv: Stock, weight: Tensor) -> Tensor:
    """`[relations, blocks, in, out]`."""
    if conv.num_bases is not None:
        weight = (part(conv, "comp") @ weight.flatten(1)).unflatten(1, weight.shape[1:])
    return weight if conv.num_blocks is not None else weight.unsqueeze(1)


def _features_reason(
    conv: Stock, base: type[Stock], x_src: Tensor, x_dst: Tensor, weight: Tensor
) -> Reason | None:
    """Whatever does not fit gets PyG's result, or its error."""
    if base is FastStock and conv.aggr not in ("add", "sum", "mean"):
        return Why.AGGR(conv.aggr)
    blocks, count = conv.num_blocks, len(weight if conv.num_bases is None else part(conv, "comp"))
    if weight.dim() != 3 + (blocks is not None) or count != conv.num_relations or not count:
        return Why.UNFIT_WEIGHT()
    size = weight.size(-2) * (1 if blocks is None else weight.size(1))
    if x_src.dtype in INDEX_DTYPES:
        fits = x_dst.dtype in INDEX_DTYPES and x_src.dim() == x_dst.dim() == 1 and blocks is None
        fits = fits and size > 0 and (base is Stock or len(x_src) <= size)
    else:
        dtypes = x_src.dtype, weight.dtype
        is_cast = in_autocast(x_src) and all(dtype in FLOATS[:3] for dtype in dtypes)
        fits = x_src.shape[1:] == (size,) and (is_cast or dtypes[0] == dtypes[1])
        fits = fits and x_src.layout == x_dst.layout == torch.strided
    is_alike = x_src.device == weight.device and is_traced(x_src) == is_traced(weight)
    return None if fits and is_alike else Why.UNFIT_WEIGHT()


def _edges_reason(edge_index: Edges, edge_type: Tensor | None, x: Tensor) -> Reason | None:
    if is_adjacency(edge_index):
        return Why.ADJACENCY()
    if not isinstance(edge_type, Tensor) or edge_type.dtype not in INDEX_DTYPES:
        return Why.EDGE_TYPE()
    edges = (edge_index.num_edges,) if isinstance(edge_index, Graph) else edge_index.shape[1:]
    if edge_type.shape != edges or edge_type.device != x.device:
        return Why.EDGE_TYPE()
    return Why.CUDA_GRAPH() if in_capture(x) else None
