"""Reading edges, and sorting them into the patterns that kernels walk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.memory import nothing

MAX_NODES = 2**31 - 1
MAX_EDGES = 2**40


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

    def lengths(self) -> Tensor:
        """Each row's number of entries, in a new tensor."""
        return self.rowptr.diff()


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


class PatternKernels(Protocol):
    def survey(self, edge_index: Tensor, sizes: tuple[int, int] | None) -> Survey:
        """Read unchecked int32 or int64 edges of any strides. This is the only wait for a device.

        `sizes` are the numbers of nodes that the two rows should keep to, if they are known.
        """

    def build(self, sorting: Sorting, weighting: Weighting | None) -> Form:
        """The pattern, with this back end's schedule, and its values if they are asked for."""

    def same_contents(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
        """Whether each tensor equals a contiguous copy of its shape, perhaps in another int dtype.

        There are at most three pairs, and one wait for a device serves them all.
        """
