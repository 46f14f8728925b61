"""`nasc-bench overhead`: the NASC paper's Table 4, training steps on sampled blocks."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from nasc_kernels.bench.cases import unfused
from nasc_kernels.bench.cases.case import FUSED
from nasc_kernels.bench.cases.cases import nasc_tail
from nasc_kernels.bench.cases.floor import product_seconds
from nasc_kernels.bench.cases.sources import find_graph
from nasc_kernels.bench.cases.training import results, still_adam, train
from nasc_kernels.bench.commands.overhead_tables import BASELINE, UNFUSED
from nasc_kernels.bench.harness import power
from nasc_kernels.bench.harness.contest import Entry, compare, on_kernels
from nasc_kernels.bench.harness.process import peak_resident_bytes
from nasc_kernels.bench.harness.report import Row
from nasc_kernels.bench.harness.timing import summarise
from nasc_kernels.graph import Graph
from nasc_kernels.models import NASC
from nasc_kernels.runtime.timing import timed
from nasc_kernels.train.sampler import NeighborSampler

FEATURES, CLASSES, WIDTH, FANOUT = 100, 47, 256, (10, 10, 10)
VARIANTS: dict[str, dict[str, Any]] = {
    BASELINE: {"skip": "res"},
    "fixed": {"alpha": 0.5},
    "q = 1": {"alpha": "node"},
    "q = 256": {"alpha": "channel"},
}

Batch = tuple[Tensor, list[Graph], Tensor]  # The sources' features, the blocks, the seeds' labels.

_CHECKED_SEEDS = 64


def run(args: Namespace) -> Iterator[Row]:
    scale = args.scale or (1.0 if args.dataset else 0.002 if args.quick else 0.05)
    graph = find_graph(args.dataset or "products-like", args.root, scale)
    described, nodes = graph.describe(), graph.num_nodes
    sampler = NeighborSampler(graph.edge_index.to(args.device), nodes)
    del graph
    torch.manual_seed(0)
    features = torch.randn(nodes, FEATURES, device=args.device).to(args.dtype)
    labels = torch.randint(CLASSES, (nodes,), device=args.device)

    def sample(size: int) -> Batch:
        seeds = torch.randperm(nodes, device=args.device)[:size]
        blocks = sampler.sample(seeds, FANOUT)
        return features.index_select(0, blocks.nodes), blocks.graphs, labels[seeds]

    models = {
        name: NASC(FEATURES, WIDTH, len(FANOUT), CLASSES, backbone="sage", dropout=0.5, **options)
        for name, options in VARIANTS.items()
    }
    batch = sample(_CHECKED_SEEDS)
    errors = {name: _check(name, model.to(features), batch) for name, model in models.items()}
    for size in args.batch_sizes or ((64, 16) if args.quick else (4096, 1024)):
        row = _measure(models, partial(sample, size), args)
        for name, records in row["variants"].items():
            records[FUSED].update({} if "failure" in records[FUSED] else errors[name])
        yield {"graph": described, "batch_size": min(size, nodes), **row}


def _forward(kind: str, model: NASC, batch: Batch) -> Callable[[], Tensor]:
    """The forward pass on blocks that nobody has prepared yet, as in real training."""
    features, blocks, _ = batch
    if kind == FUSED:
        return partial(model, features, [copy.copy(block) for block in blocks])
    edges = [block.edge_index for block in blocks]

    def by_csr() -> Tensor:
        first, bias = model.lin_in.parameters()
        x = torch.addmm(bias, features, first).relu_()
        for conv, block, edge_index in zip(model.convs, blocks, edges, strict=True):
            weight = unfused.normalised(edge_index, block.num_targets, "mean")[1].to(x.dtype)
            product = unfused.csr_product(edge_index, weight, len(x), block.num_targets, True)
            x = nasc_tail(conv, x[: block.num_targets], product(x))
        return model.lin_out(x)

    return by_csr


def _check(name: str, model: NASC, batch: Batch) -> Row:
    """Compare the fused logits and gradients with the unfused ones in fp32."""
    features, blocks, labels = batch
    exact, entry = copy.deepcopy(model).float(), Entry(ours=True)
    expected = results(exact, _forward(UNFUSED, exact, (features.float(), blocks, labels)), labels)
    found = on_kernels(name, partial(results, model, _forward(FUSED, model, batch), labels))
    compare(name, entry, found, expected)
    return entry.record


def _measure(models: dict[str, NASC], sample: Callable[[], Batch], args: Namespace) -> Row:
    """In each round, sample one batch and give every model one step on it."""
    entries = {(name, kind): Entry(kind == FUSED) for kind in (UNFUSED, FUSED) for name in models}
    optimizers = {name: still_adam(model) for name, model in models.items()}

    def make_step(key: tuple[str, str], batch: Batch) -> Callable[[], None]:
        name, kind = key
        step = partial(train, optimizers[name], _forward(kind, models[name], batch), batch[2])
        return partial(on_kernels, name, step) if kind == FUSED else step

    batch, seconds = timed(sample, args.device)
    shapes = [[block.num_sources, block.num_targets, block.num_edges] for block in batch[1]]
    for key, entry in tqdm(entries.items(), "memory", leave=False):
        entry.weigh(make_step(key, batch), args.device)
    running = [entry for entry in entries.values() if "peak_bytes" in entry.record]
    sampling = [seconds] if all(entry.earlier for entry in running) else []
    for entry in running:
        entry.record["rounds"] = entry.earlier[: len(sampling)]

    rounds = args.rounds or (3 if args.quick else 5)
    for index in tqdm(range(len(sampling), rounds), "rounds", leave=False):
        batch, seconds = timed(sample, args.device)
        sampling.append(seconds)
        for key in reversed(entries) if index % 2 else entries:  # Drift favours no one.
            if outcome := entries[key].run(partial(timed, make_step(key, batch), args.device)):
                entries[key].record["rounds"].append(outcome[1])

    def on_last_batch(key: tuple[str, str]) -> None:
        make_step(key, batch)()

    gate_multiplications = 3 * 2 * WIDTH**2 * sum(targets for _, targets, _ in shapes)
    read_watts = power.meter(args.device)
    for key, entry in entries.items():
        if "rounds" in entry.record:
            entry.record.update(summarise(entry.record["rounds"]))
            if read_watts:
                load = partial(on_last_batch, key)
                entry.record["watts"] = power.mean_watts(load, read_watts, args.device)
    return {
        "blocks": shapes,
        "gate_floor_seconds": product_seconds(gate_multiplications, args.device, args.dtype),
        "sampling_rounds": sampling,
        "peak_resident_bytes": peak_resident_bytes(),
        "variants": {
            name: {kind: entries[name, kind].record for kind in (UNFUSED, FUSED)} for name in models
        },
    }
