import dataclasses

import pytest
import torch

from bench.gpu.kernels import cases
from bench.gpu.kernels.parity import assert_matches_reference, kernels

pytestmark = [
    pytest.mark.usefixtures("few_programs"),
    pytest.mark.filterwarnings("ignore:All-NaN slice"),
]
both_scores = pytest.mark.parametrize("v2", [True, False], ids=["gatv2", "gat"])


@pytest.mark.sampled
@both_scores
@pytest.mark.parametrize(("heads", "channels"), [(1, 1), (3, 47), (8, 8), (2, 100)])
def test_any_shape(v2, heads, channels):
    assert_matches_reference(cases.attention(cases.hub_graph(), heads, channels, v2=v2))


@pytest.mark.parametrize(
    ("heads", "channels", "v2", "edge"),
    [(1, 716, True, None), (3, 2048, True, 1), (5, 716, False, "full")],
)
def test_wide_heads_in_several_blocks(heads, channels, v2, edge):
    graph = cases.hub_graph(4, 5, 14)
    call = cases.attention(graph, heads, channels, v2=v2, edge=edge, p=0.3, extras=True)
    assert_matches_reference(call)


@pytest.mark.parametrize(("v2", "edge"), [(True, "full"), (True, 3), (True, 16), (False, "full")])
def test_every_option_at_once(v2, edge):
    call = cases.attention(cases.hub_graph(), 3, 5, v2=v2, edge=edge, p=0.3, extras=True)
    assert_matches_reference(call)


@pytest.mark.parametrize(
    "options",
    [{"p": 0.5}, {"p": 1.0}, {"extras": True}, {"slope": 0.0}, {"slope": -0.5}, {"slope": 3}],
    ids=str,
)
def test_one_option(options):
    assert_matches_reference(cases.attention(cases.hub_graph(), 2, 3, **options))


@pytest.mark.sampled
@both_scores
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(torch.bfloat16, torch.float32), (torch.float16, torch.float16)]
)
def test_half_precision(v2, dtype, out_dtype):
    call = cases.attention(cases.hub_graph(), 2, 8, dtype, out_dtype, v2=v2, extras=True)
    assert_matches_reference(call)


@both_scores
@pytest.mark.parametrize(("scale", "shift"), [(1e4, 0), (1, 1e4)])
def test_large_scores(v2, scale, shift):
    call = cases.attention(cases.hub_graph(), 2, 32, v2=v2, p=0.2, extras=True)
    inputs = call.args[1]
    (inputs.x_src if v2 else inputs.key_src).mul_(scale)
    inputs.key_dst.add_(shift)
    assert_matches_reference(call)


@both_scores
@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16])
def test_every_pass_computes_the_same_scores(v2, grad_dtype):
    """Each target has one edge. A score one unit off in any pass would move its weight from 1."""
    graph = cases.patterns(range(9), range(9), 9, 9)
    call = cases.attention(graph, 4, 32, out_dtype=grad_dtype, v2=v2)
    _, inputs, _, _, grad_out, _ = call.args
    inputs.key_dst.mul_(1e7)
    _, _, _, _, grad_x, *others = call.on(kernels)
    assert torch.equal(grad_x, grad_out.float())
    assert not any(grad.any() for grad in others if grad is not None)


def test_dropout_of_ids_past_two_to_the_32():
    graph = [dataclasses.replace(csr, ids=csr.ids << 31) for csr in cases.hub_graph()]
    assert_matches_reference(cases.attention(graph, 2, 3, p=0.5))


@pytest.mark.sampled
@both_scores
@pytest.mark.parametrize(("rows", "cols"), [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_no_edges(v2, rows, cols):
    graph = cases.patterns([], [], rows, cols)
    edge = 2 if v2 else "full"
    assert_matches_reference(cases.attention(graph, 2, 3, v2=v2, edge=edge, p=0.5, extras=True))


@pytest.mark.sampled
@both_scores
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_no_edge_reads_does_no_harm(v2, value):
    # Masked lanes point at node 0 and id 0: here an isolated node and an unused id.
    graph = cases.patterns([2] * 9 + [3], [3] * 8 + [1, 2], 4, 4)
    graph = [dataclasses.replace(csr, ids=csr.ids + 1, num_ids=11) for csr in graph]
    call = cases.attention(graph, 3, 3, v2=v2, edge=2 if v2 else "full", extras=True)
    _, inputs, _, _, grad_out, grad_weights = call.args
    for tensor in (*inputs[:3], inputs.edge_attr, grad_out, grad_weights):
        if tensor is not None:
            tensor[0] = value
    results = assert_matches_reference(call)
    assert all(result.isfinite().all() for result in results if result is not None)


@both_scores
def test_nan_reaches_only_its_own_component(v2):
    graph = cases.patterns([0, 0, 1, 1, 2, 2, 2, 3], [0, 1, 0, 1, 2, 3, 3, 2], 4, 4)
    call = cases.attention(graph, 2, 3, v2=v2)
    call.args[1].key_dst[0] = torch.nan
    out, _, _, _, grad_x, _, grad_key_dst, *_ = call.on(kernels)
    assert out[0].isnan().all() and grad_x[:2].isnan().all() and grad_key_dst[0].isnan().all()
    assert all(t.isfinite().all() for t in (out[1:], grad_x[2:], grad_key_dst[1:]))


def test_a_score_of_minus_infinity_masks_its_edge():
    graph = cases.patterns([0] * 14, [0] * 7 + [1, 2] * 3 + [0], 1, 3)  # A whole piece is masked.
    call = cases.attention(graph, 2, 3, v2=False, extras=True)
    call.args[1].key_src[0] = -torch.inf
    out, weights, *_ = assert_matches_reference(call)
    assert out.isfinite().all() and not weights[:7].any()


def test_a_program_sums_parameter_gradients_over_several_tiles(monkeypatch):
    name = "nasc_kernels.backends.triton.attention_by_source.summing_programs"
    monkeypatch.setattr(name, lambda *_: 2)
    assert_matches_reference(cases.attention(cases.hub_graph(13, 300, 60), 2, 3, edge=2))


@pytest.mark.sampled
@both_scores
@pytest.mark.parametrize(
    ("heads", "channels", "dtype"), [(1, 7, torch.float32), (3, 10, torch.float16)]
)
@pytest.mark.usefixtures("always_padded")
def test_padded_heads(v2, heads, channels, dtype):
    call = cases.attention(
        cases.hub_graph(), heads, channels, dtype, v2=v2, edge="full", p=0.3, extras=True
    )
    assert_matches_reference(call)
