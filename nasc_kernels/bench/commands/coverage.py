"""`nasc-bench coverage`: what `fuse` does for each of PyG's conv layers, on new graphs."""

from argparse import Namespace
from collections.abc import Iterator

from tqdm import tqdm

from nasc_kernels.bench.cases import graphs, swapped, zoo
from nasc_kernels.bench.cases.case import Shape
from nasc_kernels.bench.cases.sources import find_graph
from nasc_kernels.bench.harness.report import Row

# Some layers make a matrix for each edge, so the larger graph gets fewer channels.
_CHANNELS, _MOLECULE_CHANNELS = 32, 128


def run(args: Namespace) -> Iterator[Row]:
    large = find_graph(args.dataset or ("200x8" if args.quick else "2000x30"), args.root)
    small = graphs.molecules(2 if args.quick else 32)
    narrow, wide = (Shape(args.device, args.dtype, c) for c in (_CHANNELS, _MOLECULE_CHANNELS))
    for name in tqdm(args.layers or zoo.names(), leave=False):
        yield {
            "layer": name,
            "large": swapped.measure(name, large, narrow, args.budget),
            "small": swapped.measure(name, small, wide, args.budget, weighs=False),
        }
