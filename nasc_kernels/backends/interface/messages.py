"""Messages that are an activated sum of both ends, times factors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.interface.dtypes import wide_dtype
from nasc_kernels.backends.interface.patterns import (
    Csr,
)

ACTIVATIONS = ("identity", "relu", "leaky_relu", "sigmoid", "tanh", "silu")  # As in messages.h.


class MessageGrads(NamedTuple):
    """Gradients of the `Messages` fields in their shapes and dtypes; None where not asked for."""

    own: Tensor | None  # Of `src` in a pass by source, and of `dst` in one by target.
    gate: Tensor | None  # Only in the pass by the gate's side.
    edge: Tensor | None
    proj: Tensor | None
    weight: Tensor | None  # An absent weight counts as ones.


class Messages(NamedTuple):
    """The message of edge j -> i, `act(src[j] + dst[i] + e) gate weight`, in H heads of C channels.

    e is the edge's row of `edge @ proj`, or of `edge` itself without `proj`, and is added last. The
    pattern has no unused ids, and has `ids` whenever something is read or written by edge.
    """

    src: Tensor  # features [S, H, C]
    dst: Tensor | None = None  # [T, H, C], as `src`
    edge: Tensor | None = None  # features [E, H, C], or with `proj` wide [E, K]
    proj: Tensor | None = None  # wide [K, C], K <= 17; only for one head.
    gate: Tensor | None = None  # [S, H, C] or [T, H, C], as `src`
    weight: Tensor | None = None  # wide [E, H]
    gate_of_source: bool = False
    act: str = "identity"
    slope: float = 0.0
    extreme: int = 0  # 1 reduces to the maximum, -1 to the minimum, 0 to the sum.
    with_signs: bool = False  # Only for a sum of ReLU or LeakyReLU with a wide `edge` and no gate.

    def unread(self, needs: Collection[str]) -> tuple[str, ...]:
        """The fields of which a backward pass for these gradients reads only shape and dtype."""
        knows_slope = self.with_signs or self.act == "identity"
        if not knows_slope or self.extreme or self.gate is not None or "weight" in needs:
            return ()
        return ("src", "dst", "edge") if self.proj is None else ("src", "dst")

    def operands(self, unread: Collection[str] = ()) -> list[Tensor | None]:
        """The six tensors in order, with None for the `unread` ones."""
        return [None if name in unread else getattr(self, name) for name in self._fields[:6]]

    def shape_of_signs(self, edges: int) -> tuple[int, int, int]:
        return edges, self.src.size(1), (self.src.size(2) + 7) // 8

    def empty_grads(
        self,
        csr: Csr,
        needs: Collection[str],
        empty: Callable[[Sequence[int], Tensor, torch.dtype], Tensor],
    ) -> MessageGrads:
        """Room for what a backward pass over `csr` is asked for."""
        src = self.src
        by_row = (csr.num_rows, *src.shape[1:]), src.dtype
        kinds = [by_row, by_row, *(t if t is None else (t.shape, t.dtype) for t in self[2:4])]
        kinds += [((csr.num_ids, src.size(1)), wide_dtype(src.dtype))]
        return MessageGrads._make(
            empty(kind[0], src, kind[1]) if kind and name in needs else None
            for name, kind in zip(MessageGrads._fields, kinds, strict=True)
        )


class MessageKernels(Protocol):
    def messages(
        self, csr: Csr, inputs: Messages, out_dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Each row's reduced messages `[rows, H, C]`, which are 0 without entries.

        The second result is kept for backward. For an extreme it is the first as wide, and the
        third says how many share its gradient: the entries that equal it, and one more if it is 0,
        as in `scatter_reduce` on zeros. `with_signs` it is uint8 `[ids, H, ceil(C / 8)]`: bits as
        in `epilogue`, set where the activation's slope is 1.
        """

    def messages_backward(
        self,
        csr: Csr,
        by_source: bool,
        inputs: Messages,
        grad_out: Tensor,
        kept: Tensor | None,
        needs: Collection[str],
    ) -> MessageGrads:
        """One pass over a direction. For an extreme, entries that do not equal it count 0 times."""
