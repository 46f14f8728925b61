"""Seeds for the kernels' dropout."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Dropout
from nasc_kernels.runtime.checks import check_fraction, check_optional


def draw_seed(p: float, device: torch.device) -> Tensor | None:
    """A seed from torch's generator, so that `manual_seed` and checkpointing work; None at 0."""
    if not (type(p) is float and 0.0 <= p <= 1.0):
        check_fraction("dropout", p)
    return torch.randint(2**62, (1,), device=device) if p > 0 else None


def check_seed(p: float, seed: Tensor | None, x: Tensor) -> None:
    check_fraction("p", p)
    check_optional("seed", seed, x, (1,), (torch.int64,))


def dropout_of(p: float, seed: Tensor | None) -> Dropout | None:
    return None if seed is None else Dropout(p, seed)
