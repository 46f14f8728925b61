"""PyG's GCNConv on the propagation kernel."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from nasc_kernels.nn.gcn_edges import gcn_options
from nasc_kernels.nn.routing import falls_back, for_pyg, project
from nasc_kernels.ops.spmm import propagate


class GCNConv(pyg.GCNConv):
    """`Â x Wᵀ + b`, with the arguments and `state_dict` of `torch_geometric.nn.GCNConv`."""

    # propagate_type: (x: Tensor, edge_weight: OptTensor)
    propagate = pyg.MessagePassing.propagate  # Or PyG would ignore explainers' masks.

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        if not isinstance(x, Tensor) or falls_back(self, pyg.GCNConv, x, edge_index):
            return super().forward(x, for_pyg(edge_index), edge_weight)
        options, dtype = gcn_options(self, x, edge_index, edge_weight, self.improved)
        x = project(self.lin, x)
        dtype = torch.promote_types(dtype, x.dtype)
        if self.bias is not None:
            dtype = torch.promote_types(dtype, self.bias.dtype)
        return propagate(x, bias=self.bias, out_dtype=dtype, **options)
