"""Layers that weight their messages by a softmax reach the attention kernels, and equal stock."""

import copy
import math
from collections import Counter

import pytest
import torch
import torch_geometric.nn as pyg
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch_geometric import EdgeIndex
from torch_geometric.utils import scatter, softmax

import nasc_kernels as nk
from nasc_kernels.edges import attention
from python_tests.precision import AUTOCASTS, assert_as_precise, operand
from python_tests.support import (
    assert_accurate,
    assert_layers_agree,
    explore,
    layer_results,
    on_kernels,
    running,
    small_graph,
    using,
    with_gradients,
)

N, H, C, D = 12, 3, 8, 5
EDGES = small_graph(N, 70)
E = EDGES.size(1)


@pytest.fixture
def ran(monkeypatch):
    """Counts the kernels' calls, by what each was given."""
    counts = Counter()

    def dot(query, *args, kernel=attention.dot_attention, **keywords):
        terms = [keywords[name] for name in ("key_term", "value_term")]
        kinds = {"" if t is None else " wide" if t.weight is None else " projected" for t in terms}
        counts[("dot" if query.size(2) > 1 else "softmax") + max(kinds)] += 1
        return kernel(query, *args, **keywords)

    def gatv2(*args, kernel=attention.attend, **keywords):
        counts["gatv2 weights" if keywords["with_weights"] else "gatv2"] += 1
        return kernel(*args, **keywords)

    monkeypatch.setattr(attention, "dot_attention", dot)
    monkeypatch.setattr(attention, "attend", gatv2)
    return counts


class Own(pyg.MessagePassing):
    """`score(self, q_i, k_j, e)` under PyG's softmax, times `value(self, v_j, k_j, e)`."""

    def __init__(self, score, value=None, aggr="sum", **keywords):
        super().__init__(aggr, node_dim=0, **keywords)
        self.score, self.value = score, value or (lambda self, v, k, e: v)
        self.qkv, self.to_heads = nn.Linear(C, 3 * H * C), nn.Linear(D, H)
        self.to_key, self.to_value = nn.Linear(D, H * C), nn.Linear(D, H * C, bias=False)
        self.att, self.scale = nn.Parameter(torch.randn(1, H, C)), nn.Parameter(torch.rand(H) + 1)

    def forward(self, x, edge_index, e):
        q, k, v = self.qkv(x).view(-1, 3, H, C).unbind(1)
        return self.propagate(edge_index, q=q, k=k, v=v, e=e)

    def message(self, q_i, k_j, v_j, e, index, ptr, size_i):
        weights = softmax(self.score(self, q_i, k_j, e), index, ptr, size_i)
        return weights.view(-1, H, 1) * self.value(self, v_j, k_j, e)


def dot(self, q, k, e):
    return (q * k).sum(-1)


def keyed(self, q, k, e):
    return (q * (k + self.to_key(e).view(-1, H, C))).sum(-1) / math.sqrt(C)


def gatv2(self, q, k, e):
    return (functional.leaky_relu(q + k, 0.2) * self.att).sum(-1)


def with_term(self, v, k, e):
    return self.to_value(e).view(-1, H, C) + v


def the_key(self, v, k, e):
    return k


def masked(self, q, k, e):
    return dot(self, q, k, e).masked_fill((EDGES[0] > EDGES[1] + 8)[:, None].to(e.device), -1e30)


