import itertools
import math

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional
from torch_geometric.utils import scatter, softmax

import nasc_kernels as nk
from nasc_kernels.graph.pattern import read_edges
from nasc_kernels.ops.dot_attention import EdgeTerm, dot_attention, pays_on_nodes
from python_tests.precision import AUTOCASTS, HALVES, assert_as_precise, operand
from python_tests.support import (
    assert_accurate,
    assert_parity,
    device_of,
    explore,
    graphs,
    on_backends,
    on_kernels,
    results,
    running,
    small_graph,
    threads,
)

# For the key and for the value: the name of the features and that of the weight.
TERMS = {
    "none": (None, None),
    "projected": (("e", "w"), ("e", "w")),
    "made": (("term", None), ("term", None)),
    "two weights": (("e", "w"), ("e", "value_w")),
    "two features": (("e", "w"), ("other_e", "other_w")),
    "two made": (("term", None), ("value_term", None)),
    "key alone": (("e", "w"), None),
    "value alone": (None, ("e", "value_w")),
    "made value alone": (None, ("value_term", None)),
    "mixed": (("term", None), ("e", "value_w")),
    "mixed the other way": (("e", "w"), ("value_term", None)),
}
HEADS = [(4, 32), (1, 32), (4, 8), (8, 4), (3, 4), (1, 1), (5, 3), (2, 47), (6, 16)]


class Attend(torch.nn.Module):
    """The op, or the same in PyG's steps, as a function of the tensors that `shapes` names."""

    def __init__(self, edges, heads, channels, terms, width=5, extras=(), value_channels=None):
        super().__init__()
        (self.index, sources, targets), count = edges, edges[0].size(1)
        self.terms, self.scale, self.is_fused = TERMS[terms], channels**-0.5, False
        out = channels if terms in ("projected", "made") else value_channels or channels
        shapes = {"q": (targets, heads, channels), "k": (sources, heads, channels)}
        shapes["v"] = (sources, heads, out)
        optional = {
            "e": (count, width),
            "other_e": (count, width + 3),
            "w": (heads * channels, width),
            "value_w": (heads * out, width),
            "other_w": (heads * out, width + 3),
            "term": (count, heads, channels),
            "value_term": (count, heads, out),
            "bias": (count, heads),
        }
        used = {*extras, *(name for term in self.terms for name in term or ())}
        self.shapes = shapes | {name: shape for name, shape in optional.items() if name in used}
        self.keep = 2.0 * torch.randint(2, (count, heads)) if "keep" in extras else None

    def fused(self):
        other = object.__new__(Attend)
        vars(other).update(vars(self), is_fused=True)
        return other

    def random(self):
        return [torch.randn(shape) for shape in self.shapes.values()]

    def forward(self, *tensors):
        given = dict(zip(self.shapes, tensors, strict=True))
        (q, k, v), bias = tensors[:3], given.get("bias")
        terms = [term and EdgeTerm(*map(given.get, term)) for term in self.terms]
        index, keep = self.index.to(q.device), None if self.keep is None else self.keep.to(q)
        if self.is_fused:
            options = {"key_term": terms[0], "value_term": terms[1], "bias": bias, "keep": keep}
            return dot_attention(q, k, v, read_edges(index, k, q)[0], self.scale, **options)
        j, i = index
        scores = (q[i] * plus(k[j], terms[0])).sum(2) * self.scale
        p = softmax(scores if bias is None else scores + bias, i, num_nodes=len(q))
        p = p if keep is None else p * keep
        return scatter(p[:, :, None] * plus(v[j], terms[1]), i, 0, len(q))


