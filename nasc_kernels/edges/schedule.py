"""`Schedule`: expressions as a list of torch's calls, to make on all the edges or on a block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels import backends
from nasc_kernels.backends.interface import Dropout, cast, wide_dtype
from nasc_kernels.edges.expression import Expr, ordered
from nasc_kernels.ops.activated_product import activated_product
from nasc_kernels.ops.products import linear
from nasc_kernels.runtime.nested import mapped, tensors_in

_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "add": Tensor.add_,
    "sub": Tensor.sub_,
    "relu": Tensor.relu_,
}
_SAVE_ARGUMENTS = frozenset(["silu", "gelu", "elu", "selu", "celu", "leaky_relu", "hardswish"])


class _Slot(int):
    """The number of a value. Inputs come first."""


class _Line(NamedTuple):
    call: Callable[..., Tensor]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    frees: Sequence[int]


class Schedule:
    """It holds no tensor, so an autograd node may keep it."""

    def __init__(self, lines: list[_Line], results: list[int], num_inputs: int) -> None:
        self._lines, self._results, self._num_inputs = lines, results, num_inputs

    def run(self, read: Callable[[int], Tensor]) -> list[Tensor]:
        """The roots' tensors. `read` gives an input by its number, when it is first needed."""
        values: dict[int, Tensor] = {}

        def value_of(slot: int) -> Tensor:
            if slot not in values:
                values[slot] = read(slot)
            return values[slot]

        for slot, (call, args, kwargs, frees) in enumerate(self._lines, self._num_inputs):
            args, kwargs = mapped((args, kwargs), _Slot, value_of)
            values[slot] = call(*args, **kwargs)
            for each in frees:
                del values[each]
        return [value_of(slot) for slot in self._results]


def scheduled(
    roots: Sequence[Expr], known: Mapping[Expr, Expr], owns_gathers: bool = False
) -> tuple[Schedule, list[Expr | Tensor]]:
    """The schedule and its inputs, which are leaves and the tensors that all edges share.

    Args:
        known: What to read in place of an expression.
        owns_gathers: Whether the schedule may write to what it reads for a gather.
    """
    order = ordered(roots, known)
    calls = [expr for expr in order if expr.call is not None and expr not in known]
    given = inputs_of(order, known)
    slots = {id(each): _Slot(slot) for slot, each in enumerate([*given, *calls])}
    inputs = [known.get(each, each) if isinstance(each, Expr) else each for each in given]
    uses = Counter([*roots, *(operand for expr in calls for operand in expr.operands)])
    left, lines = uses.copy(), []

    def is_spare(x: Any, result: Expr) -> bool:
        """Whether nothing else reads `x`, in forward or backward, and it fits the result."""
        if not isinstance(x, Expr) or uses[x] > 1 or x in known:
            return False
        is_fresh = x.name in ("add", "sub") or (x.name == "gather" and owns_gathers)
        is_fresh = is_fresh or (x.name == "linear" and len(x.shape) == 2)
        return is_fresh and (x.shape, x.dtype) == (result.shape, result.dtype)

    for expr in calls:
        call, args, kwargs = expr.call, expr.args, expr.kwargs
        if expr.name in _IN_PLACE and not any(kwargs.values()) and len(args) <= 2:
            if expr.name == "add" and not is_spare(args[0], expr):
                args = args[::-1] if is_spare(args[1], expr) else args
            if is_spare(args[0], expr):
                call, kwargs = _IN_PLACE[expr.name], {}
        left.subtract(expr.operands)
        frees = [slots[id(x)] for x in dict.fromkeys(expr.operands) if not left[x]]
        args, kwargs = mapped((args, kwargs), (Expr, Tensor), lambda each: slots[id(each)])
        assert call is not None
        lines.append(_Line(product if call is functional.linear else call, args, kwargs, frees))
    return Schedule(lines, [slots[id(root)] for root in roots], len(inputs)), inputs


def inputs_of(order: Sequence[Expr], known: Container[Expr]) -> list[Expr | Tensor]:
    """The leaves, the known expressions and the shared tensors, each once, by their numbers."""
    found: list[Expr | Tensor] = []
    for expr in order:
        found += (
            [expr] if expr.call is None or expr in known else tensors_in((expr.args, expr.kwargs))
        )
    return list({id(each): each for each in found}.values())


def whole(roots: Sequence[Expr], known: Mapping[Expr, Expr]) -> list[Tensor]:
    """The roots' tensors, by torch's own operations on all the edges at once."""
    schedule, inputs = scheduled(_saving_less(roots, known), known, owns_gathers=True)
    return schedule.run(lambda slot: tensor_of(inputs[slot]))


def _saving_less(roots: Sequence[Expr], known: Mapping[Expr, Expr]) -> list[Expr]:
    """The roots, with each linear map of a cheap activation as one call that saves half as much."""
    order = ordered(roots, known)
    uses = Counter([*roots, *(x for expr in order if expr not in known for x in expr.operands)])
    new: dict[Expr, Expr] = {}
    for expr in order:
        new[expr] = made = expr if expr in known or expr.call is None else expr.with_operands(new)
        if expr.name != "linear" or expr in known or not expr.args[1].requires_grad:
            continue
        x, (act, weight, bias) = expr.args[0], made.args
        is_cheap = (
            x.name in _SAVE_ARGUMENTS and x not in known and uses[x] == 1 and len(x.args) == 1
        )
        is_plain = not torch.is_autocast_enabled(x.device.type) and x.dtype == weight.dtype
        if is_cheap and is_plain and x.requires_grad and torch.is_grad_enabled():
            args = partial(act.call, **act.kwargs), act.args[0], weight, bias
            new[expr] = replace(made, call=activated_product, args=args)
    return [new[root] for root in roots]


def tensor_of(leaf: Expr | Tensor) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    if leaf.name == "noise":
        return noise_block(leaf.args[0], leaf.shape, leaf.axis, leaf.dtype, 0)
    tensor: Tensor = leaf.args[0].tensor
    return tensor if leaf.name == "rows" else tensor.index_select(leaf.axis, leaf.args[1].tensor)


def noise_block(
    dropout: Dropout, shape: Sequence[int], axis: int, dtype: torch.dtype, start: int
) -> Tensor:
    """The kernels hash `row ^ seed`, and a block starts at a multiple of a power of two."""
    moved = (shape[axis], *shape[:axis], *shape[axis + 1 :])
    ones = dropout.seed.new_ones(moved, dtype=dtype).view(shape[axis], -1)
    backend = backends.for_features(ones, backends.AUTO)
    with torch.no_grad():
        shifted = Dropout(dropout.p, dropout.seed ^ start)
        out = backend.epilogue(ones, None, False, shifted, None, dtype, ones)[0]
    return out.view(moved).movedim(0, axis)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the library's own product where that is the faster for this shape."""
    if x.dim() == 2:
        return linear(x, weight, bias)
    return linear(x.flatten(0, -2), weight, bias).view(*x.shape[:-1], weight.size(0))


def wide_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`product` in the dtype that sums are kept in, under autocast too."""
    wide = wide_dtype(torch.promote_types(x.dtype, weight.dtype))
    with torch.autocast(x.device.type, enabled=False):
        return product(
            cast(x, wide), cast(weight, wide), bias if bias is None else cast(bias, wide)
        )
