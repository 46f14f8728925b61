"""`nasc-bench steps`: a small model's training step as users take it, fused beside stock PyG."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from tqdm import tqdm

import nasc_kernels as nk
from nasc_kernels.bench.cases import graphs, unfused
from nasc_kernels.bench.cases.case import FUSED, PYG
from nasc_kernels.bench.cases.graphs import Workload
from nasc_kernels.bench.cases.sources import find_graph
from nasc_kernels.bench.harness.contest import Entry, compare, race
from nasc_kernels.bench.harness.own_product import with_torchs_product
from nasc_kernels.bench.harness.report import TORCHS_PRODUCT, Row
from nasc_kernels.bench.harness.timing import Unavailable
from nasc_kernels.train.sampler import NeighborSampler

CHANNELS, DEPTH, FANOUT = 128, 3, (15, 10, 5)
MODELS: dict[str, Callable[..., torch.nn.Module]] = {
    "GCN": pyg.GCN,
    "GraphSAGE": pyg.GraphSAGE,
    "GATv2": partial(pyg.GAT, v2=True, heads=4),
}

Step = Callable[[], tuple[Tensor, ...]]


@dataclass
class Trial:
    """One contender's model on one graph."""

    model: torch.nn.Module
    is_fused: bool
    x: Tensor
    edge_index: Tensor

    def differentiate(self, out: Tensor) -> tuple[Tensor, ...]:
        loss = out.float().square().mean()
        return out.detach(), *torch.autograd.grad(loss, list(self.model.parameters()))


def run(args: Namespace) -> Iterator[Row]:
    large = find_graph(args.dataset or ("cora-like" if args.quick else "arxiv-like"), args.root)
    batches = [graphs.molecules(count) for count in ((32,) if args.quick else (32, 256, 2048))]
    plan = []
    for way in args.ways or [way for way in WAYS if not (args.quick and way == "compiled")]:
        workloads = {"new": [*batches, large], "captured": [batches[0], large]}.get(way, [large])
        names = [name for name in MODELS if way != "sampled" or name != "GCN"]
        plan += [(way, graph, name) for graph in workloads for name in names]
    for way, graph, name in tqdm(plan, leave=False):
        entries = _enter(way, graph, name, args)
        records = {contender: entry.record for contender, entry in entries.items()}
        row: Row = {"way": way, "graph": graph.describe(), "model": name, "contenders": records}
        if other := with_torchs_product(entries[FUSED], args.device):
            entries[TORCHS_PRODUCT], row[TORCHS_PRODUCT] = other, other.record
        race(entries, args.device, args.budget)
        yield row


def _enter(way: str, graph: Workload, name: str, args: Namespace) -> dict[str, Entry]:
    """Both contenders, after a comparison of their first step with the stock model's in fp32."""
    torch.manual_seed(0)
    torch.compiler.reset()
    stock = MODELS[name](CHANNELS, CHANNELS, DEPTH, act="tanh").to(args.device, args.dtype)
    x = torch.randn(graph.num_nodes, CHANNELS, device=args.device).to(args.dtype)
    edge_index, label = graph.edge_index.to(args.device), f"{name} on {graph.name} ({way})"

    def first(make: Callable[[Trial], Step], trial: Trial, entry: Entry) -> tuple[Tensor, ...]:
        torch.manual_seed(1)
        with nk.record_calls() as calls:
            entry.step = make(trial)
            results = entry.step()
        if calls.fallbacks:  # Users get PyG's path where that is faster, so it is timed too.
            entry.record["reason"] = calls.fallbacks[0].partition(": ")[2]
        return results

    plain, exact = WAYS["sampled" if way == "sampled" else "new"], Entry(ours=False)
    in_fp32 = Trial(copy.deepcopy(stock).float(), False, x.float(), edge_index)
    expected = exact.run(partial(first, plain, in_fp32, exact))
    entries = {PYG: Entry(ours=False), FUSED: Entry(ours=True)}
    for entry in entries.values():
        if way == "captured" and args.device.type != "cuda":
            entry.record["failure"] = "needs a GPU"
        model = nk.fuse(copy.deepcopy(stock)) if entry.ours else stock
        found = entry.run(partial(first, WAYS[way], Trial(model, entry.ours, x, edge_index), entry))
        if found is not None and expected is not None:
            if way == "autocast":  # Held to the bounds of the precision that it computed in.
                found = (found[0].bfloat16(), *found[1:])
            compare(label, entry, found, expected, entries.values())
    return entries


def _new(trial: Trial) -> Step:
    """Edges that nobody has seen, as a loader hands them over."""
    return lambda: trial.differentiate(trial.model(trial.x, trial.edge_index.clone()))


def _sampled(trial: Trial) -> Step:
    """Our sampler draws for both, on the device. PyG's layers get each block as a tensor."""
    nodes = trial.x.size(0)
    sampler = NeighborSampler(trial.edge_index, nodes)

    def step() -> tuple[Tensor, ...]:
        seeds = torch.randperm(nodes, device=trial.x.device)[:1024]
        sources, blocks, _ = sampler.sample(seeds, FANOUT)
        x = trial.x.index_select(0, sources)
        for conv, block in zip(trial.model.get_submodule("convs").children(), blocks, strict=True):
            x = conv(
                (x, x[: block.num_targets]), block if trial.is_fused else block.edge_index
            ).tanh()
        return trial.differentiate(x)

    return step


def _autocast(trial: Trial) -> Step:
    forward = torch.autocast(trial.x.device.type, torch.bfloat16)(trial.model.forward)
    return lambda: trial.differentiate(forward(trial.x, trial.edge_index))


def _compiled(trial: Trial) -> Step:
    trial, edges = (trial, (trial.edge_index,)) if trial.is_fused else _for_the_compiler(trial)
    forward = torch.compile(trial.model, dynamic=False)
    return lambda: trial.differentiate(forward(trial.x, *edges))


def _for_the_compiler(trial: Trial) -> tuple[Trial, tuple[Tensor, ...]]:
    """As PyG's guide advises: loops and weights are made beforehand, or they break the graph."""
    model, nodes = copy.deepcopy(trial.model), trial.x.size(0)
    edges: tuple[Tensor, ...] = (trial.edge_index,)
    if isinstance(model, pyg.GCN):
        edge_index, weight = unfused.normalised(trial.edge_index, nodes, "sym")
        edges = edge_index, weight.to(trial.x.dtype)
    elif isinstance(model, pyg.GAT):
        edges = (unfused.with_loops(trial.edge_index, nodes),)
    for conv in model.modules():
        if isinstance(conv, pyg.GCNConv):
            conv.normalize = False
        elif isinstance(conv, pyg.GATv2Conv):
            conv.add_self_loops = False
    return replace(trial, model=model), edges


def _captured(trial: Trial) -> Step:
    """The step as a CUDA graph."""
    if not trial.is_fused and not isinstance(trial.model, pyg.GraphSAGE):
        raise Unavailable("its self-loops wait for the GPU")
    edges = nk.Graph(trial.edge_index, trial.x.size(0)) if trial.is_fused else trial.edge_index
    stream, recording = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        trial.differentiate(trial.model(trial.x, edges))
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(recording, stream=stream):
        results = trial.differentiate(trial.model(trial.x, edges))

    def step(read_by_the_replay: object = (trial, edges)) -> tuple[Tensor, ...]:
        recording.replay()
        return results

    return step


WAYS: dict[str, Callable[[Trial], Step]] = {
    "new": _new,
    "sampled": _sampled,
    "autocast": _autocast,
    "captured": _captured,
    "compiled": _compiled,
}
