"""`fuse` and `unfuse`: exchange a model's layers for their twins, in place."""

from __future__ import annotations

import warnings
from typing import TypeVar

import torch
import torch_geometric.nn as pyg
from torch.nn.utils import parametrize

from nasc_kernels.nn.gat_conv import GATConv
from nasc_kernels.nn.gatv2_conv import GATv2Conv
from nasc_kernels.nn.gcn2_conv import GCN2Conv
from nasc_kernels.nn.gcn_conv import GCNConv
from nasc_kernels.nn.sage_conv import SAGEConv
from nasc_kernels.runtime.compat import retype

Model = TypeVar("Model", bound=torch.nn.Module)

FUSED_TWIN: dict[type, type] = {
    pyg.GATConv: GATConv,
    pyg.GATv2Conv: GATv2Conv,
    pyg.GCN2Conv: GCN2Conv,
    pyg.GCNConv: GCNConv,
    pyg.SAGEConv: SAGEConv,
}
STOCK_TWIN = {fused: stock for stock, fused in FUSED_TWIN.items()}


def fuse(model: Model) -> Model:
    """Turn every GCNConv, SAGEConv, GCN2Conv, GATConv and GATv2Conv into its fused twin.

    The layers stay the same objects with the same parameters, so optimizers, tied weights and
    hooks carry on. Subclasses are left alone; so is a parametrized layer, with a warning.
    """
    return _swap(model, FUSED_TWIN)


def unfuse(model: Model) -> Model:
    """Turn those five layers back into PyG's own, as for a pickle that loads without us."""
    return _swap(model, STOCK_TWIN)


def _swap(model: Model, twins: dict[type, type]) -> Model:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, layer in model.named_modules():
        if type(layer) in twins:
            retype(layer, twins[type(layer)])
        elif parametrize.type_before_parametrizations(layer) in twins:
            warnings.warn(
                f"the layer {name or type(layer).__name__!r} is parametrized and stays as it is; "
                "swap it before registering the parametrization",
                stacklevel=3,
            )
    return model