class Exact(Attend):
    """In fp64 it takes each key, bias and message relative to that of the edge with the top score.

    PyG's gradient of that score is `dp - Σ p dp`, which even fp64 rounds away once the other edges
    weigh less than 1e-16. Here its `dp` is 0, and offsets cancel before they are multiplied.
    """

    def forward(self, *tensors):
        if tensors[0].dtype != torch.float64:
            return super().forward(*tensors)
        given, (q, k, v), (j, i) = (
            dict(zip(self.shapes, tensors, strict=True)),
            tensors[:3],
            self.index,
        )
        keys, values = (
            [rows, plus(torch.zeros_like(rows), term and [*map(given.get, term)])]
            for rows, term in zip((k[j], v[j]), self.terms, strict=True)
        )
        values = values if self.keep is None else [t * self.keep[:, :, None] for t in values]
        bias, heads = given.get("bias", q.new_zeros(len(i), q.size(1))), torch.arange(q.size(1))

        def last(chosen):
            return scatter(chosen * torch.arange(len(i))[:, None], i, 0, len(q), "max")[i]

        def relative(*parts):
            return sum(t - t.detach()[top, heads] for t in parts)

        top = last(torch.ones_like(bias, dtype=torch.bool))
        for _ in range(
            4
        ):  # Each round tells apart the scores that the one before rounded to a tie.
            scores = (q[i] * relative(*keys)).sum(2) * self.scale + relative(bias)
            top = last(scores == scatter(scores, i, 0, len(q), "max")[i])
        p = softmax(scores, i, num_nodes=len(q))[:, :, None]
        messages = p * relative(*values) + (p * sum(values)[top, heads]).detach()
        return scatter(messages, i, 0, len(q))


def plus(rows, term):
    if term is None:
        return rows
    return rows + (term[0] if term[1] is None else functional.linear(*term).view(rows.shape))


def drawn(draw, backend, kind=Attend):
    return kind(
        draw(graphs(backend)),
        *draw(st.sampled_from(HEADS)),
        draw(st.sampled_from(list(TERMS))),
        draw(st.sampled_from([11, 1, 8, 40])),
        draw(st.sets(st.sampled_from(["bias", "keep"]))),
        draw(st.sampled_from([None, 4, 24])),
    )


def small(*args, **keywords):
    return Attend((small_graph(), 12, 12), *args, **keywords)


@on_backends
def test_parity(backend):
    def check(draw):
        stock = drawn(draw, backend)
        assert_parity(backend, stock.fused(), stock, stock.random())

    explore(backend, check, 40 if backend == "cpu" else 12)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("terms", TERMS)
def test_each_kind_of_term(backend, terms):
    stock = small(2, 8, terms, extras=["bias", "keep"], value_channels=5)
    assert_parity(backend, stock.fused(), stock, stock.random())


@pytest.mark.parametrize("terms", TERMS)
def test_the_exact_formula_is_that_of_pyg(terms):
    exact = Exact((small_graph(), 12, 12), 2, 4, terms, extras=["bias", "keep"])
    tensors = exact.random()
    expected = results(lambda *t: Attend.forward(exact, *t), tensors, torch.float64)
    assert_accurate(results(exact, tensors, torch.float64), expected, bound=1e-12)


@on_kernels
def test_precision_under_offsets_and_scales(backend):
    def check(draw):
        stock, autocast = drawn(draw, backend, Exact), draw(AUTOCASTS)
        narrow = autocast or draw(st.sampled_from([torch.float32, torch.float32, *HALVES]))
        given = {}
        for name, shape in stock.shapes.items():
            dtype = torch.float32 if autocast and name.endswith(("e", "w")) else narrow
            if name.endswith("w"):
                given[name] = (torch.randn(shape) / shape[1] ** 0.5).to(dtype)
            else:
                given[name] = operand(draw, *shape, dtypes=[dtype])
        assert_as_precise(backend, stock.fused(), stock, *given.values(), autocast=autocast)

    explore(backend, check, 60 if backend == "cpu" else 12)


@on_kernels
def test_precision_of_a_nearly_saturated_softmax(backend):
    stock = Exact((torch.tensor([[0, 1, 2], [0, 0, 0]]), 3, 1), 2, 8, "projected", extras=["bias"])
    *tensors, bias = stock.random()
    bias[1] += 50
    assert_as_precise(backend, stock.fused(), stock, *tensors, bias)


@on_backends
@pytest.mark.parametrize("heads, channels", [(2, 4), (1, 8), (5, 19)])
def test_duplicates_of_which_dropout_keeps_one_pass_no_gradient_to_query_or_key(
    backend, heads, channels
):
    """Their scores' gradients are opposite, and PyG's sums of them are exactly 0."""
    index = torch.stack([torch.arange(6) % 2, torch.arange(6)]).repeat_interleave(2, dim=1)
    stock = Attend((index, 2, 6), heads, channels, "key alone", 3)
    stock.keep = torch.tensor([[2.0], [0.0]]).repeat(6, heads)
    q, k, v, e, w = stock.random()
    tensors = [q, k + 1e4, v, e[::2].repeat_interleave(2, dim=0), w]
    with running(backend):
        _, grad_q, grad_k, grad_v, _, grad_w = results(
            stock.fused(), tensors, device=device_of(backend)
        )
    assert grad_v.any() and not grad_q.any() and not grad_k.any() and not grad_w.any()


