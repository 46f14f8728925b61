"""What a back end provides. `reference/` is the specification of every function here.

The ops have checked all arguments. Tensors are contiguous and on one device, and any size but a
width may be zero. *Features* may each be fp32, bf16 or fp16, in any mixture, or all fp64.
Everything marked *wide* has the accumulation dtype: fp64 beside fp64 features, else fp32.
A `reuse` argument is a buffer of the result's shape and dtype that the back end may fill and
return; it may share memory with the input that its description names.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.memory import nothing

MAX_NODES = 2**31 - 1
MAX_EDGES = 2**40
ACTIVATIONS = ("identity", "relu", "leaky_relu", "sigmoid", "tanh", "silu")  # As in kernels.h.
ALL = -1  # The fan-out that takes every neighbour.


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums of `dtype` features are accumulated in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the call that a small graph would notice when it does nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


class Cuts(NamedTuple):
    limit: int
    by_side: tuple[int, int]  # At least the sum over the nodes of their edges // limit.


class Survey(NamedTuple):
    """What one pass over a `[2, E]` tensor of edges finds. Each pair has an item for each row."""

    edges: Tensor  # A contiguous int32 copy, which means nothing if an index is out of range.
    lowest: tuple[int, int]  # The least index if that is negative.
    highest: tuple[int, int]  # The greatest index if none is negative; -1 without edges.
    num_loops: int
    is_sorted: tuple[bool, bool]
    # What a GPU's schedule is sized by. Without them it takes looser bounds.
    longest: tuple[int, int] | None = None  # At least the most edges that one node has.
    cuts: Cuts | None = None


def block_survey(
    edges: Tensor, sources: int, targets: int, num_loops: int, longest: tuple[int, int] | None
) -> Survey:
    """For edges that were made in range, and in the order of their targets."""
    return Survey(edges, (0, 0), (sources - 1, targets - 1), num_loops, (False, True), longest)


class Neighbours(NamedTuple):
    """A whole graph by target, to sample from."""

    rowptr: Tensor  # int64 [nodes + 1]
    col: Tensor  # int32
    has_loops: bool  # Whether each row ends in a loop, which is then taken beside the drawn edges.
    with_entries: bool = False  # Whether a hop says which entries of `col` it drew.


class Hop(NamedTuple):
    """A sampled block. Its edges number the nodes by their place in `nodes`."""

    nodes: Tensor  # int64 [sources], ids in the whole graph. The targets come first.
    rowptr: Tensor  # int64 [targets + 1]
    survey: Survey
    entries: Tensor | None = None  # int64 [edges], if the graph is `with_entries`.


class Schedule(NamedTuple):
    """How a GPU shares out a pattern's rows; `triton/schedule.py` describes it."""

    items: Tensor  # int64 (start, length, row, slot): ranges of entries.
    hubs: Tensor  # The same fields: ranges of slots.
    max_items: int
    max_hubs: int
    max_slots: int

    def scratch(self, *shape: int) -> Tensor:
        """An fp32 buffer with `shape` elements a slot."""
        if not self.max_slots:
            return nothing(self.items.device, torch.float32)
        return self.items.new_empty((self.max_slots, *shape), dtype=torch.float32)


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
        schedule: None until a back end that needs one has built on this pattern.
    """

    rowptr: Tensor
    col: Tensor
    ids: Tensor | None
    num_cols: int
    num_ids: int
    schedule: Schedule | None = None

    @property
    def num_rows(self) -> int:
        return self.rowptr.numel() - 1


class Sorting(NamedTuple):
    """Asks for checked edges as a `Csr`: a stable sort by row, where an added loop ends its row."""

    survey: Survey
    side: int  # The row of `survey.edges` that gives the pattern's rows.
    num_rows: int
    num_cols: int
    drop_loops: bool = False
    added_loops: int = 0  # Nodes 0 to added_loops - 1 each get one.
    with_ids: bool = False
    known: Csr | None = None  # An earlier answer, perhaps without ids or a schedule.

    @property
    def num_ids(self) -> int:
        return self.survey.edges.size(1) + self.added_loops

    @property
    def num_entries(self) -> int:
        return self.num_ids - self.drop_loops * self.survey.num_loops

    def answer(self, sort: Callable[[Sorting], Csr]) -> Csr:
        """The known pattern where it suffices. Its tensors stay, since kernels may hold them."""
        if self.known is None:
            return sort(self)
        if not self.with_ids or self.known.ids is not None:
            return self.known
        if self.survey.is_sorted[self.side] and not (self.drop_loops or self.added_loops):
            return replace(self.known, ids=torch.arange(self.num_ids, device=self.known.col.device))
        return replace(self.known, ids=sort(self).ids)


class Weighting(NamedTuple):
    """Asks for each entry's value, `weight[id] * t[target] * s[source]`, in that order.

    Let n be the targets' numbers of entries, and r be `root`, or without it n^-1/2. Then t is r
    under `sym` times 1 / n under `mean`, and s is r under `sym`. Powers of n = 0 count as 0.
    """

    dtype: torch.dtype  # wide
    weight: Tensor | None = None  # wide [ids]
    sym: bool = False
    mean: bool = False
    root: Tensor | None = None  # wide [targets]
    lone: float = 0.0  # r of a source that is no target.
    target_rowptr: Tensor | None = (
        None  # Gives n if the rows are sources; None if they are targets.
    )


class Form(NamedTuple):
    """A sparse matrix as kernels read it."""

    csr: Csr
    values: Tensor | None  # wide [entries], or None for ones.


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


class Backend(Hashable, Protocol):
    """A back end is a package with these names.

    `product` stands in for torch's, and `layer` and `layer_backward` for several kernels in a row.
    A back end without those takes them from `no_shortcuts.py`, whose `*_pays` tests answer False.
    """

    HAS_KERNELS: bool  # False if it is plain PyTorch.

    def status(self) -> str:
        """A few words for `python -m nasc_kernels`."""

    def survey(self, edge_index: Tensor, sizes: tuple[int, int] | None) -> Survey:
        """Read unchecked int32 or int64 edges of any strides. This is the only wait for a device.

        `sizes` are the numbers of nodes that the two rows should keep to, if they are known.
        """

    def build(self, sorting: Sorting, weighting: Weighting | None) -> Form:
        """The pattern, with this back end's schedule, and its values if they are asked for."""

    def sample(
        self,
        graph: Neighbours,
        seeds: Tensor,
        fanout: Sequence[int],
        generator: torch.Generator | None,
    ) -> list[Hop]:
        """Draw up to `fanout[i]` edges a target at hop i, uniformly and without replacement.

        `seeds` are unchecked int64 ids. Back ends draw alike, but not the same edges.
        """

    def same_contents(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
        """Whether each tensor equals a contiguous copy of its shape, perhaps in another int dtype.

        There are at most three pairs, and one wait for a device serves them all.
        """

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
        x_share: float,
        h_share: float,
        with_skip: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """`h = A x`, the skip term of `x_dst` and h if asked for, and the gate's logits.

        `gate` is wide `[2 C]`, giving wide logits `[x_dst, h] . gate` of shape `[rows]`; without
        it the mix has the constant shares. h and the skip term have `x`'s dtype.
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

    def scatter_pays(self, edges: int, x: Tensor) -> bool:
        """Whether `scatter` on so few edges beats sorting them by source."""

    def scatter(self, csr: Csr, values: Tensor | None, x: Tensor, scale: float) -> Tensor:
        """`scale Aᵀ x` in fp32, from the pattern and values of A itself."""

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
