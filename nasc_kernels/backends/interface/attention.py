"""GAT's and GATv2's attention."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.interface.dropout import Dropout
from nasc_kernels.backends.interface.patterns import (
    Csr,
)


class Attention(NamedTuple):
    """The inputs of edge attention from S sources to T targets, with H heads of C channels.

    With `att` the score of edge j -> i is GATv2's, `att . leaky(x_src[j] + key_dst[i] + e)`, where
    e is the edge's row of `edge_attr @ edge_proj`, or of `edge_attr` itself without `edge_proj`.
    Without `att` it is GAT's, `leaky(key_src[j] + key_dst[i] + e)`.
    The patterns have `ids` whenever there is dropout, `edge_attr` or returned attention.
    """

    x_src: Tensor  # features [S, H, C]
    key_src: Tensor | None  # GAT: wide [S, H]
    key_dst: Tensor  # GATv2: features [T, H, C]. GAT: wide [T, H]
    att: Tensor | None  # GATv2: wide [H, C]
    edge_attr: Tensor | None  # wide, by id. GATv2: [ids, K] or [ids, H * C]. GAT: [ids, H]
    edge_proj: Tensor | None  # GATv2: wide [K, H * C], K <= 16
    slope: float
    dropout: Dropout | None  # Its row is the edge's id and its column the head.


class AttentionGrads(NamedTuple):
    """Gradients of the `Attention` fields, in their shapes and dtypes; zero at unused ids."""

    x_src: Tensor
    key_src: Tensor | None
    key_dst: Tensor
    att: Tensor | None
    edge_attr: Tensor | None
    edge_proj: Tensor | None


class AttentionKernels(Protocol):
    def attention(
        self,
        csr: Csr,
        inputs: Attention,
        bias: Tensor | None,
        addend: Tensor | None,
        out_dtype: torch.dtype,
        with_weights: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weighted sum plus `bias` and `addend`, the softmax's statistics, and the weights.

        The sum and `addend` are features `[T, H, C]`; `bias` is wide `[H * C]`. The statistics are
        wide `[T, H, 2]`: the largest score and the sum of exponentials, which is 0 in an empty row.
        The weights are wide `[ids, H]`, after dropout, and zero at unused ids.
        """

    def attention_backward(
        self,
        by_target: Csr,
        by_source: Csr,
        inputs: Attention,
        stats: Tensor,
        grad_out: Tensor,
        grad_weights: Tensor | None,
    ) -> AttentionGrads:
        """Backward of `attention`, recomputing the weights. Bias and addend are the caller's."""
