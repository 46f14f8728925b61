"""`python -m bench.gpu.parity`: every layer on the GPU against PyG's path in fp64 on the CPU.

It needs no test framework.
"""

import copy
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

import nasc_kernels as nk
from nasc_kernels.train import NeighborSampler

BOUND = 1e-4  # On the error's norm, relative to the result's.


class Typed(pyg.MessagePassing):
    """Messages that read two rows by the edge's type."""

    def __init__(self, types: int) -> None:
        super().__init__("mean")
        self.scale, self.bond = (torch.nn.Embedding(types, 32) for _ in range(2))

    def forward(self, x: Any, edge_index: Tensor) -> Any:
        return self.propagate(edge_index, x=x)

    def message(self, x_j: Tensor, edge_index_j: Tensor, index: Tensor) -> Tensor:
        types = (edge_index_j + index) % self.bond.num_embeddings
        return torch.nn.functional.elu(x_j * self.scale(types) + self.bond(types))


LAYERS: dict[str, Callable[[int], torch.nn.Module]] = {
    "GCNConv": partial(nk.nn.GCNConv, 32),
    "SAGEConv": partial(nk.nn.SAGEConv, 32),
    "GATConv": partial(nk.nn.GATConv, 32),
    "GATv2Conv": partial(nk.nn.GATv2Conv, 32, heads=2),
    "NASCConv": lambda width: nk.nn.NASCConv(
        32, None if width == 32 else width, act="tanh", dropout=1e-9
    ),
    "SAGEConv with max": partial(nk.nn.SAGEConv, 32, aggr="max"),
    "TransformerConv": lambda width: nk.fuse(pyg.TransformerConv(32, width, 2, bias=False)),
    "ResGatedGraphConv": lambda width: nk.fuse(pyg.ResGatedGraphConv(32, width)),
    "GINEConv": lambda width: nk.fuse(pyg.GINEConv(torch.nn.Linear(32, width), edge_dim=1)),
    "GENConv": lambda width: nk.fuse(pyg.GENConv(32, width, learn_t=True, norm=None)),
    "CGConv": lambda width: nk.fuse(pyg.CGConv(32, width % 2, "mean")),
    "FiLMConv": lambda width: nk.fuse(pyg.FiLMConv(32, width, act=torch.nn.GELU())),
    "rows by type": lambda types: nk.fuse(Typed(types)),
}


def graphs(nodes: int, device: str) -> Iterator[tuple[str, int, Tensor | nk.Graph]]:
    """Each graph's name, its number of sources, and its edges."""
    edges = torch.randint(nodes, (2, 4 * nodes), device=device)
    yield "short rows", nodes, edges
    hubs = torch.cat([edges, edges * (torch.rand(edges.shape, device=device) < 0.7)], dim=1)
    yield "hubs and loops", nodes, hubs
    sources, (block,), _ = NeighborSampler(hubs, nodes).sample(torch.arange(nodes // 2), [5])
    yield "a sampled block", sources.numel(), block


def error_of(name: str, width: int, rows: int, edges: Tensor | nk.Graph) -> float:
    """The largest relative error of the output and the gradients."""
    conv, x = LAYERS[name](width), torch.randn(rows, 32)
    weight = torch.rand(edges.num_edges if isinstance(edges, nk.Graph) else edges.size(1)) + 0.5

    def results(
        conv: torch.nn.Module, edges: Tensor | nk.Graph, dtype: torch.dtype
    ) -> list[Tensor]:
        conv, own = conv.to(edges.device, dtype), x.to(edges.device, dtype).requires_grad_()
        has_features = name == "GINEConv" or bool(name == "CGConv" and conv.dim)
        shape = (-1, 1) if has_features else (-1,)
        given = [weight.to(own).view(shape).requires_grad_()] * (has_features or name == "NASCConv")
        pair = (own, own[: edges.num_targets]) if isinstance(edges, nk.Graph) else own
        if name == "GATv2Conv":
            out, (_, attention) = conv(pair, edges, return_attention_weights=True)
            outputs = [out, attention]
        else:
            outputs = [conv(pair, edges, *given)]
        loss = torch.stack([out.sin().sum() for out in outputs]).sum()
        found = [*outputs, *torch.autograd.grad(loss, [own, *given, *conv.parameters()])]
        return [t.detach().cpu().double() for t in found]

    stock: Any = copy.deepcopy(conv)
    stock.register_propagate_forward_pre_hook(lambda *_: None)
    at_any_size = nk.use_backend("triton" if edges.device.type == "cuda" else "cpu")
    with at_any_size, nk.record_calls() as calls:
        found = results(conv, edges, torch.float32)
    if calls.fallbacks or not calls.fused:
        raise RuntimeError(f"no kernel ran: {calls.fallbacks}")
    with nk.use_backend("reference"):
        exact = results(stock, edges.to("cpu"), torch.float64)
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
    return float(torch.stack(errors).max())


def main(nodes: int = 3000, device: str = "cuda", widths: tuple[int, ...] = (32, 7)) -> int:
    torch.manual_seed(0)
    faults = 0
    for graph, rows, edges in graphs(nodes, device):
        for name, width in [(name, width) for name in LAYERS for width in widths]:
            if name == "GCNConv" and isinstance(edges, nk.Graph):
                continue
            try:
                error = error_of(name, width, rows, edges)
            except Exception:  # The other cases still tell something, and GPU time may be short.
                traceback.print_exc()
                error = float("nan")
            faults += not error <= BOUND
            verdict = "ok" if error <= BOUND else "WRONG"
            print(f"{verdict:6}{name} to {width} channels, {graph}: error {error:.1e}", flush=True)
    return int(faults > 0)


if __name__ == "__main__":
    raise SystemExit(main())
