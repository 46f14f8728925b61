"""What a back end provides. `reference/` is the specification of every function here.

The ops have checked all arguments. Tensors are contiguous and on one device, and any size but a
width may be zero. *Features* may each be fp32, bf16 or fp16, in any mixture, or all fp64.
Everything marked *wide* has the accumulation dtype: fp64 beside fp64 features, else fp32.
A `reuse` argument is a buffer of the result's shape and dtype that the back end may fill and
return; it may share memory with the input that its description names.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

MAX_NODES = 2**31 - 1
MAX_EDGES = 2**40


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` features are accumulated in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the call that a small graph would notice when it does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


@dataclass(frozen=True, eq=False)
class Csr:
    """A sparse pattern by rows, with every index in range.

    Attributes:
        rowptr: int64 `[rows + 1]`.
        col: int32 `[entries]`. Within a row, entries keep the order of their ids.
        ids: int64 `[entries]`, or None until needed. Edge e of the user's E edges has id e, and
            the self-loop added to node i has id E + i. Removed loops leave their ids unused.
        num_cols: The number of columns.
        num_ids: E plus the number of added loops.
        plans: Where a back end may keep its work schedule for this pattern.
    """

    rowptr: Tensor
    col: Tensor
    ids: Tensor | None
    num_cols: int
    num_ids: int
    plans: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def num_rows(self) -> int:
        return self.rowptr.numel() - 1


class Edges(NamedTuple):
    """Checked edges, and what to do about loops on the way to a `Csr`."""

    row: Tensor  # int32 [E]
    col: Tensor  # int32 [E]
    num_rows: int
    num_cols: int
    drop_loops: bool
    added_loops: int  # Nodes 0 to added_loops - 1 each get one.
    is_sorted: bool  # Whether `row` is known to be ascending.
    num_loops: int | None  # Loops among the E edges, where counting them would synchronise.


class Dropout(NamedTuple):
    """Counter-based dropout; `reference/dropout.py` defines the hash."""

    p: float
    seed: Tensor  # One int64, on the features' device.

    @property
    def threshold(self) -> int:
        """An element is kept when the top 24 bits of its hash are at least this."""
        return round(self.p * 2**24)

    @property
    def scale(self) -> float:
        return 1.0 / (1.0 - self.p) if self.p < 1.0 else 0.0


class Mix(NamedTuple):
    """The skip term `a x + b h`: constants, or a = sigmoid(logits) and b = sigmoid(-logits)."""

    x: Tensor  # features [N, C]
    h: Tensor | None = None  # features [N, C]; None leaves its term out.
    logits: Tensor | None = None  # wide [N] for a gate a node, or features [N, C].
    a: float = 1.0
    b: float = 0.0


class Layer(NamedTuple):
    """`dropout(relu(h weightᵀ + x root_weightᵀ + bias))` plus a skip term, all in fp32."""

    weight: Tensor  # [out, in]
    root_weight: Tensor | None  # [out, in]
    bias: Tensor | None  # [out]
    gate: Tensor | None  # [1, 2 in]; without it the skip term has the constant shares.
    x_share: float
    h_share: float
    relu: bool
    dropout: Dropout | None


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


class Backend(Protocol):
    """A back end is a package with these functions.

    The CPU's has more: `same_contents` and `product` stand in for torch's, and `layer` and
    `layer_backward` for several of these in a row. `product_pays` and `layer_pays` say when.
    """

    NAME: str

    def build_csr(self, edges: Edges, with_ids: bool) -> Csr:
        """Sort edges by row, stably. It may give ids that were not asked for."""

    def edge_values(
        self, csr: Csr, weight: Tensor | None, row_scale: Tensor | None, col_scale: Tensor | None
    ) -> Tensor:
        """`weight[id] * row_scale[row] * col_scale[col]` by entry; all wide, at least one given."""

    def degree_scale(self, csr: Csr, root: bool, dtype: torch.dtype) -> Tensor:
        """One over each row's number of entries, or over its root, as wide `[rows]`; 0 for none."""

    def propagate(
        self,
        csr: Csr,
        values: Tensor | None,
        x: Tensor,
        out_dtype: torch.dtype,
        scale: float = 1.0,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
        addend_scale: float = 1.0,
        reuse: Tensor | None = None,
    ) -> Tensor:
        """`scale A x + bias + addend_scale addend`, as `[rows, C]`.

        `values` is wide `[entries]`, or None for ones; `bias` is wide `[C]`. `addend` is features
        with at most `rows` rows, and counts as zero below them. `reuse` may start with `addend`.
        """

    def propagate_mix(
        self,
        csr: Csr,
        values: Tensor | None,
        x: Tensor,
        x_dst: Tensor,
        gate: Tensor | None,
        a: float,
        b: float,
        with_skip: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`h = A x`, the skip term of `x_dst` and h if asked for, and the gate's logits.

        `gate` is wide `[2 C]`, giving wide logits `[x_dst, h] . gate` of shape `[rows]`; without
        it the mix is the constants a and b. h and the skip term have `x`'s dtype.
        """

    def edge_dot(self, csr: Csr, by_row: Tensor, by_col: Tensor) -> Tensor:
        """`by_row[row] . by_col[col]` of two feature matrices, as wide `[entries]`."""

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

        Those bits are uint8 `[N, ceil(C / 8)]`, lowest bit first; spare bits have any value.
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
        """Backward of a mix with logits: the gradients of h (`grad_h` added), of x, and a third.

        For a gate a node, `gate` is its weight, the first two include the path through the logits,
        and the third is the weight's gradient, wide `[2 C]`. For a gate a channel, `gate` is None
        and the third is the logits' gradient. `reuse_h` may be `grad_h`.
        """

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
        wide `[T, H, 2]`: the largest score and the sum of exponentials, any value in an empty row.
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
