"""`Expr`: a tensor with a row for each edge, as the call that would make it."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Dropout
from nasc_kernels.runtime.compat import version_of
from nasc_kernels.runtime.nested import found_in, mapped

NARROW = 16  # A tensor of up to this many values an edge costs little.

# The steps of `softmax.py`, which read other edges' rows too.
MIXING = frozenset(["by_node", "by_edge", "softmax_by_node", "softly_weighted"])


class Held:
    """A real tensor that an expression reads. Before a write to it, capture calls `protect`.

    Attributes:
        is_private: Whether no user holds the tensor, so that backward may read it as it is.
    """

    def __init__(self, tensor: Tensor, is_private: bool = False) -> None:
        self._tensor, self.is_private, self.device = tensor, is_private, tensor.device
        self._version, self._copy = version_of(tensor), tensor if is_private else None

    @property
    def tensor(self) -> Tensor:
        if version_of(self._tensor) != self._version:
            raise RuntimeError(
                f"a tensor of shape {list(self._tensor.shape)} was changed in place, outside "
                "Python, while an edge value still depended on it; leave this module alone with "
                "fuse(model, exclude=...)"
            )
        return self._tensor

    def private(self) -> Tensor:
        """The tensor or a copy, which nothing that the user does can change."""
        if self._copy is None:
            self._copy = self.tensor.clone()
        return self._copy

    def protect(self) -> None:
        self._tensor, self.is_private = self.private(), True
        self._version = version_of(self._tensor)


class Index(Held):
    """One end of each edge: a vector of checked indices into `count` nodes."""

    def __init__(self, tensor: Tensor, count: int) -> None:
        super().__init__(tensor)
        self.count = count

    def is_like(self, other: Index) -> bool:
        """Whether it is the same vector, though it may count the nodes otherwise."""
        return self is other or self.tensor.is_set_to(other.tensor)


@dataclass(frozen=True, eq=False)
class Expr:
    """`call(*args, **kwargs)`, where each `Expr` among the arguments stands for its tensor.

    Unless it is `MIXING`, the call treats each edge's row alone, so it may be made on any block of
    the edges. A tensor among the arguments is the same for every edge. The leaves have no call:
    see `gather`, `rows` and `noise`.

    Attributes:
        name: What rewrites and lowerings know the call by.
        axis: The dimension that counts the edges.
    """

    name: str
    call: Callable[..., Tensor] | None
    args: Sequence[Any]
    shape: tuple[int, ...]
    axis: int
    dtype: torch.dtype
    requires_grad: bool
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def operands(self) -> list[Expr]:
        return found_in((self.args, self.kwargs), Expr)

    @cached_property
    def end(self) -> Index | None:
        """The index, if this depends on nothing but rows that are gathered by it."""
        if self.name == "gather":
            index: Index = self.args[1]
            return index
        ends = {operand.end for operand in self.operands}
        return ends.pop() if len(ends) == 1 and self.name not in MIXING else None

    @cached_property
    def device(self) -> torch.device:
        if self.call is not None:
            return self.operands[0].device
        leaf: Held | Dropout = self.args[0]
        return leaf.seed.device if isinstance(leaf, Dropout) else leaf.device

    @property
    def edges(self) -> int:
        return self.shape[self.axis]

    @property
    def width(self) -> int:
        return math.prod(self.shape) // self.edges

    def resized(self, count: int) -> tuple[int, ...]:
        """The shape with `count` in place of the edges."""
        return (*self.shape[: self.axis], count, *self.shape[self.axis + 1 :])

    def with_operands(self, new: Mapping[Expr, Expr]) -> Expr:
        if all(new[operand] is operand for operand in self.operands):
            return self
        args, kwargs = mapped((self.args, self.kwargs), Expr, new.__getitem__)
        facts = self.shape, self.axis, self.dtype, self.requires_grad
        return Expr(self.name, self.call, args, *facts, kwargs)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.operands))})"


def gather(source: Held, axis: int, index: Index) -> Expr:
    """`source.index_select(axis, index)`."""
    tensor = source.tensor
    shape = (*tensor.shape[:axis], len(index.tensor), *tensor.shape[axis + 1 :])
    return Expr("gather", None, (source, index), shape, axis, tensor.dtype, _needs_grad(tensor))


def rows(held: Held, axis: int) -> Expr:
    """A real tensor that has a row for each edge."""
    tensor = held.tensor
    return Expr("rows", None, (held,), tuple(tensor.shape), axis, tensor.dtype, _needs_grad(tensor))


def noise(like: Expr, dropout: Dropout) -> Expr:
    """What dropout multiplies by. It is the same however the edges are cut into blocks."""
    return Expr("noise", None, (dropout,), like.shape, like.axis, like.dtype, False)


def applied(name: str, call: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Expr:
    """A call that works row by row. Making it on no edges gives its shape and dtype."""
    operands: list[Any] = found_in((args, kwargs), (Expr, Tensor))
    first = next(each for each in operands if isinstance(each, Expr))

    def blank(operand: Expr) -> Tensor:
        return torch.empty(operand.resized(0), dtype=operand.dtype, device=operand.device)

    tried_args, tried_kwargs = mapped((args, kwargs), Expr, blank)
    with torch.no_grad():
        out = call(*tried_args, **tried_kwargs)
    if not isinstance(out, Tensor) or out.shape.count(0) != 1:
        raise ValueError(f"{name} does not keep the edges apart")
    axis = out.shape.index(0)
    shape = (*out.shape[:axis], first.edges, *out.shape[axis + 1 :])
    is_tracked = name != "detach" and out.is_floating_point() and any(map(_needs_grad, operands))
    return Expr(name, call, args, shape, axis, out.dtype, is_tracked, kwargs)


def ordered(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[Expr]:
    """All that the roots need, each once and after its operands. A `known` one needs nothing."""
    order: dict[Expr, None] = {}
    waiting = [(root, False) for root in roots][::-1]
    while waiting:
        expr, is_ready = waiting.pop()
        if is_ready or expr in known:
            order[expr] = None
        elif expr not in order:
            waiting.append((expr, True))
            waiting += [(operand, False) for operand in expr.operands[::-1]]
    return list(order)


def _needs_grad(operand: Expr | Tensor) -> bool:
    return operand.requires_grad and torch.is_grad_enabled()
