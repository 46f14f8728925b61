"""Unchanged layers whose messages are pairs, modulated rows, or rows chosen by an edge's type."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch_geometric.utils import scatter

import nasc_kernels as nk
from nasc_kernels.runtime.records import Way
from python_tests.ops.test_messages_saved import saved_by
from python_tests.precision import assert_as_precise
from python_tests.support import assert_accurate, assert_layers_agree, layer_results, running

NODES, C, KINDS = 20, 24, 5
ACTIVATIONS = [nn.GELU(), nn.GELU("tanh"), nn.ELU(0.3), nn.Softplus(2.5, 1.5), nn.ReLU(), None]


def graph():
    """No edge comes twice, and the last node has none."""
    pairs = torch.randperm(NODES * NODES)
    pairs = pairs[pairs % NODES < NODES - 1]
    return torch.stack([pairs // NODES, pairs % NODES])


def assert_on_a_kernel(stock, *args, most=0.5):
    """It agrees with stock, and saves no tensor that is over `most` of the messages' size."""
    fused = nk.fuse(copy.deepcopy(stock))
    assert_layers_agree("cpu", fused, stock, *args)
    args = [each.requires_grad_(each.is_floating_point()) for each in map(torch.clone, args)]
    with running("cpu") as record:
        saved = saved_by(lambda: fused(*args))
    assert [Way.KERNEL in program.ways for program in record.programs] == [True]
    assert max(saved.values()) <= most * args[1].size(1) * C * 4


@pytest.mark.parametrize("aggr", ["add", "mean", "max"])
@pytest.mark.parametrize("dim", [0, 3, 41])
def test_cgconv(dim, aggr):
    index = graph()
    features = [torch.rand(index.size(1), dim)] * (dim > 0)
    conv = pyg.CGConv(C, dim, aggr, bias=dim != 3)
    assert_on_a_kernel(conv, torch.randn(NODES, C), index, *features, most=max(0.5, dim / C))


@pytest.mark.parametrize("act", ACTIVATIONS, ids=str)
def test_filmconv(act):
    assert_on_a_kernel(pyg.FiLMConv(C, C, act=act), torch.randn(NODES, C), graph())


@pytest.mark.parametrize("aggr", ["add", "max"])
def test_genconv_without_a_softmax(aggr):
    conv, index = pyg.GENConv(C, C, aggr, eps=0.1, edge_dim=4, norm="layer"), graph()
    assert_on_a_kernel(conv, torch.randn(NODES, C), index, torch.rand(index.size(1), 4))


class Typed(pyg.MessagePassing):
    def __init__(self, written, aggr="add", **options):
        super().__init__(aggr)
        self.written, self.rel = written, nn.Parameter(torch.randn(KINDS, C))
        self.bond, self.ring = nn.Embedding(KINDS, C, **options), nn.Embedding(2, C)

    def forward(self, x, edge_index, kind, norm):
        return self.propagate(edge_index, x=x, kind=kind, norm=norm)

    def message(self, x_i, x_j, kind, norm):
        return self.written(self, x_i, x_j, kind.long(), norm.view(-1, 1))


TYPED = {
    "DistMult": lambda m, i, j, k, w: j * m.rel[k],
    "weighted": lambda m, i, j, k, w: torch.index_select(m.rel, 0, k) * j * w,
    "TransE": lambda m, i, j, k, w: m.bond(k) - j,
    "GINE": lambda m, i, j, k, w: (j + m.bond(k)).relu(),
    "two categories": lambda m, i, j, k, w: F.relu(j + sum([m.bond(k), m.ring(k % 2)])),
    "both ends": lambda m, i, j, k, w: F.elu(i - j - m.rel[k]) * j,
    "typed gate": lambda m, i, j, k, w: (i + j).sigmoid() * m.rel[k],
    "inside": lambda m, i, j, k, w: F.softplus(m.rel[k] * j + i + m.bond(k)) - 0.693,
}


def typed_arguments():
    index = graph()
    kinds = torch.randint(KINDS, index.shape[1:])
    return torch.randn(NODES, C), index, kinds, torch.rand(index.size(1))


