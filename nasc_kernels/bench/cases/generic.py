"""The cases of PyG's layers that have no twin, which `fuse` reaches through their messages."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

import nasc_kernels as nk
from nasc_kernels.bench.cases import unfused
from nasc_kernels.bench.cases.case import (
    CSR,
    DGL,
    FUSED,
    PYG,
    PYG_COMPILED,
    Case,
    Forward,
    cached_products,
    compile_fixed,
    weighted,
)

HOPS, EDGE_FEATURES = 10, 8


def _enter(case: Case, stock: torch.nn.Module, *extra: Tensor) -> Any:
    """Enter the layer fused, as it is, and compiled."""
    fused = nk.fuse(copy.deepcopy(stock))
    fused.load_state_dict(stock.state_dict(keep_vars=True), assign=True)
    case.modules.extend([stock, fused])

    def calling(conv: Callable[..., Tensor]) -> Forward:
        return lambda x: conv(x, case.edge_index, *extra)

    def on_kernels(x: Tensor) -> Tensor:
        with nk.use_backend("triton" if x.is_cuda else "cpu"):  # Also where the graph is small.
            return calling(fused)(x)

    case.contenders[FUSED] = lambda: on_kernels
    case.contenders[PYG] = lambda: calling(stock)
    case.contenders[PYG_COMPILED] = lambda: calling(compile_fixed(stock))
    return stock


def _network(case: Case) -> torch.nn.Module:
    """Two linear maps with a ReLU between them, as in PyG's `GIN`."""
    return pyg.MLP([case.shape.channels] * 3, norm=None)


def _gin(case: Case) -> None:
    conv = _enter(case, pyg.GINConv(_network(case)))
    case.products = 2
    cached_products(case, "sum", lambda x, h: conv.nn(h + (1 + conv.eps) * x))


def _graph_conv(case: Case) -> None:
    conv = _enter(case, pyg.GraphConv(case.shape.channels, case.shape.channels))
    case.products = 2
    cached_products(case, "sum", lambda x, h: conv.lin_rel(h) + conv.lin_root(x))


def _appnp(case: Case) -> None:
    conv, nodes = _enter(case, pyg.APPNP(HOPS, 0.1)), case.graph.num_nodes
    case.gathers = 2 * HOPS

    def hopping(product: unfused.Product) -> Forward:
        def forward(x: Tensor) -> Tensor:
            h = x
            for _ in range(HOPS):
                h = torch.lerp(product(h), x, conv.alpha)
            return h

        return forward

    def compiled() -> Forward:
        bare, edges = compile_fixed(pyg.APPNP(HOPS, 0.1, normalize=False)), weighted(case, "sym")
        return lambda x: bare(x, *edges)

    edges, dtype = case.edge_index, case.shape.dtype
    case.contenders[PYG_COMPILED] = compiled
    case.contenders[CSR] = lambda: hopping(
        unfused.csr_product(*weighted(case, "sym"), nodes, nodes)
    )
    case.contenders[DGL] = lambda: hopping(unfused.dgl_product(edges, nodes, "sym", dtype))


def _transformer(case: Case) -> None:
    heads, width = case.shape.heads, case.shape.channels // case.shape.heads
    stock = pyg.TransformerConv(case.shape.channels, width, heads)
    stock.lin_key.bias = None  # A softmax cancels it, so its gradient is rounding noise alone.
    conv = _enter(case, stock)
    case.products, case.gathers = 4, 6

    def by_dgl() -> Forward:
        ops, graph = unfused.dgl_graph(case.edge_index, case.graph.num_nodes)

        def forward(x: Tensor) -> Tensor:
            lins = conv.lin_key, conv.lin_query, conv.lin_value
            key, query, value = (lin(x).unflatten(1, (heads, width)) for lin in lins)
            alpha = ops.edge_softmax(graph, ops.u_dot_v(graph, key, query) / width**0.5)
            return ops.u_mul_e_sum(graph, value, alpha).flatten(1) + conv.lin_skip(x)

        return forward

    case.contenders[DGL] = by_dgl


def _sage_max(case: Case) -> None:
    conv = _enter(case, pyg.SAGEConv(case.shape.channels, case.shape.channels, aggr="max"))
    case.products, nodes = 2, case.graph.num_nodes

    def by_csr() -> Forward:
        largest = unfused.csr_maximum(case.edge_index, nodes, case.shape.dtype)
        return lambda x: conv.lin_l(largest(x)) + conv.lin_r(x)

    def by_dgl() -> Forward:
        ops, graph = unfused.dgl_graph(case.edge_index, nodes)
        has_edges = graph.in_degrees().unsqueeze(1) > 0
        return lambda x: conv.lin_l(ops.copy_u_max(graph, x).where(has_edges, 0)) + conv.lin_r(x)

    case.contenders[CSR], case.contenders[DGL] = by_csr, by_dgl


def _gine(case: Case) -> None:
    device, dtype = case.shape.device, case.shape.dtype
    edge_attr = torch.randn(case.graph.num_edges, EDGE_FEATURES, device=device).to(dtype)
    conv = _enter(case, pyg.GINEConv(_network(case), edge_dim=EDGE_FEATURES), edge_attr)
    case.products = 2

    def by_dgl() -> Forward:
        ops, graph = unfused.dgl_graph(case.edge_index, case.graph.num_nodes)

        def forward(x: Tensor) -> Tensor:
            messages = ops.u_add_e(graph, x, conv.lin(edge_attr)).relu()
            return conv.nn(ops.copy_e_sum(graph, messages) + (1 + conv.eps) * x)

        return forward

    case.contenders[DGL] = by_dgl


LAYERS: dict[str, Callable[[Case], None]] = {
    "GINConv": _gin,
    "GraphConv": _graph_conv,
    "APPNP": _appnp,
    "TransformerConv": _transformer,
    "SAGEConv-max": _sage_max,
    "GINEConv": _gine,
}