@pytest.mark.parametrize("size", [1e20, 1e-21])
def test_precision_of_the_key_weight_with_extreme_features_and_values(size):
    stock = Exact((small_graph(), 12, 12), 2, 8, "key alone")
    q, k, v, e, w = stock.random()
    assert_as_precise("cpu", stock.fused(), stock, q / size, k * size, v * size, e * size, w)


def test_precision_with_tiny_features_and_a_huge_weight_and_query():
    stock = Exact((small_graph(), 12, 12), 2, 8, "key alone")
    q, k, v, e, w = stock.random()
    assert_as_precise("cpu", stock.fused(), stock, q * 1e20, k, v, e * 1e-20, w * 1e20)


@pytest.mark.xfail(
    raises=AssertionError, strict=True, reason="fp32 rounds scores to a tie that is none"
)
def test_precision_of_scores_that_differ_by_less_than_their_rounding():
    stock = Exact((torch.zeros(2, 2, dtype=torch.long), 1, 1), 1, 8, "key alone")
    stock.keep = torch.tensor([[2.0], [0.0]])
    q, k, v, e, w = stock.random()
    assert_as_precise("cpu", stock.fused(), stock, q, k * 1e20, v, e * 1e6, w)


@on_kernels
def test_a_score_far_above_the_others_takes_all_the_weight_and_passes_no_gradient(backend):
    """Even in fp64, PyG's gradients are mostly rounding here, so the expected values are exact."""
    edges = 1100 if backend == "cpu" else 30
    index = torch.stack([torch.arange(edges), torch.zeros(edges, dtype=torch.long)])
    q, k, v = torch.full((1, 2, 8), 1e10), torch.randn(edges, 2, 8), 1e4 + torch.randn(edges, 2, 8)
    fused = Attend((index, edges, 1), 2, 8, "none").fused()
    with running(backend):
        out, grad_q, grad_k, grad_v = results(fused, [q, k, v], device=device_of(backend))
    best = k.sum(2).argmax(0), torch.arange(2)
    assert torch.equal(out[0], v[best].double()) and not grad_q.any() and not grad_k.any()
    assert grad_v[best].any() and grad_v.count_nonzero() == grad_v[best].count_nonzero()


@on_backends
def test_masked_edges_count_for_nothing_and_a_target_with_no_other_is_nan(backend):
    edges = 1100 if backend == "cpu" else 30
    index = torch.stack([torch.arange(edges + 3) % 7, torch.tensor([0] * edges + [1, 1, 2])])
    stock = Attend((index, 7, 4), 2, 8, "projected", extras=["bias"])
    *tensors, bias = stock.random()
    bias[: edges - 2], bias[edges + 1] = -math.inf, torch.finfo().min  # Whole pieces of the hub.
    assert_parity(backend, stock.fused(), stock, [*tensors, bias])
    bias[:edges, 0], bias[-1, 1] = -math.inf, -math.inf
    with running(backend):
        found = stock.fused()(*(t.to(device_of(backend)) for t in (*tensors, bias))).cpu()
    torch.testing.assert_close(found, stock(*tensors, bias), equal_nan=True)
    assert found.isnan().all(2).tolist() == [[True, False], [False] * 2, [False, True], [False] * 2]


@pytest.mark.parametrize("terms", ["projected", "two made", "two features"])
def test_each_gradient_alone(terms):
    stock = small(2, 8, terms, extras=["bias"])
    tensors = stock.random()
    expected = results(stock, tensors, torch.float64)
    for i, tensor in enumerate(tensors):
        with running("cpu"):
            found = results(
                lambda t, i=i: stock.fused()(*tensors[:i], t, *tensors[i + 1 :]), [tensor]
            )
        assert_accurate(found, [expected[0], expected[1 + i]])