OWN = {
    "dot": (dot, None, "dot"),
    "scaled inside": (lambda s, q, k, e: (k * (q * 0.5) / 3).sum(2, keepdim=True), None, "dot"),
    "einsum": (lambda s, q, k, e: torch.einsum("ehc,ehc->eh", q, k), None, "dot"),
    "learnt scale": (lambda s, q, k, e: dot(s, q, k, e) / s.scale * s.scale[0], None, "dot"),
    "bias": (lambda s, q, k, e: (s.to_heads(e) + dot(s, q, k, e) * 2) / 4, None, "dot"),
    "one bias": (lambda s, q, k, e: dot(s, q, k, e) + e[:, :1], None, "dot"),
    "key term": (keyed, None, "dot projected"),
    "value term": (dot, with_term, "dot projected"),
    "two terms": (keyed, with_term, "dot projected"),
    "activated term": (dot, lambda s, v, k, e: v + s.to_key(e).tanh().view(-1, H, C), "dot wide"),
    "clamped": (lambda s, q, k, e: dot(s, q, k, e).clamp(-1, 1), None, "softmax"),
    "masked": (masked, None, "softmax"),
    "times the edge": (lambda s, q, k, e: dot(s, q, k, e) * s.to_heads(e), None, "softmax"),
    "a term less": (
        lambda s, q, k, e: (q * (k - s.to_key(e).view(-1, H, C))).sum(-1),
        with_term,
        None,
    ),
    "another dimension": (lambda s, q, k, e: (q * k).sum(1)[:, :H], None, "softmax"),
    "gatv2": (gatv2, the_key, "gatv2"),
    "gatv2 scaled": (lambda s, q, k, e: gatv2(s, q, k, e) / 3, the_key, "gatv2"),
    "gatv2 with a term": (
        lambda s, q, k, e: (s.att * (k + q + s.to_key(e).view(-1, H, C)).relu()).sum(dim=-1),
        the_key,
        "gatv2",
    ),
    "gatv2 with values": (gatv2, None, "gatv2 weights"),
    "gatv2, other values": (gatv2, lambda s, v, k, e: v * k, "gatv2 weights"),
    "other values": (dot, lambda s, v, k, e: (v + s.to_key(e).view(-1, H, C)).relu(), None),
}


def inputs():
    torch.manual_seed(0)
    return torch.randn(N, C), EDGES, torch.randn(E, D)


def pair(make, **options):
    torch.manual_seed(1)
    stock = make()
    return nk.fuse(copy.deepcopy(stock), **options), stock


def assert_equal_to_stock(fused, stock, args, **keywords):
    exact = layer_results(stock, args, keywords, torch.float64)
    with using("cpu"):
        found = layer_results(fused, args, keywords, torch.float64)
    assert_accurate(found, exact, bound=1e-9)


@pytest.mark.parametrize("name", OWN)
def test_own_attention(name, ran):
    score, value, kernel = OWN[name]
    assert_equal_to_stock(*pair(lambda: Own(score, value)), inputs())
    assert kernel is None or ran == {kernel: 1}


@pytest.mark.parametrize("name", ["two terms", "activated term", "clamped", "gatv2 with values"])
def test_own_attention_with_recompute(name):
    assert_equal_to_stock(*pair(lambda: Own(*OWN[name][:2]), recompute=True), inputs())


@pytest.mark.parametrize("options", [{"aggr": "mean"}, {"flow": "target_to_source"}])
def test_options_of_message_passing(options, ran):
    assert_equal_to_stock(*pair(lambda: Own(keyed, with_term, **options)), inputs())
    assert ran == {"dot projected": 1}


def test_a_maximum_of_weighted_messages_takes_no_attention_kernel(ran):
    assert_equal_to_stock(*pair(lambda: Own(dot, aggr="max")), inputs())
    assert not ran


@on_kernels
@pytest.mark.parametrize(("heads", "edge_dim"), [(1, None), (3, D), (20, D), (2, 40)])
def test_transformer_conv(backend, heads, edge_dim, ran):
    fused, stock = pair(lambda: pyg.TransformerConv(C, 18, heads, beta=True, edge_dim=edge_dim))
    x = torch.randn(N, C), torch.randn(N + 2, C)
    assert_layers_agree(backend, fused, stock, x, EDGES, edge_dim and torch.randn(E, edge_dim))
    assert set(ran) == {"dot projected" if edge_dim else "dot"}


def test_transformer_conv_on_sorted_edges(ran, without_pyg_lib):
    x, _, e = inputs()
    edges = EdgeIndex(EDGES, sparse_size=(N, N)).sort_by("col")[0]
    assert_equal_to_stock(*pair(lambda: pyg.TransformerConv(C, C, H, edge_dim=D)), (x, edges, e))
    assert ran == {"dot projected": 1}


def test_returned_weights_and_their_gradients():
    fused, stock = pair(lambda: pyg.TransformerConv(C, C, H, edge_dim=D))
    assert_equal_to_stock(fused, stock, inputs(), return_attention_weights=True)
    grads = []
    for layer in (fused, stock):
        with using("cpu"):
            out, (_, weights) = layer(*inputs(), return_attention_weights=True)
        grads.append(torch.autograd.grad(out.square().sum(), weights)[0])
    torch.testing.assert_close(*grads)


