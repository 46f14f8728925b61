"""A layer's work on the nodes: its products, its epilogue and its gate."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.interface.dropout import Dropout
from nasc_kernels.backends.interface.patterns import (
    Csr,
)


class Mix(NamedTuple):
    """The skip term `x_share x + h_share h`. With logits the shares are sigmoid(±logits)."""

    x: Tensor  # features [N, C]
    h: Tensor | None = None  # features [N, C]; None leaves its term out.
    logits: Tensor | None = None  # wide [N] for a gate a node, or features [N, C].
    x_share: float = 1.0
    h_share: float = 0.0


class Layer(NamedTuple):
    """`dropout(relu(h weightᵀ + x root_weightᵀ + bias))` plus a skip term, all in fp32."""

    weight: Tensor  # [out, in]
    root_weight: Tensor | None  # [out, in]
    bias: Tensor | None  # [out]
    gate: Tensor | None  # [1 or in, 2 in]; without it the skip term has the constant shares.
    x_share: float
    h_share: float
    relu: bool
    dropout: Dropout | None


class TailKernels(Protocol):
    def epilogue(
        self,
        y: Tensor,
        bias: Tensor | None,
        relu: bool,
        dropout: Dropout | None,
        mix: Mix | None,
        out_dtype: torch.dtype,
        reuse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`dropout(relu(y + bias)) + mix`, and with ReLU or dropout which elements got through.

        Those bits are uint8 `[N, ceil(C / 8)]`, lowest bit first; spare bits mean nothing.
        ReLU lets NaN through. `reuse` may be `y`.
        """

    def epilogue_backward(
        self, grad_out: Tensor, bits: Tensor, scale: float, out_dtype: torch.dtype
    ) -> Tensor:
        """`scale grad_out` where the bit is set, else zero."""

    def gate_backward(
        self,
        grad_skip: Tensor,
        grad_h: Tensor | None,
        mix: Mix,
        gate: Tensor | None,
        reuse_h: Tensor | None = None,
        reuse_x: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Backward of a mix with logits: the gradients of h (`grad_h` added), of x, and the gate's.

        For a gate a node, `gate` is its weight, the first two include the path through the logits,
        and the last is the weight's gradient, wide `[2 C]`. For a gate a channel, `gate` is None
        and the last is the logits' gradient. `reuse_h` may be `grad_h`.
        """

    def product_pays(self, left: Tensor, cols: int) -> bool:
        """Whether `product` beats torch's for `left`, a matrix of nodes or its transpose."""

    def product(
        self, left: Tensor, right: Tensor, addend: Tensor | None, share: float, reuse: Tensor | None
    ) -> Tensor:
        """`left @ right + share addend` in fp32, for factors of any strides and no size 0.

        `addend` has the result's shape or one row's, `[cols]`. `reuse` may be `addend`.
        """

    def layer_pays(self, rows: int, weight: Tensor) -> bool:
        """Whether `layer` takes these sizes, and beats its steps run one by one."""

    def layer(
        self, csr: Csr, values: Tensor | None, x: Tensor, x_dst: Tensor, own: Layer
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The layer's output, h, the gate's logits and the epilogue's bits."""

    def layer_backward(
        self,
        own: Layer,
        grad: Tensor,
        bits: Tensor | None,
        mix: Mix,
        to_h: Tensor | None,
        to_x: Tensor | None,
        needs: Collection[str],
    ) -> dict[str, Tensor]:
        """The gradients of the parameters in `needs`. With `to_h`, which it fills, the gate's too.

        `to_x` is filled only if there is a gate or a root weight.
        """