@pytest.mark.parametrize("heads, channels, terms", [(4, 32, "projected"), (8, 4, "two made")])
def test_the_same_bits_on_any_number_of_threads(heads, channels, terms, monkeypatch):
    # Torch's own product varies with the threads on Arm.
    product = threads(1)(torch.Tensor.baddbmm_)
    monkeypatch.setattr(torch.Tensor, "baddbmm_", product)
    index = torch.randint(600, (2, 12_000))
    index[0, :1500], index[1, -1500:] = 3, 5
    fused = Attend((index, 600, 600), heads, channels, terms, extras=["bias", "keep"]).fused()
    tensors, found = fused.random(), []
    for count in (1, 2, 3):
        with threads(count), running("cpu"):
            found.append(results(fused, tensors))
    for other in found[1:]:
        assert all(map(torch.equal, found[0], other))


def test_strided_and_repeated_operands():
    stock = small(2, 4, "projected")

    def from_one(attend):
        return lambda x, e, w: attend(x[:, 0], *[x[:, 1]] * 2, e.T, w[:, ::2])

    tensors = [torch.randn(12, 2, 2, 4), torch.randn(stock.shapes["e"][::-1]), torch.randn(8, 10)]
    assert_parity("cpu", from_one(stock.fused()), from_one(stock), tensors)


def test_second_derivatives():
    stock = small(2, 3, "projected", extras=["bias", "keep"])

    def gradients(attend):
        return lambda *t: torch.autograd.grad(attend(*t).sin().sum(), t, create_graph=True)

    assert_parity("cpu", gradients(stock.fused()), gradients(stock), stock.random())


def test_a_call_traced_without_gradients_gives_them_too():
    stock, index = small(2, 4, "projected"), small_graph()

    def registered(q, k, v, e, w):
        args = (q, k, v, e, None, None, w, w, None, index, 12, 12, False, "keep", stock.scale)
        return torch.ops.nasc_kernels.dot_attention(*args, True, False, q.dtype, "auto")[0]

    assert_parity("cpu", registered, stock, stock.random())


def test_nothing_of_the_size_of_edges_by_channels_is_saved():
    fused = Attend((torch.randint(20, (2, 600)), 20, 20), 4, 16, "projected").fused()
    tensors, sizes = [t.requires_grad_() for t in fused.random()], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        fused(*tensors)
    assert max(sizes) == 600 * 8  # The features, in whole vectors.


def test_a_term_is_made_on_the_edges_where_they_are_few_or_the_features_very_many():
    assert pays_on_nodes(4000, 32_000, 32, 11) and pays_on_nodes(3000, 90_000, 16, 128)
    assert not pays_on_nodes(4000, 4000, 16, 128) and not pays_on_nodes(100, 1000, 8, 4096)
    for width, terms in itertools.product((0, 300), ("projected", "two weights")):
        stock = small(2, 4, terms, width)
        assert_parity("cpu", stock.fused(), stock, stock.random())


@pytest.mark.parametrize(
    "change, message",
    [
        ({"query": torch.ones(11, 2, 4)}, "query has 11 rows"),
        ({"key": torch.ones(12, 2, 5)}, r"key must have shape \[any, 2, 4\]"),
        ({"key": torch.ones(11, 2, 4)}, "num_sources is 12"),
        ({"value": torch.ones(12, 3, 4)}, r"value must have shape \[12, 2, any\]"),
        ({"value": torch.ones(12, 2, 4).double()}, "value has the dtype torch.float64"),
        ({"scale": torch.ones(())}, "scale must be a number"),
        ({"bias": torch.ones(3, 2)}, r"bias must have shape \[4, 2\]"),
        ({"keep": torch.ones(4, 2).bool()}, "keep must be float32"),
        ({"key_term": EdgeTerm(torch.ones(4, 8), None)}, r"key_term.features .* \[4, 2, 4\]"),
        ({"value_term": EdgeTerm(torch.ones(4, 3), torch.ones(3, 8))}, r"weight .* \[8, 3\]"),
    ],
)
def test_bad_arguments(change, message):
    x = torch.ones(12, 2, 4)
    pattern = read_edges(nk.Graph(small_graph()[:, :4], 12), x)[0]
    with pytest.raises((TypeError, ValueError), match=message):
        dot_attention(**{"query": x, "key": x, "value": x, "pattern": pattern} | change)
