"""`Case`: for one layer, one set of weights and inputs and every contender."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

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

Forward = Callable[[Tensor], Tensor]

compile_fixed = partial(torch.compile, dynamic=False)  # Fixed shapes give the compiler's best code.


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


def weighted(case: Case, norm: str) -> tuple[Tensor, Tensor]:
    edge_index, weight = unfused.normalised(case.edge_index, case.graph.num_nodes, norm)
    return edge_index, weight.to(case.shape.dtype)


def cached_products(case: Case, norm: str, tail: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Enter the contenders that compute `tail(x, Â x)` with a sparse product prepared once."""
    nodes = case.graph.num_nodes

    def by_csr(finish: Callable[[Tensor, Tensor], Tensor]) -> Forward:
        product = unfused.csr_product(*weighted(case, norm), nodes, nodes)
        return lambda x: finish(x, product(x))

    def by_dgl() -> Forward:
        product = unfused.dgl_product(case.edge_index, nodes, norm, case.shape.dtype)
        return lambda x: tail(x, product(x))

    case.contenders[CSR] = lambda: by_csr(tail)
    case.contenders[CSR_COMPILED] = lambda: by_csr(compile_fixed(tail))
    case.contenders[DGL] = by_dgl
