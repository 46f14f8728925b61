"""The known labels of a node's neighbours, as features.

A label that is shown reaches its own node again by way of the neighbours, here and in the model's
layers. So a node is never trained on, scored or predicted in a pass that shows its label.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels.graph import Graph
from nasc_kernels.models.features import Features
from nasc_kernels.ops import spmm

# An epoch shows one of these shares of the training labels. With 0 the model learns to do without.
_SHOWN_SHARES = (0.0, 0.5, 0.75, 0.75)
_FAR_HOPS = 4


class Relation(NamedTuple):
    graph: Graph
    weight: Tensor | None

    def to(self, device: torch.device) -> Relation:
        return Relation(
            self.graph.to(device), None if self.weight is None else self.weight.to(device)
        )

    def mean(self, x: Tensor) -> Tensor:
        return spmm(x, self.graph, norm="mean", edge_weight=self.weight)


class KnownLabels(NamedTuple):
    """`codes` has each node's label as `Task.codes` gives it. `kinds` are some of the links."""

    codes: Tensor
    links: Relation
    kinds: Sequence[Relation]

    @property
    def width(self) -> int:
        return self.codes.size(1) * (3 + len(self.kinds)) + 1

    def to(self, device: torch.device) -> KnownLabels:
        kinds = [kind.to(device) for kind in self.kinds]
        return KnownLabels(self.codes.to(device), self.links.to(device), kinds)

    def features(self, shown: Tensor) -> Tensor:
        """The mean shown label one step, two steps and further away, and over each kind of link."""
        codes = self.codes.where(shown[:, None], 0)
        steps = [self.links.mean(torch.cat([codes, shown[:, None]], dim=1))]
        for _ in range(1 + _FAR_HOPS):
            steps.append(self.links.mean(steps[-1]))
        reaches = steps[0], steps[1], sum(steps[3:], steps[2]) / _FAR_HOPS
        means = [each[:, :-1] / (each[:, -1:] + 0.01) for each in reaches]
        return torch.cat([*means, steps[0][:, -1:], *(kind.mean(codes) for kind in self.kinds)], 1)


def hidden_for_an_epoch(nodes: Tensor, generator: torch.Generator) -> Tensor:
    """Those of the training nodes that an epoch learns from, and whose labels it does not show."""
    share = _SHOWN_SHARES[int(torch.randint(len(_SHOWN_SHARES), (), generator=generator))]
    order = torch.randperm(nodes.numel(), generator=generator).to(nodes.device)
    return nodes[order[: max(round((1 - share) * nodes.numel()), 2)].sort().values]


def beside(x: Features, columns: Tensor) -> Features:
    return torch.cat([x, columns], dim=1) if isinstance(x, Tensor) else x.with_columns(columns)
