import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.utils.parametrize import register_parametrization
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid

import nasc_kernels as nk
from python_tests.support import assert_accurate, running, small_graph

USES, CITES = ("user", "uses", "paper"), ("paper", "cites", "paper")
BACK = ("paper", "used_by", "user")


class Two(torch.nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def hetero_inputs():
    x = {"user": torch.randn(12, 8), "paper": torch.randn(15, 8)}
    return x, {USES: small_graph(), CITES: small_graph(15), BACK: small_graph().flip(0)}


def to_hetero(*layers):
    return pyg.to_hetero(Two(*layers), (["user", "paper"], [USES, CITES, BACK]))


def hetero_conv():
    convs = {USES: pyg.SAGEConv(8, 4), CITES: pyg.GCNConv(8, 4)}
    return pyg.HeteroConv(convs | {BACK: pyg.GATConv(8, 4, add_self_loops=False)})


def sequential():
    layers = [(pyg.GCNConv(8, 8), "x, e -> x"), torch.nn.ReLU(), (pyg.GATv2Conv(8, 4), "x, e -> x")]
    return pyg.Sequential("x, e", layers)


@pytest.mark.parametrize(
    ("build", "calls"),
    [
        (sequential, 2),
        (lambda: pyg.GCN(8, 8, 3), 3),
        (lambda: pyg.GraphSAGE(8, 8, 2), 2),
        (lambda: pyg.GAT(8, 8, 2, heads=2), 2),
        (lambda: pyg.GAT(8, 8, 2, heads=2, v2=True), 2),
        (lambda: pyg.GPSConv(8, pyg.GCNConv(8, 8)), 1),
        (hetero_conv, 3),
        (lambda: to_hetero(pyg.SAGEConv(8, 8), pyg.GATv2Conv(8, 4, add_self_loops=False)), 6),
    ],
)
def test_fuse_reaches_nested_layers_and_unfuse_undoes_it(build, calls):
    model = build()
    hetero = isinstance(model, pyg.HeteroConv | torch.fx.GraphModule)
    args = hetero_inputs() if hetero else (torch.randn(12, 8), small_graph())
    parameters = list(model.parameters())

    def run():
        with nk.record_calls() as record:
            out = model(*args)
        out = torch.cat(list(out.values())) if hetero else out
        grads = torch.autograd.grad(out.sin().sum(), parameters)
        return [out, torch.cat([grad.view(-1) for grad in grads])], record

    expected, _ = run()
    assert nk.fuse(model) is model
    found, record = run()
    assert (record.fused, record.fallbacks) == (calls, [])
    assert_accurate(found, expected)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert nk.unfuse(model) is model
    assert run()[1].fused == 0


def test_to_hetero_after_fuse_and_of_nasc():
    model = to_hetero(nk.fuse(pyg.SAGEConv(8, 8)), nk.nn.NASCConv(8, backbone="sage"))
    with running("cpu") as record:
        out = model(*hetero_inputs())
    assert record.fused == 6 and out["paper"].shape == (15, 8)


def test_optimizer_tied_weights_and_hooks_carry_on():
    model, args = Two(pyg.GCNConv(8, 8), pyg.GCNConv(8, 8)), (torch.randn(12, 8), small_graph())
    model.second.lin.weight = model.first.lin.weight
    twin, seen = copy.deepcopy(model), []
    model.first.lin.register_forward_hook(lambda module, args, out: seen.append(out.shape))
    optimizers = [torch.optim.Adam(m.parameters(), 0.01) for m in (model, twin)]
    for step in range(4):
        if step == 2:
            nk.fuse(model)
        for one, optimizer in zip((model, twin), optimizers, strict=True):
            optimizer.zero_grad()
            one(*args).square().sum().backward()
            optimizer.step()
    assert len(seen) == 4 and model.second.lin.weight is model.first.lin.weight
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


class Mine(pyg.GCNConv):
    pass


def test_subclasses_keep_their_class_and_parametrized_layers_are_left_alone():
    model = Two(Mine(8, 8), pyg.GCNConv(8, 8))
    register_parametrization(model.second, "bias", torch.nn.Tanh())
    with pytest.warns(UserWarning, match="'second' is parametrized"):
        nk.fuse(model)
    assert isinstance(model.first, Mine) and not isinstance(model.second, nk.nn.GCNConv)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        nk.fuse("model")


def test_unfuse_leads_to_torchscript_and_to_a_pickle_without_us():
    conv, args = nk.nn.SAGEConv(8, 4), (torch.randn(12, 8), small_graph())
    expected = conv(*args)
    nk.unfuse(conv)
    assert b"nasc_kernels" not in pickle.dumps(conv)
    torch.testing.assert_close(torch.jit.script(conv)(*args), expected)


@pytest.mark.sampled
@pytest.mark.parametrize("dataset", ["generated", "Cora"])
@pytest.mark.parametrize("kind", ["GCN", "GraphSAGE", "GAT", "GATv2"])
def test_fifty_steps_follow_the_stock_loss_curve(kind, dataset, request):
    if dataset == "Cora":
        data = Planetoid(str(request.getfixturevalue("data_root")), "Cora")[0]
        data.x = data.x @ torch.randn(data.num_features, 64) / 4  # Keeps stock SAGE affordable.
    else:
        x = torch.randn(200, 64, dtype=torch.float64)  # Here Adam would magnify fp32's rounding.
        data = Data(x, small_graph(200, 600), y=x[:, :7].argmax(1))
    options = {"heads": 2, "v2": kind == "GATv2"} if kind.startswith("GAT") else {}
    stock = getattr(pyg, kind.removesuffix("v2"))(64, 16, 2, 7, **options).to(data.x.dtype)

    def curve(model):
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.005), []
        for _ in range(50):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(data.x, data.edge_index), data.y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    with running("cpu"):
        found = curve(nk.fuse(copy.deepcopy(stock)))
    tolerance = 1e-3 if dataset == "Cora" else 1e-8
    assert found == pytest.approx(curve(stock), rel=tolerance) and found[-1] < 0.7 * found[0]
