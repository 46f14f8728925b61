"""From settings to a model, by way of the plain arguments that a checkpoint stores."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nasc_kernels.models import FDGATII, GCN, GCNII, NASC, GraphSAGE, SGFormer, SGFormerNASC
from nasc_kernels.train.config.settings import Settings, applies
from nasc_kernels.train.data.problem import Problem
from nasc_kernels.train.data.tasks import Task
from nasc_kernels.train.errors import InputError, check_memory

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


class Rescale(Module):
    """Takes a model's results from unit size to that of its targets."""

    center: Tensor
    spread: Tensor
    unit: float | None = None
    is_never_negative = False

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.unit, self.is_never_negative = task.unit, task.is_never_negative
        self.register_buffer("center", torch.tensor(task.center))
        self.register_buffer("spread", torch.tensor(task.spread))

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.spread + self.center
        if self.unit is not None:
            x = x.clamp(-30, 30).sinh() * self.unit
        return x.clamp(min=0) if self.is_never_negative and not self.training else x


def build_model(name: str, arguments: dict[str, Any], task: Task) -> Module:
    model: Any = CLASSES[name](**arguments)
    if task.center is not None:
        model.lin_out = torch.nn.Sequential(model.lin_out, Rescale(task))
    return model


def check_fits(settings: Settings, problem: Problem) -> None:
    """Refuse a model that is too large, without making it."""
    try:
        with torch.device("meta"):
            model = CLASSES[settings.model](**arguments_for(settings, problem))
    except ValueError as error:
        raise InputError(f"these settings make no model: {error}") from None
    size = sum(weight.nbytes for weight in model.parameters())
    copies = 5  # The gradient, Adam's two moments, and the best epoch's weights.
    check_memory(copies * size, f"training --hidden {settings.hidden} --layers {settings.layers}")


def arguments_for(settings: Settings, problem: Problem) -> dict[str, Any]:
    arguments = model_arguments(settings, problem.in_channels, problem.task.out_channels)
    if problem.pooled and settings.head_layers > 1:  # The mean commutes with one linear layer.
        arguments["pool"] = "mean"
    attends = settings.model == "fdgatii" or settings.backbone in ("gat", "gatv2", "transformer")
    if problem.is_weighted and attends:  # Attention takes a weight as a feature of its edge.
        arguments["edge_dim"] = 1
    return arguments


def model_arguments(settings: Settings, in_channels: int, out_channels: int) -> dict[str, Any]:
    """The keywords for `CLASSES[settings.model]`."""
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
    return arguments
