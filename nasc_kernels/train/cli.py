"""`nasc-train`: flags in; a summary line, a checkpoint and JSON out."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nasc_kernels.runtime.environment import describe
from nasc_kernels.train.config.presets import paper_figure, resolve
from nasc_kernels.train.config.settings import MODELS, Parser, Settings, flag_of
from nasc_kernels.train.data.datasets import CATALOGUE, DEFAULT_ROOT, canonical, load_named
from nasc_kernels.train.data.files import load_file
from nasc_kernels.train.data.problem import Problem, prepare
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.loop import checkpoint
from nasc_kernels.train.loop.experiment import Experiment
from nasc_kernels.train.loop.feeds import make_feed
from nasc_kernels.train.loop.ranks import Ranks, join

JSON_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 2 for a fault in the input, and 130 if interrupted."""
    args = _parser().parse_args(argv)
    try:
        with join(args.device) as ranks:
            _train(args, ranks)
    except InputError as error:
        print(f"nasc-train: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        if os.environ.get("RANK", "0") == "0":
            print(f"nasc-train: {str(interrupt) or 'interrupted'}", file=sys.stderr)
        return 130
    return 0


def _train(args: argparse.Namespace, ranks: Ranks) -> None:
    dataset = None if args.data else canonical(args.dataset or "generated")
    flags = {
        entry.name: getattr(args, entry.name) for entry in fields(Settings) if entry.name in args
    }
    settings = resolve(dataset, flags)
    stored = None
    with ranks.together():
        if ranks.is_first:  # The others may be on machines that lack these files.
            stored = _open_outputs(args)
    stored = ranks.gather(stored)[0]
    if stored is not None and stored["model"] == settings.model:
        # Not the presets, which a later release may have changed.
        settings = replace(settings, **stored["settings"] | flags)
    problem = _load(args, dataset, settings, ranks)
    name, metric = dataset or args.data.name, problem.task.metric
    feed = make_feed(problem, settings, ranks.device, args.data_on_device)
    if ranks.is_first and not args.quiet:
        print(f"{name}: {problem}, {problem.in_channels:,} features, {problem.task.kind}")
    experiment = Experiment(name, settings, problem, feed, ranks, args.checkpoint, args.quiet)
    summary = experiment.train(stored)
    if not ranks.is_first:
        return
    paper, digits = paper_figure(dataset, settings), 4 if metric == "mae" else 2
    count = len(summary["runs"])
    print(
        f"{settings.model} on {name}: test {metric} {summary['test_mean']:.{digits}f} "
        f"± {summary['test_std']:.{digits}f} over {count} run{'s' * (count > 1)}"
        + ("" if paper is None else f" (paper: {paper})")
    )
    if args.json is not None:
        report = {
            "format_version": JSON_VERSION,
            "model": settings.model,
            "dataset": name,
            "metric": metric,
            "paper": paper,
            **summary,
            "settings": settings.as_dict(),
            "device": ranks.device.type,
            "processes": ranks.size,
            "environment": describe(),
        }
        with checkpoint.replacing(args.json) as file:
            file.write(json.dumps(report, indent=2).encode() + b"\n")


def _open_outputs(args: argparse.Namespace) -> dict[str, Any] | None:
    """Check the paths to be written, and read the checkpoint if resuming."""
    paths = [path.resolve() for path in (args.data, args.checkpoint, args.json) if path]
    if len(set(paths)) < len(paths):
        raise InputError("two of --data, --checkpoint and --json are the same file: rename one")
    if args.resume and args.checkpoint is None:
        raise InputError("--resume goes on from a checkpoint: add --checkpoint FILE")
    for path in (args.checkpoint, args.json):
        if path is not None:
            checkpoint.check_writable(path)
    if args.resume:
        return checkpoint.load(args.checkpoint)
    if args.checkpoint is not None and args.checkpoint.exists():
        raise InputError(f"{args.checkpoint} exists: add --resume, or choose another path")
    return None


def _load(
    args: argparse.Namespace, dataset: str | None, settings: Settings, ranks: Ranks
) -> Problem:
    # Loaders download and write a cache, so processes that may share a folder take turns:
    # the first of all, then the first of each other machine, then the rest.
    own_turn = 0 if ranks.is_first else 1 if ranks.local_rank == 0 else 2
    for turn in range(3):
        with ranks.together():
            if turn == own_turn and dataset is None:
                problem = prepare(load_file(args.data), settings)
            elif turn == own_turn and dataset is not None:
                problem = prepare(load_named(dataset, args.root, settings.split), settings)
    return problem


def _typed(parse: Parser) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be {parse.wanted}, got {text!r}") from None

    return convert


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nasc-train",
        usage="%(prog)s [--model M] [--dataset D | --data FILE] [options]",
        description="Train a model of the NASC or FDGATII paper. With no arguments: NASC on a "
        "generated graph. Under torchrun, the processes train one model together.",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--dataset", metavar="D", help=", ".join(CATALOGUE))
    source.add_argument("--data", type=_path, metavar="FILE", help="your own .npz or .pt file")
    add = parser.add_argument
    add("--root", type=_path, default=DEFAULT_ROOT, metavar="DIR", help="default: ./%(default)s")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--data-on-device", action="store_true", help="keep the graph there and sample there")
    add("--json", type=_path, metavar="FILE", help="save the scores, settings and versions")
    add("--checkpoint", type=_path, metavar="FILE", help="save the model, and progress to resume")
    add("--resume", action="store_true", help="go on from the checkpoint")
    add("--quiet", action="store_true", help="print the summary line only")

    group = parser.add_argument_group("settings", "Each overrides the preset for the data set.")
    for entry in fields(Settings):
        parse, text, models = (entry.metadata[key] for key in ("parse", "help", "models"))
        text += "" if models == MODELS else f" [{', '.join(models)}]"
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "help": text}
        if parse is not None:
            options = {"type": _typed(parse), "metavar": "X", "help": f"{text}; {parse.wanted}"}
        group.add_argument(flag_of(entry.name), default=argparse.SUPPRESS, **options)
    return parser
