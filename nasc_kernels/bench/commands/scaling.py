"""`nasc-bench scaling`: the fused layers at awkward shapes, on more threads and on more edges."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from nasc_kernels.bench.cases import graphs
from nasc_kernels.bench.cases.case import FUSED, PYG, Shape
from nasc_kernels.bench.cases.cases import NASC, OWN_LAYERS, RESIDUAL, make_case
from nasc_kernels.bench.cases.graphs import Workload
from nasc_kernels.bench.cases.sources import find_graph
from nasc_kernels.bench.commands import largest_mesh
from nasc_kernels.bench.commands.layers import describe, enter, floor_of
from nasc_kernels.bench.harness.contest import Entry, on_kernels, race
from nasc_kernels.bench.harness.own_product import with_torchs_product
from nasc_kernels.bench.harness.process import peak_resident_bytes
from nasc_kernels.bench.harness.report import TORCHS_PRODUCT, Row
from nasc_kernels.graph import cache
from nasc_kernels.runtime.timing import timed

_FAMILIES = ("GATv2Conv", NASC, "spmm")  # One layer for each family of kernels.
_WIDTHS = (8, 47, 100, 256, 716)


def run(args: Namespace) -> Iterator[Row]:
    for part in args.parts or [part for part in PARTS if part not in ("capacity", "mesh")]:
        for row in tqdm(PARTS[part](args, Shape(args.device, args.dtype)), part, leave=False):
            yield {"part": part, **row}


def _shapes(args: Namespace, usual: Shape) -> Iterator[Row]:
    graph = _main_graph(args)
    variants = [
        (graph, usual),
        *((graph, replace(usual, channels=width, heads=1)) for width in _WIDTHS),
        (graph, replace(usual, dtype=torch.bfloat16)),
    ]
    star = graphs.star(10_000 if args.quick else 1_000_000)
    for layer in args.layers or _FAMILIES:
        many_heads = [(graph, replace(usual, channels=64, heads=8))] * layer.startswith("GAT")
        yield from _in_turns(layer, [*many_heads, *variants], args.budget)
        yield from _in_turns(layer, [(star, usual)], args.budget)


def _threads(args: Namespace, shape: Shape) -> Iterator[Row]:
    if shape.device.type != "cpu":
        return
    graph, usual = _main_graph(args), torch.get_num_threads()

    def on_threads(count: int, step: Any) -> None:
        torch.set_num_threads(count)
        try:
            step()
        finally:
            torch.set_num_threads(usual)

    for layer in args.layers or _FAMILIES:
        _check(layer, shape)
        step = enter(make_case(layer, graph, shape), [FUSED])[FUSED].step
        entries = {str(count): Entry(True, partial(on_threads, count, step)) for count in (1, 2)}
        race(entries, shape.device, 4 * args.budget)
        yield {**describe(layer, graph, shape), "threads": _records(entries)}


def _edges(args: Namespace, shape: Shape) -> Iterator[Row]:
    name = "cora-like" if args.quick else "arxiv-like"  # Its features are past a CPU's cache.
    small, large = (find_graph(name, args.root, scale) for scale in (1, 10))
    for layer in args.layers or _FAMILIES:
        pair = _in_turns(layer, [(small, shape), (large, shape)], args.budget)
        yield {**pair[0], "larger": pair[1]}


def _first_seen(args: Namespace, shape: Shape) -> Iterator[Row]:
    def unprepared(step: Any) -> None:
        cache.clear_cache()
        step()

    workloads = [graphs.molecules(1), graphs.molecules(32), find_graph("cora-like", args.root)]
    workloads += [] if args.quick else [find_graph("20000x10", args.root)]
    for graph in workloads:
        for layer in args.layers or [name for name in OWN_LAYERS if name not in (RESIDUAL, "spmm")]:
            case = make_case(layer, graph, shape)
            if PYG in case.contenders:
                entries = enter(case, [FUSED, PYG])
                if entries[FUSED].step is not None:
                    entries[FUSED].step = partial(unprepared, entries[FUSED].step)
                row = {**describe(layer, graph, shape), "contenders": _records(entries)}
                if other := with_torchs_product(entries[FUSED], shape.device, graph.num_nodes):
                    entries[TORCHS_PRODUCT], row[TORCHS_PRODUCT] = other, other.record
                race(entries, shape.device, args.budget)
                yield row


def _capacity(args: Namespace, shape: Shape) -> Iterator[Row]:
    """Two calls and no more, since at this size each takes a CPU about a minute."""
    graph = find_graph("products-like", args.root, 0.002 if args.quick else 1)

    def two_calls(layer: str) -> Row:
        case = make_case(layer, graph, shape)
        forward = case.prepare(FUSED)

        def step() -> None:
            on_kernels(layer, partial(case.step, forward))

        if shape.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(shape.device)
        record: Row = {key: timed(step, shape.device)[1] for key in ("first_seconds", "seconds")}
        if shape.device.type == "cuda":
            record["peak_device_bytes"] = torch.cuda.max_memory_allocated(shape.device)
        return {**record, "peak_resident_bytes": peak_resident_bytes()}

    for layer in args.layers or ["GATv2Conv"]:
        _check(layer, shape)
        entry = Entry(ours=True)
        entry.record.update(entry.run(partial(two_calls, layer)) or {})
        yield {**describe(layer, graph, shape), "contenders": {FUSED: entry.record}}


def _main_graph(args: Namespace) -> Workload:
    return find_graph(args.dataset or ("cora-like" if args.quick else "tolokers-like"), args.root)


def _check(layer: str, shape: Shape) -> None:
    """Compare with a baseline at this shape, on a graph small enough for any baseline."""
    case = make_case(layer, graphs.molecules(8), shape)
    enter(case, [FUSED, case.cheapest_baseline])


def _in_turns(layer: str, variants: Sequence[tuple[Workload, Shape]], budget: float) -> list[Row]:
    """The fused layer's time beside its floor for each variant, all timed in the same turns."""

    def start(entry: Entry, graph: Workload, shape: Shape) -> Row | None:
        case = make_case(layer, graph, shape)
        entry.step = partial(case.step, case.prepare(FUSED))
        on_kernels(layer, entry.step)
        return floor_of(case)

    rows, entries = [], {}
    for number, (graph, shape) in enumerate(variants):
        _check(layer, shape)
        entries[number] = entry = Entry(ours=True)
        floor = entry.run(partial(start, entry, graph, shape))
        contenders = {FUSED: entry.record}
        rows.append({**describe(layer, graph, shape), "contenders": contenders, "floor": floor})
    race(entries, variants[0][1].device, budget)
    return rows


def _records(entries: dict[str, Entry]) -> Row:
    return {name: entry.record for name, entry in entries.items()}


PARTS: dict[str, Callable[[Namespace, Shape], Iterator[Row]]] = {
    "shapes": _shapes,
    "threads": _threads,
    "edges": _edges,
    "first-seen": _first_seen,
    "capacity": _capacity,
    "mesh": largest_mesh.run,
}
