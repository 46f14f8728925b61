"""From settings to a model, by way of the plain arguments that a checkpoint stores."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from nasc_kernels.models import FDGATII, GCN, GCNII, NASC, GraphSAGE, SGFormer, SGFormerNASC
from nasc_kernels.train.config.settings import Settings, applies

CLASSES: dict[str, type[Module]] = {
    "nasc": NASC,
    "sgformer-nasc": SGFormerNASC,
    "fdgatii": FDGATII,
    "gcnii": GCNII,
    "gcn": GCN,
    "sage": GraphSAGE,
    "sgformer": SGFormer,
}

# The settings that a constructor takes under the same name, if its model has them.
_SAME_NAME = (
    *("alpha", "dropout", "act", "input_dropout", "head_layers", "heads"),
    *("backbone", "neighbors", "skip", "dense", "theta", "attention", "attention_dropout"),
    *("graph_weight", "global_layers", "global_dropout", "global_norm", "global_act"),
    *("global_values", "global_scaling", "global_residual"),
)


def model_arguments(
    settings: Settings, in_channels: int, out_channels: int, pooled: bool = False
) -> dict[str, Any]:
    """The keywords for `CLASSES[settings.model]`. With `pooled`, the targets are of graphs."""
    arguments = {
        "in_channels": in_channels,
        "hidden_channels": settings.hidden,
        "num_layers": settings.layers,
        "out_channels": out_channels,
        **{name: getattr(settings, name) for name in _SAME_NAME if applies(name, settings.model)},
    }
    if settings.model == "gcnii":
        arguments["shared_weights"] = settings.variant == "eq3"
    elif settings.model == "fdgatii":
        arguments["variant"] = settings.variant
    elif settings.norm != "none":
        arguments["norm"] = f"{settings.norm}_norm"
    if pooled and settings.head_layers > 1:  # The mean commutes with one linear layer.
        arguments["pool"] = "mean"
    return arguments
