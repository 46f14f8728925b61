"""The models follow PyG's conventions, and the baselines are PyG's."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.nn.attention import SGFormerAttention

import nasc_kernels as nk
from nasc_kernels import models
from nasc_kernels.models.sgformer import GlobalAttention
from nasc_kernels.train import NeighborSampler, infer_layerwise
from python_tests.support import assert_accurate, layer_results, randomised, running, small_graph

EDGES, X = small_graph(), torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
ALL = ["NASC", "SGFormerNASC", "FDGATII", "GCNII", "GCN", "GraphSAGE", "SGFormer"]
WRAPPED = ["gat", "gatv2", "gin", "transformer"]


@pytest.mark.parametrize("norm", ["graph_norm", "instance_norm", "layer_norm"])
@pytest.mark.parametrize("name", ["NASC", "SGFormerNASC", "GCN", "SGFormer"])
def test_a_graph_gives_the_same_alone_and_in_a_batch(name, norm):
    model = getattr(models, name)(5, 8, 2, 3, norm=norm).eval()
    x, edges = torch.cat([X, 3 * X + 1]), torch.cat([EDGES, EDGES + 12], 1)
    together = model(x, edges, batch=torch.arange(24) // 12, batch_size=2)
    assert_accurate([together[:12]], [model(X, EDGES, batch=torch.zeros(12).long())])


@pytest.mark.parametrize("norm", ["graph_norm", "instance_norm", "layer_norm", "pair_norm"])
@pytest.mark.parametrize("name", ["NASC", "GraphSAGE"])
def test_layerwise_inference_refuses_a_norm_over_all_nodes(name, norm):
    options = {"backbone": "sage"} if name == "NASC" else {}
    with pytest.raises(ValueError, match="takes statistics over all nodes"):
        infer_layerwise(
            getattr(models, name)(5, 8, 2, 3, norm=norm, **options), X, NeighborSampler(EDGES, 12)
        )


@pytest.mark.parametrize("backbone", ["sage", *WRAPPED])
@pytest.mark.parametrize(
    "options", [{"norm": torch.nn.LayerNorm(8)}, {"dense": True, "norm": "batch_norm"}]
)
def test_layerwise_inference_is_exact_on_every_backbone(backbone, options):
    own = {} if backbone == "sage" else {"neighbors": "own"}
    model = models.NASC(5, 8, 2, 3, backbone=backbone, **options, **own).eval()
    assert_accurate([infer_layerwise(model, X, NeighborSampler(EDGES, 12), 5)], [model(X, EDGES)])
    assert [alpha.shape for alpha in model.alphas(X, EDGES)] == [(12, 1)] * 2


def test_each_layer_has_its_own_norm_and_activation():
    model = models.NASC(5, 8, 2, norm=torch.nn.LayerNorm(8), act=torch.nn.PReLU())
    first, second = model.convs
    assert first.norm.weight is not second.norm.weight and first.act.weight is not second.act.weight


@pytest.mark.parametrize("name", ALL)
def test_lazy_inputs_act_embeddings_and_float64(name):
    lazy, sized, loaded = (
        getattr(models, name)(n, 8, 2, 3, act="tanh").eval() for n in (-1, 5, -1)
    )
    out = lazy(X, EDGES)
    for other in (sized, loaded):
        other.load_state_dict(lazy.state_dict())
    assert_accurate([loaded(X, EDGES), sized.double()(X.double(), EDGES)], [out, out])
    embedding = lazy.embed(X, EDGES)
    if name in ("GCN", "GraphSAGE"):
        assert_accurate([lazy.convs[-1](embedding, EDGES, None)], [out])
    else:
        assert_accurate([lazy.lin_out(embedding)], [out])
    if name in ("GCN", "GraphSAGE", "FDGATII", "GCNII"):
        assert -1 <= embedding.min() < 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.NASC(-1, 8, 2, 3, backbone="sage", dropout=0.5),
        lambda: models.NASC(-1, 8, 2, 3, add_self_loops=False, norm="batch_norm"),
        lambda: models.NASC(-1, 8, 2, 3, backbone="gatv2", add_self_loops=False, heads=2),
        lambda: models.FDGATII(-1, 8, 2, 3, add_self_loops=False),
    ],
)
def test_to_hetero(make):
    edges = EDGES[:, EDGES[1] < 7]
    edges = {("a", "to", "b"): edges, ("b", "rev", "a"): edges.flip(0)}
    model, x = pyg.to_hetero(make(), (["a", "b"], list(edges))), {"a": X, "b": torch.randn(7, 2)}
    with running("cpu"):
        out = model.eval()(x, edges)
    assert out["a"].shape == (12, 3) and torch.equal(out["b"], model(x, edges)["b"])
    changed = model({**x, "a": torch.cat([X[:11], -X[11:]])}, edges)  # The last node has no edge.
    assert torch.equal(changed["b"], out["b"])
    assert not torch.equal(model({**x, "a": -X}, edges)["b"], out["b"])


def test_to_hetero_refuses_loops_between_types():
    with pytest.raises(ValueError, match="add_self_loops"):
        pyg.to_hetero(models.NASC(5, 8, 2), (["a", "b"], [("a", "to", "b"), ("b", "to", "a")]))


def test_compile_takes_sparse_features():
    model, x = models.NASC(5, 16, 2, 4).eval(), models.SparseFeatures(X.relu())
    assert_accurate([torch.compile(model, backend="aot_eager")(x, EDGES)], [model(x, EDGES)])


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE"])
def test_the_baselines_are_pygs_models(name):
    ours, theirs = (
        randomised(getattr(models, name)(5, 8, 3, 2, dropout=0.0)),
        getattr(pyg, name)(5, 8, 3, 2),
    )
    weights = [ours.lin_in.weight.T, *(conv.lin.weight for conv in ours.convs[1:])]
    for conv, weight, own in zip(theirs.convs, weights, ours.convs, strict=True):
        if name == "GCN":
            conv.lin.weight.data, conv.bias.data = weight, own.bias
        else:
            (conv.lin_l.weight.data, conv.lin_r.weight.data), conv.lin_l.bias.data = (
                weight.chunk(2),
                own.bias,
            )
    with running("cpu"):
        found = layer_results(ours, (X, EDGES))
    assert_accurate(found[:2], layer_results(theirs, (X, EDGES))[:2])


def test_global_attention_is_pygs_and_with_its_switches_the_papers():
    ours, theirs = GlobalAttention(5, 5, True, "row"), SGFormerAttention(5, 5, 5)
    theirs.load_state_dict(ours.state_dict())
    assert_accurate([ours(X)], [theirs(X[None])[0]])
    ours = GlobalAttention(5, 1, False, "matrix")
    q, k = (lin(X) / lin(X).norm() for lin in (ours.q, ours.k))
    matrix = 12 * torch.eye(12) + q @ k.T
    assert_accurate([ours(X)], [matrix @ X / matrix.sum(1, keepdim=True)])


def test_edge_features_reach_the_layers_that_have_an_edge_dim():
    attr = torch.rand(EDGES.size(1), 1)
    for model in (
        models.FDGATII(5, 8, 2, edge_dim=1),
        models.NASC(5, 8, 2, backbone="gat", edge_dim=1),
    ):
        assert not torch.equal(
            model.eval()(X, EDGES, edge_attr=attr), model(X, EDGES, edge_attr=2 * attr)
        )
    with pytest.raises(ValueError, match="takes no edge_attr"):
        models.NASC(5, 8, 2)(X, EDGES, edge_attr=attr)


def test_an_mlp_head_comes_after_pooling():
    model, batch = models.NASC(5, 8, 2, 3, head_layers=3, pool="mean"), torch.arange(12) // 4
    pooled = pyg.global_mean_pool(model.embed(X, EDGES), batch)
    assert_accurate([model(X, EDGES, batch=batch)], [model.lin_out(pooled)])
    assert sum(isinstance(each, torch.nn.Linear) for each in model.lin_out) == 3
    assert nk.fuse(model) is model
