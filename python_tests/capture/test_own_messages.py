"""`message` functions as users write them, awkward ones included, fused against stock."""

import copy
import pickle

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax

import nasc_kernels as nk
from python_tests.support import assert_accurate, explore, running, small_graph, with_gradients

C = 6


class Own(MessagePassing):
    """Runs `body(self, x_i, x_j, e, w, index)`, with edge features e and weights w."""

    def __init__(self, body, aggr="sum"):
        super().__init__(aggr, node_dim=0)
        self.body, self.lin, self.two = body, torch.nn.Linear(C, C), torch.nn.Linear(2 * C, C)
        self.few, self.norm = torch.nn.Linear(2, C), torch.nn.BatchNorm1d(C)
        self.scale = torch.nn.Parameter(torch.rand(C) + 0.5)

    def forward(self, x, edge_index, e, w):
        self.x = x * 1
        return self.propagate(edge_index, x=self.x, e=e * 1, w=w * 1)

    def message(self, x_i, x_j, e, w, index):
        return self.body(self, x_i, x_j, e, w, index)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -3 * grad


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def attention(s, i, j, e, w, n):
    score = (i.view(-1, 2, 3) * s.lin(j).view(-1, 2, 3)).sum(-1) + w[:, None]
    s.kept = softmax(score, n, num_nodes=12)
    return (F.dropout(s.kept, 0.3, s.training).unsqueeze(-1) * j.view(-1, 2, 3)).flatten(1)


def branching(s, i, j, e, w, n):
    return j * 2 if w.sum() > 0 and j.size(1) == C and j.dim() == 2 else i


def source_changed(s, i, j, e, w, n):
    early = j * w[:, None]
    s.x.mul_(2)
    return early + i


def weight_changed(s, i, j, e, w, n):
    out = (j.detach() + e) * (scale := w.detach().clone().view(-1, 1))
    out = out.detach() + j
    scale.zero_()
    return out


def changed_through_a_view(s, i, j, e, w, n):
    before, view = j + 1, j.view(-1, 2, 3)
    view[:, 0] = 0
    return before * j


def changed_through_a_slice(s, i, j, e, w, n):
    j[:, :2].mul_(3)
    return j


def changed_then_custom(s, i, j, e, w, n):
    j.mul_(3)
    return Cube.apply(j)


def added_in_place(s, i, j, e, w, n):
    out = j * w.view(-1, 1)
    out += e
    return F.relu(out, inplace=True)


def stored(s, i, j, e, w, n):
    s.kept = s.lin(j).tanh()
    return s.kept * w.view(-1, 1)


def stored_result(s, i, j, e, w, n):
    s.kept = j * w.view(-1, 1)
    return s.kept


def stored_and_computed_late(s, i, j, e, w, n):
    out, s.kept = j * w.view(-1, 1), j
    assert j.isfinite().all()
    return out


def without_grad(s, i, j, e, w, n):
    with torch.no_grad():
        top = j.abs().max()
    return j / top


def hooked(s, i, j, e, w, n):
    out = j * w.view(-1, 1)
    j.register_hook(lambda grad: grad * 5)
    return out


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 5 * grad


class Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, other):
        return other.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def force(s, i, j, e, w, n):
    offset = j - i
    return torch.autograd.grad(s.lin(offset).tanh().sum(), offset, create_graph=True)[0]


def gradient_after_a_kernel(s, i, j, e, w, n):
    return torch.autograd.grad((i * j).sum(1).sin().sum(), j, create_graph=True)[0] * j


def marked_dirty_then_read(s, i, j, e, w, n):
    total = j + i
    before = total + e
    Doubled.apply(total)
    return total + before


def stored_difference(s, i, j, e, w, n):
    s.kept = j - i
    return s.two(torch.cat([i, s.kept], 1)).relu() + s.kept.tanh()


def stored_factor(s, i, j, e, w, n):
    s.kept = j
    return j * (i * j).sum(1, keepdim=True)


def residual_steps(s, i, j, e, w, n):
    h = j + i
    for _ in range(30):  # Each step is used twice.
        h = h + s.lin(h) / 30
    return torch.jit.script(scripted_square)(h)


