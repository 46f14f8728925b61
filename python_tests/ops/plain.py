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
    out = scatter(weights[:, :, None] * x_src[index[0]], index[1], 0, targets)
    if out.dtype != torch.float64:
        return out
    # The reference must keep its digits where the sources' rows are nearly equal, and would cancel.
    centre = out.detach().nan_to_num(0, 0, 0)
    offsets = x_src[index[0]] - centre[index[1]]
    return centre + scatter(weights[:, :, None] * offsets, index[1], 0, targets)


class NascEquations(torch.nn.Module):
    """The paper's equations over a layer's parameters."""

    def __init__(self, conv, targets, mask=1.0):
        super().__init__()
        self.conv, self.targets, self.mask = conv, targets, mask

    def forward(self, x, index, weight=None):
        conv = self.conv
        x, x_dst = x if isinstance(x, tuple) else (x, x[: self.targets])
        norm = {"gcn": "sym", "sage": "mean"}[conv.backbone] if conv.normalize else None
        h = spmm(x, index, self.targets, norm, norm == "sym", weight)
        y = conv.lin(h) + (conv.lin_root(x_dst) if conv.backbone == "sage" else 0)
        y = conv.norm(y) if conv.norm else y
        y = (conv.act(y) if conv.act else y) * self.mask
        if conv.skip == "none":
            return y
        a = 1.0 if conv.skip == "res" else conv.alpha
        a = conv.lin_gate(torch.cat([x_dst, h], 1)).sigmoid() if isinstance(a, str) else a
        skip = x_dst + h if a is None else a * x_dst + (1 - a) * h
        if conv.dense:
            return torch.cat([y, skip], 1)
        return y + (skip if skip.shape == y.shape else conv.lin_skip(skip))
