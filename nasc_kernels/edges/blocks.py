"""Runs a schedule a block of edges at a time, and again in backward.

One autograd Function does it. Its backward is the same Function on the step's vector-Jacobian
product, so derivatives of any order keep nothing of size edges × channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Dropout, cast, wide_dtype
from nasc_kernels.backends.memory import empty
from nasc_kernels.edges.expression import Expr
from nasc_kernels.edges.schedule import noise_block
from nasc_kernels.runtime.compat import has_memory, is_awaited, without_saver

Step = Callable[..., Sequence[Tensor]]


class Place(NamedTuple):
    """How a block reads a tensor. Writing to it is the transpose: a gather becomes a sum.

    Attributes:
        kind: "rows" has a row for each edge, "ends" one for each node, and "whole" is the same for
            every block. "noise" reads dropout's factors from a seed.
        which: For "ends", which of the call's indices leads to the rows.
        like: For "noise", the rate, shape and dtype.
    """

    kind: str
    axis: int = 0
    which: int = 0
    like: tuple[float, tuple[int, ...], torch.dtype] | None = None


class Output(NamedTuple):
    place: Place
    shape: Sequence[int]
    dtype: torch.dtype


class Plan(NamedTuple):
    """A call of `step` on each block of its inputs, which gives a block of each output.

    Attributes:
        size: The edges in a block, a power of two.
        autocast: The dtype that autocast had when the step was recorded.
        guards: Each raises an error if an input has been changed since forward.
    """

    step: Step
    reads: Sequence[Place]
    outputs: Sequence[Output]
    edges: int
    size: int
    autocast: torch.dtype | None
    guards: Sequence[Callable[[], None]] = ()


def in_blocks(
    plan: Plan, indices: Sequence[Tensor], inputs: Sequence[Tensor], is_known: bool = False
) -> tuple[Tensor, ...]:
    """The outputs. With `is_known` the caller has their values, and gets zeros with a gradient."""
    outputs: tuple[Tensor, ...] = _Blocks.apply(plan, is_known, len(indices), *indices, *inputs)
    return outputs


@torch.no_grad()
def extreme(
    plan: Plan, indices: Sequence[Tensor], inputs: Sequence[Tensor], how: str, with_ties: bool
) -> tuple[Tensor, Tensor | None]:
    """The one output's "max" or "min", and how many share its gradient in `scatter_reduce`."""
    (((_, axis, which, _), shape, dtype),), like = plan.outputs, inputs[0]
    best = like.new_full(shape, -torch.inf if how == "max" else torch.inf, dtype=dtype)
    ties = torch.zeros_like(best, dtype=torch.float32) if with_ties else None
    for start, size, (block,) in _blocks_of(plan, indices, inputs):
        index = indices[which].narrow(0, start, size).long()
        before = best.index_select(axis, index) if with_ties else best
        best.scatter_reduce_(axis, spread(index, block, axis), block, "a" + how)
        if ties is not None:
            after = best.index_select(axis, index)
            ties.index_copy_(axis, index, ties.index_select(axis, index).mul_(before == after))
            ties.index_add_(axis, index, (block == after).float())
    is_lone = like.new_ones(shape[axis], dtype=torch.bool).index_fill_(0, indices[which].long(), 0)
    best.masked_fill_(is_lone.view(-1, *[1] * (best.dim() - axis - 1)), 0)
    return best, None if ties is None else ties.add_(best == 0).clamp_(min=1)


