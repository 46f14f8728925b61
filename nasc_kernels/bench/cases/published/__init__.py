"""Published models that compute on each edge, as PyG's layers or written from their formulas.

`CASES` put a network on each edge, and `KERNEL_CASES` reduce to sums that a kernel can take.
`build(name)` gives one on a generated graph of thousands of edges, and `build(name, small=True)`
gives it on a few hundred.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn

from nasc_kernels.bench.cases.published import layers, meshes, own_layers, potentials
from nasc_kernels.bench.cases.published.problem import Problem

_EDGES, _FEW_EDGES, _NARROW = 24_000, 480, 24
_RELATIONS = 46

_relu_ = partial(nn.ReLU, inplace=True)


def build(name: str, small: bool = False) -> Problem:
    """The same weights and inputs on every call, in fp32 on the CPU."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return (CASES | KERNEL_CASES)[name](small)


def named(words: Iterable[str]) -> list[str]:
    """The cases that these words stand for, each of which is a case or one of `GROUPS`."""
    return list(dict.fromkeys(name for word in words for name in GROUPS.get(word, [word])))


def nearby(sources: int, targets: int, degree: int) -> Tensor:
    """Random edges between nodes of close ids, `degree` a target on average, sorted by source."""
    j = torch.randint(sources, (targets * degree,)).sort().values
    return torch.stack([j, (j * targets // sources + torch.randint_like(j, -100, 100)) % targets])


def _nearest(sources: Tensor, targets: Tensor, count: int, skip: int = 0) -> Tensor:
    j = torch.cdist(targets, sources).topk(skip + count, largest=False).indices[:, skip:]
    return torch.stack([j.flatten(), torch.arange(len(targets)).repeat_interleave(count)])


def _sizes(small: bool, width: int, degree: int) -> tuple[int, int]:
    """The width, and the number of targets."""
    return (_NARROW, _FEW_EDGES // degree) if small else (width, _EDGES // degree)


def _leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def _mesh(
    style: Callable[[int, meshes.Activation], nn.Module],
    act: meshes.Activation,
    small: bool,
    width: int = 128,
    degree: int = 12,
    batch: tuple[int, ...] = (),
) -> Problem:
    width, nodes = _sizes(small, width, degree)
    module, edges = style(width, act), nodes * degree
    inputs = _leaf(*batch, nodes, width), nearby(nodes, nodes, degree), _leaf(*batch, edges, width)
    include = () if isinstance(module, pyg.MessagePassing) else (type(module),)
    return Problem(module, inputs, edges, include)


def _two_sets(small: bool) -> Problem:
    """From a mesh to a grid that is four times as fine."""
    width, targets = _sizes(small, 128, 4)
    x = _leaf(targets // 4, width), _leaf(targets, width)
    inputs = x, nearby(targets // 4, targets, 4), _leaf(4 * targets, width)
    return Problem(meshes.ReturnsMessages(width, nn.SiLU), inputs, 4 * targets)


def _equivariant(small: bool) -> Problem:
    width, nodes = _sizes(small, 128, 16)
    pos = _leaf(nodes, 3)
    inputs = _leaf(nodes, width), pos, _nearest(pos, pos, 16, skip=1)
    return Problem(layers.Equivariant(width), inputs, 16 * nodes, (layers.Equivariant,))


def _edge_conv(small: bool) -> Problem:
    width, nodes = _sizes(small, 128, 20)
    net = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))
    pos = torch.randn(nodes, 3)
    inputs = _leaf(nodes, width), _nearest(pos, pos, 20)
    return Problem(pyg.EdgeConv(net, aggr="sum"), inputs, 20 * nodes)


def _pna(small: bool) -> Problem:
    _, nodes = _sizes(small, 50, 8)
    width, edge_width, edge_index = 20 if small else 50, 32, nearby(nodes, nodes, 8)
    histogram = edge_index[1].bincount(minlength=nodes).bincount()
    kinds = ["mean", "min", "max", "std"], ["identity", "amplification", "attenuation"]
    module = pyg.PNAConv(width, width, *kinds, histogram, edge_dim=edge_width, towers=5)
    inputs = _leaf(nodes, width), edge_index, _leaf(8 * nodes, edge_width)
    return Problem(module, inputs, 8 * nodes)


def _with_edge_features(make: Callable[[int], nn.Module], small: bool) -> Problem:
    width, nodes = _sizes(small, 128, 12)
    inputs = _leaf(nodes, width), nearby(nodes, nodes, 12), _leaf(12 * nodes, width)
    return Problem(make(width), inputs, 12 * nodes)


def _gen(width: int) -> nn.Module:
    return pyg.GENConv(width, width, aggr="softmax", learn_t=True, norm="layer")


def _point_net(small: bool) -> Problem:
    """Every fourth point takes the maximum over its 32 nearest."""
    width, centres = _sizes(small, 64, 32)
    net = pyg.MLP([width + 3, width, width, 2 * width], norm="batch_norm")
    pos = torch.rand(4 * centres, 3)
    x = _leaf(4 * centres, width)
    inputs = x, (pos, pos[::4].clone()), _nearest(pos, pos[::4], 32)
    return Problem(pyg.PointNetConv(net, add_self_loops=False), inputs, 32 * centres)


def _crystal(make: Callable[[int], nn.Module], width: int, small: bool) -> Problem:
    """Atoms near the points of a cubic lattice, joined within the cutoff."""
    side = torch.arange(3.0 if small else 10.0)
    pos = torch.cartesian_prod(side, side, side)
    pos += 0.1 * torch.randn_like(pos)
    edge_index = (torch.cdist(pos, pos) < potentials.CUTOFF).fill_diagonal_(False).nonzero().t()
    element = torch.randint(potentials.ELEMENTS, (len(pos),))
    inputs = element, pos.requires_grad_(), edge_index.contiguous()
    include = (potentials.PaiNNInteraction,) if make is potentials.PaiNN else ()
    return Problem(make(_NARROW if small else width), inputs, edge_index.size(1), include, pos=1)


def _attention(
    heads: int, channels: int, features: int, nodes: int, degree: int, is_own: bool, small: bool
) -> Problem:
    """A few edge features are inputs, and many are a hidden state, which needs its gradient."""
    if small:
        heads, channels, features, nodes = 3, 8, min(features, _NARROW), _FEW_EDGES // degree
    width, edges = heads * channels, nodes * degree
    graph = nearby(nodes, nodes, degree), torch.randn(edges, features, requires_grad=features > 16)
    if is_own:
        block = own_layers.AttentionBlock(heads, channels, features)
        inputs = *(_leaf(nodes, width) for _ in "qkv"), *graph
        return Problem(block, inputs, edges, (own_layers.AttentionBlock,))
    conv = pyg.TransformerConv(width, channels, heads, edge_dim=features)
    return Problem(conv, (_leaf(nodes, width), *graph), edges)


def _own_gatv2(small: bool) -> Problem:
    width, nodes = _sizes(small, 128, 12)
    inputs = _leaf(nodes, width), nearby(nodes, nodes, 12)
    return Problem(own_layers.OwnGATv2(4, width // 4), inputs, 12 * nodes)


def _nn_conv(degree: int, small: bool) -> Problem:
    width, hidden, nodes = (8, _NARROW, _FEW_EDGES // degree) if small else (32, 128, 1000)
    net = nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, width * width))
    inputs = _leaf(nodes, width), nearby(nodes, nodes, degree), torch.randn(nodes * degree, 6)
    return Problem(pyg.NNConv(width, width, net, aggr="mean"), inputs, nodes * degree)


def _typed(make: Callable[[int, int], nn.Module], nodes: int, small: bool) -> Problem:
    """`make` takes the width and the number of relations, which are equally frequent."""
    width, relations, nodes = (20, 5, _FEW_EDGES // 10) if small else (100, _RELATIONS, nodes)
    inputs = _leaf(nodes, width), nearby(nodes, nodes, 10), torch.randint(relations, (10 * nodes,))
    module = make(width, relations)
    return Problem(module, inputs, 10 * nodes, fixed_shapes=type(module) is not pyg.RGCNConv)


def _rgcn(
    nodes: int, kind: Callable[..., nn.Module] = pyg.RGCNConv, **options: int
) -> Callable[[bool], Problem]:
    return partial(_typed, lambda width, relations: kind(width, width, relations, **options), nodes)


def _cg_conv(small: bool) -> Problem:
    """CGCNN's sizes: 12 neighbours, and a distance spread over 41 basis functions."""
    width, nodes = _sizes(small, 64, 12)
    inputs = _leaf(nodes, width), nearby(nodes, nodes, 12), torch.rand(12 * nodes, 41)
    return Problem(pyg.CGConv(width, 41, batch_norm=True), inputs, 12 * nodes)


def _film(small: bool) -> Problem:
    width, nodes = _sizes(small, 128, 28)
    inputs = _leaf(nodes, width), nearby(nodes, nodes, 28)
    return Problem(pyg.FiLMConv(width, width), inputs, 28 * nodes)


def _recomputed(make: Callable[[bool], Problem]) -> Callable[[bool], Problem]:
    return lambda small: replace(make(small), recompute=True)


_plain_mesh = partial(_mesh, meshes.ReturnsMessages, nn.ReLU)

CASES: dict[str, Callable[[bool], Problem]] = {
    "mesh": _plain_mesh,
    "mesh-64": partial(_mesh, meshes.UpdatesEdges, _relu_, width=64, degree=14),
    "mesh-256": partial(_mesh, meshes.StoresState, nn.SiLU, width=256, degree=8),
    "mesh-indexed": partial(_mesh, meshes.Indexes, nn.GELU),
    "mesh-selected": partial(_mesh, meshes.Selects, _relu_),
    "mesh-batched": partial(_mesh, meshes.ReturnsMessages, nn.SiLU, batch=(2,)),
    "mesh-two-sets": _two_sets,
    "equivariant": _equivariant,
    "edgeconv": _edge_conv,
    "pna": _pna,
    "gated": partial(_with_edge_features, layers.GatedGCN),
    "mesh-recompute": _recomputed(_plain_mesh),
    "equivariant-recompute": _recomputed(_equivariant),
    "edgeconv-recompute": _recomputed(_edge_conv),
    "schnet-recompute": _recomputed(partial(_crystal, potentials.SchNet, 128)),
    "painn-recompute": _recomputed(partial(_crystal, potentials.PaiNN, 64)),
    "pointnet-recompute": _recomputed(_point_net),
    "gen-recompute": _recomputed(partial(_with_edge_features, _gen)),
}

KERNEL_CASES: dict[str, Callable[[bool], Problem]] = {
    "attention-11": partial(_attention, 16, 32, 11, 4000, 8, True),
    "transformer-11": partial(_attention, 16, 32, 11, 4000, 8, False),
    "attention-128": partial(_attention, 8, 16, 128, 3000, 30, True),
    "transformer-128": partial(_attention, 8, 16, 128, 3000, 30, False),
    "own-gatv2": _own_gatv2,
    "gen": partial(_with_edge_features, _gen),
    "nnconv-25": partial(_nn_conv, 25),
    "nnconv-50": partial(_nn_conv, 50),
    "rgcn": _rgcn(5000),
    "rgcn-bases": _rgcn(5000, num_bases=30),
    "rgcn-blocks": _rgcn(5000, num_blocks=5),
    "fast-rgcn": _rgcn(500, pyg.FastRGCNConv),
    "typed-rows": partial(_typed, own_layers.TypedRows, 5000),
    "schnet": partial(_crystal, potentials.SchNet, 128),
    "painn": partial(_crystal, potentials.PaiNN, 64),
    "cgconv": _cg_conv,
    "film": _film,
}

GROUPS = {"networks": tuple(CASES), "kernels": tuple(KERNEL_CASES)}