def scripted_square(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


ON_A_KERNEL = {
    "weights": lambda s, i, j, e, w, n: w.view(-1, 1) * j / (1 + w[:, None] ** 2) * 0.5,
    "mask": lambda s, i, j, e, w, n: j * (w > 0).unsqueeze(1),
    "difference": lambda s, i, j, e, w, n: (j - i) * w[:, None],
    "one side": lambda s, i, j, e, w, n: (
        F.layer_norm(F.gelu(s.lin(j)), (C,)) * s.scale + j @ s.lin.weight
    ),
    "halves": lambda s, i, j, e, w, n: torch.cat(
        [j[:, :3] * j[..., 3:].sigmoid(), 1 - j[:, 3:]], 1
    ),
    "joined": lambda s, i, j, e, w, n: F.leaky_relu(s.two(torch.cat([i, j], -1)), 0.3),
    "joined edges": lambda s, i, j, e, w, n: F.silu(s.two(torch.cat([j, e], 1))) * i,
    "gated": lambda s, i, j, e, w, n: torch.sigmoid(i + j + e) * s.lin(j) * w[:, None],
    "few features": lambda s, i, j, e, w, n: (j + s.scale - s.few(e[:, :2])).tanh() * s.scale,
    "weight first": lambda s, i, j, e, w, n: w[:, None] * (i + j).sigmoid() * (s.lin(j) * 2),
    "filter": lambda s, i, j, e, w, n: j * e,
    "filter of few": lambda s, i, j, e, w, n: s.few(e[:, :2]) * j,
    "shifted": lambda s, i, j, e, w, n: (w[:, None] - j).relu(),
    "dot": lambda s, i, j, e, w, n: j * (i * j).sum(1, keepdim=True),
    "norms": lambda s, i, j, e, w, n: F.normalize(j, dim=-1) * i.pow(2).mean(-1, keepdim=True),
    "heads": lambda s, i, j, e, w, n: (
        (j.view(-1, 2, 3) + s.few(e[:, :2]).view(-1, 2, 3)) * e[:, :2, None]
    ),
    "detached": lambda s, i, j, e, w, n: j * j.detach().float().type_as(j).contiguous(),
    "attention": attention,
    "branch": branching,
}
AWKWARD = {
    "dropout": lambda s, i, j, e, w, n: F.dropout(j, 0.5),
    "noise": lambda s, i, j, e, w, n: j + torch.randn_like(j),
    "batch norm": lambda s, i, j, e, w, n: s.norm(j),
    "mean over edges": lambda s, i, j, e, w, n: j - j.mean(0),
    "softmax over edges": lambda s, i, j, e, w, n: j.softmax(0) + j.sum(dim=-2) + j.cumsum(0),
    "across rows": lambda s, i, j, e, w, n: j.t().reshape(-1, C) + j.view(C, -1).t() + j.flip(0),
    "values decide": lambda s, i, j, e, w, n: j if j.sum() > 0 else torch.where(i > 0, j, e),
    "alpha": lambda s, i, j, e, w, n: torch.add(j, e, alpha=2) + torch.sub(i, other=j),
    "quotient": lambda s, i, j, e, w, n: e / (j * j + 1) + j / (e * e + 1),
    "joined difference": lambda s, i, j, e, w, n: s.two(torch.cat([i, j - i], -1)).relu(),
    "two maps": lambda s, i, j, e, w, n: s.lin(s.lin(j + i).tanh()).exp(),
    "another order": lambda s, i, j, e, w, n: (j + e + i).relu(),
    "einsum": lambda s, i, j, e, w, n: torch.einsum("ec,e->ec", j, w),
    "summed heads": lambda s, i, j, e, w, n: (j.view(-1, 2, 3) * e[:, :2, None]).sum(1).relu(),
    "reversed gradient": lambda s, i, j, e, w, n: Reversed.apply(s.lin(j) * w[:, None]),
    "custom function": lambda s, i, j, e, w, n: Cube.apply((j + i) * j) + j,
    "checkpoint": lambda s, i, j, e, w, n: checkpoint(s.lin, j.tanh(), use_reentrant=False),
    "checkpointed function": lambda s, i, j, e, w, n: checkpoint(
        Cube.apply, j * e, use_reentrant=False
    ),
    "scripted": lambda s, i, j, e, w, n: torch.jit.script(scripted_square)(s.lin(j)),
    "compiled": lambda s, i, j, e, w, n: torch.compile(scripted_square, backend="eager")(j + i),
    "numpy": lambda s, i, j, e, w, n: j * torch.from_numpy(j.detach().numpy()),
    "source changed": source_changed,
    "weight changed": weight_changed,
    "view changed": changed_through_a_view,
    "slice changed": changed_through_a_slice,
    "changed, then custom": changed_then_custom,
    "added in place": added_in_place,
    "stored": stored,
    "stored result": stored_result,
    "stored and computed late": stored_and_computed_late,
    "no_grad": without_grad,
    "tensor hook": hooked,
    "func.grad": lambda s, i, j, e, w, n: torch.func.grad(lambda d: (d * i).sin().sum())(j - i),
    "jvp": lambda s, i, j, e, w, n: torch.func.jvp(torch.sin, (j - i,), (j * e,))[1],
    "vmap": lambda s, i, j, e, w, n: torch.func.vmap(torch.outer)(j - i, j).sum(1),
    "gradient by a difference": force,
    "gradient by a bypassed gather": gradient_after_a_kernel,
    "marked dirty": lambda s, i, j, e, w, n: Doubled.apply(j + i) * j,
    "marked dirty, then read": marked_dirty_then_read,
    "straight through": lambda s, i, j, e, w, n: Replaced.apply((j + i).tanh(), e.round()) * j,
    "stored difference": stored_difference,
    "stored factor": stored_factor,
    "residual steps": residual_steps,
}


def run(layer, second_order=False):
    layer, index = copy.deepcopy(layer).double(), small_graph()
    torch.manual_seed(3)
    shapes = (12, C), (index.size(1), C), (index.size(1),)
    x, e, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    outputs, leaves = [layer(x, index, e, w)], [x, e, w, *layer.parameters()]
    if hasattr(layer, "kept"):
        outputs.append(layer.kept * 2)
        leaves.append(layer.kept)
    if second_order:
        outputs += torch.autograd.grad(outputs[0].sin().sum(), x, create_graph=True)
    return with_gradients(outputs, leaves) + [b.double() for b in layer.buffers()]


def assert_equals_stock(stock, second_order=False, recompute=False):
    with nk.record_calls() as record:
        found = run(nk.fuse(copy.deepcopy(stock), recompute=recompute), second_order)
    assert_accurate(found, run(stock, second_order), bound=1e-9)
    return record


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min", ["sum", "max"]], ids=str)
@pytest.mark.parametrize("name", ON_A_KERNEL)
def test_with_a_rule(name, aggr):
    record = assert_equals_stock(Own(ON_A_KERNEL[name], aggr), second_order=True)
    assert record.fused and record.fallbacks == []


@pytest.mark.parametrize("aggr", ["sum", "softmax"])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_messages(name, aggr):
    record = assert_equals_stock(Own(AWKWARD[name], aggr), second_order=name != "compiled")
    assert record.programs


@pytest.mark.parametrize("aggr", ["sum", "max"])
@pytest.mark.parametrize("name", sorted({*ON_A_KERNEL, *AWKWARD} - {"dropout", "compiled"}))
def test_recomputed(name, aggr):
    stock = Own((ON_A_KERNEL | AWKWARD)[name], aggr).train(name != "attention")
    record = assert_equals_stock(stock, second_order=True, recompute=True)
    assert record.fused or name in AWKWARD


STEPS = [
    *(body for name, body in ON_A_KERNEL.items() if name != "heads"),
    lambda s, i, j, e, w, n: j + i,
    lambda s, i, j, e, w, n: j * i,
    lambda s, i, j, e, w, n: e - j,
    lambda s, i, j, e, w, n: j.tanh(),
    lambda s, i, j, e, w, n: s.lin(j),
    lambda s, i, j, e, w, n: j * s.scale - 2,
    lambda s, i, j, e, w, n: j.clone().mul_(2),
    lambda s, i, j, e, w, n: Reversed.apply(j),
    lambda s, i, j, e, w, n: (j.view(-1, 3, 2) * e[:, :3, None]).view(-1, C),
    lambda s, i, j, e, w, n: j * j.view(-1, 2, 3).sum(1).sum(-1, keepdim=True).tanh(),
]


def test_rules_compose():
    def check(draw):
        steps = draw(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2)), max_size=4))

        def body(s, i, j, e, w, n):
            for step, order in steps:
                made = step(s, i, j, e, w, n)
                i, j = ((i, made), (made, j), (j, made))[order]
            return j

        stock = Own(body, draw(st.sampled_from(["sum", "mean", "max", "var"])))
        recompute = draw(st.booleans())
        record = assert_equals_stock(stock.train(not recompute), recompute=recompute)
        fused.append(record.fused > 0)

    fused = []
    explore("cpu", check, 300)
    assert sum(fused) > 0.6 * len(fused)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dropout", "dropout needs all the edges at once; recompute=True would save memory"),
        ("batch norm", "batch_norm needs all the edges at once"),
        ("noise", "randn_like is not known to treat each edge alone"),
        ("mean over edges", "this call of mean is not known to treat each edge alone"),
        ("two maps", "no kernel takes a linear map on the edges"),
    ],
)
def test_the_reason_names_what_stopped_the_call(name, words):
    (reason,) = assert_equals_stock(Own(AWKWARD[name])).fallbacks
    assert reason.startswith(f"Own: {words}")


