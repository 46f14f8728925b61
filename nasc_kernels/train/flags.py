"""The flags of `nasc-train`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from nasc_kernels.train.config.settings import MODELS, POSITIVE, Parser, Settings, flag_of, one_of
from nasc_kernels.train.data.datasets import CATALOGUE, DEFAULT_ROOT
from nasc_kernels.train.data.tables.graph import ROLES, Roles, Tables
from nasc_kernels.train.data.tables.links import UNKNOWN_LINKS, Ends
from nasc_kernels.train.data.tables.values import MISSING
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.terminal import OneLineParser

# The flags that say how to read tables, which both commands have.
_BY_FILE = {
    "separator": "a character, tab or space",
    "encoding": "any of Python's codecs, such as cp1252 or utf-16; by default utf-8",
    "decimal": "point or comma, where a column leaves it open",
    "dates": "day-first or month-first, where a column leaves it open",
    "sheet": "the sheet of an .xlsx file that has several",
}
READING = ("id", "source", "target", "link_weight", "unknown_links", "missing", *_BY_FILE)
_OF_TRAINING = ("label", "split_column", "ignore", "categorical", "numeric", "no_neighbor_labels")
_NAMES: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}


class _ByFile(argparse.Action):
    """Collects X for both files, and nodes=X or links=X for one, which then prevails."""

    def __call__(self, _: object, args: argparse.Namespace, text: Any, *__: object) -> None:
        role, _, value = text.partition("=")
        is_for_one, found = role.lower() in ROLES and value, getattr(args, self.dest) or {}
        value = (value if is_for_one else text).lower()
        if self.dest == "separator":
            value = {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value)
        found = found | {role.lower(): value} if is_for_one else dict.fromkeys(ROLES, value) | found
        setattr(args, self.dest, found)


def add_sources(parser: argparse.ArgumentParser, required: bool) -> Any:
    """Add the flags that name the data and the device. Returns the group of those for tables."""
    add = parser.add_mutually_exclusive_group(required=required).add_argument
    add(
        "--nodes",
        type=path,
        metavar="FILE",
        help="a CSV, TSV, Excel or Parquet table, a row a node",
    )
    add("--data", type=path, metavar="FILE", help="your own .npz or .pt file")
    add("--dataset", metavar="D", help=", ".join(CATALOGUE))
    add = parser.add_argument
    add("--root", type=path, default=DEFAULT_ROOT, metavar="DIR", help="default: ./%(default)s")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    text = "Columns may be named in any letter case. nodes=X or links=X is for that file alone."
    group = parser.add_argument_group("tables", text)
    add = group.add_argument
    add("--links", type=path, metavar="FILE", help="the table of links between the nodes")
    add("--id", metavar="NAME", help="the nodes' ids; by default the column id, or the first")
    add("--source", metavar="NAME", help="where a link begins; by default source, or the first")
    add("--target", metavar="NAME", help="where it ends; by default target, or the second")
    add("--link-weight", metavar="NAME", help="its weight; by default a column called weight")
    text = "where a link's end is no node: stop (the default), drop the link, or add the node"
    add("--unknown-links", type=typed(one_of(*UNKNOWN_LINKS)), metavar="X", help=text)
    for name, text in _BY_FILE.items():
        add(flag_of(name), action=_ByFile, metavar="[FILE=]X", help=text)
    text = f"texts that stand for no value, in place of {' '.join(MISSING)}"
    add("--missing", nargs="+", action="extend", metavar="TEXT", help=text)
    return group


def check_tables(args: argparse.Namespace, *needed: str) -> None:
    """`--nodes` needs `--links` and the flags `needed`, and the flags for tables need it."""
    for name in ("links", *_OF_TRAINING, *READING):
        is_given = getattr(args, name, None) is not None
        if is_given and args.nodes is None:
            raise InputError(f"{flag_of(name)} is for tables: add --nodes, or leave it out")
        if not is_given and args.nodes is not None and name in ("links", *needed):
            raise InputError(f"--nodes needs {flag_of(name)} too")


def tables_of(args: argparse.Namespace) -> Tables:
    ends = Ends(args.source, args.target, args.link_weight)
    written = {name: getattr(args, name) for name in _BY_FILE}
    return Tables(args.nodes, args.links, args.id, ends, args.unknown_links, args.missing, written)


def roles_of(args: argparse.Namespace) -> Roles:
    ignore, categorical, numeric = (n or () for n in (args.ignore, args.categorical, args.numeric))
    uses_labels = not args.no_neighbor_labels
    return Roles(args.label, args.split_column, ignore, categorical, numeric, uses_labels)


def input_files(args: argparse.Namespace) -> dict[str, Path | None]:
    return {"--data": args.data, "--nodes": args.nodes, "--links": args.links}


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that the command line names."""
    return {each.name: getattr(args, each.name) for each in fields(Settings) if each.name in args}


def parser() -> argparse.ArgumentParser:
    parser = OneLineParser(
        prog="nasc-train",
        usage="%(prog)s [--nodes FILE --links FILE --label NAME | --data FILE | --dataset D] "
        "[options]",
        description="Train a graph neural network on your own data or on a named data set. With no "
        "arguments: NASC on a generated graph. Under torchrun, the processes train one model.",
    )
    add = add_sources(parser, required=False).add_argument
    add("--label", metavar="NAME", help="the column to predict")
    add("--split-column", metavar="NAME", help="the column of train, val and test")
    add("--ignore", **_NAMES, help="columns to leave out")
    add("--categorical", **_NAMES, help="columns of numbers that are categories")
    add("--numeric", **_NAMES, help="columns of numbers that only look like ids")
    text = "do not read the neighbours' known labels, for a model of graphs that will have none"
    add("--no-neighbor-labels", action="store_true", default=None, help=text)
    add = parser.add_argument
    add("--data-on-device", action="store_true", help="keep the graph there and sample there")
    add("--search", type=typed(POSITIVE), metavar="N", help="first try N settings, on validation")
    add("--json", type=path, metavar="FILE", help="save the scores, settings and versions")
    add("--checkpoint", type=path, metavar="FILE", help="save the model, and progress to resume")
    add("--resume", action="store_true", help="go on from the checkpoint, if it is there")
    add("--plot", type=path, metavar="FILE", help="draw the learning curves, as .png, .svg or .pdf")
    add("--quiet", action="store_true", help="print the summary line only")

    group = parser.add_argument_group("settings", "Each overrides the preset for the data set.")
    for entry in fields(Settings):
        parse, text, models = (entry.metadata[key] for key in ("parse", "help", "models"))
        text += "" if models == MODELS else f" [{', '.join(models)}]"
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "help": text}
        if parse is not None:
            options = {"type": typed(parse), "metavar": "X", "help": f"{text}; {parse.wanted}"}
        group.add_argument(flag_of(entry.name), default=argparse.SUPPRESS, **options)
    return parser


def typed(parse: Parser) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be {parse.wanted}, got {text!r}") from None

    return convert


def path(text: str) -> Path:
    return Path(text).expanduser()