def test_dropout_draws_torchs_own_mask(ran):
    found = []
    for layer in pair(lambda: pyg.TransformerConv(C, C, H, dropout=0.4, edge_dim=D).double()):
        x, edges, e = (t.double() if t.is_floating_point() else t for t in inputs())
        with using("cpu"):
            found.append([*with_gradients([layer(x, edges, e)], [layer.lin_edge.weight])])
        found[-1].append(torch.rand(1).double())
    assert_accurate(*found, bound=1e-9)
    assert ran == {"dot projected": 1}


class Block(nn.Module):
    """It widens the edges' features itself, and attends without `MessagePassing`."""

    def __init__(self):
        super().__init__()
        self.qkv, self.lin_edge = nn.Linear(C, 3 * H * C), nn.Linear(D, H * C)

    def forward(self, x, edge_index, e):
        (j, i), edges = edge_index, self.lin_edge(e).view(-1, H, C)
        q, k, v = self.qkv(x).view(-1, 3, H, C).unbind(1)
        weights = softmax((q[i] * (k[j] + edges)).sum(-1), i)
        return scatter((v[j] + edges) * weights[..., None], i, dim_size=len(x))


def test_a_term_that_is_projected_before_the_attention(ran):
    assert_equal_to_stock(*pair(Block, include=[Block]), inputs())
    assert ran == {"dot projected": 1}


def test_a_block_around_a_fused_layer_reports_no_fallback(ran):
    class Around(nn.Module):
        def __init__(self):
            super().__init__()
            self.lin_edge, self.conv = nn.Linear(D, H * C), Wide()

        def forward(self, x, edge_index, e):
            return self.conv(x, edge_index, self.lin_edge(e).view(-1, H, C))

    assert_layers_agree("cpu", *pair(Around, include=[Around]), *inputs())
    assert set(ran) == {"dot projected"}


class Wide(Own):
    def __init__(self):
        super().__init__(lambda s, q, k, e: (q * (k + e)).sum(-1), lambda s, v, k, e: v + e)


def test_a_wide_term_may_change_before_backward(ran):
    found = []
    for layer in pair(Wide):
        x, e = inputs()[0], torch.randn(E, H, C)
        with using("cpu"):
            out = layer(x, EDGES, e)
        e.zero_()
        found.append(with_gradients([out], [layer.qkv.weight]))
    assert_accurate(*found)
    assert ran == {"dot wide": 1}


def test_a_node_without_edges_may_be_infinite(ran):
    class Given(Own):
        def forward(self, q, edge_index, e):
            return self.propagate(edge_index, q=q, k=q * 2, v=q * 3, e=e)

    q = torch.randn(N, H, C)
    q[-1] = math.inf
    layers = pair(lambda: Given(lambda s, q, k, e: keyed(s, q, k, e) * s.scale, with_term))
    assert_equal_to_stock(*layers, (q, *inputs()[1:]))
    assert ran == {"dot projected": 1}


class Steps(nn.Module):
    """A softmax written out, which gives away or changes one of its steps."""

    def __init__(self, twist):
        super().__init__()
        self.twist, self.lin = twist, nn.Linear(C, H * C)

    def forward(self, x, edge_index, e):
        (j, i), h = edge_index, self.lin(x).view(-1, H, C)
        scores = (h[i] * h[j]).sum(-1)
        highest = scatter(scores.detach(), i, dim_size=N, reduce="max")
        powers = (scores - highest[j if self.twist == "other end" else i]).exp()
        totals = scatter(powers, i, dim_size=N)
        if self.twist == "in place":
            totals[0] += 1
        weights = powers / (totals + (0.5 if self.twist == "epsilon" else 1e-16))[i]
        out = scatter(h[j] * weights[..., None], j if self.twist == "other sum" else i, dim_size=N)
        if self.twist == "gradient":
            return torch.autograd.grad(out.square().sum(), [powers, totals], create_graph=True)
        return (out, highest, powers, totals) if self.twist == "returned" else out


