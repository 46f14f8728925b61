import copy
import math
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import to_torch_csr_tensor

import nasc_kernels as nk
from nasc_kernels.nn import FDGATIIConv
from python_tests.models import dense
from python_tests.models.dense import NODES, assert_same_function
from python_tests.support import device_of

WIDTH = 7
KINDS = [(v, a) for v in ("eq3", "eq10", "none") for a in ("dynamic", "static")]


def features(rows=NODES, dtype=torch.float64):
    return torch.randn(rows, WIDTH, dtype=dtype, requires_grad=True)


def layer(variant="eq10", attention="dynamic"):
    return FDGATIIConv(WIDTH, 0.3, 1.5, 2, variant=variant, attention=attention).double().eval()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(("variant", "attention"), KINDS)
def test_matches_the_equations(variant, attention, hooked):
    conv, x, x_0, edge_index = layer(variant, attention), features(), features(), dense.edges()
    if hooked:
        conv.register_message_forward_hook(lambda *_: None)
    with nk.record_calls() as calls:
        out = conv(x, x_0, edge_index)
    assert (calls.fused, len(calls.fallbacks)) == ((0, 1) if hooked else (1, 0))
    expected = dense.fdgatii(conv, x, x_0, edge_index, 0.3, math.log(1.5 / 2 + 1))
    inputs = [x, *conv.parameters()] + [x_0] * (variant != "none")
    assert_same_function(out, expected, inputs)


def test_without_ii_it_is_pygs_gatv2_and_elu():
    conv, x, edge_index = layer("none"), features(), dense.edges()
    stock = pyg.GATv2Conv(WIDTH, WIDTH, bias=False).double()
    weights = {"lin_l.weight": conv.lin_src.weight, "lin_r.weight": conv.lin_dst.weight}
    stock.load_state_dict({**weights, "att": conv.att[None]})
    expected = torch.nn.functional.elu(stock(x, edge_index))
    assert_same_function(conv(x, x, edge_index), expected, [x])


def test_static_attention_is_the_released_codes_score():
    conv, x, edge_index = layer("none", "static"), features(), dense.edges()
    values = conv.lin_src(x)
    pairs = torch.cat(torch.broadcast_tensors(values[:, None], values[None]), dim=2)
    att = torch.cat([torch.randn(WIDTH, dtype=x.dtype), conv.att[0]])  # The first half cancels.
    score = torch.nn.functional.leaky_relu(pairs, 0.2) @ att
    weights = (score + dense.counts(edge_index, NODES, loops=True).log()).softmax(1)
    torch.testing.assert_close(conv(x, x, edge_index), torch.nn.functional.elu(weights @ values))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("form", ["graph", "pair", "csr", "flipped"])
def test_a_block_gives_the_first_rows(form, hooked):
    conv, x, x_0, targets = layer(), features(), features(), 12
    edge_index = dense.edges().unique(dim=1)
    expected = conv(x, x_0, edge_index)[:targets]
    block = edge_index[:, edge_index[1] < targets]
    inputs = {
        "graph": (x, x_0, nk.Graph.from_edge_index(block, (NODES, targets))),
        "pair": ((x, x[:targets]), x_0[:targets], block),
        "csr": (x, x_0, to_torch_csr_tensor(block.flip(0), size=(targets, NODES))),
        "flipped": ((x, x[:targets]), x_0, block.flip(0)),
    }[form]
    if form == "flipped":
        conv.flow = "target_to_source"
    if hooked:
        conv.register_message_forward_hook(lambda *_: None)
    with nk.record_calls() as calls:
        out = conv(*inputs)
    assert calls.fused == (not hooked)
    assert_same_function(out, expected, [x, x_0, *conv.parameters()])


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_back_ends_agree_with_attention_dropout(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    device = device_of(backend)
    conv, edge_index = FDGATIIConv(WIDTH).to(device), dense.edges().to(device)
    x = features(dtype=torch.float32).to(device)
    outs = []
    for name in (backend, "reference"):
        torch.manual_seed(1)
        with nk.use_backend(name), nk.record_calls() as calls:
            outs.append(conv(x, x, edge_index))
        assert calls.fused == (name != "reference")
    assert not torch.allclose(outs[0], conv.eval()(x, x, edge_index))
    assert_same_function(*outs, [x])


def test_an_explainers_mask_applies():
    conv, x, edge_index = layer("none"), features(), dense.edges().unique(dim=1)
    set_masks(conv, torch.zeros(edge_index.size(1)), edge_index, apply_sigmoid=False)
    masked = conv(x, x, edge_index)
    clear_masks(conv)
    plain = conv(x, x, edge_index)
    assert not torch.allclose(masked[3], plain[3])
    torch.testing.assert_close(masked[-1], plain[-1])  # The node without edges.


def test_no_edges_still_gives_every_parameter_a_gradient():
    conv, x = layer(), features()
    conv(x, x, torch.empty(2, 0, dtype=torch.long)).sum().backward()
    assert all(parameter.grad is not None for parameter in conv.parameters())


def test_copies_compiles_and_autocasts():
    conv, x, edge_index = layer().float(), features(dtype=torch.float32), dense.edges()
    expected = conv(x, x, edge_index)
    compiled = torch.compile(conv, fullgraph=True, backend="aot_eager")
    for twin in (copy.deepcopy(conv), pickle.loads(pickle.dumps(conv)), compiled):
        torch.testing.assert_close(twin(x, x, edge_index), expected)
    with torch.autocast("cpu", torch.bfloat16):
        out = conv(x, x, edge_index)
    assert (out - expected).abs().max() < 0.03 * expected.abs().max()


@pytest.mark.parametrize(
    "arguments",
    [
        {"channels": 0},
        {"alpha": 1.5},
        {"theta": -1.0},
        {"theta": math.nan},
        {"layer": 0},
        {"variant": "eq4"},
        {"attention": "soft"},
        {"dropout": -0.1},
    ],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        FDGATIIConv(**{"channels": 4, **arguments})


def test_bad_inputs_are_named():
    conv, x, edge_index = layer(), features(), dense.edges()
    with pytest.raises(ValueError, match=r"x must have shape \[any, 7\]"):
        conv(x[:, :3], x, edge_index)
    with pytest.raises(ValueError, match="x_0 has 5 rows"):
        conv(x, x[:5], edge_index)
    with pytest.raises(IndexError, match="40"):
        conv(x, x, torch.tensor([[NODES], [0]]))
