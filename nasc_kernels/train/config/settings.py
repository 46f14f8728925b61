"""Everything that determines a training result. Each field is also a flag of `nasc-train`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from nasc_kernels.models.backbones import BACKBONES
from nasc_kernels.train.data.splits import SPLITS
from nasc_kernels.train.data.tasks import METRICS
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.sampler import ALL

MODELS = ("nasc", "sgformer-nasc", "fdgatii", "gcnii", "gcn", "sage", "sgformer")
SGFORMERS, PLAIN = ("sgformer-nasc", "sgformer"), ("gcn", "sage")
_NASC, _II, _FDGATII = MODELS[:2], MODELS[2:4], MODELS[2:3]
_NOT_II = (*_NASC, *MODELS[4:])
DEFAULT_FANOUT = 10
_DEEPEST_UNWEIGHTED = 4  # Layers of `y + x + h`, each of which about doubles the features.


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


POSITIVE = Parser("a positive integer", int, lambda value: value > 0)
_COUNT = Parser("an integer of at least 0", int, lambda value: value >= 0)
SIZE = Parser("an integer from 0 to 10^18", int, lambda value: 0 <= value <= 10**18)
_WIDTH = Parser("an integer from 1 to 2^20", int, lambda value: 0 < value <= 2**20)
_DEPTH = Parser("an integer from 1 to 10,000", int, lambda value: 0 < value <= 10_000)
_STEPS = Parser("an integer from 0 to 10,000", int, lambda value: 0 <= value <= 10_000)
_LENGTH = Parser("an integer from 1 to 10^18", int, lambda value: 0 < value <= 10**18)
_FRACTION = Parser("a number from 0 to 1", float, lambda value: 0 <= value <= 1)
_RATE = Parser("a number from 0 to 10^30", float, lambda value: 0 <= value <= 1e30)
_ALPHA = Parser("node, channel, none or a number from 0 to 1", _to_alpha)
_FANOUT = Parser(
    "a list such as 10,10,all",
    _to_fanout,
    lambda hops: all(0 < k <= 10**18 or k == ALL for k in hops),
)


def _flag(default: Any, parse: Parser | None, text: str, models: tuple[str, ...] = MODELS) -> Any:
    """A setting. Without `parse` it is a switch."""
    return field(default=default, metadata={"parse": parse, "help": text, "models": models})


@dataclass(frozen=True)
class Settings:
    """The defaults here are NASC's on a graph that has no preset."""

    model: str = _flag("nasc", one_of(*MODELS), "the model")
    hidden: int = _flag(64, _WIDTH, "the layers' width")
    layers: int = _flag(3, _DEPTH, "the number of graph layers")
    dropout: float = _flag(0.5, _FRACTION, "dropout in every layer")
    alpha: str | float | None = _flag(
        "node",
        _ALPHA,
        "NASC's weighting of the skip term, or the initial residual's share",
        _NASC + _II,
    )
    input_dropout: float = _flag(0.0, _FRACTION, "dropout on the features", _NOT_II)
    backbone: str = _flag("gcn", one_of(*BACKBONES), "the graph layer", _NASC)
    neighbors: str = _flag(
        "mean", one_of("mean", "sym", "own"), "h, beside backbones other than gcn and sage", _NASC
    )
    skip: str = _flag("nasc", one_of("nasc", "res", "none"), "res and none are baselines", _NASC)
    dense: bool = _flag(False, None, "concatenate the skip term", _NASC)
    norm: str = _flag("none", one_of("none", "batch"), "before each activation", _NOT_II)
    act: str = _flag("relu", one_of("relu", "gelu", "elu", "silu", "tanh"), "the activation")
    head_layers: int = _flag(
        1, _STEPS, "linear layers at the end; gcn and sage may have 0", _NOT_II
    )
    heads: int = _flag(
        1, POSITIVE, "of global attention; for nasc, the backbone's", ("nasc", *SGFORMERS)
    )
    graph_weight: float = _flag(0.8, _FRACTION, "the local branch's share", SGFORMERS)
    global_layers: int = _flag(1, _DEPTH, "the number of attention layers", SGFORMERS)
    global_dropout: float = _flag(0.2, _FRACTION, "dropout in the global branch", SGFORMERS)
    global_norm: bool = _flag(True, None, "layer norm in the global branch", SGFORMERS)
    global_act: bool = _flag(True, None, "the activation after attention", SGFORMERS)
    global_values: bool = _flag(True, None, "project the attention's values", SGFORMERS)
    global_scaling: str = _flag(
        "row", one_of("row", "matrix"), "the norm that divides queries and keys", SGFORMERS
    )
    global_residual: float = _flag(0.5, _FRACTION, "the share that skips attention", SGFORMERS)
    global_weight_decay: float | None = _flag(
        None, _RATE, "the global branch's own weight decay", SGFORMERS
    )
    theta: float = _flag(0.5, _RATE, "the papers' lambda, which scales the weights' share", _II)
    variant: str = _flag("eq3", one_of("eq3", "eq10", "none"), "for gcnii, eq10 is GCNII*", _II)
    attention: str = _flag("dynamic", one_of("dynamic", "static"), "the score", _FDGATII)
    attention_dropout: float = _flag(0.6, _FRACTION, "dropout on the attention", _FDGATII)

    split: str = _flag("public", one_of(*SPLITS), "for Cora, CiteSeer and PubMed")
    edges: str = _flag("given", one_of("given", "flipped", "undirected"), "the edges' direction")
    edge_weights: bool = _flag(True, None, "use the data's edge weights, if it has any")
    features: str = _flag("given", one_of("given", "sum"), "sum scales each row to sum 1")
    walk_steps: int = _flag(0, _STEPS, "append this many random-walk encodings, on lists of graphs")
    metric: str | None = _flag(None, one_of(*METRICS), "by default the data set's own")

    optimizer: str = _flag("adam", one_of("adam", "adamw"), "the optimizer")
    lr: float = _flag(0.01, _RATE, "its learning rate")
    weight_decay: float = _flag(5e-4, _RATE, "its weight decay")
    schedule: str = _flag("constant", one_of("constant", "cosine"), "the rate over the epochs")
    warmup: int = _flag(0, SIZE, "the epochs over which the rate rises at first")
    clip: float = _flag(0.0, _RATE, "the largest norm of the gradient; 0: any")
    epochs: int = _flag(300, _LENGTH, "the most epochs in a run")
    patience: int = _flag(100, _COUNT, "stop after this many epochs with no better one; 0: never")
    select: str = _flag("metric", one_of("metric", "loss"), "what, on validation, makes one better")
    runs: int | None = _flag(None, POSITIVE, "run r uses split r; by default one run a split")
    seed: int = _flag(0, _COUNT, "the seed of all randomness")
    batch_size: int = _flag(0, SIZE, "nodes or graphs a step and process; 0: all")
    fanout: tuple[int, ...] | None = _flag(
        None, _FANOUT, f"neighbours drawn at each hop from the seeds; {DEFAULT_FANOUT} by default"
    )

    def __post_init__(self) -> None:
        if self.model in _II and not isinstance(self.alpha, float):
            raise InputError(f"--alpha must be a number for {self.model}, got {self.alpha}")
        if self.model == "gcnii" and self.variant == "none":
            raise InputError("--variant none is FDGATII's ablation: for gcnii use eq3 or eq10")
        if self.hidden % self.heads:
            raise InputError(f"--heads must divide --hidden, got {self.heads} and {self.hidden}")
        if self.model == "nasc" and self.heads > 1 and self.backbone in ("gcn", "sage", "gin"):
            raise InputError(
                f"--heads is for attention: leave it out for --backbone {self.backbone}"
            )
        if self.neighbors != "mean" and self.backbone in PLAIN:
            raise InputError(f"--backbone {self.backbone} has its own h: leave out --neighbors")
        if not self.head_layers and self.model not in PLAIN:
            raise InputError(f"--head-layers must be at least 1 for {self.model}")
        if self.fanout is None:
            return
        if self.model in (*SGFORMERS, "gcnii"):
            raise InputError(f"{self.model} samples no neighbours: leave out --fanout")
        if not self.batch_size:
            raise InputError("--fanout is for mini-batches: add --batch-size N")
        if len(self.fanout) != self.layers:
            raise InputError(
                f"--fanout must list one number for each of the {self.layers} layers, "
                f"got {len(self.fanout)}"
            )

    def doubts(self, is_weighted: bool) -> list[str]:
        """What will run, but not as the user may expect."""
        found = []
        if self.alpha is None and self.skip == "nasc" and self.layers > _DEEPEST_UNWEIGHTED:
            found.append("--alpha none trains badly at this depth: try --alpha node")
        has_own_h = self.skip == "nasc" and self.neighbors != "own"
        if is_weighted and self.backbone == "gin" and not has_own_h:
            found.append("GIN takes no edge weights, so they have no effect with these settings")
        return found

    def as_dict(self) -> dict[str, Any]:
        """The settings that apply to this model, in plain types."""
        names = [entry.name for entry in fields(self) if self.model in entry.metadata["models"]]
        return {name: getattr(self, name) for name in names}

    def as_flags(self, *names: str) -> str:
        """These settings as a command line gives them."""
        words = []
        for name in names:
            if isinstance(value := getattr(self, name), bool):
                words.append(flag_of(name if value else f"no_{name}"))
            elif value is not None or name == "alpha":
                words.append(f"{flag_of(name)} {str(value).lower()}")
        return " ".join(words)


def applies(name: str, model: str) -> bool:
    """Whether this model has the setting."""
    return model in Settings.__dataclass_fields__[name].metadata["models"]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
