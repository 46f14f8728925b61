"""Dot attention: its operands, their gradients, and what a back end provides for it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.interface.dtypes import wide_dtype
from nasc_kernels.backends.interface.patterns import Csr

Allocator = Callable[[Sequence[int], Tensor, torch.dtype], Tensor]


class Attended(NamedTuple):
    """What forward gives."""

    out: Tensor  # features [T, H, Cv]. It is 0 without edges, and NaN if every score is -inf.
    edge_sums: Tensor | None  # wide [T, H, Dv], for a narrow operand of the value.
    scores: Tensor | None  # wide [entries, H], if they are asked for.
    stats: Tensor  # wide [T, H, 2]: the largest score, and the sum of exponentials.


class DotAttentionGrads(NamedTuple):
    """Gradients of the `DotAttention` fields, in their shapes and dtypes; None where not asked for.

    With narrow `key_edge`, that of `query` is wide, and that of `edge_query` comes with it.
    """

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    key_edge: Tensor | None  # If `is_shared`, through both the key and the value.
    value_edge: Tensor | None
    bias: Tensor | None
    edge_query: Tensor | None


class DotAttention(NamedTuple):
    """The inputs of dot attention from S sources to T targets, with H heads.

    The score of edge e: j -> i is `scale query[i] . key[j] + bias[e]`, and its message is
    `softmax(score) keep[e] value[j]`. An edge operand is of one of two kinds:

    - One with heads, `[E, H, C]`, is added to its side's row before anything else.
    - A *narrow* one, `[E, D]`, serves all heads. The key's adds `edge_query[i] . key_edge[e]` to
      the product. The value's is summed like the value, into a result of its own.

    The pattern has no unused ids. It has `ids` if anything is read by edge, and always in backward.
    """

    query: Tensor  # features [T, H, C]
    key: Tensor  # features [S, H, C]
    value: Tensor  # features [S, H, Cv]
    key_edge: Tensor | None = None  # features [E, H, C] or [E, D]
    value_edge: Tensor | None = None  # features [E, H, Cv] or [E, Dv]; None if `is_shared`
    bias: Tensor | None = None  # wide [E, H]
    edge_query: Tensor | None = None  # wide [T, H, D]. Backward reads it for `key_edge`'s gradient.
    keep: Tensor | None = None  # wide [E, H]
    scale: float = 1.0
    is_shared: bool = False  # Whether `key_edge` is the value's edge operand too.

    @property
    def edge_of_value(self) -> Tensor | None:
        return self.key_edge if self.is_shared else self.value_edge

    @property
    def narrow_widths(self) -> tuple[int, int]:
        """D and Dv, or 0 for a side without a narrow operand."""
        key, value = self.key_edge, self.edge_of_value
        return (
            key.size(1) if key is not None and key.dim() == 2 else 0,
            value.size(1) if value is not None and value.dim() == 2 else 0,
        )

    @property
    def reads_by_edge(self) -> bool:
        return any(t is not None for t in (self.key_edge, self.value_edge, self.bias, self.keep))

    def empty_results(
        self, csr: Csr, out_dtype: torch.dtype, with_scores: bool, empty: Allocator
    ) -> Attended:
        query, width, wide = self.query, self.narrow_widths[1], wide_dtype(self.query.dtype)
        targets, heads, _ = query.shape
        return Attended(
            empty((targets, heads, self.value.size(2)), query, out_dtype),
            empty((targets, heads, width), query, wide) if width else None,
            empty((csr.col.numel(), heads), query, wide) if with_scores else None,
            empty((targets, heads, 2), query, wide),
        )

    def empty_grads(self, needs: Collection[str], empty: Allocator) -> DotAttentionGrads:
        """Room for what backward is asked for."""
        query, width, wide = self.query, self.narrow_widths[0], wide_dtype(self.query.dtype)
        others = [
            empty(t.shape, t, t.dtype) if t is not None and name in needs else None
            for name, t in zip(self._fields[1:6], self[1:6], strict=True)
        ]
        if "query" not in needs:
            return DotAttentionGrads._make([None, *others, None])
        own = empty(query.shape, query, wide if width else query.dtype)
        edge_query = empty((*query.shape[:2], width), query, wide) if width else None
        return DotAttentionGrads._make([own, *others, edge_query])


class DotAttentionKernels(Protocol):
    def dot_attention(
        self, csr: Csr, inputs: DotAttention, out_dtype: torch.dtype, with_scores: bool
    ) -> Attended:
        """Score, softmax and weighted sum, reading each neighbour's key and value once."""

    def dot_attention_backward(
        self,
        by_target: Csr,
        by_source: Csr,
        inputs: DotAttention,
        scores: Tensor,
        stats: Tensor,
        grad_out: Tensor,
        grad_sums: Tensor | None,
        needs: Collection[str],
    ) -> DotAttentionGrads:
        """Backward, from the gradients of `out` and `edge_sums`. Of `bias` it reads no value."""
