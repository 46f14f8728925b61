"""The ops written with PyG's utilities and autograd, independently of every back end."""

import torch
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import (
    add_remaining_self_loops,
    add_self_loops,
    remove_self_loops,
    scatter,
    softmax,
)


def spmm(x, index, targets, norm, loops, weight=None):
    weight = x.new_ones(index.size(1)) if weight is None else weight
    nodes = max(x.size(0), targets)
    if loops:
        looped = nodes if norm == "sym" and x.size(0) >= targets else min(x.size(0), targets)
        index, weight = add_remaining_self_loops(index, weight, 1.0, looped)
    if norm == "sym":
        # A node without edges has degree zero, where PyG's own gradient is NaN.
        unused = scatter(weight.detach(), index[1], dim_size=nodes)[index[0]] == 0
        spare = torch.arange(nodes).repeat(2, 1)
        filler = (scatter(weight.detach(), index[1], dim_size=nodes) == 0).to(weight.dtype)
        _, scaled = gcn_norm(
            torch.cat([index, spare], 1), torch.cat([weight, filler]), nodes, add_self_loops=False
        )
        weight = scaled[: index.size(1)] * ~unused
    messages = weight[:, None] * x[index[0]]
    return scatter(messages, index[1], 0, nodes, "mean" if norm == "mean" else "sum")[:targets]


def attention(x_src, index, targets, loops, score):
    if loops:
        index, _ = add_self_loops(remove_self_loops(index)[0], num_nodes=min(len(x_src), targets))
    weights = softmax(score(*index), index[1], num_nodes=targets)
    return scatter(weights[:, :, None] * x_src[index[0]], index[1], 0, targets)
