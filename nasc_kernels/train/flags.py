"""The flags of `nasc-train`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from nasc_kernels.train.config.settings import MODELS, POSITIVE, Parser, Settings, flag_of, one_of
from nasc_kernels.train.data.datasets import CATALOGUE, DEFAULT_ROOT
from nasc_kernels.train.data.tables.graph import Tables
from nasc_kernels.train.data.tables.links import Ends
from nasc_kernels.train.data.tables.reading import ENCODINGS, MISSING, Dialect
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.terminal import OneLineParser

# The flags that say how to read tables, which both commands have.
READING = ("id", "source", "target", "link_weight", "separator", "encoding", "decimal", "missing")
_NAMES: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}


def add_sources(parser: argparse.ArgumentParser, required: bool) -> Any:
    """Add the flags that name the data and the device. Returns the group of those for tables."""
    add = parser.add_mutually_exclusive_group(required=required).add_argument
    add("--nodes", type=path, metavar="FILE", help="a CSV, TSV or Parquet table, a row a node")
    add("--data", type=path, metavar="FILE", help="your own .npz or .pt file")
    add("--dataset", metavar="D", help=", ".join(CATALOGUE))
    add = parser.add_argument
    add("--root", type=path, default=DEFAULT_ROOT, metavar="DIR", help="default: ./%(default)s")
    add("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    group = parser.add_argument_group("tables", "Columns may be named in any letter case.")
    add = group.add_argument
    add("--links", type=path, metavar="FILE", help="the table of links between the nodes")
    add("--id", metavar="NAME", help="the nodes' ids; by default the first column")
    add("--source", metavar="NAME", help="where a link begins; by default the first column")
    add("--target", metavar="NAME", help="where it ends; by default the second")
    add("--link-weight", metavar="NAME", help="its weight; by default a column called weight")
    add("--separator", type=_separator, metavar="X", help="a character, tab or space")
    add("--encoding", type=typed(one_of(*ENCODINGS)), metavar="X", help=" or ".join(ENCODINGS))
    add("--decimal", type=typed(one_of("point", "comma")), metavar="X", help="point or comma")
    text = f"texts that stand for no value, in place of {' '.join(MISSING)}"
    add("--missing", nargs="+", action="extend", metavar="TEXT", help=text)
    return group


def check_tables(args: argparse.Namespace, *needed: str) -> None:
    """`--nodes` needs `--links` and the flags `needed`, and the flags for tables need it."""
    for name in ("links", "label", "split_column", "ignore", "categorical", *READING):
        is_given = getattr(args, name, None) is not None
        if is_given and args.nodes is None:
            raise InputError(f"{flag_of(name)} is for tables: add --nodes, or leave it out")
        if not is_given and args.nodes is not None and name in ("links", *needed):
            raise InputError(f"--nodes needs {flag_of(name)} too")


def tables_of(args: argparse.Namespace) -> Tables:
    dialect = Dialect(args.separator, args.encoding, args.decimal, args.missing)
    ends = Ends(args.source, args.target, args.link_weight)
    return Tables(args.nodes, args.links, args.id, ends, dialect)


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


def _separator(text: str) -> str:
    if len(text := {"tab": "\t", "\\t": "\t", "space": " "}.get(text.lower(), text)) != 1:
        raise argparse.ArgumentTypeError(f"must be one character, tab or space, got {text!r}")
    return text


def path(text: str) -> Path:
    return Path(text).expanduser()