@pytest.mark.parametrize(
    "twist", [None, "returned", "gradient", "in place", "epsilon", "other end", "other sum"]
)
def test_only_a_true_softmax_is_taken_for_one(twist, ran):
    assert_equal_to_stock(*pair(lambda: Steps(twist), include=[Steps]), inputs())
    assert bool(ran) == (twist in (None, "returned", "gradient"))


def test_second_derivatives():
    found = []
    for layer in pair(lambda: Own(keyed, with_term).double()):
        x, edges, e = (
            t.double().requires_grad_() if t.is_floating_point() else t for t in inputs()
        )
        with using("cpu"):
            forces = torch.autograd.grad(layer(x, edges, e).square().sum(), e, create_graph=True)
        found.append(with_gradients(forces, [x, e, *layer.parameters()]))
    assert_accurate(*found, bound=1e-9)


def test_nothing_wide_is_saved():
    fused, _ = pair(lambda: pyg.TransformerConv(C, C, H, dropout=0.1, edge_dim=D))
    sizes, edges = [], small_graph(N, 400)
    with (
        running("cpu"),
        torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t),
    ):
        fused(torch.randn(N, C), edges, torch.randn(edges.size(1), D))
    assert 0 < max(sizes) <= edges.size(1) * 8  # The features, padded to a whole vector.


def test_a_product_that_the_score_and_the_value_share_is_made_once():
    class Shared(pyg.MessagePassing):
        def __init__(self):
            super().__init__()
            self.mlp, self.to_score = pyg.MLP([C + D, 40, 40], norm=None), nn.Linear(40, 1)

        def forward(self, x, edge_index, e):
            return self.propagate(edge_index, x=x, e=e)

        def message(self, x_j, e, index, size_i):
            hidden = self.mlp(torch.cat([x_j, e], 1)).tanh()
            return hidden * softmax(self.to_score(hidden), index, num_nodes=size_i)

    fused, stock = pair(Shared)
    assert_equal_to_stock(fused, stock, inputs())
    with using("cpu"), torch.profiler.profile(record_shapes=True) as profile:
        fused(*inputs())
    tanhs = [event for event in profile.events() if event.name == "aten::tanh"]
    assert sum(event.input_shapes[0] == [E, 40] for event in tanhs) == 1


def test_precision():
    def check(draw):
        edge_dim = draw(st.sampled_from([D, None]))
        layers = pair(lambda: pyg.TransformerConv(C, C, H, edge_dim=edge_dim))
        x, e = operand(draw, N, C), edge_dim and operand(draw, E, D)
        assert_as_precise("cpu", *layers, x, EDGES, e, autocast=draw(AUTOCASTS))

    explore("cpu", check, examples=25)


@pytest.fixture
def softmax_sums(monkeypatch):
    """Whether each softmax aggregation ran on the kernel."""
    found = []

    def spy(*args, lowering=attention.softmax_reduced):
        found.append((out := lowering(*args)) is not None)
        return out

    monkeypatch.setattr(attention, "softmax_reduced", spy)
    return found


@pytest.mark.parametrize("edge_dim", [None, D, 2 * C])
@pytest.mark.parametrize(
    "options", [{}, {"t": 0.3, "learn_t": True}, {"aggr": "softmax_sg", "t": 2}]
)
def test_gen_conv(options, edge_dim, softmax_sums):
    layers = pair(lambda: pyg.GENConv(C, 2 * C, norm=None, edge_dim=edge_dim, **options))
    assert_equal_to_stock(*layers, (*inputs()[:2], edge_dim and torch.randn(E, edge_dim)))
    assert softmax_sums == [True]


@pytest.mark.parametrize("norm", [None, "batch_norm"])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_softmax_aggregation_of_any_message(norm, recompute, softmax_sums):
    def make():
        by_channel = pyg.aggr.SoftmaxAggregation(learn=True, channels=20)
        by_channel.t.data.uniform_(-1, 2)
        network = pyg.MLP([2 * C, 20, 20], norm=norm, plain_last=False)
        return pyg.EdgeConv(network, aggr=by_channel)

    assert_equal_to_stock(*pair(make, recompute=recompute), inputs()[:2])
    assert softmax_sums == [not recompute]
