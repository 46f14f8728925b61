"""`nasc-bench layers`: each fused layer beside the unfused contenders, forward plus backward."""

from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from nasc_kernels.bench.cases import cases
from nasc_kernels.bench.cases.case import BASELINES, CONTENDERS, EAGER, FUSED, Case, Forward, Shape
from nasc_kernels.bench.cases.cases import BASELINE_OF, NASC, make_case
from nasc_kernels.bench.cases.floor import measure_floor
from nasc_kernels.bench.cases.graphs import Workload, molecules
from nasc_kernels.bench.cases.sources import find_graph
from nasc_kernels.bench.harness.contest import Entry, compare, on_kernels, race
from nasc_kernels.bench.harness.own_product import with_torchs_product
from nasc_kernels.bench.harness.report import TORCHS_PRODUCT, Row
from nasc_kernels.bench.harness.timing import Failure, attempt
from nasc_kernels.graph import cache
from nasc_kernels.runtime.measure import saved_bytes
from nasc_kernels.runtime.timing import timed

# For `--plot`: rising size at one degree, then rising degree at one size.
SWEEP = ("1000x16", "8000x16", "64000x16", "8000x4", "8000x64", "8000x128")
_SHORT = "4000x40"  # For a run without options, which takes under a minute.
_QUICK_SWEEP = ("500x8", "2000x8", "2000x32")


def run(args: Namespace) -> Iterator[Row]:
    sweep = args.plot is not None and not args.dataset
    names: Sequence[str]
    if sweep:
        names, layers = _QUICK_SWEEP if args.quick else SWEEP, args.layers or ["GATv2Conv", NASC]
    else:
        names = args.dataset or [
            "cora-like" if args.quick else _SHORT if args.is_short else "tolokers-like"
        ]
        layers = args.layers or list(cases.OWN_LAYERS)
    graphs = [find_graph(name, args.root) for name in names]
    # NASC and its baseline are timed in the same turns, since their difference is a result.
    by_baseline: dict[str, list[str]] = {}
    for layer in layers:
        by_baseline.setdefault(BASELINE_OF.get(layer, layer), []).append(layer)
    groups = list(by_baseline.values())
    contenders = EAGER if args.quick or args.is_short else CONTENDERS
    if args.against is not None:
        contenders = (FUSED, *(BASELINES[name] for name in args.against))
    shape = Shape(args.device, args.dtype)

    with tqdm([(graph, group) for graph in graphs for group in groups], leave=False) as progress:
        for graph, group in progress:
            progress.set_description(f"{graph.name}, {group[0]}")
            show = progress.set_postfix_str
            yield from measure(group, graph, shape, contenders, args.budget, show)


def measure(
    layers: Sequence[str],
    graph: Workload,
    shape: Shape,
    contenders: Collection[str],
    budget: float,
    show: Callable[[str], None] = lambda text: None,
) -> list[Row]:
    """One row for each layer, with all their contenders timed in the same turns."""
    torch.compiler.reset()  # Or the compiler, meeting many shapes, would fall back to eager mode.
    rows, entries = [], {}
    for layer in layers:
        row = describe(layer, graph, shape)
        rows.append(row)
        case = attempt(partial(make_case, layer, graph, shape), ours=True)
        if isinstance(case, Failure):
            row["contenders"] = {FUSED: {"failure": case.reason}}
            continue
        entered = enter(case, contenders, show)
        show("memory")
        for name, entry in entered.items():
            if entry.step is not None:
                _weigh(case, case.prepared[name], entry)
            entry.group = None if entry.ours else layer
            entries[layer, name] = entry
        row["contenders"] = {name: entry.record for name, entry in entered.items()}
        row["floor"] = floor_of(case)
        if case.products and (other := with_torchs_product(entered[FUSED], shape.device)):
            entries[layer, TORCHS_PRODUCT], row[TORCHS_PRODUCT] = other, other.record
    show("timing")
    race(entries, shape.device, budget)
    return rows


def describe(layer: str, graph: Workload, shape: Shape) -> Row:
    return {
        "layer": layer,
        "graph": graph.describe(),
        "dtype": str(shape.dtype).removeprefix("torch."),
        "channels": shape.channels,
        "heads": shape.heads if layer.startswith(("GAT", "With", "Transformer")) else None,
    }


def floor_of(case: Case) -> Row | None:
    floor = attempt(partial(measure_floor, case), ours=True)
    return None if isinstance(floor, Failure) else floor


def enter(
    case: Case, contenders: Collection[str], show: Callable[[str], None] = lambda text: None
) -> dict[str, Entry]:
    """Make each contender's first call, and compare its results with the first baseline's.

    In half precision they are compared with a baseline's in fp32, on the same values. If that
    does not fit in memory, a small graph is compared instead: two rounded results prove nothing.
    """
    label = f"{case.layer} on {case.graph.name}"
    entries = {name: Entry(name == FUSED) for name in case.contenders if name in contenders}
    expected = None
    is_exact = case.shape.dtype == torch.float32
    if not is_exact and set(entries) != {FUSED}:
        expected, small = _in_full_precision(case), molecules(8)
        if expected is None and case.graph.num_edges > small.num_edges:
            enter(make_case(case.layer, small, case.shape), [FUSED, case.cheapest_baseline])
    for name in sorted(entries, key=lambda name: name == FUSED):
        show(name)
        entry = entries[name]
        found = entry.run(partial(_first_call, case, name, entry, label))
        if found is not None and expected is None and is_exact and not entry.ours:
            expected = found
        if found is not None and expected is not None:
            entry.run(partial(compare, label, entry, found, expected, entries.values()))
    return entries


def _first_call(case: Case, name: str, entry: Entry, label: str) -> tuple[Tensor, ...]:
    """Time the preparation and one step. Returns the results of a step without dropout."""

    def prepare_and_step() -> tuple[Tensor, ...]:
        entry.step = step = partial(case.step, case.prepare(name))
        return on_kernels(label, step) if entry.ours else step()

    if entry.ours:
        cache.clear_cache()
    results, entry.record["first_seconds"] = timed(prepare_and_step, case.shape.device)
    if not case.has_dropout:
        return results
    del results
    assert entry.step is not None
    case.modules.eval()
    try:
        return entry.step()
    finally:
        case.modules.train()


def _in_full_precision(case: Case) -> tuple[Tensor, ...] | None:
    def results(name: str) -> tuple[Tensor, ...]:
        exact = make_case(case.layer, case.graph, replace(case.shape, dtype=torch.float32))
        exact.modules.load_state_dict(case.modules.state_dict())
        exact.modules.eval()
        exact.x, exact.grad_out = case.x.detach().float().requires_grad_(), case.grad_out.float()
        return exact.step(exact.prepare(name))

    outcome = attempt(partial(results, case.cheapest_baseline))
    return None if isinstance(outcome, Failure) else outcome


def _weigh(case: Case, forward: Forward, entry: Entry) -> None:
    saved = entry.run(partial(saved_bytes, partial(forward, case.x)))
    if saved is not None:
        entry.record.update(saved_bytes=saved, saved_tensors=saved / case.x.nbytes)
        entry.weigh(partial(case.step, forward), case.shape.device)
