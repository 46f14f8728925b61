"""Dropout and batch norm in training, as expressions that can run in blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Dropout, cast, wide_dtype
from nasc_kernels.edges.expression import Expr, applied, noise
from nasc_kernels.runtime.seeds import draw_seed


def dropped(x: Expr, rate: float) -> Expr:
    seed = draw_seed(rate, x.device)
    assert seed is not None
    return applied("mul", torch.mul, x, noise(x, Dropout(rate, seed)))


def moments(
    x: Expr, sample: Tensor, totals: Callable[[Sequence[Expr]], Sequence[Tensor]]
) -> Tensor:
    """Each column's mean and variance, in one pass. Centring on a sample keeps their digits."""
    centre = cast(sample, wide_dtype(x.dtype)).mean(0)
    shifted = applied("sub", torch.sub, x, centre)
    first, second = totals([shifted, applied("square", torch.square, shifted)])
    mean = first / x.edges
    return torch.stack([centre + mean, (second / x.edges - mean * mean).clamp(min=0)])


def moments_of(x: Tensor) -> Tensor:
    """The same of a real tensor."""
    return torch.stack(torch.var_mean(cast(x, wide_dtype(x.dtype)), 0, correction=0)[::-1])


def normalised(
    x: Expr, stats: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Expr:
    mean, variance = stats
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = torch.zeros_like(scale) if bias is None else bias.to(scale.dtype, copy=True)
    centred = applied("sub", torch.sub, x, mean)
    out = applied("addcmul", torch.addcmul, shift, centred, scale)
    return out if out.dtype == x.dtype else applied("to", Tensor.to, out, x.dtype)


@torch.no_grad()
def update_running(
    stats: Tensor, edges: int, running: Sequence[Tensor | None], momentum: float
) -> None:
    for kept, now in zip(running, (stats[0], stats[1] * edges / (edges - 1)), strict=True):
        if kept is not None:  # Torch's batch norm leaves their versions as they are, too.
            kept.data.lerp_(cast(now, kept.dtype), momentum)
