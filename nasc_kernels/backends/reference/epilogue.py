"""Activation, dropout and the skip sum, and the backward of NASC's gate."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Dropout, Mix, wide_dtype
from nasc_kernels.backends.reference.dropout import kept


def _shares(logits: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.to(wide_dtype(logits.dtype))
    if logits.dim() == 1:
        logits = logits[:, None]
    return logits.sigmoid(), (-logits).sigmoid()


def skip_term(mix: Mix) -> Tensor:
    """`a x + b h` in the accumulation dtype."""
    wide = wide_dtype(mix.x.dtype)
    a, b = (mix.x_share, mix.h_share) if mix.logits is None else _shares(mix.logits)
    term = a * mix.x.to(wide)
    return term if mix.h is None else term + b * mix.h.to(wide)


def _bit_values(device: torch.device) -> Tensor:
    return (1 << torch.arange(8, device=device)).to(torch.uint8)


def to_bits(flags: Tensor) -> Tensor:
    """Eight of the last axis's booleans a byte, lowest bit first."""
    octets = torch.nn.functional.pad(flags, (0, -flags.size(-1) % 8)).unflatten(-1, (-1, 8))
    return (octets * _bit_values(flags.device)).sum(-1, dtype=torch.uint8)


def from_bits(bits: Tensor, width: int) -> Tensor:
    return (bits[..., None] & _bit_values(bits.device)).flatten(-2)[..., :width] != 0


def epilogue(
    y: Tensor,
    bias: Tensor | None,
    relu: bool,
    dropout: Dropout | None,
    mix: Mix | None,
    out_dtype: torch.dtype,
    reuse: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    out, bits = y.to(wide_dtype(y.dtype), copy=True), None
    if bias is not None:
        out = out + bias
    if relu or dropout is not None:
        rows, width = y.shape
        passes = ~(out <= 0) if relu else torch.ones_like(out, dtype=torch.bool)
        if dropout is not None:
            passes = passes & kept(dropout, torch.arange(rows, device=y.device), width)
            out = out * dropout.scale
        out = torch.where(passes, out, 0.0)
        bits = to_bits(passes)
    if mix is not None:
        out = out + skip_term(mix)
    return out.to(out_dtype), bits


def epilogue_backward(
    grad_out: Tensor, bits: Tensor, scale: float, out_dtype: torch.dtype
) -> Tensor:
    passes = from_bits(bits, grad_out.size(1))
    return torch.where(passes, grad_out.to(wide_dtype(grad_out.dtype)) * scale, 0.0).to(out_dtype)


def gate_backward(
    grad_skip: Tensor,
    grad_h: Tensor | None,
    mix: Mix,
    gate: Tensor | None,
    reuse_h: Tensor | None = None,
    reuse_x: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    assert mix.h is not None and mix.logits is not None
    wide = wide_dtype(mix.x.dtype)
    grad, x, h = grad_skip.to(wide), mix.x.to(wide), mix.h.to(wide)
    a, b = _shares(mix.logits)
    grad_logits = a * b * grad * (x - h)
    to_x, to_h = a * grad, b * grad
    if grad_h is not None:
        to_h = to_h + grad_h
    if gate is None:
        to_gate = grad_logits.to(mix.logits.dtype)
    else:
        grad_logits = grad_logits.sum(1, keepdim=True)
        gate_x, gate_h = gate.chunk(2)
        to_x, to_h = to_x + grad_logits * gate_x, to_h + grad_logits * gate_h
        to_gate = (grad_logits * torch.cat([x, h], dim=1)).sum(0)
    return to_h.to(mix.h.dtype), to_x.to(mix.x.dtype), to_gate
