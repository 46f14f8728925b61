"""The cases of this package's own layers, and the table of all cases."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import functional

import nasc_kernels as nk
from nasc_kernels import backends
from nasc_kernels.bench.cases import generic, unfused
from nasc_kernels.bench.cases.case import (
    CONTENDERS,
    CSR,
    DGL,
    FUSED,
    PYG,
    PYG_COMPILED,
    Case,
    Forward,
    Shape,
    cached_products,
    compile_fixed,
    weighted,
)
from nasc_kernels.bench.cases.graphs import Workload

NASC = "NASCConv"
RESIDUAL = "residual"
NASC_DROPOUT = "NASCConv-dropout"  # Apart, since torch's slow dropout on a CPU adds to its ratio.
WRAPPED: dict[str, dict[str, Any]] = {  # The options of `WithNASC` around GATv2Conv.
    "WithNASC": {"neighbors": "mean"},
    "WithNASC-own": {"neighbors": "own"},
    "GATv2-residual": {"skip": "res"},
}
BASELINE_OF = {NASC: RESIDUAL, "WithNASC": "GATv2-residual", "WithNASC-own": "GATv2-residual"}


def make_case(layer: str, graph: Workload, shape: Shape) -> Case:
    case = Case(layer, graph, shape)
    LAYERS[layer](case)
    case.modules.to(shape.device, shape.dtype)
    # These cases measure the kernels, at whatever size.
    if backend := {"cpu": "cpu", "cuda": "triton"}.get(shape.device.type):
        prepare = case.contenders[FUSED]

        def at_any_size() -> Callable[..., Any]:
            is_chosen = backends.chosen() != backends.AUTO
            return prepare() if is_chosen else nk.use_backend(backend)(prepare())

        case.contenders[FUSED] = at_any_size
    case.contenders = {
        name: case.contenders[name] for name in CONTENDERS if name in case.contenders
    }
    return case


def nasc_tail(conv: Any, x: Tensor, h: Tensor) -> Tensor:
    """The rest of a `NASCConv` with ReLU and no norm, after `h = Â x`, in plain PyTorch."""
    y = conv.lin(h) if conv.lin_root is None else conv.lin(h) + conv.lin_root(x)
    y = functional.dropout(y.relu(), conv.dropout, conv.training)
    if conv.skip == "res":
        return y + x
    alpha = conv.alpha
    if conv.lin_gate is not None:  # Two products spare the baseline a concatenation of x and h.
        weight_x, weight_h = conv.lin_gate.weight.chunk(2, dim=1)
        alpha = torch.sigmoid(torch.addmm(x @ weight_x.t(), h, weight_h.t()))
    return y + torch.lerp(h, x, alpha)


def _drop_in(case: Case, *args: Any, extra: tuple[Tensor, ...] = (), **options: Any) -> Any:
    """Enter the fused layer and PyG's, eager and compiled. Returns PyG's."""
    attention = "heads" in options
    # PyG advises preparing the graph outside compiled code, where it would break the trace.
    unprepared = {"add_self_loops" if attention else "normalize": False}
    stock = getattr(pyg, case.layer)(*args, **options)
    fused = getattr(nk.nn, case.layer)(*args, **options)
    bare = getattr(pyg, case.layer)(*args, **options, **unprepared)
    for conv in (fused, bare):
        conv.load_state_dict(stock.state_dict(keep_vars=True), assign=True)
    case.modules.extend([stock, fused, bare])

    def compiled() -> Forward:
        edges: tuple[Tensor, ...] = (case.edge_index,)
        if attention:
            edges = (_with_loops(case),)
        elif case.layer != "SAGEConv":
            edges = weighted(case, "sym")
        conv = compile_fixed(bare)
        return lambda x: conv(x, *extra, *edges)

    case.contenders[FUSED] = lambda: lambda x: fused(x, *extra, case.edge_index)
    case.contenders[PYG] = lambda: lambda x: stock(x, *extra, case.edge_index)
    case.contenders[PYG_COMPILED] = compiled
    return stock


def _with_loops(case: Case) -> Tensor:
    return unfused.with_loops(case.edge_index, case.graph.num_nodes)


def _attention(case: Case) -> None:
    channels, heads = case.shape.channels, case.shape.heads
    conv = _drop_in(case, channels, channels // heads, heads=heads)
    dynamic = case.layer == "GATv2Conv"
    case.products, case.gathers = (2, 4) if dynamic else (1, 3)

    def by_dgl() -> Forward:
        ops, graph = unfused.dgl_graph(_with_loops(case), case.graph.num_nodes)

        def forward(x: Tensor) -> Tensor:
            x_src = (conv.lin_l if dynamic else conv.lin)(x).unflatten(1, (heads, -1))
            if dynamic:
                pairs = ops.u_add_v(graph, x_src, conv.lin_r(x).view_as(x_src))
                score = (functional.leaky_relu(pairs, 0.2) * conv.att).sum(-1, keepdim=True)
            else:
                ends = [(x_src * att).sum(-1, keepdim=True) for att in (conv.att_src, conv.att_dst)]
                score = functional.leaky_relu(ops.u_add_v(graph, *ends), 0.2)
            out = ops.u_mul_e_sum(graph, x_src, ops.edge_softmax(graph, score))
            return out.flatten(1) + conv.bias

        return forward

    case.contenders[DGL] = by_dgl


def _gcn(case: Case) -> None:
    conv = _drop_in(case, case.shape.channels, case.shape.channels)
    case.products = 1
    cached_products(case, "sym", lambda x, h: functional.linear(h, conv.lin.weight, conv.bias))


def _sage(case: Case) -> None:
    conv = _drop_in(case, case.shape.channels, case.shape.channels)
    case.products = 2
    cached_products(case, "mean", lambda x, h: conv.lin_l(h) + conv.lin_r(x))


def _gcn2(case: Case) -> None:
    x_0 = case.features()
    conv = _drop_in(case, case.shape.channels, extra=(x_0,), alpha=0.1, theta=0.5, layer=2)
    case.products = 1

    def tail(x: Tensor, h: Tensor) -> Tensor:
        mix = torch.lerp(h, x_0, conv.alpha)
        return torch.addmm(mix, mix, conv.weight1, beta=1 - conv.beta, alpha=conv.beta)

    cached_products(case, "sym", tail)


def _nasc(case: Case) -> None:
    skip = "res" if case.layer == RESIDUAL else "nasc"
    dropout = 0.5 if case.layer == NASC_DROPOUT else 0.0
    conv = nk.nn.NASCConv(case.shape.channels, alpha="node", skip=skip, dropout=dropout)
    gather = pyg.SimpleConv()
    case.modules.append(conv)
    case.products, case.has_dropout = 1, dropout > 0

    def by_pyg(x: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
        return nasc_tail(conv, x, gather(x, edge_index, weight))

    def compiled() -> Forward:
        layer, edges = compile_fixed(by_pyg), weighted(case, "sym")
        return lambda x: layer(x, *edges)

    case.contenders[FUSED] = lambda: lambda x: conv(x, case.edge_index)
    case.contenders[PYG] = lambda: lambda x: by_pyg(x, *weighted(case, "sym"))
    case.contenders[PYG_COMPILED] = compiled
    cached_products(case, "sym", partial(nasc_tail, conv))


def _wrapped(case: Case) -> None:
    channels, heads = case.shape.channels, case.shape.heads
    stock = pyg.GATv2Conv(channels, channels // heads, heads)
    fused = nk.nn.GATv2Conv(channels, channels // heads, heads)
    fused.load_state_dict(stock.state_dict(keep_vars=True), assign=True)
    layer, mean = nk.nn.WithNASC(fused, channels, **WRAPPED[case.layer]), pyg.SimpleConv("mean")
    case.modules.append(layer)
    case.products, case.gathers = 2, 6 if case.layer == "WithNASC" else 4

    def by_pyg(x: Tensor) -> Tensor:
        y = stock(x, case.edge_index)
        if layer.lin_gate is None:
            return y.relu() + x
        h = y - stock.bias if layer.neighbors == "own" else mean(x, case.edge_index)
        return y.relu() + torch.lerp(h, x, layer.lin_gate(torch.cat([x, h], dim=1)).sigmoid())

    case.contenders[FUSED] = lambda: lambda x: layer(x, case.edge_index)
    case.contenders[PYG] = lambda: by_pyg


def _spmm(case: Case) -> None:
    nodes = case.graph.num_nodes
    weight = torch.rand(case.graph.num_edges, device=case.shape.device).to(case.shape.dtype)

    def fused() -> Forward:
        graph = nk.Graph.from_edge_index(case.edge_index, nodes)
        return lambda x: nk.ops.spmm(x, graph, edge_weight=weight)

    def by_dgl() -> Forward:
        ops, graph = unfused.dgl_graph(case.edge_index, nodes)
        return lambda x: ops.u_mul_e_sum(graph, x, weight.unsqueeze(1))

    case.contenders[FUSED] = fused
    case.contenders[CSR] = lambda: unfused.csr_product(case.edge_index, weight, nodes, nodes)
    case.contenders[DGL] = by_dgl


OWN_LAYERS: dict[str, Callable[[Case], None]] = {
    "GATv2Conv": _attention,
    "GATConv": _attention,
    "GCNConv": _gcn,
    "SAGEConv": _sage,
    "GCN2Conv": _gcn2,
    NASC: _nasc,
    RESIDUAL: _nasc,
    "spmm": _spmm,
}
LAYERS = OWN_LAYERS | {NASC_DROPOUT: _nasc} | dict.fromkeys(WRAPPED, _wrapped) | generic.LAYERS
