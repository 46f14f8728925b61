"""The rest of each PyG layer that begins with NASC's h, so that the edges are swept only once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import GCNConv
from torch_geometric.nn.conv.gin_conv import GINConv
from torch_geometric.nn.conv.graph_conv import GraphConv
from torch_geometric.nn.conv.sage_conv import SAGEConv
from torch_geometric.nn.conv.sg_conv import SGConv

from nasc_kernels.messages.subclass import stock_class
from nasc_kernels.nn import gcn_conv, sage_conv
from nasc_kernels.nn.linear import is_plain_linear, project
from nasc_kernels.nn.twin import takes_mean
from nasc_kernels.routing.twins import by_layer
from nasc_kernels.runtime.compat import has_global_hooks, has_hooks

Tail = Callable[[Any, Tensor, Tensor], Tensor]  # Gives y from the layer, h and the targets' x.


def tail_of(conv: torch.nn.Module, neighbors: str, is_weighted: bool) -> Tail | None:
    """The tail of a layer whose own aggregate is `neighbors`, and whose steps nobody watches."""
    cls: Any = type(conv)
    cls = SAGEConv if cls is sage_conv.SAGEConv else GCNConv if cls is gcn_conv.GCNConv else cls
    cls, layer = stock_class(cls) or cls, conv
    if cls not in _TAILS or has_hooks(conv) or has_global_hooks() or "forward" in conv.__dict__:
        return None
    return (
        _TAILS[cls]
        if by_layer(layer, cls) is None and _fits(layer, cls, neighbors, is_weighted)
        else None
    )


def _fits(conv: Any, cls: type, neighbors: str, is_weighted: bool) -> bool:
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


def _gcn(conv: GCNConv, h: Tensor, x: Tensor) -> Tensor:
    y = project(conv.lin, h)
    return y if conv.bias is None else y + conv.bias


def _sage(conv: SAGEConv, h: Tensor, x: Tensor) -> Tensor:
    y = project(conv.lin_l, h)
    y = y + project(conv.lin_r, x) if conv.root_weight else y
    return torch.nn.functional.normalize(y, dim=-1) if conv.normalize else y


_TAILS: dict[type, Tail] = {
    GCNConv: _gcn,
    SAGEConv: _sage,
    SGConv: lambda conv, h, x: project(conv.lin, h),
    GraphConv: lambda conv, h, x: project(conv.lin_rel, h) + project(conv.lin_root, x),
    GINConv: lambda conv, h, x: conv.nn(h + (1 + conv.eps) * x),
}
