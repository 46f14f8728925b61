"""`nasc-bench small`: `fuse` where there is little to gain, and so where it must cost little."""

from argparse import Namespace
from collections.abc import Iterator

import torch
from tqdm import tqdm

from nasc_kernels.bench.cases import graphs, swapped, zoo
from nasc_kernels.bench.cases.case import Shape
from nasc_kernels.bench.cases.sources import find_graph
from nasc_kernels.bench.harness.report import Row

LAYERS = (*zoo.TWINS, "GINConv", "TransformerConv", "EdgeConv", zoo.OWN_LAYER)


def run(args: Namespace) -> Iterator[Row]:
    many = find_graph(args.dataset or ("400x25" if args.quick else "20000x25"), args.root)
    nodes = 2_000 if args.quick else 100_000
    few = torch.randint(nodes, (2, nodes // 6), generator=torch.Generator().manual_seed(0))
    cases = {
        "25 nodes": (find_graph("25x4", args.root), 64),
        "32 molecules": (graphs.molecules(32), 128),
        "1 channel": (many, 1),
        "3 channels": (many, 3),
        "few edges": (graphs.Workload("uniform", few, nodes), 128),
    }
    plan = [(layer, case) for layer in args.layers or LAYERS for case in cases]
    for layer, case in tqdm(plan, leave=False):
        graph, channels = cases[case]
        found = swapped.measure(layer, graph, Shape(args.device, args.dtype, channels), args.budget)
        yield {"layer": layer, "case": case} | found
