"""The papers' equations on a dense adjacency matrix, to compare the layers and models with."""

import torch
from torch.nn import functional

NODES = 40


def edges(num_nodes=NODES, num_edges=160):
    """Directed, with a hub, duplicates, loops, and a last node that has no edges."""
    edge_index = torch.randint(num_nodes - 1, (2, num_edges))
    edge_index[1, : num_edges // 5] = 3
    return torch.cat([edge_index, edge_index[:, :6], torch.tensor([[1, 1, 5], [1, 1, 5]])], dim=1)


def counts(edge_index, size, loops):
    """`[targets, sources]`: how many edges join each pair; with `loops`, one on the diagonal."""
    matrix = torch.zeros(size, size, dtype=torch.float64)
    matrix.index_put_((edge_index[1], edge_index[0]), matrix.new_ones(()), accumulate=True)
    return matrix.fill_diagonal_(1) if loops else matrix


def propagation(edge_index, size, backbone="gcn"):
    matrix = counts(edge_index, size, loops=backbone == "gcn")
    degree = matrix.sum(1, keepdim=True).clamp(min=1)
    return matrix / (degree * degree.t()).sqrt() if backbone == "gcn" else matrix / degree


def identity_mapped(h, x_0, weight1, weight2, alpha, beta):
    def mapped(x, weight):
        return (1 - beta) * x + beta * x @ weight

    if weight2 is None:
        return mapped((1 - alpha) * h + alpha * x_0, weight1)
    return (1 - alpha) * mapped(h, weight1) + alpha * mapped(x_0, weight2)


def fdgatii(conv, x, x_0, edge_index, alpha, beta):
    values = x @ conv.lin_src.weight.t()
    queries = 0 * x if conv.lin_dst is None else x @ conv.lin_dst.weight.t()
    score = functional.leaky_relu(queries[:, None] + values[None], 0.2) @ conv.att[0]
    weights = (score + counts(edge_index, x.size(0), loops=True).log()).softmax(1)
    h = functional.elu(weights @ values)
    if conv.weight1 is None:
        return h
    return identity_mapped(h, x_0, conv.weight1, conv.weight2, alpha, beta)


def assert_same_function(actual, expected, inputs):
    """The values agree, and so do their gradients with respect to every one of `inputs`."""
    torch.testing.assert_close(actual, expected)
    upstream, inputs = torch.randn_like(expected), list(inputs)
    got, wanted = (torch.autograd.grad(out, inputs, upstream) for out in (actual, expected))
    torch.testing.assert_close(got, wanted)
