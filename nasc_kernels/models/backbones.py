"""The PyG layers that `NASC` can wrap, by name."""

from __future__ import annotations

from typing import Any

import torch
import torch_geometric.nn as pyg

from nasc_kernels.capture.subclass import fused_class
from nasc_kernels.nn import GATConv, GATv2Conv, WithNASC
from nasc_kernels.runtime.checks import check_positive
from nasc_kernels.runtime.compat import retype

BACKBONES = ("gcn", "sage", "gat", "gatv2", "gin", "transformer")  # The first two are NASCConv's.


def wrapped_layer(
    backbone: str,
    inputs: int,
    outputs: int,
    heads: int,
    edge_dim: int | None,
    flow: str,
    add_self_loops: bool,
    **mixing: Any,
) -> WithNASC:
    """The fused layer of this name, inside `WithNASC` with the options `mixing`."""
    check_positive(heads=heads)
    if outputs % heads:
        raise ValueError(f"heads must divide hidden_channels, got {heads} and {outputs}")
    shape, options = (inputs, outputs // heads, heads), {"edge_dim": edge_dim, "flow": flow}
    if backbone in ("gat", "gatv2"):
        kind = GATConv if backbone == "gat" else GATv2Conv
        conv = kind(*shape, add_self_loops=add_self_loops, **options)
    else:
        if backbone == "gin":
            first, second = torch.nn.Linear(inputs, outputs), torch.nn.Linear(outputs, outputs)
            conv = pyg.GINConv(torch.nn.Sequential(first, torch.nn.ReLU(), second), flow=flow)
        else:
            conv = pyg.TransformerConv(*shape, **options)
        stock: type = type(conv)
        retype(conv, fused_class(stock))
    layer = WithNASC(conv, inputs, out_channels=outputs, **mixing)
    if layer._is_lazy():  # The width of the layer's own aggregate is known here.
        layer._set_widths(inputs, inputs, inputs if backbone == "gin" else outputs)
    return layer
