"""Each of PyG's conv layers that runs without optional packages, in its smallest form."""

from typing import Any

import torch
import torch_geometric.nn.conv as convs
from torch import Tensor
from torch.nn import Linear, Module, Sequential, SiLU

_EDGE_FEATURES, _KINDS = 4, 3
_RELATION = ("node", "to", "node")
_LEFT_OUT = """MessagePassing CuGraphGATConv CuGraphRGCNConv CuGraphSAGEConv DynamicEdgeConv
    FusedGATConv GravNetConv PANConv SplineConv XConv"""


def names() -> list[str]:
    return sorted(set(convs.__all__) - set(_LEFT_OUT.split()))


def make_layer(name: str, width: int) -> Module:
    """The layer with `width` channels in and out, and its default options where it has them."""

    def net(inputs: int, outputs: int = width) -> Module:
        return Sequential(Linear(inputs, outputs), SiLU())

    both, rank, types = (width, width), _EDGE_FEATURES, (["node"], [_RELATION])
    arguments: dict[str, Any] = {
        "AGNNConv LGConv SimpleConv WLConv WLConvContinuous": lambda: (),
        "AntiSymmetricConv DNAConv FAConv": lambda: (width,),
        "ChebConv FastRGCNConv RGATConv RGCNConv": lambda: (*both, _KINDS),
        "HANConv HGTConv": lambda: (*both, types),
        "APPNP": lambda: (4, 0.2),
        "CGConv": lambda: (width, rank),
        "DirGNNConv": lambda: (convs.GraphConv(*both),),
        "EdgeConv": lambda: (net(2 * width),),
        "GCN2Conv": lambda: (width, 0.2),
        "GINConv": lambda: (net(width),),
        "GINEConv": lambda: (net(width), 0.1, True, rank),
        "GMMConv": lambda: (*both, rank, 3),
        "GPSConv": lambda: (width, convs.GINConv(net(width))),
        "GatedGraphConv": lambda: (width, 2),
        "HEATConv": lambda: (*both, _KINDS, _KINDS, 5, rank, 5),
        "HeteroConv": lambda: ({_RELATION: convs.GraphConv(*both)},),
        "NNConv": lambda: (*both, net(rank, width * width)),
        "PDNConv": lambda: (*both, rank, 8),
        "PNAConv": lambda: (*both, ["mean", "min", "std"], ["attenuation"], torch.arange(6)),
        "PPFConv": lambda: (net(width + 4),),
        "PointGNNConv": lambda: (net(width, 3), net(width + 3), net(width)),
        "PointNetConv": lambda: (net(width + 3),),
        "SSGConv": lambda: (*both, 0.2),
        "SignedConv": lambda: (*both, True),
    }
    layer: Module = getattr(convs, name)(*_entry(arguments, name, lambda: both)())
    return layer


def make_inputs(name: str, x: Tensor, edge_index: Tensor) -> tuple[Any, ...]:
    """The layer's arguments. Whatever it needs beside `x` and the edges is drawn at random."""
    nodes, edges = x.size(0), edge_index.size(1)

    def kinds(count: int) -> Tensor:
        return torch.randint(_KINDS, (count,), device=x.device)

    attr, (pos, normal) = (
        x.new_empty(edges, _EDGE_FEATURES).uniform_(),
        x.new_empty(2, nodes, 3).normal_(),
    )
    around = torch.arange(nodes, device=x.device).repeat_interleave(4)
    inputs: dict[str, tuple[Any, ...]] = {
        "CGConv GINEConv GMMConv NNConv PDNConv": (x, edge_index, attr),
        "FastRGCNConv RGATConv RGCNConv": (x, edge_index, kinds(edges)),
        "FAConv GCN2Conv": (x, x, edge_index),
        "HANConv HGTConv HeteroConv": ({"node": x}, {_RELATION: edge_index}),
        "PointGNNConv PointNetConv PointTransformerConv": (x, pos, edge_index),
        "DNAConv": (torch.stack([x, x.flip(0)], 1).detach().requires_grad_(), edge_index),
        "HEATConv": (x, edge_index, kinds(nodes), kinds(edges), attr),
        "MeshCNNConv": (x, torch.stack([around, torch.randint_like(around, nodes)])),
        "PPFConv": (x, pos, normal, edge_index),
        "SignedConv": (x, edge_index, edge_index.flip(0)),
        "WLConv": (kinds(nodes), edge_index),
    }
    found: tuple[Any, ...] = _entry(inputs, name, (x, edge_index))
    return found


def _entry(table: dict[str, Any], name: str, default: Any) -> Any:
    return next((value for key, value in table.items() if name in key.split()), default)
