"""PyG's conv layers that run without optional packages, built as their papers and examples do."""

from typing import Any

import torch
import torch_geometric.nn.conv as convs
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import MLP

TWINS = ("GCNConv", "SAGEConv", "GCN2Conv", "GATConv", "GATv2Conv")
OWN_LAYER = "MyConv"

EDGE_FEATURES, KINDS = 4, 3
RELATION = ("node", "to", "node")
_WITH_EDGES = "ResGatedGraphConv-edges TransformerConv-edges"  # Beside the forms without.
_LEFT_OUT = """MessagePassing CuGraphGATConv CuGraphRGCNConv CuGraphSAGEConv DynamicEdgeConv
    FusedGATConv GravNetConv PANConv SplineConv XConv"""


class MyConv(convs.MessagePassing):
    """The README's example of a user's own layer."""

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return (x_i + x_j).sigmoid() * x_j


def names() -> list[str]:
    return sorted({*convs.__all__, *_WITH_EDGES.split()} - set(_LEFT_OUT.split()))


def make_layer(name: str, width: int) -> Module:
    """The layer with `width` channels in and out. `MLP` has ReLU, and by default batch norm."""
    cls = MyConv if name == OWN_LAYER else getattr(convs, name.removesuffix("-edges"))
    both, rank, types = (width, width), EDGE_FEATURES, (["node"], [RELATION])
    heads = 1 if width % 4 else 4
    split = (width, width // heads, heads)

    def net(*sizes: int, **options: Any) -> Module:
        return MLP(list(sizes), norm=None, **options)

    recipes: dict[str, Any] = {
        "AGNNConv LGConv SimpleConv WLConv WLConvContinuous": cls,
        "AntiSymmetricConv FAConv": lambda: cls(width),
        "ChebConv FastRGCNConv RGATConv RGCNConv": lambda: cls(*both, KINDS),
        "GATConv GATv2Conv SuperGATConv TransformerConv": lambda: cls(*split),
        "HANConv HGTConv": lambda: cls(*both, types, heads),
        "APPNP": lambda: cls(10, 0.1),
        "ARMAConv": lambda: cls(*both, num_stacks=3, num_layers=2, shared_weights=True),
        "CGConv": lambda: cls(width, rank, batch_norm=True),
        "DNAConv": lambda: cls(width, heads, groups=heads),
        "DirGNNConv": lambda: cls(convs.SAGEConv(*both)),
        "EGConv": lambda: cls(*both, ["sum", "mean", "max"], heads),
        "EdgeConv": lambda: cls(MLP([2 * width, *both])),
        "FeaStConv": lambda: cls(*both, heads),
        "GCN2Conv": lambda: cls(width, 0.1, 0.5, layer=2),
        "GENConv": lambda: cls(*both, learn_t=True, norm="layer"),
        "GINConv": lambda: cls(MLP([width, *both])),
        "GINEConv": lambda: cls(net(width, *both)),
        "GMMConv": lambda: cls(*both, rank, 3),
        "GPSConv": lambda: cls(width, convs.GINConv(net(width, *both)), heads),
        "GatedGraphConv": lambda: cls(width, 2),
        "HEATConv": lambda: cls(*split[:2], KINDS, KINDS, 5, rank, 5, heads),
        "HeteroConv": lambda: cls({RELATION: convs.SAGEConv(*both)}),
        "NNConv": lambda: cls(*both, net(rank, 128, width * width), "mean"),
        "PDNConv": lambda: cls(*both, rank, 8),
        "PNAConv": lambda: cls(
            *both,
            ["mean", "min", "max", "std"],
            ["identity", "amplification", "attenuation"],
            torch.arange(6),
            edge_dim=rank,
            towers=heads,
            divide_input=True,
        ),
        "PPFConv": lambda: cls(MLP([width + 4, *both])),
        "PointGNNConv": lambda: cls(net(*both, 3), net(width + 3, *both), net(width, *both)),
        "PointNetConv": lambda: cls(MLP([width + 3, width, *both]), add_self_loops=False),
        "PointTransformerConv": lambda: cls(
            *both, net(3, 64, width, plain_last=False), net(width, 64, width, plain_last=False)
        ),
        "ResGatedGraphConv-edges": lambda: cls(*both, edge_dim=rank),
        "SGConv": lambda: cls(*both, K=2),
        "SSGConv": lambda: cls(*both, 0.05, K=16),
        "SignedConv": lambda: cls(*both, True),
        "TransformerConv-edges": lambda: cls(*split, edge_dim=rank),
        OWN_LAYER: lambda: cls("mean"),
    }
    layer: Module = entry(recipes, name, lambda: cls(*both))()
    return layer


def make_inputs(name: str, x: Tensor, edge_index: Tensor) -> tuple[Any, ...]:
    """The layer's arguments. Whatever it needs beside `x` and the edges is drawn at random."""
    nodes, edges = x.size(0), edge_index.size(1)

    def kinds(count: int) -> Tensor:
        return torch.randint(KINDS, (count,), device=x.device)

    attr, (pos, normal) = (
        x.new_empty(edges, EDGE_FEATURES).uniform_(),
        x.new_empty(2, nodes, 3).normal_(),
    )
    if name in ("GENConv", "GINEConv"):  # Models embed the edges' features before these.
        return x, edge_index, x.new_empty(edges, x.size(1)).normal_()
    around = torch.arange(nodes, device=x.device).repeat_interleave(4)
    inputs: dict[str, tuple[Any, ...]] = {
        f"CGConv GMMConv NNConv PDNConv PNAConv {_WITH_EDGES}": (x, edge_index, attr),
        "FastRGCNConv RGATConv RGCNConv": (x, edge_index, kinds(edges)),
        "FAConv GCN2Conv": (x, x, edge_index),
        "HANConv HGTConv HeteroConv": ({"node": x}, {RELATION: edge_index}),
        "PointGNNConv PointNetConv PointTransformerConv": (x, pos, edge_index),
        "DNAConv": (torch.stack([x, x.flip(0)], 1).detach().requires_grad_(), edge_index),
        "HEATConv": (x, edge_index, kinds(nodes), kinds(edges), attr),
        "MeshCNNConv": (x, torch.stack([around, torch.randint_like(around, nodes)])),
        "PPFConv": (x, pos, normal, edge_index),
        "SignedConv": (x, edge_index, edge_index.flip(0)),
        "WLConv": (kinds(nodes), edge_index),
    }
    found: tuple[Any, ...] = entry(inputs, name, (x, edge_index))
    return found


def entry(table: dict[str, Any], name: str, default: Any) -> Any:
    """The value whose key, a list of words, has this name."""
    return next((value for key, value in table.items() if name in key.split()), default)
