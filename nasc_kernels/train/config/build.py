"""From settings to a model, by way of the plain arguments that a checkpoint stores."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from nasc_kernels.models import FDGATII, GCNII, NASC, SGFormerNASC
from nasc_kernels.train.config.settings import Settings

CLASSES: dict[str, type[Module]] = {
    "nasc": NASC,
    "sgformer-nasc": SGFormerNASC,
    "fdgatii": FDGATII,
    "gcnii": GCNII,
}

# The settings that each constructor takes under the same name.
_NASC = ("backbone", "skip", "dense", "input_dropout")
_SAME_NAME = {
    "nasc": _NASC,
    "sgformer-nasc": (*_NASC, "graph_weight", "global_layers", "heads", "global_dropout"),
    "fdgatii": ("theta", "variant", "attention", "attention_dropout"),
    "gcnii": ("theta",),
}


def model_arguments(settings: Settings, in_channels: int, out_channels: int) -> dict[str, Any]:
    """The keywords for `CLASSES[settings.model]`."""
    names = ("alpha", "dropout", *_SAME_NAME[settings.model])
    arguments = {
        "in_channels": in_channels,
        "hidden_channels": settings.hidden,
        "num_layers": settings.layers,
        "out_channels": out_channels,
        **{name: getattr(settings, name) for name in names},
    }
    if settings.model == "gcnii":
        arguments["shared_weights"] = settings.variant == "eq3"
    elif settings.norm != "none":
        arguments["norm"] = f"{settings.norm}_norm"
    return arguments