def test_hooks_on_an_inner_module_see_each_edge():
    stock, seen = Own(ON_A_KERNEL["one side"]), []
    stock.lin.register_forward_hook(
        lambda _, a, out: seen.append((type(a[0]), type(out), len(out)))
    )
    (reason,) = assert_equals_stock(stock).fallbacks
    assert reason == "Own: a hooked or unfused Linear must see the real edge values"
    assert seen == [(torch.Tensor, torch.Tensor, small_graph().size(1))] * 2


def test_a_hook_on_another_module_changes_nothing():
    layer = nk.fuse(Own(ON_A_KERNEL["gated"]))
    prune.l1_unstructured(layer.two, "weight", 0.5)
    with running("cpu"):
        layer(*inputs())
    assert len(layer.two._forward_pre_hooks) == 1 and not layer.two._forward_hooks


def inputs():
    index = small_graph()
    return torch.randn(12, C), index, torch.randn(index.size(1), C), torch.randn(index.size(1))


@pytest.mark.parametrize("name", ["one side", "joined", "norms", "gated", "dot"])
def test_an_unused_row_may_hold_anything(name):
    layer, (x, *rest) = nk.fuse(Own(ON_A_KERNEL[name])), inputs()
    x[-1] = torch.inf
    with running("cpu"):
        found = with_gradients([layer(x.requires_grad_(), *rest)], [x, *layer.parameters()])
    assert_accurate(found, with_gradients([nk.unfuse(layer)(x, *rest)], [x, *layer.parameters()]))