def first_block(
    plan: Plan, indices: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    return next(_blocks_of(plan, indices, inputs))[2]


def spread(index: Tensor, like: Tensor | Expr, axis: int) -> Tensor:
    """An index along `axis`, as `scatter_add` takes it."""
    return index.view(-1, *[1] * (len(like.shape) - axis - 1)).expand(like.shape)


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, is_known: bool, count: int, *tensors: Tensor) -> Any:
        ctx.plan, ctx.count = plan, count
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        indices, inputs = tensors[:count], tensors[count:]
        totals = [_room_for(output, inputs[0]) for output in plan.outputs]
        for start, size, blocks in () if is_known else _blocks_of(plan, indices, inputs):
            for (place, *_), total, block in zip(plan.outputs, totals, blocks, strict=True):
                if place.kind == "rows":
                    total.narrow(place.axis, start, size).copy_(block)
                elif place.kind == "whole":
                    total.add_(block)
                else:
                    index = indices[place.which].narrow(0, start, size)
                    total.index_add_(place.axis, index, cast(block, total.dtype))
        return tuple(cast(t, output.dtype) for t, output in zip(totals, plan.outputs, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, count, needs = ctx.plan, ctx.count, ctx.needs_input_grad
        used = [k for k, grad in enumerate(grads) if grad is not None]
        if not used:
            return (None,) * len(needs)
        for guard in plan.guards:
            guard()
        tensors, given = ctx.saved_tensors, [grad for grad in grads if grad is not None]
        indices, inputs = tensors[:count], tensors[count:]
        # Forces need no gradient of the weights.
        wanted = [k for k, (node, _) in enumerate(ctx.next_functions[count:]) if is_awaited(node)]
        if not wanted:
            return (None,) * len(needs)
        back = plan._replace(
            step=_pullback(plan.step, len(inputs), used, wanted),
            reads=[*plan.reads, *(plan.outputs[k].place for k in used)],
            outputs=[Output(plan.reads[k], inputs[k].shape, inputs[k].dtype) for k in wanted],
        )
        if all(map(has_memory, given)):
            found = in_blocks(back, indices, [*inputs, *given])
        else:
            found = _at_once(back, indices, [*inputs, *given])
        by_input = dict(zip(wanted, found, strict=True))
        return *[None] * (3 + count), *map(by_input.get, range(len(inputs)))


def _pullback(step: Step, count: int, used: list[int], wanted: list[int]) -> Step:
    """Takes the step's inputs and the gradients of its `used` outputs; gives the `wanted` ones."""

    def pullback(*given: Tensor) -> Sequence[Tensor]:
        again = torch.is_grad_enabled()
        with torch.enable_grad(), without_saver():
            own = [given[k].requires_grad_() for k in wanted]
            outputs = step(*given[:count])
        pairs = [(outputs[k], grad) for k, grad in zip(used, given[count:], strict=True)]
        pairs = [(output, grad) for output, grad in pairs if output.requires_grad]
        if not pairs:
            return [torch.zeros_like(each) for each in own]
        roots, grads = zip(*pairs, strict=True)
        with torch.autocast(own[0].device.type, enabled=False):
            return torch.autograd.grad(
                roots, own, grads, create_graph=again, materialize_grads=True
            )

    return pullback


def _blocks_of(
    plan: Plan, indices: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Iterator[tuple[int, int, Sequence[Tensor]]]:
    """Each block's first edge, its size, and the step's results on it."""
    inputs = [tensor.detach() for tensor in inputs]
    for start in range(0, plan.edges, plan.size):
        size = min(plan.size, plan.edges - start)
        ends = [index.narrow(0, start, size) for index in indices]
        given = [_read(*pair, ends, start, size) for pair in zip(plan.reads, inputs, strict=True)]
        with _as_recorded(plan, inputs[0]):
            results = plan.step(*given)
        del given
        yield start, size, results
        del results


def _at_once(plan: Plan, indices: Sequence[Tensor], inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """For a batch of gradients, which has no memory to write in."""
    pairs = zip(plan.reads, inputs, strict=True)
    given = [_read(place, tensor, indices, 0, plan.edges) for place, tensor in pairs]
    with _as_recorded(plan, inputs[0]):
        blocks = plan.step(*(t.view_as(t) if t.requires_grad else t for t in given))
    return tuple(
        block.new_zeros(shape).index_add(place.axis, indices[place.which], block)
        if place.kind == "ends"
        else block
        for (place, shape, _), block in zip(plan.outputs, blocks, strict=True)
    )


def _read(place: Place, tensor: Tensor, ends: Sequence[Tensor], start: int, size: int) -> Tensor:
    kind, axis, index, like = place
    if kind == "ends":
        return tensor.index_select(axis, ends[index])
    if like is not None:
        rate, shape, dtype = like
        shape = (*shape[:axis], size, *shape[axis + 1 :])
        return noise_block(Dropout(rate, tensor), shape, axis, dtype, start)
    return tensor.narrow(axis, start, size) if kind == "rows" else tensor


def _room_for(output: Output, like: Tensor) -> Tensor:
    if output.place.kind == "rows":
        return empty(output.shape, like, output.dtype)
    return empty(output.shape, like, wide_dtype(output.dtype)).zero_()


def _as_recorded(plan: Plan, like: Tensor) -> AbstractContextManager[Any]:
    kind = like.device.type
    if plan.autocast is None and not torch.is_autocast_enabled(kind):
        return nullcontext()
    return torch.autocast(kind, plan.autocast, plan.autocast is not None, cache_enabled=False)
