"""PNAConv, and other aggregations with a variance, where the message is a sum of both ends."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.nn import aggr

import nasc_kernels as nk
from python_tests.capture.test_message_forms import NODES, C, assert_on_a_kernel, graph
from python_tests.precision import assert_as_precise
from python_tests.support import assert_accurate, layer_results, results, running, using


def pna(**options):
    scalers = ["identity", "amplification"]
    return pyg.PNAConv(C, C, ["mean", "min", "max", "std"], scalers, torch.arange(9), **options)


class Differences(pyg.MessagePassing):
    def forward(self, x, y, edge_index, e=None):
        return self.propagate(edge_index, x=x, y=y, e=e)

    def message(self, x_j, y_i, e):
        return x_j - y_i if e is None else x_j - y_i + e


@pytest.mark.parametrize(
    "options", [{}, {"towers": 2, "train_norm": True}, {"towers": 3, "divide_input": True}], ids=str
)
def test_pnaconv(options):
    conv = pna(**options)
    nodes_most = 0.7 * conv.towers  # The scaled statistics, side by side.
    assert_on_a_kernel(conv, torch.randn(NODES, C), graph(), most=nodes_most)


@pytest.mark.parametrize("options", [{"edge_dim": 3, "towers": 2}, {"pre_layers": 2}], ids=str)
def test_pnaconv_with_products_on_the_edges(options):
    stock, index = pna(**options), graph()
    args = torch.randn(NODES, C), index, *[torch.rand(index.size(1), 3)] * ("edge_dim" in options)
    with using("cpu") as record:
        found = layer_results(nk.fuse(copy.deepcopy(stock)), args, dtype=torch.float64)
    assert bool(record.fused) == ("edge_dim" in options)
    assert_accurate(found, layer_results(stock, args, dtype=torch.float64), bound=1e-9)


@pytest.mark.parametrize("how", ["var", ["sum", "std", "var"]], ids=str)
@pytest.mark.parametrize(("spread", "offset"), [(1, 0), (1, 1e6), (1e-3, 1e6), (1e10, 0)])
def test_the_precision_rule(how, spread, offset):
    """The offset is on both ends, where it cancels, and then on one, where torch's is lost."""
    index, stock = graph(), Differences(how)
    x, y, e = (torch.randn(rows, C) * spread for rows in (NODES, NODES, index.size(1)))
    for rest in ((y + offset, index), (y + offset, index, e), (y, index, e)):
        assert assert_as_precise("cpu", nk.fuse(copy.deepcopy(stock)), stock, x + offset, *rest)


def test_second_derivatives():
    index, stock = graph(), Differences("std")
    tensors = [torch.randn(rows, C) for rows in (NODES, NODES, index.size(1))]

    def slopes(layer):
        def slope(x, y, e):
            return torch.autograd.grad(layer(x, y, index, e).sin().sum(), x, create_graph=True)

        return results(slope, tensors, torch.float64)

    expected = slopes(stock)
    with running("cpu"):
        assert_accurate(slopes(nk.fuse(stock)), expected, bound=1e-9)


def test_a_semi_gradient_or_a_hook_keeps_pygs_own_aggregation():
    hooked, seen = aggr.StdAggregation(), []
    hooked.var_aggr.register_forward_hook(lambda *_: seen.append(1))
    for how in (aggr.StdAggregation(semi_grad=True), hooked):
        stock, args = Differences(how), (torch.randn(NODES, C), torch.randn(NODES, C), graph())
        found = layer_results(nk.fuse(copy.deepcopy(stock)), args)
        assert_accurate(found, layer_results(stock, args))
    assert seen == [1, 1]
