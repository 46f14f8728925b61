"""The PyG layers that begin by computing NASC's h, and so can take it from `WithNASC`."""

from __future__ import annotations

import torch
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.gcn_conv import GCNConv
from torch_geometric.nn.conv.gin_conv import GINConv
from torch_geometric.nn.conv.graph_conv import GraphConv
from torch_geometric.nn.conv.sage_conv import SAGEConv
from torch_geometric.nn.conv.sg_conv import SGConv

from nasc_kernels.capture.forward import stock_class
from nasc_kernels.nn import gcn_conv, sage_conv
from nasc_kernels.nn.linear import is_plain_linear
from nasc_kernels.nn.twin import takes_mean
from nasc_kernels.routing.twins import by_layer
from nasc_kernels.runtime.compat import has_global_hooks, has_hooks


def begins_with(conv: torch.nn.Module, neighbors: str, is_weighted: bool) -> bool:
    """Whether this is a fused layer whose aggregate is `neighbors`, and which nobody watches."""
    own: type = type(conv)
    cls = SAGEConv if own is sage_conv.SAGEConv else GCNConv if own is gcn_conv.GCNConv else None
    cls = cls or stock_class(own)
    if cls not in (GCNConv, SGConv, SAGEConv, GraphConv, GINConv):
        return False
    if has_hooks(conv) or has_global_hooks() or "forward" in conv.__dict__:
        return False
    return by_layer(conv, cls) is None and _fits(conv, cls, neighbors, is_weighted)


def takes_one_set(conv: torch.nn.Module) -> bool:
    """Whether this layer refuses a pair of sources and targets."""
    return isinstance(conv, (GCNConv, SGConv))


def _fits(conv: MessagePassing, cls: type, neighbors: str, is_weighted: bool) -> bool:
    if cls in (GCNConv, SGConv):
        if neighbors != "sym" or takes_mean(conv) or conv.cached or not conv.add_self_loops:
            return False
        if cls is SGConv:
            return bool(conv.K == 1)
        # Â (x W) is (Â x) W only for a plain product.
        return (
            conv.normalize
            and not conv.improved
            and is_plain_linear(conv.lin)
            and conv.lin.bias is None
        )
    if neighbors != "mean" or not takes_mean(conv) or (cls is SAGEConv and conv.project):
        return False
    return cls is GraphConv or not is_weighted
