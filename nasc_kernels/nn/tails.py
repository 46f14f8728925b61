"""The rest of each PyG layer that begins with NASC's h, so that the edges are swept only once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from nasc_kernels.messages.subclass import stock_class
from nasc_kernels.nn.gcn_conv import GCNConv
from nasc_kernels.nn.linear import is_plain_linear, project
from nasc_kernels.nn.routing import layer_reason, takes_mean
from nasc_kernels.nn.sage_conv import SAGEConv
from nasc_kernels.runtime.compat import has_global_hooks, has_hooks

Tail = Callable[[Any, Tensor, Tensor], Tensor]  # Gives y from the layer, h and the targets' x.


def tail_of(conv: torch.nn.Module, neighbors: str, is_weighted: bool) -> Tail | None:
    """The tail of a layer whose own aggregate is `neighbors`, and whose steps nobody watches."""
    cls: Any = type(conv)
    cls = pyg.SAGEConv if cls is SAGEConv else pyg.GCNConv if cls is GCNConv else cls
    cls, layer = stock_class(cls) or cls, conv
    if cls not in _TAILS or has_hooks(conv) or has_global_hooks() or "forward" in conv.__dict__:
        return None
    return (
        _TAILS[cls]
        if not layer_reason(layer, cls) and _fits(layer, cls, neighbors, is_weighted)
        else None
    )


def _fits(conv: Any, cls: type, neighbors: str, is_weighted: bool) -> bool:
    if cls in (pyg.GCNConv, pyg.SGConv):
        if neighbors != "sym" or takes_mean(conv) or conv.cached or not conv.add_self_loops:
            return False
        if cls is pyg.SGConv:
            return bool(conv.K == 1)
        # Â (x W) is (Â x) W only for a plain product.
        return (
            conv.normalize
            and not conv.improved
            and is_plain_linear(conv.lin)
            and conv.lin.bias is None
        )
    if neighbors != "mean" or not takes_mean(conv) or (cls is pyg.SAGEConv and conv.project):
        return False
    return cls is pyg.GraphConv or not is_weighted


def _gcn(conv: pyg.GCNConv, h: Tensor, x: Tensor) -> Tensor:
    y = project(conv.lin, h)
    return y if conv.bias is None else y + conv.bias


def _sage(conv: pyg.SAGEConv, h: Tensor, x: Tensor) -> Tensor:
    y = project(conv.lin_l, h)
    y = y + project(conv.lin_r, x) if conv.root_weight else y
    return torch.nn.functional.normalize(y, dim=-1) if conv.normalize else y


_TAILS: dict[type, Tail] = {
    pyg.GCNConv: _gcn,
    pyg.SAGEConv: _sage,
    pyg.SGConv: lambda conv, h, x: project(conv.lin, h),
    pyg.GraphConv: lambda conv, h, x: project(conv.lin_rel, h) + project(conv.lin_root, x),
    pyg.GINConv: lambda conv, h, x: conv.nn(h + (1 + conv.eps) * x),
}
