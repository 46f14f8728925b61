"""`nasc-train`: flags in; a summary line, a checkpoint and JSON out."""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from nasc_kernels.runtime.environment import describe
from nasc_kernels.train import flags
from nasc_kernels.train.config.figures import paper_figure
from nasc_kernels.train.config.presets import resolve
from nasc_kernels.train.config.settings import DEEPEST_UNWEIGHTED, Settings
from nasc_kernels.train.data.datasets import canonical, load_named
from nasc_kernels.train.data.files import Contents, load_file
from nasc_kernels.train.data.identity import digest
from nasc_kernels.train.data.problem import Problem, prepare
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.loop import checkpoint
from nasc_kernels.train.loop.experiment import Experiment
from nasc_kernels.train.loop.feeds import Feed, make_feed
from nasc_kernels.train.loop.ranks import Ranks, join
from nasc_kernels.train.loop.search import KeptScores, Search

JSON_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 2 for a fault in the input, and 130 if interrupted."""
    args = flags.parser().parse_args(argv)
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
    given = flags.given_settings(args)
    settings = resolve(dataset, given)
    stored = None
    with ranks.together():
        if ranks.is_first:  # The others may be on machines that lack these files.
            stored = _open_outputs(args)
    stored = ranks.gather(stored)[0]
    if stored is not None and stored["model"] == settings.model:
        # Not the presets, which a later release may have changed.
        settings = Settings(**stored["settings"] | given)
    contents = _load(args, dataset, settings, ranks)
    problem = prepare(contents, settings)
    name, metric = dataset or args.data.name, problem.task.metric
    if ranks.is_first and not args.quiet:
        print(f"{name}: {problem}, {problem.in_channels:,} features, {problem.task.kind}")
    if args.search and stored is None:
        settings = _searched(args, contents, settings, ranks)
        problem = prepare(contents, settings)
    if settings.alpha is None and settings.skip == "nasc" and settings.layers > DEEPEST_UNWEIGHTED:
        warnings.warn("--alpha none trains badly at this depth: try --alpha node", stacklevel=1)
    feed = make_feed(problem, settings, ranks.device, args.data_on_device)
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
) -> Contents:
    # Loaders download and write a cache, so processes that may share a folder take turns:
    # the first of all, then the first of each other machine, then the rest.
    own_turn = 0 if ranks.is_first else 1 if ranks.local_rank == 0 else 2
    for turn in range(3):
        with ranks.together():
            if turn == own_turn and dataset is None:
                contents = load_file(args.data)
            elif turn == own_turn and dataset is not None:
                contents = load_named(dataset, args.root, settings.split)
    return contents


def _searched(
    args: argparse.Namespace, contents: Contents, base: Settings, ranks: Ranks
) -> Settings:
    """The best of `--search`'s trials. Their scores are kept beside the checkpoint."""

    def load(settings: Settings) -> tuple[Problem, Feed]:
        problem = prepare(contents, settings)
        return problem, make_feed(problem, settings, ranks.device, args.data_on_device)

    def report(line: str) -> None:
        if ranks.is_first and not args.quiet:
            print(line, flush=True)

    kept = None
    with ranks.together():
        if ranks.is_first and args.checkpoint is not None:
            kept = KeptScores(args.checkpoint.with_suffix(".search.json"), digest(contents))
    earlier = ranks.gather(dict(kept or {}))[0]
    scores = earlier if kept is None else kept
    search = Search(base, flags.given_settings(args), load, ranks, scores, report)
    best = search.extend(args.search)
    report(f"chosen: {best.as_flags(*search.choices, 'select')}")
    return best
