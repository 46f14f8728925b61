"""The command line of `nasc-bench`."""

import argparse
import gc
import math
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from nasc_kernels.bench.cases import published, zoo
from nasc_kernels.bench.cases.case import BASELINES
from nasc_kernels.bench.cases.cases import LAYERS
from nasc_kernels.bench.cases.graphs import STAND_INS
from nasc_kernels.bench.commands import edges, plot, results, scaling, small, steps
from nasc_kernels.bench.harness import process, report
from nasc_kernels.bench.harness.contest import BenchmarkError
from nasc_kernels.bench.harness.timing import Failure, attempt
from nasc_kernels.runtime.environment import describe

_GRAPHS = (
    f"a real graph under --root, or a generated one: {', '.join(STAND_INS)}, "
    "or NODESxDEGREE such as 50000x20"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a benchmark. Given `argv`, it leaves the process's pages and limits as they are."""
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parse(words)
    if argv is None:
        process.restart_with_huge_pages()
        if args.device.type == "cpu":
            process.limit_memory()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The memory profiler logs each start and stop.
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    gc.freeze()  # A collection inside a timed step would otherwise walk all of torch.
    try:
        _check_outputs(args)
        _run(args, words)
    except (BenchmarkError, OSError) as error:
        tqdm.write(f"nasc-bench: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        gc.unfreeze()
    return 0


def _run(args: argparse.Namespace, words: list[str]) -> None:
    """A run that stops early prints what it has, and leaves earlier result files as they are.

    Until the run is whole, its rows are saved beside the result file, so a kill loses none.
    """
    command = import_module(f"nasc_kernels.bench.commands.{args.command}")
    rows: list[report.Row] = []
    so_far = args.json and args.json.with_suffix(".partial.json")

    def measure() -> None:
        for row in command.run(args):
            rows.append(row)
            if so_far:
                report.save(_result(args, words, rows), so_far)

    try:
        if isinstance(attempt(measure, ours=True), Failure):
            raise BenchmarkError("out of memory while making the inputs: choose a smaller graph")
    finally:
        result = _result(args, words, rows)
        if rows:
            tables = [table.text() for table in results.tables(result)]
            text, encoding = "\n\n".join([report.conditions(result), *tables]), sys.stdout.encoding
            print(text.encode(encoding or "utf-8", "replace").decode(encoding or "utf-8"))
    if args.json:
        report.save(result, args.json)
        so_far.unlink(missing_ok=True)
    for path in plot.draw(result, args.plot) if args.plot else ():
        print(f"Wrote {path}")


def _check_outputs(args: argparse.Namespace) -> None:
    """Fail now, not after minutes of measuring, if a result could not be written."""
    folders = [args.json.parent] if args.json else []
    if args.json and args.json.is_dir():
        raise BenchmarkError(f"--json needs a file's name, but {args.json} is a directory")
    if args.json and args.json.exists() and not args.json.is_file():  # It would be replaced.
        raise BenchmarkError(f"--json needs a regular file, but {args.json} is a device or a pipe")
    if args.plot:
        plot.require_matplotlib()
        folders.append(args.plot)
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise BenchmarkError(f"cannot write to {folder}")


def _result(args: argparse.Namespace, words: list[str], rows: list[report.Row]) -> report.Row:
    shown = []
    for previous, word in zip(["", *words], words, strict=False):  # Paths are this machine's own.
        flag, equals, _ = word.partition("=")
        if previous in ("--root", "--plot"):
            shown.append("DIR")
        elif "--json" not in (previous, flag):
            shown.append(f"{flag}=DIR" if equals and flag in ("--root", "--plot") else word)
    return {
        "format": report.FORMAT,
        "command": args.command,
        "command_line": shlex.join(["nasc-bench", *shown]),
        "environment": describe(),
        "gpu": torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else None,
        "dtype": str(args.dtype).removeprefix("torch."),
        "huge_pages": process.has_huge_pages(),
        "rows": rows,
    }


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="nasc-bench",
        description="Time and weigh the fused layers beside the unfused ways to compute them.",
        epilog="Without a command, `layers` runs. `nasc-bench COMMAND --help` lists the options.",
    )
    parser.set_defaults(plot=None, budget=None)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, **dataset: Any) -> Callable[..., Any]:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add = sub.add_argument
        if name != "edges":  # Each of its cases has a graph of its own kind.
            add("--dataset", metavar="NAME", **{"help": _GRAPHS, **dataset})
            where = "where data sets are"
            add("--root", type=Path, default=Path("data"), metavar="DIR", help=where)
        add("--device", type=_device, default="cpu", help="cpu (the default), cuda or cuda:N")
        add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
        add("--quick", action="store_true", help="small graphs and no compiled contenders")
        add("--json", type=Path, metavar="FILE", help="save every figure, with the versions")
        if name != "overhead":
            add("--budget", type=_positive(float), metavar="S", help="seconds a contender (0.5)")
        if name in ("layers", "scaling"):
            add("--layers", nargs="+", type=_layer, metavar="NAME", help=", ".join(LAYERS))
        return add

    add = command("layers", "each layer beside the unfused contenders", nargs="+")
    add("--against", nargs="*", choices=BASELINES, help="only these unfused contenders")
    add("--full", action="store_true", help="the long run: a larger graph, and every contender")
    add("--plot", type=Path, metavar="DIR", help="draw the results; alone, sweep size and degree")
    real = "cora-like (generated), or a data set of the FDGATII paper under --root"
    command("models", "FDGATII against GCNII, as in its paper's Table 3", nargs="+", help=real)
    add = command("overhead", "NASC's cost in mini-batch training, as in its paper's Table 4")
    add("--scale", type=_positive(float), help="share of ogbn-products' size (default 0.05)")
    add("--batch-sizes", nargs="+", type=_positive(int), metavar="N", help="default: 4096 1024")
    add("--rounds", type=_positive(int), metavar="N", help="batches to time (default 5)")
    add = command("scaling", "awkward shapes, threads, more edges and graphs never seen before")
    add("--parts", nargs="+", choices=scaling.PARTS, help="default: all but capacity and mesh")
    add = command(
        "steps", "a model on new graphs, on mini-batches, and under autocast and compilers"
    )
    add("--ways", nargs="+", choices=steps.WAYS, help="default: all")
    add = command("coverage", "what `fuse` does for each of PyG's conv layers")
    add("--layers", nargs="+", choices=zoo.names(), metavar="NAME", help="default: all")
    add = command("small", "`fuse` on tiny graphs, few channels and few edges, beside PyG")
    known = [*zoo.names(), zoo.OWN_LAYER]
    add("--layers", nargs="+", choices=known, metavar="NAME", help=", ".join(small.LAYERS))
    add = command("edges", "`fuse` on published models that compute on each edge")
    cases = [*published.GROUPS, *published.named(published.GROUPS)]
    add("--cases", nargs="+", choices=cases, metavar="NAME", help=", ".join(cases))
    add("--against", nargs="*", choices=edges.RIVALS, help="only these, beside the stock model")
    add("--copies", type=_positive(int), default=1, metavar="N", help="graphs in a batch (1)")

    if words[:1] in (["-h"], ["--help"]):
        print(parser.format_help(), commands.choices["layers"].format_help(), sep="\n", end="")
        parser.exit()
    args = parser.parse_args(words if words and words[0][:1] != "-" else ["layers", *words])
    args.dtype = getattr(torch, args.dtype)
    args.is_short = args.command == "layers" and not (
        args.full or args.dataset or args.layers or args.plot or args.against is not None
    )
    args.budget = args.budget or (0.1 if args.quick else 0.25 if args.is_short else 0.5)
    return args


def _layer(text: str) -> str:
    for name in LAYERS:
        if text.lower() in (name.lower(), name.lower().removesuffix("conv")):
            return name
    raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(LAYERS)}")


def _device(text: str) -> torch.device:
    kind, _, index = text.partition(":")
    if text != "cpu" and (kind != "cuda" or not (text == kind or index.isdigit())):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= (count := torch.cuda.device_count()):
        raise argparse.ArgumentTypeError(f"there is no {text}: torch sees {count} GPUs")
    return torch.device(text)


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0 and finite, got {text}")
        return value

    return positive
