"""The benchmark cases: for each layer, one set of weights and inputs and every contender."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.utils import add_self_loops, remove_self_loops

import nasc_kernels as nk
from nasc_kernels.bench.cases import unfused
from nasc_kernels.bench.cases.graphs import Workload

FUSED = "fused"
PYG = "PyG"
PYG_COMPILED = "PyG, compiled"
CSR = "CSR"
CSR_COMPILED = "CSR, compiled tail"
DGL = "DGL"
EAGER: tuple[str, ...] = (FUSED, PYG, CSR, DGL)
BASELINES = {
    "pyg": PYG,
    "pyg-compiled": PYG_COMPILED,
    "csr": CSR,
    "csr-compiled": CSR_COMPILED,
    "dgl": DGL,
}
CONTENDERS = (FUSED, *BASELINES.values())

NASC = "NASCConv"
RESIDUAL = "residual"

Forward = Callable[[Tensor], Tensor]

_compile = partial(torch.compile, dynamic=False)  # Fixed shapes give the compiler's best code.


@dataclass(frozen=True)
class Shape:
    """Where and at what size a case runs. Attention layers split the channels among the heads."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    channels: int = 128
    heads: int = 4


@dataclass
class Case:
    """One layer on one graph.

    Attributes:
        modules: They hold the parameters, which all contenders share.
        contenders: Each prepares its form of the graph and returns the forward pass.
        products: How many nodes × channels × channels products the forward pass needs.
        gathers: How many feature rows an edge reads, forward and backward together.
    """

    layer: str
    graph: Workload
    shape: Shape
    products: int = 0
    gathers: int = 2
    has_dropout: bool = False
    modules: nn.ModuleList = field(default_factory=nn.ModuleList)
    contenders: dict[str, Callable[[], Forward]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        torch.manual_seed(0)
        self.edge_index = self.graph.edge_index.to(self.shape.device)
        self.x = self.features().requires_grad_()
        self.grad_out = self.features()
        self.prepared: dict[str, Forward] = {}

    @property
    def cheapest_baseline(self) -> str:
        """The contender to compare with when only one is wanted."""
        return CSR if CSR in self.contenders else PYG

    def prepare(self, name: str) -> Forward:
        self.prepared[name] = self.contenders[name]()
        return self.prepared[name]

    def features(self) -> Tensor:
        values = torch.randn(self.graph.num_nodes, self.shape.channels, device=self.shape.device)
        return values.to(self.shape.dtype)

    def step(self, forward: Forward) -> tuple[Tensor, ...]:
        """Forward and backward: the output, then the gradients of `x` and of each parameter."""
        out = forward(self.x)
        leaves = [self.x, *self.modules.parameters()]
        return out.detach(), *torch.autograd.grad(out, leaves, self.grad_out)


def make_case(layer: str, graph: Workload, shape: Shape) -> Case:
    case = Case(layer, graph, shape)
    LAYERS[layer](case)
    case.modules.to(shape.device, shape.dtype)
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
            edges = _weighted(case, "sym")
        conv = _compile(bare)
        return lambda x: conv(x, *extra, *edges)

    case.contenders[FUSED] = lambda: lambda x: fused(x, *extra, case.edge_index)
    case.contenders[PYG] = lambda: lambda x: stock(x, *extra, case.edge_index)
    case.contenders[PYG_COMPILED] = compiled
    return stock


def _with_loops(case: Case) -> Tensor:
    return add_self_loops(remove_self_loops(case.edge_index)[0], num_nodes=case.graph.num_nodes)[0]


def _weighted(case: Case, norm: str) -> tuple[Tensor, Tensor]:
    edge_index, weight = unfused.normalised(case.edge_index, case.graph.num_nodes, norm)
    return edge_index, weight.to(case.shape.dtype)


def _cached_products(case: Case, norm: str, tail: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Enter the contenders that compute `tail(x, Â x)` with a sparse product prepared once."""
    nodes = case.graph.num_nodes

    def by_csr(finish: Callable[[Tensor, Tensor], Tensor]) -> Forward:
        product = unfused.csr_product(*_weighted(case, norm), nodes, nodes)
        return lambda x: finish(x, product(x))

    def by_dgl() -> Forward:
        product = unfused.dgl_product(case.edge_index, nodes, norm, case.shape.dtype)
        return lambda x: tail(x, product(x))

    case.contenders[CSR] = lambda: by_csr(tail)
    case.contenders[CSR_COMPILED] = lambda: by_csr(_compile(tail))
    case.contenders[DGL] = by_dgl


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
    _cached_products(case, "sym", lambda x, h: functional.linear(h, conv.lin.weight, conv.bias))


def _sage(case: Case) -> None:
    conv = _drop_in(case, case.shape.channels, case.shape.channels)
    case.products = 2
    _cached_products(case, "mean", lambda x, h: conv.lin_l(h) + conv.lin_r(x))


def _gcn2(case: Case) -> None:
    x_0 = case.features()
    conv = _drop_in(case, case.shape.channels, extra=(x_0,), alpha=0.1, theta=0.5, layer=2)
    case.products = 1

    def tail(x: Tensor, h: Tensor) -> Tensor:
        mix = torch.lerp(h, x_0, conv.alpha)
        return torch.addmm(mix, mix, conv.weight1, beta=1 - conv.beta, alpha=conv.beta)

    _cached_products(case, "sym", tail)


def _nasc(case: Case) -> None:
    skip = "nasc" if case.layer == NASC else "res"
    conv = nk.nn.NASCConv(case.shape.channels, alpha="node", skip=skip, dropout=0.5)
    gather = pyg.SimpleConv()
    case.modules.append(conv)
    case.products, case.has_dropout = 1, True

    def by_pyg(x: Tensor, edge_index: Tensor, weight: Tensor) -> Tensor:
        return nasc_tail(conv, x, gather(x, edge_index, weight))

    def compiled() -> Forward:
        layer, edges = _compile(by_pyg), _weighted(case, "sym")
        return lambda x: layer(x, *edges)

    case.contenders[FUSED] = lambda: lambda x: conv(x, case.edge_index)
    case.contenders[PYG] = lambda: lambda x: by_pyg(x, *_weighted(case, "sym"))
    case.contenders[PYG_COMPILED] = compiled
    _cached_products(case, "sym", partial(nasc_tail, conv))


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


LAYERS: dict[str, Callable[[Case], None]] = {
    "GATv2Conv": _attention,
    "GATConv": _attention,
    "GCNConv": _gcn,
    "SAGEConv": _sage,
    "GCN2Conv": _gcn2,
    NASC: _nasc,
    RESIDUAL: _nasc,
    "spmm": _spmm,
}
