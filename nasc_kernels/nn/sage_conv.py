"""PyG's SAGEConv on the propagation kernel."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch_geometric.typing import SparseTensor

from nasc_kernels.graph.prepare import KEEP
from nasc_kernels.nn.links import count_targets, densified, read_links, reversed_bipartite
from nasc_kernels.nn.routing import (
    falls_back,
    for_pyg,
    is_adjacency,
    is_flipped,
    products_are_plain,
    project,
    takes_mean,
)
from nasc_kernels.ops.nasc_layer import nasc_layer
from nasc_kernels.ops.skip import skip_args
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
        num_targets = links.num_targets
        if num_targets is None or not is_adjacency(edge_index):
            num_targets = count_targets(x_src, x_dst, size, links, flip)
        weight = None if isinstance(edge_index, SparseTensor) else links.values
        mean, lin_r = (
            takes_mean(self),
            self.lin_r if self.root_weight and x_dst is not None else None,
        )
        x_src = densified(x_src)
        if lin_r is not None and self._is_one_op(x_src, x_dst, num_targets):
            norm = "mean" if mean else None
            args = skip_args((x_src, x_dst), links.edges, (0.0, 0.0), norm, KEEP, weight, flip)
            out = nasc_layer(args, self.lin_l.weight, lin_r.weight, self.lin_l.bias, False, 0.0)
        else:
            out = propagate(
                x_src,
                links.edges,
                num_targets=num_targets,
                flip=flip,
                mean=mean,
                edge_weight=weight,
            )
            out = project(self.lin_l, out)
            out = out if lin_r is None else out + project(lin_r, x_dst)
        return torch.nn.functional.normalize(out, dim=-1) if self.normalize else out

    def _is_one_op(self, x_src: Tensor, x_dst: Tensor, num_targets: int) -> bool:
        """Whether this call is a NASC layer without activation or skip, which sums in place."""
        return (
            x_dst.layout == torch.strided
            and x_dst.shape[1:] == x_src.shape[1:]
            and x_dst.size(0) == num_targets
            and products_are_plain(self.lin_l, self.lin_r)
        )
