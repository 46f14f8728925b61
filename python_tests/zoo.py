"""The benchmarks' zoo of PyG's conv layers, with each layer in its smallest form."""

import torch
import torch_geometric.nn.conv as convs
from torch.nn import Linear, Sequential, SiLU

from nasc_kernels.bench.cases import zoo
from nasc_kernels.bench.cases.zoo import EDGE_FEATURES, KINDS, RELATION

_WITH_OPTIONS = """ARMAConv EGConv FeaStConv GATConv GATv2Conv GENConv PointTransformerConv SGConv
    SuperGATConv TransformerConv"""


def names():
    return [name for name in zoo.names() if name in convs.__all__]


def make_layer(name, width):
    """The layer with `width` channels in and out, and its default options where it has them."""

    def net(inputs, outputs=width):
        return Sequential(Linear(inputs, outputs), SiLU())

    both = width, width
    smaller = {
        _WITH_OPTIONS: lambda: both,
        "HANConv HGTConv": lambda: (*both, (["node"], [RELATION])),
        "APPNP": lambda: (4, 0.2),
        "CGConv": lambda: (width, EDGE_FEATURES),
        "DNAConv": lambda: (width,),
        "DirGNNConv": lambda: (convs.GraphConv(*both),),
        "EdgeConv": lambda: (net(2 * width),),
        "GCN2Conv": lambda: (width, 0.2),
        "GINConv": lambda: (net(width),),
        "GINEConv": lambda: (net(width), 0.1, True, EDGE_FEATURES),
        "GPSConv": lambda: (width, convs.GINConv(net(width))),
        "HEATConv": lambda: (*both, KINDS, KINDS, 5, EDGE_FEATURES, 5),
        "HeteroConv": lambda: ({RELATION: convs.GraphConv(*both)},),
        "NNConv": lambda: (*both, net(EDGE_FEATURES, width * width)),
        "PNAConv": lambda: (*both, ["mean", "min", "std"], ["attenuation"], torch.arange(6)),
        "PPFConv": lambda: (net(width + 4),),
        "PointGNNConv": lambda: (net(width, 3), net(width + 3), net(width)),
        "PointNetConv": lambda: (net(width + 3),),
        "SSGConv": lambda: (*both, 0.2),
    }
    arguments = zoo.entry(smaller, name, None)
    return getattr(convs, name)(*arguments()) if arguments else zoo.make_layer(name, width)


def make_inputs(name, x, edge_index):
    takes_the_same = {"GINEConv": "CGConv", "GENConv": "GINConv", "PNAConv": "GINConv"}
    return zoo.make_inputs(takes_the_same.get(name, name), x, edge_index)
