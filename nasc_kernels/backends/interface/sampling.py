"""Drawing neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nasc_kernels.backends.interface.patterns import (
    Survey,
)

ALL = -1  # The fan-out that takes every neighbour.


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


class SamplingKernels(Protocol):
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
