"""An expression as a sum of products, each of the sources' rows, one filter and narrow weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from nasc_kernels.backends.interface.filters import MAX_FILTER_HEADS
from nasc_kernels.edges.expression import Expr
from nasc_kernels.edges.rowwise import is_view

Seen = Callable[[Expr], Expr]
Dims = tuple[int, ...]

_MAX_STEPS = 48  # A value that is used many times would be visited many times.


class Factor(NamedTuple):
    """An operand of a product.

    Attributes:
        dims: The root's dimension for each of the expression's `long_dims`.
        is_saved: Whether the product as it was written keeps this very tensor for backward.
    """

    expr: Expr
    dims: Dims
    is_saved: bool


class Term(NamedTuple):
    """The product of all its parts. Gathers and filters have the channels, and weights do not."""

    gathers: tuple[Factor, ...] = ()
    filters: tuple[Factor, ...] = ()
    weights: tuple[Factor, ...] = ()
    scale: float = 1.0

    def times(self, other: Term) -> Term:
        gathers, filters = self.gathers + other.gathers, self.filters + other.filters
        return Term(gathers, filters, self.weights + other.weights, self.scale * other.scale)


class Terms(NamedTuple):
    """`channel` is the root's longest dimension. It has at most one more, for the heads."""

    terms: list[Term]
    channel: int


def long_dims(x: Expr) -> Dims:
    """The dimensions after the edges' whose size is not 1."""
    return tuple(dim for dim, size in enumerate(x.shape) if dim and size != 1)


def terms_of(root: Expr, seen: Seen) -> Terms | None:
    """The terms, if each has gathers and one filter that is the same for all heads."""
    dims = long_dims(root)
    if root.axis or not 0 < len(dims) <= 2:
        return None
    channel = max(dims[::-1], key=root.shape.__getitem__)
    if root.width // root.shape[channel] > MAX_FILTER_HEADS:
        return None
    terms = _Expansion(channel, seen).of(root, dims, False)
    is_fit = all(t.gathers and [f.dims for f in t.filters] == [(channel,)] for t in terms)
    is_by_row = not any(f.expr.axis for t in terms for f in (*t.gathers, *t.filters, *t.weights))
    return Terms(terms, channel) if is_fit and is_by_row else None


def only_adds_dims(x: Expr) -> bool:
    """Whether the step leaves each value in its place, but for dimensions of size 1."""
    if x.name not in ("reshape", "getitem"):
        return False
    operand: Expr = x.args[0]
    sizes = [[each.shape[dim] for dim in long_dims(each)] for each in (x, operand)]
    return not (x.axis or operand.axis) and sizes[0] == sizes[1]


class _Expansion:
    def __init__(self, channel: int, seen: Seen) -> None:
        self._channel, self._seen, self._steps = channel, seen, 0

    def of(self, expr: Expr, dims: Dims, is_saved: bool) -> list[Term]:
        x, self._steps = self._seen(expr), self._steps + 1
        factor = Factor(x, dims, is_saved)
        if self._channel not in dims:
            return [Term(weights=(factor,))]
        if x.name == "gather":
            return [Term(gathers=(factor,))]
        is_plain = self._steps < _MAX_STEPS and not (x.axis or x.kwargs)
        found = self._parts(x, dims, is_saved) if is_plain and x.dtype.is_floating_point else None
        return found or [Term(filters=(factor,))]

    def _parts(self, x: Expr, dims: Dims, is_saved: bool) -> list[Term] | None:
        if only_adds_dims(x):
            return self.of(x.args[0], dims, is_saved and is_view(x))
        if x.name == "expand":
            return self._operand(x, dims, x.args[0], False)
        if x.name == "neg":
            return _scaled(self.of(x.args[0], dims, False), -1.0)
        if x.name not in ("mul", "div", "add", "sub") or len(x.args) != 2:
            return None
        a, b = x.args
        if any(isinstance(each, Tensor | complex) for each in x.args):
            return None
        if not isinstance(b, Expr):
            scale = b if x.name == "mul" else 1 / b if x.name == "div" and b else None
            return None if scale is None else _scaled(self.of(a, dims, False), scale)
        if not isinstance(a, Expr) or x.name == "div":
            return _scaled(self.of(b, dims, False), a) if x.name == "mul" else None
        is_product = x.name == "mul"
        first = self._operand(x, dims, a, is_product and b.requires_grad)
        second = self._operand(x, dims, b, is_product and a.requires_grad)
        if is_product:
            # A sum is multiplied out only by what costs nothing.
            sums = [
                (one, other) for one, other in ((first, second), (second, first)) if len(one) > 1
            ]
            is_dear = any(t.gathers or t.filters for _, other in sums for t in other)
            is_filter = not any(t.gathers for t in first + second) and all(
                t.filters for t in first + second
            )
            return (
                None
                if is_dear or is_filter
                else [one.times(other) for one in first for other in second]
            )
        second = second if x.name == "add" else _scaled(second, -1.0)
        return first + second if all(t.gathers and t.filters for t in first + second) else None

    def _operand(self, x: Expr, dims: Dims, operand: Expr, is_saved: bool) -> list[Term]:
        """The terms of an operand that is broadcast to `x`."""
        pairs = zip(long_dims(x), dims, strict=True)
        return self.of(operand, tuple(to for at, to in pairs if operand.shape[at] != 1), is_saved)


def _scaled(terms: list[Term], scale: float) -> list[Term]:
    return [term.times(Term(scale=scale)) for term in terms]
