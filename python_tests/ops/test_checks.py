"""Bad arguments get an exception that names them, before any kernel runs."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nasc_kernels as nk
from python_tests.support import LAYERS, SEEDS, THOROUGHNESS, Square, leaves_of, small_graph

INDEX = small_graph()
SHARED = {"edge_index": INDEX, "edge_weight": torch.rand(INDEX.size(1)), "norm": "sym"}
ATTENTION = {"edge_index": INDEX, "negative_slope": 0.2, "dropout": 0.1, "bias": torch.rand(6)}
X, HEADS, SCORES = torch.rand(12, 4), torch.rand(12, 2, 3), torch.rand(12, 2)
VALID = {
    nk.ops.spmm: {"x": X, "num_targets": 12} | SHARED,
    nk.ops.nasc_propagate: {"x": X, "alpha": torch.rand(1, 8)} | SHARED,
    nk.ops.gatv2_aggregate: {"x_src": HEADS, "x_dst": HEADS, "att": torch.rand(2, 3)} | ATTENTION,
    nk.ops.gat_aggregate: {"x_src": HEADS, "score_src": SCORES, "score_dst": SCORES} | ATTENTION,
    nk.ops.aggregate: {
        "x": HEADS,
        "edge_index": INDEX,
        "edge_weight": torch.rand(INDEX.size(1), 2),
        "reduce": "max",
        "num_targets": 12,
    },
    nk.ops.edge_dot: {"x_src": HEADS, "x_dst": HEADS, "edge_index": INDEX},
    nk.ops.edge_aggregate: {
        "x_src": X,
        "x_dst": X,
        "edge_index": INDEX,
        "gate_dst": X,
        "act": "tanh",
        "reduce": "min",
        "negative_slope": 0.1,
    }
    | {"edge_attr": torch.rand(INDEX.size(1), 2), "edge_proj": torch.rand(2, 4)},
    nk.Graph.from_edge_index: {"edge_index": INDEX, "num_nodes": 12},
    nk.Graph.from_csr: {
        "rowptr": torch.tensor([0, 2, 3]),
        "col": torch.tensor([0, 1, 1]),
        "num_sources": 2,
    },
    nk.Graph.from_dgl: {"graph": "no graph"},
}


def spoiled(name, value):
    """Bad values for an argument, each with the text that the error must show of it."""
    if not isinstance(value, torch.Tensor):
        wrong = {"dropout": [1.5, float("nan")], "negative_slope": [None], "graph": []}
        return [("text", "text|str")] + [(v, str(v)) for v in wrong.get(name, [-1, 2.5])]
    bad = [value[None, None], value.flatten()[0]]
    bad += [value[..., :0]] if value.is_floating_point() else []
    cases = [(tensor, re.escape(str(list(tensor.shape)))) for tensor in bad]
    dtypes = [torch.bool, torch.complex64, torch.int64 if value.is_floating_point() else torch.half]
    cases += [(value.to(dtype), str(dtype)) for dtype in dtypes]
    cases += [(value.numpy(), "ndarray|array"), (value.to_sparse(), "sparse_coo")]
    return cases if name in ("x", "x_src") else [*cases, (value.to("meta"), "meta")]


@pytest.mark.parametrize("function", VALID, ids=lambda function: function.__name__)
def test_each_spoiled_argument_is_named_with_its_value(function):
    for name, value in VALID[function].items():
        for bad, shown in spoiled(name, value):
            with nk.record_calls() as record, pytest.raises((TypeError, ValueError)) as caught:
                function(**VALID[function] | {name: bad})
            assert name in str(caught.value) and re.search(shown, str(caught.value)), (name, bad)
            assert record.fused == 0


@st.composite
def any_tensor(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 4, 6, 8, 12, 13]), min_size=1, max_size=3))
    dtype = draw(
        st.sampled_from([torch.float32, torch.int64, torch.float64, torch.half, torch.int32])
    )
    generator = torch.Generator().manual_seed(draw(SEEDS))
    return torch.randint(draw(st.sampled_from([0, -1])), 14, shape, generator=generator).to(dtype)


@settings(max_examples=int(600 * THOROUGHNESS))
@given(st.sampled_from(list(VALID)[:-1]), st.data())
def test_arbitrary_tensors_work_or_are_refused_by_name(function, data):
    arguments = VALID[function].copy()
    names = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]
    for name in data.draw(st.sets(st.sampled_from(names), min_size=1, max_size=2)):
        arguments[name] = data.draw(any_tensor())
    try:
        outputs = leaves_of(function(**arguments))
    except (TypeError, ValueError, IndexError) as error:
        assert any(name in str(error) for name in names)
    else:
        assert not any(out.isnan().all() and out.numel() for out in outputs)


@pytest.mark.parametrize("name", LAYERS)
def test_a_graph_of_another_size(name):
    with pytest.raises(ValueError, match=r"Graph of 13 sources and 13 targets, but .* 12"):
        Square(name)(torch.randn(12, 6), nk.Graph.from_edge_index(INDEX, 13))


def test_mixed_precisions():
    with pytest.raises(TypeError, match=r"att has the dtype torch\.float64 but .* torch\.float32"):
        nk.ops.gatv2_aggregate(HEADS, HEADS, torch.rand(2, 3).double(), INDEX)
    with pytest.raises(TypeError, match=r"x_dst has the dtype torch\.float16"):
        nk.ops.gatv2_aggregate(HEADS, HEADS.half(), torch.rand(2, 3), INDEX)


def test_layer_arguments():
    x = torch.randn(12, 6)
    with pytest.raises(ValueError, match=r"size\[0\] is 11 but the features have 12 rows"):
        nk.nn.SAGEConv(6, 4)(x, INDEX, size=(11, 12))
    with pytest.raises(ValueError, match=r"edge_attr was given, but .* edge_dim=None"):
        nk.nn.GATv2Conv(6, 4)(x, INDEX, torch.randn(INDEX.size(1), 2))
    for shape in ((INDEX.size(1), 3), (5, 2)):
        with pytest.raises(ValueError, match="edge_attr must have shape"):
            nk.nn.GATv2Conv(6, 4, edge_dim=2)(x, INDEX, torch.randn(shape))
    with pytest.raises(ValueError, match=r"x_0 must have shape \[12, 6\], got \[5, 6\]"):
        nk.nn.GCN2Conv(6, 0.1)(x, x[:5], INDEX)
