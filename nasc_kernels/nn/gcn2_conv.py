"""PyG's GCN2Conv, with the initial residual in the propagation kernel."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from nasc_kernels.nn.gcn_edges import gcn_options
from nasc_kernels.nn.linear import identity_mapped
from nasc_kernels.nn.links import densified
from nasc_kernels.nn.routing import falls_back, for_pyg
from nasc_kernels.ops.spmm import propagate
from nasc_kernels.runtime import checks


class GCN2Conv(pyg.GCN2Conv):
    """`((1 − α) Â x + α x₀) ((1 − β) I + β W)`, as `torch_geometric.nn.GCN2Conv`."""

    # propagate_type: (x: Tensor, edge_weight: OptTensor)
    propagate = pyg.MessagePassing.propagate  # Or PyG would ignore explainers' masks.

    def forward(
        self, x: Tensor, x_0: Tensor, edge_index: Any, edge_weight: Tensor | None = None
    ) -> Tensor:
        learned = "alpha is a tensor" if isinstance(self.alpha, Tensor) else None
        if falls_back(self, pyg.GCN2Conv, x, edge_index, learned):
            return super().forward(x, x_0, for_pyg(edge_index), edge_weight)
        x, x_0 = densified(x), densified(x_0)
        options, dtype = gcn_options(self, x, edge_index, edge_weight, improved=False)
        options.update(scale=1.0 - self.alpha, out_dtype=torch.promote_types(dtype, x.dtype))
        rows = x.size(0) if options["num_targets"] is None else options["num_targets"]
        if x_0.size(0) > rows:
            x_0 = x_0[:rows]
        checks.check_beside("x_0", x_0, x, (rows, x.size(-1)))
        if self.weight2 is None:
            mixed = propagate(x, addend=x_0, addend_scale=float(self.alpha), **options)
            return identity_mapped(mixed, self.weight1, self.beta)
        out = identity_mapped(propagate(x, **options), self.weight1, self.beta)
        return out.add_(identity_mapped(x_0, self.weight2, self.beta, self.alpha))
