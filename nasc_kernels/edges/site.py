"""`Site`: what a lowering may ask of the program whose reduction it is offered."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from nasc_kernels.edges.expression import Expr, Held, Index
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.ops.messages import Reduce

# The edges from one index to another as the kernels take them, or None if there are no kernels.
Patterns = Callable[[Index | None, Index], Pattern | None]


class Site(NamedTuple):
    """One reduction's place in a program.

    Attributes:
        seen: Gives the leaf that holds an expression's tensor if there is one, else the expression.
        computed: Gives that leaf, and computes the tensor if it must.
        spared: Takes note that a kernel has spared a tensor of so many values an edge.
        recompute: Whether to keep nothing of size edges × channels, at any cost in time.
        is_last_use: Whether the user has let go of the rows that are reduced.
    """

    seen: Callable[[Expr], Expr]
    computed: Callable[[Expr], Expr]
    patterns: Patterns
    spared: Callable[[int], None]
    recompute: bool
    is_last_use: bool

    def held(self, expr: Expr) -> Held:
        """The expression's tensor. Backward may read it only through `Held.private`."""
        held: Held = self.computed(expr).args[0]
        return held


# Each node's sum, mean, maximum or minimum of a rewritten expression, or None if it does not fit.
Lowering = Callable[[Expr, Index, Reduce, Site], Tensor | None]
