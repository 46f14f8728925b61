"""Everything that determines a training result. Each field is also a flag of `nasc-train`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from nasc_kernels.train.data.tasks import METRICS
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.sampler import ALL

MODELS = ("nasc", "sgformer-nasc", "fdgatii", "gcnii")
_NASC, _SGFORMER, _II, _FDGATII = MODELS[:2], MODELS[1:2], MODELS[2:], MODELS[2:3]
DEFAULT_FANOUT = 10


@dataclass(frozen=True)
class Parser:
    """Turns a flag's text into its value, or raises ValueError. `wanted` completes "must be"."""

    wanted: str
    convert: Callable[[str], Any]
    allows: Callable[[Any], bool] = lambda value: True

    def __call__(self, text: str) -> Any:
        value = self.convert(text.strip().lower())
        if not self.allows(value):
            raise ValueError(text)
        return value


def one_of(*names: str) -> Parser:
    return Parser(" or ".join(names), str, names.__contains__)


def _to_alpha(text: str) -> str | float | None:
    return None if text == "none" else text if text in ("node", "channel") else _FRACTION(text)


def _to_fanout(text: str) -> tuple[int, ...]:
    return tuple(ALL if part.strip() == "all" else int(part) for part in text.split(","))


_POSITIVE = Parser("a positive integer", int, lambda value: value > 0)
_COUNT = Parser("an integer of at least 0", int, lambda value: value >= 0)
_FRACTION = Parser("a number from 0 to 1", float, lambda value: 0 <= value <= 1)
_RATE = Parser("a number of at least 0", float, lambda value: 0 <= value < math.inf)
_ALPHA = Parser("node, channel, none or a number from 0 to 1", _to_alpha)
_FANOUT = Parser(
    "a list such as 10,10,all", _to_fanout, lambda hops: all(k > 0 or k == ALL for k in hops)
)


def _flag(default: Any, parse: Parser | None, text: str, models: tuple[str, ...] = MODELS) -> Any:
    """A setting. Without `parse` it is a switch."""
    return field(default=default, metadata={"parse": parse, "help": text, "models": models})


@dataclass(frozen=True)
class Settings:
    """The defaults here are NASC's on a graph that has no preset."""

    model: str = _flag("nasc", one_of(*MODELS), "the model")
    hidden: int = _flag(64, _POSITIVE, "the layers' width")
    layers: int = _flag(3, _POSITIVE, "the number of graph layers")
    dropout: float = _flag(0.5, _FRACTION, "dropout in every layer")
    alpha: str | float | None = _flag(
        "node", _ALPHA, "NASC's weighting of the skip term, or the initial residual's share"
    )
    input_dropout: float = _flag(0.0, _FRACTION, "dropout on the features", _NASC)
    backbone: str = _flag("gcn", one_of("gcn", "sage"), "the propagation", _NASC)
    skip: str = _flag("nasc", one_of("nasc", "res", "none"), "res and none are baselines", _NASC)
    dense: bool = _flag(False, None, "concatenate the skip term", _NASC)
    norm: str = _flag("none", one_of("none", "batch"), "before each activation", _NASC)
    graph_weight: float = _flag(0.8, _FRACTION, "the local branch's share", _SGFORMER)
    global_layers: int = _flag(1, _POSITIVE, "the number of attention layers", _SGFORMER)
    heads: int = _flag(1, _POSITIVE, "their heads", _SGFORMER)
    global_dropout: float = _flag(0.2, _FRACTION, "dropout in the global branch", _SGFORMER)
    theta: float = _flag(0.5, _RATE, "the papers' lambda, which scales the weights' share", _II)
    variant: str = _flag("eq3", one_of("eq3", "eq10", "none"), "for gcnii, eq10 is GCNII*", _II)
    attention: str = _flag("dynamic", one_of("dynamic", "static"), "the score", _FDGATII)
    attention_dropout: float = _flag(0.6, _FRACTION, "dropout on the attention", _FDGATII)

    split: str = _flag("public", one_of("public", "geom-gcn"), "for Cora, CiteSeer and PubMed")
    edges: str = _flag("given", one_of("given", "flipped", "undirected"), "the edges' direction")
    features: str = _flag("given", one_of("given", "sum"), "sum scales each row to sum 1")
    metric: str | None = _flag(None, one_of(*METRICS), "by default the data set's own")

    lr: float = _flag(0.01, _RATE, "Adam's learning rate")
    weight_decay: float = _flag(5e-4, _RATE, "Adam's weight decay")
    epochs: int = _flag(300, _POSITIVE, "the most epochs in a run")
    patience: int = _flag(100, _COUNT, "stop after this many epochs with no better one; 0: never")
    select: str = _flag("metric", one_of("metric", "loss"), "what, on validation, makes one better")
    runs: int | None = _flag(None, _POSITIVE, "run r uses split r; by default one run a split")
    seed: int = _flag(0, _COUNT, "the seed of all randomness")
    batch_size: int = _flag(0, _COUNT, "nodes or graphs a step and process; 0: all")
    fanout: tuple[int, ...] | None = _flag(
        None, _FANOUT, f"neighbours drawn at each hop from the seeds; {DEFAULT_FANOUT} by default"
    )

    def __post_init__(self) -> None:
        if self.model in _II and not isinstance(self.alpha, float):
            raise InputError(f"--alpha must be a number for {self.model}, got {self.alpha}")
        if self.model == "gcnii" and self.variant == "none":
            raise InputError("--variant none is FDGATII's ablation: for gcnii use eq3 or eq10")
        if self.model == "sgformer-nasc" and self.hidden % self.heads:
            raise InputError(f"--heads must divide --hidden, got {self.heads} and {self.hidden}")
        if self.fanout is None:
            return
        if self.model not in ("nasc", "fdgatii"):
            raise InputError(
                f"--fanout is for nasc and fdgatii; {self.model} samples no neighbours"
            )
        if not self.batch_size:
            raise InputError("--fanout is for mini-batches: add --batch-size N")
        if len(self.fanout) != self.layers:
            raise InputError(
                f"--fanout must list one number for each of the {self.layers} layers, "
                f"got {len(self.fanout)}"
            )

    def as_dict(self) -> dict[str, Any]:
        """The settings that apply to this model, in plain types."""
        names = [entry.name for entry in fields(self) if self.model in entry.metadata["models"]]
        return {name: getattr(self, name) for name in names}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
