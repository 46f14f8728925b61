"""`Recomputed`: expressions as calls of the block runner, and what it saves for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.interface import cast
from nasc_kernels.edges import blocks
from nasc_kernels.edges.blocks import Output, Place, Plan
from nasc_kernels.edges.expression import (
    MIXING,
    NARROW,
    Expr,
    Held,
    Index,
    applied,
    gather,
    ordered,
)
from nasc_kernels.edges.schedule import Schedule, inputs_of, scheduled
from nasc_kernels.routing.costs import edges_in_a_block
from nasc_kernels.runtime.compat import version_of

# An expression, and where its blocks go: by an index into sums, to its "rows", or into one "whole".
Sink = tuple[Expr, Index | str]


class Recomputed:
    """The block runs of one program. They share a size, so that each rounds a value alike.

    Args:
        borrows: Whether wide edge features are saved as they are, even where torch would copy them.
    """

    def __init__(self, known: Mapping[Expr, Expr], borrows: bool) -> None:
        self._known, self._borrows, self._size = known, borrows, 0
        self.loans: list[Loan] = []

    def run(self, sinks: Sequence[Sink], is_known: bool = False) -> tuple[Tensor, ...]:
        pairs = zip(sinks, blocks.in_blocks(*self._planned(sinks), is_known), strict=True)
        return tuple([out if root.requires_grad else out.detach() for (root, _), out in pairs])

    def extreme(self, root: Expr, index: Index, how: str) -> Tensor:
        """The maximum or minimum. Its gradient is that of a sum over the edges that have it."""
        with torch.no_grad():
            best, ties = blocks.extreme(*self._planned([(root, index)]), how, root.requires_grad)
        if ties is None:
            return best
        at_edges = gather(Held(best, is_private=True), root.axis, index)
        (zeros,) = self.run([(applied("won", _won, root, at_edges), index)], is_known=True)
        return best + cast(zeros / ties, best.dtype)

    def sample(self, root: Expr) -> Tensor:
        """The first block of the root's rows."""
        with torch.no_grad():
            return blocks.first_block(*self._planned([(root, "rows")]))[0]

    def _planned(self, sinks: Sequence[Sink]) -> tuple[Plan, list[Tensor], list[Tensor]]:
        roots = [expr for expr, _ in sinks]
        order, first = ordered(roots, self._known), roots[0]
        assert all(x in self._known for x in order if x.name in MIXING)
        self._size = self._size or edges_in_a_block(max(x.width for x in order), first.device)
        schedule, leaves = scheduled(roots, self._known)
        indices: dict[Index, int] = {}

        def place(where: Index | str, axis: int) -> Place:
            if isinstance(where, str):
                return Place(where, axis)
            return Place("ends", axis, indices.setdefault(where, len(indices)))

        is_saved = torch.is_grad_enabled() and any(root.requires_grad for root in roots)
        reads, inputs, guards = [], [], []
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                reads.append(Place("whole"))
                inputs.append(leaf)
                continue
            held = leaf.args[0]
            if leaf.name == "noise":
                reads.append(Place("noise", leaf.axis, like=(held.p, leaf.shape, leaf.dtype)))
                inputs.append(held.seed)
                continue
            reads.append(place("rows" if leaf.name == "rows" else leaf.args[1], leaf.axis))
            if not is_saved or held.is_private or self._torch_saves(leaf, order):
                inputs.append(held.tensor)
            elif self._borrows and leaf.name == "rows" and leaf.width > NARROW:
                self.loans.append(loan := Loan(held.tensor))
                inputs.append(loan.tensor)
                guards.append(loan.guard)
            else:
                inputs.append(held.private())
        if is_saved and (cut := self._cut_off(roots, order)):
            inputs = [t.detach() if at in cut else t for at, t in enumerate(inputs)]
        outputs = [Output(place(where, x.axis), _shape(x, where), x.dtype) for x, where in sinks]
        totals = [x.axis if where == "whole" else None for x, where in sinks]
        kind = first.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        step = partial(_step, schedule, totals)
        plan = Plan(step, reads, outputs, first.edges, self._size, autocast, guards)
        return plan, [index.tensor for index in indices], inputs

    def _cut_off(self, roots: list[Expr], order: list[Expr]) -> set[int]:
        """The inputs that no gradient reaches. An optimizer treats zeros otherwise than None."""
        stops = {x for x in order if x.name == "detach" or not x.dtype.is_floating_point}
        if not stops:
            return set()
        reached = [x for x in ordered(roots, {*stops, *self._known}) if x not in stops]
        live = set(map(id, inputs_of(reached, self._known)))
        return {at for at, x in enumerate(inputs_of(order, self._known)) if id(x) not in live}

    def _torch_saves(self, leaf: Expr, order: list[Expr]) -> bool:
        """Whether a product as it was written keeps this very tensor for its other factor."""
        return leaf.name == "rows" and any(
            other is not factor and getattr(other, "requires_grad", False)
            for expr in order
            if expr.name in ("mul", "linear") and expr not in self._known
            for factor, other in (expr.args[:2], expr.args[1::-1])
            if isinstance(factor, Expr) and self._known.get(factor, factor) is leaf
        )


class Loan:
    """A user's tensor that backward will read, with no copy unless a write to it is seen coming."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor = _Alias.apply(tensor)
        self.storage = id(tensor.untyped_storage())
        witness = tensor.detach()  # It shares the count of writes, and holds no memory.
        witness.data = tensor.new_empty(0)
        self._watched = [(witness, version_of(witness))]
        self.guard: Callable[[], None] = partial(_check_unchanged, self._watched)

    def protect(self) -> None:
        self.tensor.data = self.tensor.data.clone()
        self._watched.clear()


def _check_unchanged(watched: list[tuple[Tensor, int | None]]) -> None:
    if any(version_of(witness) != version for witness, version in watched):
        raise RuntimeError(
            "edge features were changed in place between forward and backward, but with "
            "recompute=True backward reads them again; change a copy instead"
        )


class _Alias(torch.autograd.Function):
    """The same memory and gradient, with a count of writes of its own."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _shape(expr: Expr, where: Index | str) -> tuple[int, ...]:
    if isinstance(where, Index):
        return expr.resized(where.count)
    return expr.shape if where == "rows" else expr.shape[: expr.axis] + expr.shape[expr.axis + 1 :]


def _step(schedule: Schedule, totals: Sequence[int | None], *given: Tensor) -> list[Tensor]:
    pairs = zip(schedule.run(given.__getitem__), totals, strict=True)
    return [block if axis is None else block.sum(axis) for block, axis in pairs]


def _won(values: Tensor, best: Tensor) -> Tensor:
    return torch.where(values == best, values, 0)
