"""PyG's SAGEConv on the propagation kernel."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import SparseTensor

from nasc_kernels.nn.links import count_targets, read_links, reversed_bipartite
from nasc_kernels.nn.routing import falls_back, for_pyg, is_adjacency, is_flipped, takes_mean
from nasc_kernels.ops.spmm import propagate


class SAGEConv(pyg.SAGEConv):
    """`W₁ mean_j x_j + W₂ x_i`, with the arguments and `state_dict` of PyG's `SAGEConv`."""

    # propagate_type: (x: OptPairTensor)
    propagate = pyg.MessagePassing.propagate  # Or PyG would ignore explainers' masks.

    def forward(self, x: Any, edge_index: Any, size: tuple[int, int] | None = None) -> Tensor:
        flip = is_flipped(self)
        if falls_back(self, pyg.SAGEConv, x, edge_index, reversed_bipartite(flip, x, size)):
            return super().forward(x, for_pyg(edge_index), size)
        x_src, x_dst = (x, x) if isinstance(x, Tensor) else x
        if self.project and hasattr(self, "lin"):
            x_src = self.lin(x_src).relu()
        links = read_links(edge_index, flip)
        by_matrix = is_adjacency(edge_index)
        out = propagate(
            x_src.to_dense(),
            links.edges,
            num_targets=None if by_matrix else count_targets(x_src, x_dst, size, links, flip),
            flip=flip,
            mean=takes_mean(self),
            edge_weight=None if isinstance(edge_index, SparseTensor) else links.values,
        )
        out = self.lin_l(out)
        if self.root_weight and x_dst is not None:
            out = out + self.lin_r(x_dst)
        return torch.nn.functional.normalize(out, dim=-1) if self.normalize else out
