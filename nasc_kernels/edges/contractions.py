"""The ways to write each edge's vector times its matrix, where a linear map gives the matrices."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from nasc_kernels.edges.expression import Expr
from nasc_kernels.edges.matching import Operand, Seen
from nasc_kernels.runtime.checks import FLOATS

Factors = list[tuple[Operand, Expr]]  # Each is one number an edge, with its product or quotient.


class Contraction(NamedTuple):
    """`vector @ linear.view(-1, inputs, outputs)`, times the factors.

    Attributes:
        is_transposed: Whether the view is `(-1, outputs, inputs)`, and the vector on its right.
        skipped: The steps that have the size of the matrices.
    """

    vector: Expr
    linear: Expr
    is_transposed: bool
    factors: Factors
    skipped: list[Expr]

    @property
    def hidden(self) -> Expr:
        hidden: Expr = self.linear.args[0]
        return hidden

    @property
    def inputs(self) -> int:
        return self.vector.width

    @property
    def outputs(self) -> int:
        return self.linear.width // self.vector.width

    def parameters(self) -> tuple[Tensor, Tensor | None]:
        """The map's weight as `[hidden, inputs, outputs]`, and its bias as `[inputs, outputs]`."""
        _, weight, bias = self.linear.args

        def as_matrices(flat: Tensor) -> Tensor:
            if self.is_transposed:
                return flat.unflatten(-1, (self.outputs, self.inputs)).mT
            return flat.unflatten(-1, (self.inputs, self.outputs))

        return as_matrices(weight.T), None if bias is None else as_matrices(bias)


def contraction_of(expr: Expr, seen: Seen) -> Contraction | None:
    """The expression itself as such a product."""
    if expr.axis or expr.dtype not in FLOATS or (sides := sides_of(expr, seen)) is None:
        return None
    vector, matrices, is_transposed = sides
    vector, of_vector, _ = unscaled(vector, seen)
    linear, of_matrices, skipped = unscaled(matrices, seen)
    if linear.name != "linear" or len(linear.shape) != 2 or linear.axis or vector.axis:
        return None
    if any(each.dtype not in FLOATS for each in (vector, linear, linear.args[0])):
        return None
    skipped += [linear, *([expr.args[0]] if expr.name == "sum" else [])]
    return Contraction(vector, linear, is_transposed, of_vector + of_matrices, skipped)


def sides_of(expr: Expr, seen: Seen) -> tuple[Expr, Expr, bool] | None:
    """A product's vector, its `[edges, ·, ·]` matrices, and whether their last axis is summed."""
    found: list[tuple[Expr, Expr, bool]] = []
    if expr.name == "matmul" and len(expr.operands) == 2:
        first, second = expr.args
        found = [(first, second, False)] * (first.shape[1:-1] == (1,))
        found += [(second, first, True)] * (second.shape[2:] == (1,))
    elif expr.name == "einsum" and len(expr.args) == 3 and len(expr.operands) == 2:
        given, _, result = expr.args[0].replace(" ", "").partition("->")
        pairs = zip(given.split(","), expr.args[1:], strict=True)
        (letters, vector), (others, matrices) = sorted(pairs, key=lambda pair: len(pair[0]))
        if len(others) == len(set(others)) == 3:
            edge, row, column = others
            found = [(vector, matrices, False)] * ((letters, result) == (edge + row, edge + column))
            found += [(vector, matrices, True)] * ((letters, result) == (edge + column, edge + row))
    elif expr.name == "sum" and "dtype" not in expr.kwargs:
        both, dim = seen(expr.args[0]), expr.args[1] if expr.args[1:] else expr.kwargs.get("dim")
        if type(dim) is int and both.name == "mul" and len(both.operands) == 2 and not both.kwargs:
            for vector, matrices in (both.args, both.args[::-1]):
                is_fit = matrices.shape == both.shape and len(vector.shape) == len(both.shape) == 3
                if is_fit and not both.axis and vector.shape[3 - dim % 3] == 1:
                    found.append((vector, matrices, dim % 3 == 2))
    for vector, matrices, is_transposed in found:
        is_fit = len(matrices.shape) == 3 and not (matrices.axis or vector.axis)
        if is_fit and matrices.shape[1 + is_transposed] == vector.width:
            return vector, matrices, is_transposed
    return None


def unscaled(expr: Expr, seen: Seen) -> tuple[Expr, Factors, list[Expr]]:
    """The expression without its outer reshapes and factors, those factors, and all those steps."""
    factors, steps = Factors(), []
    while not (expr := seen(expr)).axis:
        if _keeps_values(expr):
            inner = expr.args[0]
        elif (scaled := _scaled(expr)) is not None:
            inner = scaled[0]
            factors.insert(0, (scaled[1], expr))
        else:
            break
        steps.append(expr)
        expr = inner
    return expr, factors, steps


def _keeps_values(expr: Expr) -> bool:
    """Whether a row has its operand's values, in their order."""
    return expr.name == "reshape" or (expr.name == "getitem" and expr.width == expr.args[0].width)


def _scaled(expr: Expr) -> tuple[Expr, Operand] | None:
    if expr.name not in ("mul", "div") or expr.kwargs or expr.dtype not in FLOATS:
        return None
    for rows, factor in (expr.args, expr.args[::-1])[: 1 + (expr.name == "mul")]:
        if isinstance(factor, Expr | Tensor):
            is_number = (factor.width if isinstance(factor, Expr) else factor.numel()) == 1
        else:
            is_number = isinstance(factor, int | float)
        if is_number and isinstance(rows, Expr) and rows.shape == expr.shape and expr.width > 1:
            return rows, factor
    return None
