"""`nasc-bench models`: FDGATII against GCNII, fused and stock, as in that paper's Table 3."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from nasc_kernels.bench.cases.case import FUSED
from nasc_kernels.bench.cases.graphs import STAND_INS, Workload
from nasc_kernels.bench.cases.sources import find_graph, load_real
from nasc_kernels.bench.cases.training import results, still_adam, train
from nasc_kernels.bench.commands.model_tables import FUSED_DENSE, PAPER, STOCK
from nasc_kernels.bench.harness.contest import BenchmarkError, Entry, compare, on_kernels, race
from nasc_kernels.bench.harness.own_product import with_torchs_product
from nasc_kernels.bench.harness.report import TORCHS_PRODUCT, Row
from nasc_kernels.models.features import SparseFeatures
from nasc_kernels.nn import FDGATIIConv
from nasc_kernels.train.config import presets
from nasc_kernels.train.config.build import CLASSES, model_arguments

_STAND_IN = "cora-like"
_QUICK_DEPTH = 8


def run(args: Namespace) -> Iterator[Row]:
    inputs = [_load(name, args.root) for name in args.dataset or [_STAND_IN]]
    return (_measure(args, *each) for each in tqdm(inputs, "data sets", leave=False))


def _load(name: str, root: Path) -> tuple[Workload, str, Tensor, Tensor]:
    """A graph, the name of its preset, its features and its labels."""
    if name.lower() == _STAND_IN:
        torch.manual_seed(0)
        nodes = STAND_INS[_STAND_IN][0]
        words = torch.rand(nodes, 1433) < 0.0127  # Cora's vocabulary and density.
        return find_graph(name, root), "cora", words.float(), torch.randint(7, (nodes,))
    if name.lower() not in PAPER:
        known = ", ".join([_STAND_IN, *PAPER])
        raise BenchmarkError(f"the paper has no settings for {name!r}: choose one of {known}")
    graph, data = load_real(name, root)
    return graph, name.lower(), data.x, data.y


def _measure(args: Namespace, graph: Workload, preset: str, x: Tensor, labels: Tensor) -> Row:
    x, labels = functional.normalize(x, p=1).to(args.device, args.dtype), labels.to(args.device)
    features: dict[str, Any] = {FUSED: SparseFeatures(x), FUSED_DENSE: x}
    models, forwards, epochs = nn.ModuleDict(), {}, {}
    described: Row = {}
    for name in ("FDGATII", "GCNII"):
        settings = presets.resolve(preset, {"model": name.lower()})
        arguments = model_arguments(settings, x.size(1), int(labels.max()) + 1)
        if args.quick:
            arguments["num_layers"] = min(settings.layers, _QUICK_DEPTH)
        described[name] = {"layers": arguments["num_layers"]}
        torch.manual_seed(0)
        model = models[name] = CLASSES[settings.model](**arguments).to(x)
        edge_index = graph.edge_index.flip(0) if settings.edges == "flipped" else graph.edge_index
        edge_index = edge_index.to(args.device)
        exact, optimizer = copy.deepcopy(model).float(), still_adam(model)
        expected = results(exact, partial(_stock(exact), x.float(), edge_index), labels)
        for kind in (STOCK, FUSED, FUSED_DENSE):
            module = _stock(model) if kind == STOCK else model
            forward = forwards[name, kind] = partial(module, features.get(kind, x), edge_index)
            step = partial(train, optimizer, forward, labels)
            entry = epochs[name, kind] = Entry(kind != STOCK, step)
            check = partial(results, model, forward, labels)
            if found := entry.run(partial(on_kernels, name, check) if entry.ours else check):
                compare(f"{name} on {graph.name}", entry, found, expected, [epochs[name, STOCK]])

    inferences = {key: Entry(epochs[key].ours, forward) for key, forward in forwards.items()}
    for phase, entries in (("epoch", epochs), ("inference", inferences)):
        models.train(phase == "epoch")
        with torch.set_grad_enabled(phase == "epoch"):
            for (name, kind), entry in entries.items():
                entry.run(entry.step)
                described[name].setdefault(phase, {})[kind] = entry.record
            for name in described:
                if other := with_torchs_product(entries[name, FUSED], args.device, len(x)):
                    entries[name, TORCHS_PRODUCT] = other
                    described[name].setdefault(TORCHS_PRODUCT, {})[phase] = other.record
            race(entries, args.device, args.budget)
    return {"graph": graph.describe(), "preset": preset, "models": described}


def _stock(model: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """The same model, on the same parameters, in torch's and PyG's own layers."""
    layers = [_stock_layer(conv) for conv in model.convs]

    def forward(x: Tensor, edge_index: Tensor) -> Tensor:
        drop = partial(functional.dropout, p=model.lin_in.dropout, training=model.training)
        x = x_0 = torch.addmm(model.lin_in.bias, drop(x), model.lin_in.weight).relu()
        for layer in layers:
            x = layer(drop(x), x_0, edge_index).relu()
        return model.lin_out(drop(x))

    return forward


def _stock_layer(conv: Any) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    if not isinstance(conv, FDGATIIConv):
        stock = pyg.GCN2Conv(conv.channels, conv.alpha, cached=True)
        stock.beta, stock.weight1 = conv.beta, conv.weight1
        return stock
    gat = pyg.GATv2Conv(conv.channels, conv.channels, dropout=conv.dropout, bias=False)
    gat.lin_l, gat.lin_r, gat.att = conv.lin_src, conv.lin_dst, conv.att

    def mapped(x: Tensor, weight: Tensor) -> Tensor:
        return torch.addmm(x, x, weight, beta=1 - conv.beta, alpha=conv.beta)

    def forward(x: Tensor, x_0: Tensor, edge_index: Tensor) -> Tensor:
        gat.training = conv.training
        h = functional.elu(gat(x, edge_index))
        if conv.weight1 is None:
            return h
        if conv.weight2 is None:
            return mapped(torch.lerp(h, x_0, conv.alpha), conv.weight1)
        return torch.lerp(mapped(h, conv.weight1), mapped(x_0, conv.weight2), conv.alpha)

    return forward
