"""Calls into csrc/vector/layer.cpp: a NASC layer's steps in one pass over the rows."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import launch
from nasc_kernels.backends.cpu.product import OWN_PRODUCT
from nasc_kernels.backends.cpu.propagate import start_mixing
from nasc_kernels.backends.interface import Csr, Layer, Mix
from nasc_kernels.backends.memory import empty

_WIDTHS = range(32, 513, 8)
_MIN_ROWS_A_CHANNEL = 4  # Below this, copying the weights costs more than the kernel saves.
_MAX_PARTS = 128
# In the order of `LayerTotals`.
_TOTALS = ("weight", "root_weight", "channel_gate", "bias", "gate")


def layer_pays(rows: int, weight: Tensor) -> bool:
    if not OWN_PRODUCT.is_on or weight.dtype != torch.float32:
        return False
    out_channels, in_channels = weight.shape
    fits = in_channels in _WIDTHS and out_channels in _WIDTHS
    return fits and rows >= _MIN_ROWS_A_CHANNEL * max(in_channels, out_channels)


def layer(
    csr: Csr, values: Tensor | None, x: Tensor, x_dst: Tensor, own: Layer
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    (rows, in_channels), width = x_dst.shape, own.weight.size(0)
    (csr, h, has_h), out = start_mixing(csr, values, x), empty((rows, width), x)
    gate, channel_gate = _gates(own)
    by_node = None if gate is None else empty((rows,), x)
    logits = by_node if channel_gate is None else empty((rows, in_channels), x)
    bits = empty((rows, width // 8), x, torch.uint8) if own.relu or own.dropout else None
    mix = None
    if logits is not None or own.x_share or own.h_share:
        uses_h = logits is not None or own.h_share
        mix = Mix(x_dst, h if uses_h else None, logits, own.x_share, own.h_share)
    gather = csr, values, x, in_channels, x_dst, gate, 0.0, 0.0, h, None, by_node, has_h
    epilogue = out, width, own.bias, own.relu, own.dropout, mix, out, bits
    launch("layer", gather, own.weight, own.root_weight, channel_gate, epilogue)
    return out, h, logits, bits


def layer_backward(
    own: Layer,
    grad: Tensor,
    bits: Tensor | None,
    mix: Mix,
    to_h: Tensor | None,
    to_x: Tensor | None,
    needs: Collection[str],
) -> dict[str, Tensor]:
    rows, (width, in_channels) = grad.size(0), own.weight.shape
    gate, channel_gate = _gates(own)
    wanted = {*needs, "gate", "channel_gate"} if to_h is not None else needs
    parameters = own.weight, own.root_weight, channel_gate, own.bias, gate
    totals = {
        name: torch.empty_like(each)
        for name, each in zip(_TOTALS, parameters, strict=True)
        if name in wanted and each is not None
    }
    # The parts depend on the sizes alone, so that the sums do not depend on the threads.
    parts = min(2 * max(rows // (16 * width), 2), _MAX_PARTS, rows)
    sums = empty((parts, sum(total.numel() for total in totals.values())), grad)
    launch(
        "layer_backward",
        (grad, width, bits, 1.0 if own.dropout is None else own.dropout.scale, None),
        *(own.weight, own.root_weight, channel_gate),
        (grad, in_channels, to_h, mix, gate, to_h, to_x, None),
        *(tuple(map(totals.get, _TOTALS)), parts, sums),
    )
    if (halves := totals.pop("channel_gate", None)) is not None:
        totals["gate"] = torch.cat(halves.view(2, width, width).unbind(), dim=1)
    return totals


def _gates(own: Layer) -> tuple[Tensor | None, Tensor | None]:
    """The gate a node and the gate a channel, of which a layer has at most one."""
    return (own.gate, None) if own.gate is None or own.gate.size(0) == 1 else (None, own.gate)
