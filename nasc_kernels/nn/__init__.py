"""Layers: drop-in subclasses of PyG's, and those of the NASC and FDGATII papers."""

from nasc_kernels.nn.fdgatii_conv import FDGATIIConv
from nasc_kernels.nn.gat_conv import GATConv
from nasc_kernels.nn.gatv2_conv import GATv2Conv
from nasc_kernels.nn.gcn2_conv import GCN2Conv
from nasc_kernels.nn.gcn_conv import GCNConv
from nasc_kernels.nn.nasc_conv import NASCConv
from nasc_kernels.nn.rgcn_conv import FastRGCNConv, RGCNConv
from nasc_kernels.nn.sage_conv import SAGEConv
from nasc_kernels.nn.with_nasc import WithNASC

__all__ = [
    "FDGATIIConv",
    "FastRGCNConv",
    "GATConv",
    "GATv2Conv",
    "GCN2Conv",
    "GCNConv",
    "NASCConv",
    "RGCNConv",
    "SAGEConv",
    "WithNASC",
]
