"""`nasc-train`: flags in; a summary line, a checkpoint, JSON and a plot out."""

from __future__ import annotations

import json
import re
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nasc_kernels.runtime.environment import describe
from nasc_kernels.train import curves, flags
from nasc_kernels.train.config.build import check_fits
from nasc_kernels.train.config.figures import paper_figure
from nasc_kernels.train.config.presets import resolve
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.datasets import canonical, load_named
from nasc_kernels.train.data.files import Contents, load_file
from nasc_kernels.train.data.identity import digest
from nasc_kernels.train.data.preparation import Preparation
from nasc_kernels.train.data.problem import Problem, prepare
from nasc_kernels.train.data.tables.graph import (
    load_for_prediction,
    load_for_training,
    with_parts,
    without_links,
)
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.loop import checkpoint, judging, resume
from nasc_kernels.train.loop.experiment import Experiment
from nasc_kernels.train.loop.feeds import Feed, make_feed
from nasc_kernels.train.loop.search import KeptScores, Search
from nasc_kernels.train.outputs import check_kind, check_outputs, replacing
from nasc_kernels.train.overview import overview
from nasc_kernels.train.ranks import Ranks, join
from nasc_kernels.train.terminal import run_command

JSON_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 2 for a fault in the input, and 130 if interrupted."""
    args = flags.parser().parse_args(argv)

    def train() -> None:
        with join(args.device) as ranks:
            args.quiet = args.quiet or not ranks.is_first
            _train(args, ranks)

    return run_command("nasc-train", train, "lower --hidden or --layers, or add --batch-size")


def _train(args: Namespace, ranks: Ranks) -> None:
    flags.check_tables(args, "label")
    file = args.data or args.nodes
    dataset = None if file else canonical(args.dataset or "generated")
    name, given, stored = dataset or file.name, flags.given_settings(args), None
    with ranks.together():
        if ranks.is_first:  # The others may be on machines that lack these files.
            stored = _open_outputs(args)
    if (stored := ranks.gather(stored)[0]) is None:
        settings = resolve(dataset, {"edges": "undirected"} | given if args.nodes else given)
    else:
        settings = resume.settings_of(stored, given, args.checkpoint)

    kept = None if stored is None else Preparation.from_dict(stored["preparation"])
    contents = _load(args, dataset, settings, ranks, kept)
    problem = prepare(contents, settings, None if kept is None else kept.task)
    preparation = Preparation.of(contents, problem)
    total = settings.runs or problem.num_splits
    if stored is not None:
        resume.check_data(stored, name, contents, problem, preparation, args.checkpoint)
        stored, settings = resume.reopened(stored, settings, total)
    _check(problem, settings, total)
    _say(args, "\n".join(overview(name, contents, problem, settings)))
    if args.search and stored is None:
        settings = _searched(args, contents, settings, ranks)
        problem = prepare(contents, settings)
    bare = without_links(contents) if args.nodes else None
    unlinked = None if bare is None else prepare(bare, settings, problem.task)
    del contents, bare

    feed = make_feed(problem, settings, ranks.device, args.data_on_device)
    experiment = Experiment(
        name, settings, problem, preparation, feed, ranks, args.checkpoint, args.quiet, unlinked
    )
    summary = experiment.train(stored)
    if ranks.is_first:
        _report(args, experiment, summary, paper_figure(dataset, settings))


def _say(args: Namespace, text: str) -> None:
    if not args.quiet:
        print(text, flush=True)


def _open_outputs(args: Namespace) -> checkpoint.Stored | None:
    """Check the paths to be written, and read the checkpoint if resuming."""
    if args.resume and args.checkpoint is None:
        raise InputError("--resume goes on from a checkpoint: add --checkpoint FILE")
    if args.plot is not None:
        curves.check_drawable(args.plot)
    outputs = {"--checkpoint": args.checkpoint, "--json": args.json, "--plot": args.plot}
    check_outputs(outputs | {"--search": _search_file(args)}, flags.input_files(args))
    check_kind(args.json, "--json", _is_report)
    check_kind(args.plot, "--plot", curves.is_plot)
    if args.checkpoint is None or not args.checkpoint.exists():
        if args.resume:
            _say(args, f"there is no checkpoint {args.checkpoint} yet, so training starts afresh")
        return None
    if not args.resume:
        raise InputError(f"{args.checkpoint} exists: add --resume, or choose another path")
    return checkpoint.load(args.checkpoint)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb'{\s*"format_version": \d+,\s*"model":', file.read(100)) is not None


def _search_file(args: Namespace) -> Path | None:
    if args.search and args.checkpoint is not None and args.checkpoint.name:
        return args.checkpoint.with_suffix(".search.json")
    return None


def _load(
    args: Namespace, dataset: str | None, settings: Settings, ranks: Ranks, kept: Preparation | None
) -> Contents:
    def load() -> Contents:
        if dataset is not None:
            return load_named(dataset, args.root, settings.split)
        if args.data is not None:
            return load_file(args.data)
        tables = flags.tables_of(args)
        if kept is None or kept.layout is None or kept.layout.structure == "degrees":
            return load_for_training(tables, flags.roles_of(args), settings)
        # No new training gives this layout, so it is applied as the checkpoint has it.
        data = load_for_prediction(tables, kept.layout, settings, kept.class_names)
        if kept.parts is None or len(kept.parts) != len(data.y):
            raise resume.other_data(args.nodes.name, args.checkpoint)
        return with_parts(data, data.y, kept.class_names, kept.parts)

    # Loaders download and write a cache, so processes that may share a folder take turns:
    # the first of all, then the first of each other machine, then the rest.
    own_turn = 0 if ranks.is_first else 1 if ranks.local_rank == 0 else 2
    for turn in range(3):
        with ranks.together():
            if turn == own_turn:
                contents = load()
    return contents


def _check(problem: Problem, settings: Settings, total: int) -> None:
    """Find what would otherwise show only after training."""
    check_fits(settings, problem)
    for split in range(min(total, problem.num_splits)):
        for part in ("val", "test"):
            where = f"the {part} part" + f" of split {split}" * (problem.num_splits > 1)
            problem.task.check_outcomes(problem.targets(part, split), where)
    for doubt in settings.doubts(problem.is_weighted):
        warnings.warn(doubt, stacklevel=1)


def _searched(args: Namespace, contents: Contents, base: Settings, ranks: Ranks) -> Settings:
    """The best of `--search`'s trials. Their scores are kept beside the checkpoint."""

    def load(settings: Settings) -> tuple[Problem, Feed]:
        problem = prepare(contents, settings)
        return problem, make_feed(problem, settings, ranks.device, args.data_on_device)

    kept, fixed = None, set(flags.given_settings(args))
    with ranks.together():
        if ranks.is_first and (path := _search_file(args)) is not None:
            kept = KeptScores(path, digest(contents))
    earlier = ranks.gather(dict(kept or {}))[0]
    fixed |= {"features"} if args.nodes else set()  # A table's numbers are standardised.
    scores = earlier if kept is None else kept
    search = Search(base, fixed, load, ranks, scores, lambda line: _say(args, line))
    search.extend(args.search)
    best = search.finish()
    _say(args, f"chosen: {best.as_flags(*search.choices, 'select')}")
    return best


