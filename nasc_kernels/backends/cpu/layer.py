"""Calls into csrc/vector/layer.cpp: a NASC layer's steps in one pass over the rows."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from nasc_kernels.backends.cpu.extension import PRODUCT_IS_FASTER, launch
from nasc_kernels.backends.interface import Csr, Layer, Mix
from nasc_kernels.backends.memory import empty

_WIDTHS = range(32, 513, 8)
_MIN_ROWS_A_CHANNEL = 4  # Below this, copying the weights costs more than the kernel saves.
_MAX_PARTS = 128
_TOTALS = ("weight", "root_weight", "bias", "gate")  # In the order of `LayerTotals`.


def layer_pays(rows: int, weight: Tensor) -> bool:
    if not PRODUCT_IS_FASTER or weight.dtype != torch.float32:
        return False
    out_channels, in_channels = weight.shape
    fits = in_channels in _WIDTHS and out_channels in _WIDTHS
    return fits and rows >= _MIN_ROWS_A_CHANNEL * max(in_channels, out_channels)


def layer(
    csr: Csr, values: Tensor | None, x: Tensor, x_dst: Tensor, own: Layer
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    (rows, in_channels), width = x_dst.shape, own.weight.size(0)
    h, out = empty((rows, in_channels), x), empty((rows, width), x)
    logits = None if own.gate is None else empty((rows,), x)
    bits = empty((rows, width // 8), x, torch.uint8) if own.relu or own.dropout else None
    mix = None
    if logits is not None or own.x_share or own.h_share:
        uses_h = logits is not None or own.h_share
        mix = Mix(x_dst, h if uses_h else None, logits, own.x_share, own.h_share)
    gather = csr, values, x, in_channels, x_dst, own.gate, 0.0, 0.0, h, None, logits
    epilogue = out, width, own.bias, own.relu, own.dropout, mix, out, bits
    launch("layer", gather, own.weight, own.root_weight, epilogue)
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
    wanted = {*needs, "gate"} if to_h is not None else needs
    parameters = {name: getattr(own, name) for name in _TOTALS if name in wanted}
    totals = {name: torch.empty_like(each) for name, each in parameters.items() if each is not None}
    # The parts depend on the sizes alone, so that the sums do not depend on the threads.
    parts = min(2 * max(rows // (16 * width), 2), _MAX_PARTS, rows)
    sums = empty((parts, sum(total.numel() for total in totals.values())), grad)
    launch(
        "layer_backward",
        (grad, width, bits, 1.0 if own.dropout is None else own.dropout.scale, None),
        *(own.weight, own.root_weight),
        (grad, in_channels, to_h, mix, own.gate, to_h, to_x, None),
        *(tuple(map(totals.get, _TOTALS)), parts, sums),
    )
    return totals
