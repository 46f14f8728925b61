"""The flags of `nasc-train`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from nasc_kernels.train.config.settings import MODELS, POSITIVE, Parser, Settings, flag_of
from nasc_kernels.train.data.datasets import CATALOGUE, DEFAULT_ROOT


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that the command line names."""
    return {each.name: getattr(args, each.name) for each in fields(Settings) if each.name in args}


def parser() -> argparse.ArgumentParser:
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
    add("--search", type=_typed(POSITIVE), metavar="N", help="first try N settings, on validation")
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


def _typed(parse: Parser) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be {parse.wanted}, got {text!r}") from None

    return convert


def _path(text: str) -> Path:
    return Path(text).expanduser()
