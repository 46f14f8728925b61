import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nasc_kernels as nk
from nasc_kernels.graph.matrix import make_matrix
from nasc_kernels.graph.pattern import read_edges
from nasc_kernels.ops.attention import attend
from nasc_kernels.ops.dot_attention import EdgeTerm, dot_attention
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.ops.skip_mix import mix
from nasc_kernels.ops.spmm import propagate
from python_tests.ops.test_general_messages import general_case
from python_tests.support import assert_accurate, leaves_of, running, small_graph


def leaf(*shape):
    return torch.rand(shape, requires_grad=True)


def pattern(loops):
    return read_edges(INDEX, leaf(12, 1), loops=loops)[0]


INDEX = small_graph()
EDGES = INDEX.size(1)
CALLS = {
    "spmm": lambda: propagate(
        leaf(12, 5),
        make_matrix(pattern("complete"), leaf(12, 5), leaf(EDGES), sym=True),
        bias=leaf(5),
        addend=leaf(12, 5),
    ),
    "epilogue": lambda: epilogue(leaf(12, 5), relu=True, dropout=0.5, addend=leaf(12, 5)),
    "nasc_propagate": lambda: nk.ops.nasc_propagate(leaf(12, 5), INDEX, leaf(1, 10)),
    "nasc_propagate pair": lambda: nk.ops.nasc_propagate((leaf(12, 5), leaf(12, 5)), INDEX, 1.0),
    "nasc_layer": lambda: nk.nn.NASCConv(5, alpha="channel", backbone="sage")(leaf(12, 5), INDEX),
    "nasc_fixed_layer": lambda: nk.nn.NASCConv(5, skip="res", act=None)(leaf(12, 5), INDEX),
    "attention": lambda: attend(
        *(leaf(12, 2, 3), None, leaf(12, 2, 3), leaf(2, 3), pattern("replace"), 0.2, 0.5),
        edge_attr=leaf(EDGES + 12, 4),
        edge_proj=leaf(4, 6),
        addend=leaf(12, 2, 3),
        with_weights=True,
    ),
    "messages": lambda: nk.ops.aggregate(
        leaf(12, 2, 3), INDEX, reduce="max", edge_weight=leaf(EDGES, 2)
    ),
    "messages projected": lambda: nk.ops.edge_aggregate(
        leaf(12, 5),
        leaf(12, 5),
        INDEX,
        edge_attr=leaf(EDGES, 2),
        edge_proj=leaf(2, 5),
        gate_src=leaf(12, 5),
        act="tanh",
        reduce="mean",
    ),
    "signed_messages": lambda: nk.ops.edge_aggregate(
        leaf(12, 11), leaf(12, 11), INDEX, edge_attr=leaf(EDGES, 11) - 1, reduce="mean"
    ),
    "messages linear": lambda: nk.ops.edge_aggregate(
        leaf(12, 5), leaf(12, 5), INDEX, edge_attr=leaf(EDGES, 5), act=None
    ),
    "general_messages": lambda: general_case("pair with softmax"),
    "general_messages tables": lambda: general_case("both tables"),
    "skip_mix": lambda: mix(leaf(12, 5), leaf(12, 5), leaf(12, 5), leaf(1, 10), relu=True),
    "skip_mix fixed": lambda: nk.ops.skip_mix(leaf(12, 5), leaf(12, 5), leaf(12, 5), 0.3),
    "dot_attention": lambda: dot_attention(
        *(leaf(12, 2, 3), leaf(12, 2, 3), leaf(12, 2, 5), pattern("keep"), 0.5),
        key_term=EdgeTerm(features := leaf(EDGES, 4), leaf(6, 4)),
        value_term=EdgeTerm(features, leaf(10, 4)),
        bias=leaf(EDGES, 2),
        keep=torch.rand(EDGES, 2),
    ),
    "edge_dot": lambda: nk.ops.edge_dot(leaf(12, 2, 3), leaf(12, 2, 3), INDEX),
    "typed_sum": lambda: nk.nn.RGCNConv(4, 6, 3, num_blocks=2)(
        leaf(12, 4), INDEX, INDEX.sum(0) % 3
    ),
    "attention gat": lambda: nk.ops.gat_aggregate(leaf(12, 2, 3), leaf(12, 2), leaf(12, 2), INDEX),
}


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "nasc_kernels":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.sampled(at_most=8)
@pytest.mark.parametrize("case", CALLS)
def test_opcheck(case):
    with Capture() as capture:
        sum(out.square().sum() for out in leaves_of(CALLS[case]())).backward()
    (forward, args), (backward, backward_args) = capture.calls
    name = f"nasc_kernels::{case.split()[0]}"
    assert (forward.name(), backward.name()) == (name, name + "_backward")

    def copied(value, grad):
        if isinstance(value, list):
            return [copied(item, grad) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone().requires_grad_(grad and value.is_floating_point())

    torch.library.opcheck(forward, copied(list(args), True))
    torch.library.opcheck(backward, copied(list(backward_args), False))


def test_every_registered_op_has_an_opcheck_case():
    names = torch._C._dispatch_get_all_op_names()
    found = (re.fullmatch(r"nasc_kernels::(\w+)_backward", name) for name in names)
    registered = {match[1] for match in found if match}
    assert {case.split()[0] for case in CALLS} == registered - {"add_scaled"}  # The manual's.


def test_opcheck_of_the_fallback_record():
    with nk.record_calls() as record:
        torch.library.opcheck(
            torch.ops.nasc_kernels.record_fallback.default, (torch.zeros(1), "why")
        )
    assert set(record.fallbacks) == {"why"}


def test_ops_under_func_transforms():
    x, gate, weight = torch.randn(12, 4), torch.randn(4, 8), torch.rand(EDGES)

    def loss(x, gate, weight, index):
        h, skip = nk.ops.nasc_propagate(x, index, gate, edge_weight=weight)
        heads = (h * skip).view(12, 2, 2)
        return nk.ops.gatv2_aggregate(heads, heads, gate[:2, :2], index).square().sum()

    index = INDEX.clone()
    with nk.record_calls() as record:
        found = torch.func.grad(loss, (0, 1, 2))(x, gate, weight, index)
    assert record.fused == 0 and len(record.fallbacks) == 2
    with running("cpu"):  # On the preparation that was made under the transform.
        leaves = [t.requires_grad_() for t in (x, gate, weight)]
        assert_accurate(found, torch.autograd.grad(loss(*leaves, index), leaves))


def test_backward_runs_on_the_back_end_of_its_forward(monkeypatch):
    x = leaf(12, 4)
    with nk.use_backend("reference"):
        out = nk.ops.spmm(x, INDEX)
    monkeypatch.delattr("nasc_kernels.backends.cpu.propagate")
    out.sum().backward()
    assert x.grad[:, 0].tolist() == INDEX[0].bincount(minlength=12).tolist()


def test_a_call_traced_on_constant_weights_gives_their_gradient_too():
    x, weight = leaf(12, 5), leaf(EDGES)
    with Capture() as capture:
        expected = nk.ops.spmm(x, INDEX, norm="sym", edge_weight=weight)
    ((op, args),) = capture.calls
    names = [argument.name for argument in op._schema.arguments]
    found = op(**dict(zip(names, args, strict=True)) | {"keep": True})[0]
    assert_accurate(*(torch.autograd.grad(out.sin().sum(), weight) for out in (found, expected)))


def test_a_saved_tensor_changed_in_place_is_an_error():
    h, skip = nk.ops.nasc_propagate(leaf(12, 4), INDEX, leaf(1, 8))
    h.relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        skip.sum().backward()
