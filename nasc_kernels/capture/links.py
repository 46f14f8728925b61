"""The autograd graph as it was written, which stands behind the faster one that runs.

Each stand-in is the result of a *link*, and a link's backward replays its step in torch's own
operations. No gradient reaches a link unless code that Python cannot see has used the stand-in, or
somebody asks for a gradient by it. Then the links are *armed* with the tensors that they need, and
each *bridge* sends its result's gradient to them instead of down the fast path.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.capture.stand_in import Cell, StandIn, Step
from nasc_kernels.capture.state import State
from nasc_kernels.edges.expression import Expr, ordered
from nasc_kernels.edges.schedule import inputs_of, scheduled, tensor_of, whole
from nasc_kernels.runtime.compat import same_version, without_function_handlers
from nasc_kernels.runtime.op import make_stand_in

Finish = Callable[[Tensor], Tensor]


def linked(step: Step, parents: Sequence[StandIn], into: StandIn | None = None) -> StandIn:
    """A stand-in for the step. With `into` it is that one, which the step changes in place."""
    if not step.expr.requires_grad:
        return StandIn.blank(step.expr) if into is None else into
    by_expr, step.cell = {parent.step.expr: parent for parent in parents}, Cell()
    inputs = [
        each
        if isinstance(each, Tensor)
        else by_expr.get(each, getattr(each.args[0], "tensor", None) if each.call is None else None)
        for each in inputs_of(ordered([step.expr], by_expr), by_expr)
    ]
    made: StandIn = _Link.apply(step.cell, step.expr, [into], *inputs)
    step.link = _Shadow.apply(made, step.expr)
    return made


class Bridge:
    """Carries the gradient of `finish` of a step's tensor, or with None of that tensor itself.

    Attributes:
        is_wary: Whether a backward pass that is itself differentiated arms it, since the gradient
            that someone asks for later must then reach into that pass too.
    """

    def __init__(self, step: Step, state: State, finish: Finish | None = None) -> None:
        self._step, self._state, self._finish = step, state, finish
        self._cell: Callable[[], Cell | None] = lambda: None
        self.is_wary = False

    def across(self, result: Tensor) -> Tensor:
        cell = Cell()
        self._cell = weakref.ref(cell)
        out: Tensor = _Bridge.apply(cell, weakref.ref(self), result, self._step.link)
        return out

    def arm(self) -> None:
        if (cell := self._cell()) is None or cell.replay is not None:
            return
        with without_function_handlers(), self._state.restored():
            arm(self._step, self._state)
            cell.replay = _passed_on
            if self._finish is not None:
                cell.replay = partial(_replay, self._finish, _values([self._step]), self._state)


def arm(last: Step, state: State) -> None:
    """Let gradients pass this step's link, and those before it. The caller restores the state."""
    steps = [step for step in last.lineage() if not step.is_armed]
    needed = list({parent: None for step in steps for parent in step.parents})
    values = dict(zip([step.expr for step in needed], _values(needed), strict=True))
    for step in steps:
        step.is_armed = True
        if step.cell is not None:
            step.cell.replay = _replayer(step, values, state)


def follow(follower: Tensor, changed: Tensor) -> None:
    """Give one of a stand-in and its tensor the other's history. That counts as no write."""
    with torch.enable_grad(), same_version(follower):
        _Follow.apply(follower, changed)


def _values(steps: Sequence[Step]) -> list[Tensor]:
    """The steps' tensors as they were written, with their gradients going to their links."""
    with torch.no_grad():
        values = whole([step.expr for step in steps], {})
    return [
        value if step.link is None else _Bridge.apply(_ALWAYS, None, value, step.link)
        for step, value in zip(steps, values, strict=True)
    ]


def _replayer(step: Step, values: dict[Expr, Tensor], state: State) -> Any:
    known = {parent.expr: parent.expr for parent in step.parents}
    schedule, leaves = scheduled([step.expr], known)
    inputs, gathers = [], {}
    for slot, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) or leaf.name == "noise":
            inputs.append(tensor_of(leaf))
        elif leaf in known:
            inputs.append(values[leaf])
        else:
            inputs.append(leaf.args[0].private())
            if leaf.name == "gather":
                gathers[slot] = leaf.axis, leaf.args[1].private()

    def function(*given: Tensor) -> Tensor:
        def read(slot: int) -> Tensor:
            return given[slot].index_select(*gathers[slot]) if slot in gathers else given[slot]

        return schedule.run(read)[0]

    return partial(_replay, function, inputs, state)


def _replay(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    state: State,
    grad: Tensor,
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    again = torch.is_grad_enabled()
    with state.restored():
        apart = [tensor.view_as(tensor) for tensor in inputs]  # One may derive from another.
        out = function(*apart)
    wanted = [tensor for tensor, need in zip(apart, needs, strict=True) if need]
    grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=again, allow_unused=True))
    return [next(grads) if need else None for need in needs]


def _passed_on(grad: Tensor, needs: Sequence[bool]) -> Sequence[Tensor | None]:
    return [grad]


_ALWAYS = Cell()
_ALWAYS.replay = _passed_on


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: Cell, expr: Expr, into: list[StandIn | None], *_: Any) -> StandIn:
        ctx.cell = cell
        ctx.set_materialize_grads(False)
        if into[0] is None:
            return StandIn.blank(expr)
        ctx.mark_dirty(into[0])
        return into[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.cell.replay is None:
            raise RuntimeError(
                "an edge value was used by code that nasc_kernels could not see; leave this "
                "module alone with fuse(model, exclude=...), and please report it"
            )
        return None, None, None, *ctx.cell.replay(grad, ctx.needs_input_grad[3:])


class _Shadow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: StandIn, expr: Expr) -> Tensor:
        ctx.set_materialize_grads(False)
        return make_stand_in(torch.Size(expr.shape), expr.dtype, expr.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: Cell, bridge: Any, result: Tensor, link: Tensor) -> Tensor:
        ctx.cell, ctx.bridge = cell, bridge
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        bridge = ctx.bridge and ctx.bridge()
        if bridge is not None and bridge.is_wary and torch.is_grad_enabled():
            bridge.arm()
        if grad is None or ctx.cell.replay is None:
            return None, None, grad, None
        return None, None, None, *ctx.cell.replay(grad, [True])


class _Follow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, follower: Tensor, changed: Tensor) -> Tensor:
        ctx.mark_dirty(follower)
        ctx.set_materialize_grads(False)
        return follower

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        return None, grad