@pytest.mark.parametrize("name", ["weights", "dot", "shifted", "few features"])
def test_features_may_change_in_place_before_backward(name):
    def gradient(layer):
        (layer(x, *rest) + layer.x.mul_(2)).square().sum().backward()
        grad, x.grad = x.grad, None
        return grad

    layer, (x, *rest) = Own(ON_A_KERNEL[name], "max"), inputs()
    x.requires_grad_()
    expected = gradient(layer)
    with running("cpu"):
        torch.testing.assert_close(gradient(nk.fuse(layer)), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_is_stored_keeps_its_value(mode):
    layer, args = Own(stored_result), inputs()
    with mode():
        expected = layer(*args), layer.kept
        with nk.record_calls() as record:
            out = nk.fuse(layer)(*args)
        layer.x.zero_()
    assert record.fused
    for kept in (layer.kept, copy.deepcopy(layer.kept), pickle.loads(pickle.dumps(layer.kept))):
        torch.testing.assert_close((out, kept.clone()), expected)


def test_a_hook_on_a_stored_tensor_that_a_kernel_bypassed():
    def gradient(layer):
        out = layer(x, *rest)
        layer.x.add_(1)
        layer.kept.register_hook(lambda grad: 5 * grad)
        layer.kept.retain_grad()
        (out.sin().sum() + layer.kept.sum()).backward()
        grad, x.grad = x.grad, None
        return grad, layer.kept.grad

    layer, (x, *rest) = Own(stored_factor), inputs()
    x.requires_grad_()
    expected = gradient(layer)
    with running("cpu"):
        torch.testing.assert_close(gradient(nk.fuse(layer)), expected)


class Scaled(MessagePassing):
    def forward(self, x, edge_index, factor):
        return self.propagate(edge_index, x=x, factor=factor)

    def message(self, x_j, factor):
        if factor is None:
            return x_j
        return factor * x_j


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", ["", "3", "E 1 1", "E 2 1", "E 1 3", "E 2 3", "E 1", "4 1 1 1"])
def test_any_factor_of_a_weighted_row(shape, axis):
    index = small_graph()
    sizes = [index.size(1) if word == "E" else int(word) for word in shape.split()]
    if axis == 1 and len(sizes) == 3:
        sizes[:2] = sizes[1::-1]
    x = torch.randn(
        (12, 2, 3) if axis == 0 else (2, 12, 3), dtype=torch.float64, requires_grad=True
    )
    factor, layer = torch.randn(sizes, requires_grad=True), Scaled(node_dim=axis - 3)
    if shape == "E 1" and axis == 0:
        with pytest.raises(RuntimeError, match="must match the size"):
            nk.fuse(layer)(x, index, factor)
        return
    expected = with_gradients([layer(x, index, factor)], [x, factor])
    with nk.record_calls() as record:
        found = with_gradients([nk.fuse(layer)(x, index, factor)], [x, factor])
    assert record.fused or not shape.startswith("E") or (shape, axis) == ("E 1 3", 1)
    assert_accurate(found, expected)


class Scores(MessagePassing):
    def forward(self, x, edge_index):
        return self.edge_updater(edge_index, x=x)

    def edge_update(self, x_i, x_j):
        return (x_i * x_j).sum(-1), x_j.mean(1)


def test_no_stand_in_leaves_edge_updater():
    layer, (x, index, *_) = Scores(), inputs()
    expected = layer(x, index)
    with running("cpu"):
        found = nk.fuse(layer)(x, index)
    assert [type(each) for each in found] == [torch.Tensor] * 2
    torch.testing.assert_close(found, expected)
