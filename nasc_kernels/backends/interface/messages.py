"""Messages that are an activated sum of both ends, times factors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.interface.dtypes import wide_dtype
from nasc_kernels.backends.interface.patterns import Csr

# As in messages.h.
ACTIVATIONS = (
    *("identity", "relu", "leaky_relu", "sigmoid", "tanh", "silu"),
    *("gelu", "gelu_tanh", "elu", "softplus", "square"),
)
# An edge has an index on each side. Its kind chooses a row of a table, as its ends do of theirs.
TARGET, SOURCE, KIND = 0, 1, 2

Empty = Callable[[Sequence[int], Tensor, torch.dtype], Tensor]

_TENSORS = ("src", "dst", "edge", "proj", "gate", "weight")


class Activation(NamedTuple):
    name: str = "identity"
    slope: float = 0.0  # LeakyReLU's slope, ELU's alpha or softplus's beta.
    threshold: float = 20.0  # Softplus's.


class MessageGrads(NamedTuple):
    """Gradients of the `Messages` fields in their shapes and dtypes; None where not asked for."""

    own: Tensor | None  # Of `dst` in a pass by target, `src` by source and `edge` by kind.
    gate: Tensor | None  # Only in the pass by the gate's side.
    edge: Tensor | None  # Not of a table.
    proj: Tensor | None
    weight: Tensor | None  # An absent weight counts as ones.
    temperature: Tensor | None  # Each row's share of it, wide `[rows, H, C]`.


class Messages(NamedTuple):
    """The message of edge j -> i, `act(src[j] + dst[i] + e) gate weight + shift`, as `[H, C]`.

    e is the edge's row of `edge @ proj`, or of `edge` itself without `proj`, and is added last. The
    pattern has no unused ids, and has `ids` whenever something is read or written by edge.

    Attributes:
        second: Makes the message a pair. The sum then has two heads, and this activation of the
            second takes the gate's place. The message and the weight have one head.
        is_gate_inside: Whether the gate, which is not the source's, multiplies `src[j]` instead.
        third: Each edge's index on the side that the pattern lacks. That is its kind, but in a pass
            by kind its source.
        edge_of_kind, gate_of_kind: Whether that operand is a table with a row for each kind, in
            the dtype of `src`.
        temperature: Weighs each message m in a sum by the softmax of `temperature * m` over its
            target's edges, channel by channel. With `is_semi_grad` those weights are constants.
    """

    src: Tensor  # features [S, H, C]
    dst: Tensor | None = None  # [T, H, C], as `src`
    edge: Tensor | None = None  # features [E, H, C], or with `proj` wide [E, K]
    proj: Tensor | None = None  # wide [K, H * C]; only for a message of one head.
    gate: Tensor | None = None  # [S, H, C] or [T, H, C], as `src`
    weight: Tensor | None = None  # wide [E, H]
    gate_of_source: bool = False
    act: str = "identity"
    slope: float = 0.0
    extreme: int = 0  # 1 reduces to the maximum, -1 to the minimum, 0 to the sum.
    with_signs: bool = False  # Only for a sum of ReLU or LeakyReLU with a wide `edge` and no gate.
    threshold: float = 20.0
    second: Activation | None = None
    shift: float = 0.0
    is_gate_inside: bool = False
    third: Tensor | None = None  # int32 [E]
    edge_of_kind: bool = False
    gate_of_kind: bool = False
    temperature: Tensor | None = None  # wide [H, C]
    is_semi_grad: bool = False

    @property
    def activation(self) -> Activation:
        return Activation(self.act, self.slope, self.threshold)

    @property
    def gate_side(self) -> int:
        return KIND if self.gate_of_kind else SOURCE if self.gate_of_source else TARGET

    @property
    def shape(self) -> tuple[int, int]:
        """A message's heads and channels."""
        _, heads, channels = self.src.shape
        return 1 if self.second else heads, channels

    def unread(self, needs: Collection[str]) -> tuple[str, ...]:
        """The fields of which a backward pass for these gradients reads only shape and dtype."""
        knows_slope = self.with_signs or self.act == "identity"
        if not knows_slope or self.extreme or self.gate is not None or "weight" in needs:
            return ()
        if self.second or self.temperature is not None:
            return ()
        return ("src", "dst", "edge") if self.proj is None else ("src", "dst")

    def operands(self, unread: Collection[str] = ()) -> list[Tensor | None]:
        """The six tensors in order, with None for the `unread` ones, and then the temperature."""
        tensors = [None if name in unread else getattr(self, name) for name in _TENSORS]
        return [*tensors, self.temperature]

    def shape_of_signs(self, edges: int) -> tuple[int, int, int]:
        return edges, self.src.size(1), (self.src.size(2) + 7) // 8

    def empty_results(
        self, csr: Csr, dtype: torch.dtype, empty: Empty
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Room for the result of `messages`, an extreme's or softmax's two others, and signs."""
        src, shape, kept, counts, signs = self.src, (csr.num_rows, *self.shape), None, None, None
        if self.extreme or self.temperature is not None:
            kept_shape = shape if self.extreme else (shape[0], 2, *shape[1:])
            kept, counts = (empty(each, src, wide_dtype(src.dtype)) for each in (kept_shape, shape))
        if self.with_signs:
            signs = empty(self.shape_of_signs(csr.num_ids), src, torch.uint8)
        return empty(shape, src, dtype), kept, counts, signs

    def empty_grads(self, csr: Csr, needs: Collection[str], empty: Empty) -> MessageGrads:
        """Room for what a backward pass over `csr` is asked for."""
        src, shape, wide = self.src, self.shape, wide_dtype(self.src.dtype)
        by_row = (csr.num_rows, *src.shape[1:]), src.dtype
        kinds = [by_row, by_row, *(t if t is None else (t.shape, t.dtype) for t in self[2:4])]
        kinds += [((csr.num_ids, shape[0]), wide), ((csr.num_rows, *shape), wide)]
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

        For a softmax the second is wide `[rows, 2, H, C]`: the message with the highest score, and
        the result less that. The third is the sum of the exponentials, of which the largest is 1.
        """

    def messages_backward(
        self,
        csr: Csr,
        side: int,
        inputs: Messages,
        grad_out: Tensor,
        kept: Tensor | None,
        needs: Collection[str],
    ) -> MessageGrads:
        """One pass over a pattern whose rows are on this side. Its columns are the targets, or else
        the sources. `grad_out` has been divided by the third result of `messages`, if there is one.
        """
