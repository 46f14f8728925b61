"""The dropout hash, which every back end reproduces bit for bit. Arithmetic is modulo 2^32."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Dropout

_LOW = 0xFFFFFFFF


def _scramble(x: Tensor) -> Tensor:
    """A bijection on 32 bits, with the constants of Chris Wellons's lowbias32."""
    x = x & _LOW
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & _LOW
    x = ((x ^ (x >> 15)) * 0x846CA68B) & _LOW
    return x ^ (x >> 16)


def kept(dropout: Dropout, rows: Tensor, num_cols: int) -> Tensor:
    """Which elements of the int64 `rows` survive, as bool `[len(rows), num_cols]`."""
    if torch.onnx.is_in_onnx_export():  # ONNX cannot hash, and has no backward to agree with.
        return torch.rand((rows.size(0), num_cols), device=rows.device) >= dropout.p
    key = _scramble(_scramble(rows ^ dropout.seed) + (rows >> 32) + (dropout.seed >> 32))
    cols = torch.arange(num_cols, device=rows.device)
    return (_scramble(key[:, None] + cols * 0x9E3779B9) >> 8) >= dropout.threshold
