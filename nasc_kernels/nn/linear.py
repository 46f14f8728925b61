"""The identity mapping that GCNII and FDGATII share."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.ops.products import linear


def identity_mapped(x: Tensor, weight: Tensor, beta: float, share: float = 1.0) -> Tensor:
    """`share x ((1 − β) I + β W)`, as one product."""
    eye = torch.eye(weight.size(0), dtype=weight.dtype, device=weight.device)
    folded = torch.lerp(eye, weight, beta)
    return linear(x, (folded if share == 1 else share * folded).T)
