"""The optimizer, its learning rate over the epochs, and one step of it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.optim import Optimizer

from nasc_kernels.models import SGFormer
from nasc_kernels.train.config.settings import Settings

_FLUSH_EVERY = 25  # steps


def make_optimizer(model: torch.nn.Module, settings: Settings) -> Optimizer:
    groups: list[dict[str, Any]] = [{"params": list(model.parameters())}]
    if isinstance(model, SGFormer) and settings.global_weight_decay is not None:
        own = model.global_parameters()
        groups = [
            {"params": [each for each in model.parameters() if not any(each is p for p in own)]},
            {"params": own, "weight_decay": settings.global_weight_decay},
        ]
    kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, settings.lr, weight_decay=settings.weight_decay, fused=True)


def set_rate(optimizer: Optimizer, settings: Settings, epoch: int) -> None:
    """The rate follows from the epoch alone, counted from 1, so that resuming needs no state."""
    factor, warmup = 1.0, settings.warmup
    if epoch <= warmup:
        factor = epoch / warmup
    elif settings.schedule == "cosine":
        factor = (1 + math.cos(math.pi * (epoch - warmup - 1) / (settings.epochs - warmup))) / 2
    for group in optimizer.param_groups:
        group["lr"] = settings.lr * factor


def take_step(optimizer: Optimizer, settings: Settings) -> None:
    if settings.clip:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        torch.nn.utils.clip_grad_norm_(weights, settings.clip)
    optimizer.step()
    _flush_subnormals(optimizer)


@torch.no_grad()
def _flush_subnormals(optimizer: Optimizer) -> None:
    """Zero what weight decay is driving toward the subnormal range, where a CPU crawls.

    `torch.set_flush_denormal` would reach only the calling thread, and outlast the run. The limits
    leave room for the squares that Adam takes, and for the steps until the next flush.
    """
    for weight, state in optimizer.state.items():
        if not weight.is_cpu or state["step"] % _FLUSH_EVERY:
            return
        vanishing = weight.abs() < 1e-10
        weight.masked_fill_(vanishing, 0)
        state["exp_avg"].masked_fill_(vanishing | (state["exp_avg"].abs() < 1e-20), 0)
        state["exp_avg_sq"].masked_fill_(state["exp_avg_sq"] < 1e-30, 0)