def _report(
    args: Namespace, done: Experiment, summary: dict[str, Any], paper: float | None
) -> None:
    """The summary is printed even if a file cannot be written."""
    settings, task, count = done.settings, done.problem.task, len(summary["runs"])
    title, metric = f"{settings.model} on {done.dataset}", task.metric
    names = done.preparation.class_names
    report = {
        "format_version": JSON_VERSION,
        "model": settings.model,
        "dataset": done.dataset,
        "metric": metric,
        "paper": paper,
        "class_names": names,
        **summary,
        "settings": settings.as_dict(),
        "device": done.ranks.device.type,
        "processes": done.ranks.size,
    }
    try:
        if args.json is not None:
            with replacing(args.json) as file:
                text = json.dumps(report | {"environment": describe()}, indent=2)
                file.write(text.encode() + b"\n")
        if args.plot is not None:
            curves.draw(args.plot, title, metric, summary["runs"], done.curves)
    finally:
        if "baselines" in summary:
            _say(args, "\n".join(judging.report(task, summary, names)))
            if (verdict := judging.verdict(task, summary)) is not None:
                warnings.warn(verdict, stacklevel=1) if args.quiet else print(verdict)
        print(
            f"{title}: test {metric} {task.shown(summary['test_mean'])} "
            f"± {task.shown(summary['test_std'])} over {count} run{'s' * (count > 1)}"
            + ("" if paper is None else f" (paper: {paper})")
        )
