"""A whole model's training step, for the commands that time one."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


def still_adam(model: nn.Module) -> torch.optim.Optimizer:
    """Adam at a rate of zero: it does all its work, and every step sees the same weights.

    Its state is made now, so that no measured step pays for it.
    """
    optimizer = torch.optim.Adam(model.parameters(), lr=0, weight_decay=1e-4, fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def train(optimizer: torch.optim.Optimizer, forward: Callable[[], Tensor], labels: Tensor) -> None:
    try:
        functional.cross_entropy(forward().float(), labels).backward()
        optimizer.step()
    finally:
        optimizer.zero_grad()


def results(model: nn.Module, forward: Callable[[], Tensor], labels: Tensor) -> tuple[Tensor, ...]:
    """The logits and every parameter's gradient, without dropout."""
    model.eval()
    try:
        logits = forward()
        loss = functional.cross_entropy(logits.float(), labels, reduction="sum")
        return logits.detach(), *torch.autograd.grad(loss, list(model.parameters()))
    finally:
        model.train()
