"""Messages that are weighted rows. This route needs no stand-ins, so `torch.compile` can follow it.

If the source of `message` shows that it only multiplies `x_j` by one other thing, then running it
on the number 1 gives that factor.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nasc_kernels.backends.interface import cast
from nasc_kernels.capture.arguments import Gather, is_gathered, signatures_of
from nasc_kernels.edges.lowering import as_rows, from_rows
from nasc_kernels.graph.pattern import Pattern, count_edges
from nasc_kernels.ops.aggregate import reduce_rows
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import PLAIN_TYPES


class Weighted(NamedTuple):
    """A class's `message`, and the one gathered argument that it scales."""

    message: Callable[..., Any]
    name: str


class _One:
    """The number 1, but a product with it is the other factor itself and no copy."""

    def __mul__(self, other: Any) -> Any:
        return other

    __rmul__ = __mul__


@functools.cache
def weighted_message(cls: Any) -> Weighted | None:
    names = list(filter(is_gathered, signatures_of(cls).parameters["message"]))
    is_scaled = len(names) == 1 and names[0][-1] == "j" and _only_scales(cls.message, names[0])
    return Weighted(cls.message, names[0]) if is_scaled else None


def factor_of(message: Callable[..., Any], name: str, given: dict[str, Any]) -> Any:
    """What `message` multiplies its rows by, or None for nothing."""
    one = 1 if torch.compiler.is_compiling() else _One()
    factor = message(**given, **{name: one})
    return None if not isinstance(factor, Tensor) and factor == one else factor


def weighted_sum(rows: Gather, factor: Any, pattern: Pattern, how: Reduce) -> Tensor | None:
    """The aggregate, if the factor has one number for each edge, or for each edge and head."""
    x, axis, weight = rows.tensor, rows.axis, None
    if factor is not None:
        if type(factor) not in PLAIN_TYPES or factor.layout != torch.strided:
            return None
        if factor.device != x.device or factor.dtype not in FLOATS:
            return None
        edges, ones = count_edges(pattern), (1,) * (x.dim() - axis - 1)
        if factor.shape == (edges, *ones):
            weight = factor if len(ones) == 1 else factor.reshape(edges, 1)
        elif axis == 0 and x.dim() == 3 and factor.shape == (edges, x.size(1), 1):
            weight = factor.squeeze(2)
        else:
            return None
        x = cast(x, torch.promote_types(x.dtype, weight.dtype))
    return from_rows(reduce_rows(as_rows(x, axis), weight, pattern, how), x.shape, axis)


def _only_scales(function: object, name: str) -> bool:
    """Whether every `return` gives `name` times one other thing, and nothing else mentions it."""
    if not isinstance(function, FunctionType):
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
        compiled = compile(tree, "", "exec")
    except (OSError, SyntaxError):
        return False
    # The file may have been edited since it was imported.
    own = function.__code__
    codes = [
        (c.co_code, c.co_names, c.co_varnames)
        for c in compiled.co_consts
        if isinstance(c, CodeType)
    ]
    if codes != [(own.co_code, own.co_names, own.co_varnames)] or "locals" in own.co_names:
        return False
    unexplained = {n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id == name}

    def scales(value: ast.expr | None) -> bool:
        if isinstance(value, ast.IfExp):
            return scales(value.body) and scales(value.orelse)
        if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult):
            # Several factors must each meet the rows, in whose dtype and range they multiply.
            value = value.left if value.left in unexplained else value.right
        found = value in unexplained
        unexplained.discard(value)
        return found

    returns = [node.value for node in ast.walk(tree) if isinstance(node, ast.Return)]
    return bool(returns) and all(map(scales, returns)) and not unexplained
