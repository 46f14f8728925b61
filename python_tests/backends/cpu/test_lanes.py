"""Every way for a row to fill vectors, and for a node's edges to fill an attention tile."""

import pytest
import torch

import nasc_kernels as nk
from nasc_kernels.ops.epilogue import epilogue
from python_tests.support import assert_accurate, results, running

WIDTHS = [*range(1, 42), 47, 48, 56, 63, 64, 65]
NODES = 36


def every_degree(nodes):
    """Node i below `NODES` has i edges in, and as many out."""
    i, j = torch.triu_indices(NODES, NODES, 1)
    return nk.Graph.from_edge_index(torch.stack([NODES - 1 - i, j]), nodes)


def assert_as_the_reference(function, tensors, dtype):
    """The reference runs in fp64 on the same values, and with the same dropout."""
    tensors = [tensor.to(dtype) for tensor in tensors]
    with running("cpu"):
        found = results(function, tensors)
    with nk.use_backend("reference"):
        exact, rounded = results(function, tensors, torch.float64), results(function, tensors)
    assert_accurate(found, exact, rounded)


def seeded(op, *args, **keywords):
    torch.manual_seed(1)
    return op(*args, **keywords)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("nodes", [NODES, 200], ids=["padded once", "padded by edge"])
def test_attention(nodes, dtype):
    graph = every_degree(nodes)

    def function(x_src, x_dst, att, of_src, of_dst):
        options = {"self_loops": False, "dropout": 0.3}
        return (
            seeded(nk.ops.gatv2_aggregate, x_src, x_dst, att, graph, **options),
            seeded(nk.ops.gat_aggregate, x_src * 2, of_src, of_dst, graph, **options),
        )

    for width in WIDTHS:
        att = torch.randn(2, width) / width**0.5
        tensors = [*torch.randn(2, nodes, 2, width), att, *torch.randn(2, nodes, 2)]
        assert_as_the_reference(function, tensors, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("by_channel", [False, True])
def test_gates_edge_weights_and_the_epilogue(by_channel, dtype):
    graph = every_degree(NODES)

    def function(x, gate, weight, y):
        h, skip = nk.ops.nasc_propagate(x, graph, gate, edge_weight=weight, norm=None)
        return h, skip, seeded(epilogue, y, relu=True, dropout=0.3)

    for width in WIDTHS:
        x, y = torch.randn(2, NODES, width)
        gate = torch.randn(width if by_channel else 1, 2 * width) / (4 * width)
        assert_as_the_reference(function, [x, gate, torch.rand(graph.num_edges), y], dtype)