@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize("form", TYPED)
def test_a_row_by_type(form, aggr):
    assert_on_a_kernel(Typed(TYPED[form], aggr), *typed_arguments())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 2, "num_bases": 2, "concat": False},
        {"num_blocks": 2},
        {"attention_mechanism": "within-relation"},
        {"attention_mode": "multiplicative-self-attention", "dim": 2, "mod": "additive"},
    ],
    ids=str,
)
def test_rgatconv_makes_no_matrix_for_each_edge(options):
    stock, args = pyg.RGATConv(C, C, KINDS, **options), typed_arguments()[:3]
    fused = nk.fuse(copy.deepcopy(stock))
    assert_accurate(*(layer_results(each, args, dtype=torch.float64) for each in (fused, stock)))
    assert max(saved_by(lambda: fused(*args)).values()) <= len(args[2]) * 2 * C * 4


def test_an_embedding_before_the_layer():
    class Molecular(pyg.GINEConv):
        def __init__(self):
            super().__init__(nn.Linear(C, C), flow="target_to_source")
            self.bond = nn.Embedding(KINDS, C)

        def forward(self, x, edge_index, kind):
            return super().forward(x, edge_index, self.bond(kind))

    assert_on_a_kernel(Molecular(), *typed_arguments()[:3])


@pytest.mark.parametrize("padding_idx", [0, -2])
def test_a_padding_row_is_read_but_not_trained(padding_idx):
    conv = Typed(TYPED["GINE"], padding_idx=padding_idx)
    nn.init.normal_(conv.bond.weight)
    assert_on_a_kernel(conv, *typed_arguments())


@pytest.mark.parametrize("option", ["max_norm", "sparse", "scale_grad_by_freq"])
def test_an_embeddings_other_options_keep_their_meaning(option):
    def written(m, i, j, k, w):
        before = F.embedding(k, m.bond.weight)  # `max_norm` is about to change the table.
        return (j + m.bond(k)).relu() + before

    stock = Typed(written if option == "max_norm" else TYPED["GINE"], **{option: True})
    fused, args = nk.fuse(copy.deepcopy(stock)), typed_arguments()
    assert_accurate(layer_results(fused, args), layer_results(stock, args))
    fused(*args).sum().backward()
    assert fused.bond.weight.grad.is_sparse == (option == "sparse")


def test_a_type_out_of_range_is_torchs_error():
    x, index, kinds, norm = typed_arguments()
    kinds[7] = KINDS
    with pytest.raises(IndexError, match="out of range"):
        nk.fuse(Typed(TYPED["GINE"]))(x, index, kinds, norm)


@pytest.mark.parametrize(
    ("scale", "offset", "autocast"),
    [(1, 0, None), (30, 0, None), (1, 1e4, None), (1e-10, 0, None), (1, 0, torch.bfloat16)],
)
def test_the_precision_rule(scale, offset, autocast):
    x, index, kinds, _ = typed_arguments()
    x, features = x * scale + offset, torch.rand(len(kinds), 5)

    def by_matrix(m, i, j, k, w):
        matrices = m.rel[..., None] * m.bond.weight[:, None] + m.ring.weight[0]
        return (j[:, None] @ matrices[k])[:, 0] * w

    for stock, rest in [
        *((Typed(form), [kinds, features[:, 0]]) for form in (by_matrix, *TYPED.values())),
        (pyg.CGConv(C, 5), [features]),
        *((pyg.FiLMConv(C, C, act=act), []) for act in ACTIVATIONS[:4]),
    ]:
        fused = nk.fuse(copy.deepcopy(stock))
        assert assert_as_precise("cpu", fused, stock, x, index, *rest, autocast=autocast)


@pytest.mark.parametrize("form", ["typed gate", "inside", "both ends"])
def test_messages_that_torch_needs_after_a_kernel_have_its_rounding(form):
    class Twice(Typed):
        def aggregate(self, inputs, index, dim_size):
            top = scatter(inputs, index, 0, dim_size, "max")
            return top + scatter((inputs == top[index]).to(top.dtype), index, 0, dim_size)

    stock, args = Twice(TYPED[form]), typed_arguments()
    found = layer_results(nk.fuse(copy.deepcopy(stock)), args)
    assert_accurate(found, layer_results(stock, args, dtype=torch.float64))
