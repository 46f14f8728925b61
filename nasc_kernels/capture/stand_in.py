"""`StandIn`: a tensor with a row for each edge, which is computed only if something needs it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from nasc_kernels.capture.calls import LAYOUT, METADATA
from nasc_kernels.edges.expression import Expr
from nasc_kernels.edges.rowwise import Function
from nasc_kernels.routing.reasons import Reason
from nasc_kernels.runtime import compat
from nasc_kernels.runtime.nested import found_in, mapped


class Cell:
    """What an autograd node does with a gradient. It is filled only if one will arrive."""

    replay: Callable[[Tensor, Sequence[bool]], Sequence[Tensor | None]] | None = None


@dataclass(eq=False)
class Step:
    """One deferred call, as it was written.

    Attributes:
        parents: The steps among its operands.
        base: The step whose memory its result shares, if it is a view.
        views: The steps that share its own.
        value: The real tensor, once there is one.
        holder: Its stand-in, while that lives.
        link, cell: If it has a gradient, a blank tensor that passes one to the stand-in's autograd
            node without keeping the stand-in alive, and that node's cell.
    """

    expr: Expr
    parents: list[Step]
    base: Step | None = None
    views: list[weakref.ref[Step]] = field(default_factory=list)
    value: Tensor | None = None
    holder: Callable[[], StandIn | None] = lambda: None
    link: Tensor | None = None
    cell: Cell | None = None
    is_armed: bool = False

    @property
    def is_pending(self) -> bool:
        return self.value is None and (self.base is None or self.base.value is None)

    def is_shared(self) -> bool:
        """Whether another live stand-in would see a write to this one's tensor."""
        owner = self.base or self
        relatives = [owner, *(ref() for ref in owner.views)]
        return any(s is not None and s is not self and s.holder() is not None for s in relatives)

    def lineage(self, stops_at_values: bool = False) -> list[Step]:
        """The steps that lead to this one, each after its parents, and last itself."""
        order: dict[Step, None] = {}
        waiting = [(self, False)]
        while waiting:
            step, is_ready = waiting.pop()
            if is_ready:
                order[step] = None
            elif step not in order and not (stops_at_values and step.value is not None):
                waiting += [(step, True), *((parent, False) for parent in step.parents)]
        return list(order)


class Owner(Protocol):
    """What a stand-in needs of the scope that made it."""

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def real(self, stand_in: StandIn, why: Reason | None) -> Tensor: ...
    def lend(self, stand_in: StandIn, name: str) -> Tensor: ...
    def expose(self, stand_in: StandIn) -> None: ...


class StandIn(Tensor):
    """Knows its shape, dtype and device. For anything else it turns into the real tensor.

    Attributes:
        insurance: The bridge of each result that was made from it without passing through it.
        bridge: That of its own real tensor.
        follows: The history of its real tensor that its own leads to, if that is so.
    """

    scope: Owner
    step: Step
    insurance: tuple[Any, ...] = ()
    bridge: Any = None
    follows: object = None

    @staticmethod
    def blank(expr: Expr) -> StandIn:
        return compat.tensor_without_memory(StandIn, expr.shape, expr.dtype, expr.device)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function == LAYOUT:
            return torch.strided
        is_own = function in METADATA and args and args[0].step.is_pending
        if is_own or compat.resets_hooks(function, args):
            with compat.without_subclass_handlers():
                return function(*args, **kwargs)
        return found_in((args, kwargs), StandIn)[0].scope.call(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For callers that Python cannot see. Autograd has noted the call on the stand-in."""
        with compat.without_function_handlers():
            if function is torch.ops.prim.layout.default:
                # An autograd Function asks this of each input, even of one that it never reads.
                if "scope" in vars(args[0]):
                    args[0].scope.expose(args[0])
                return torch.strided
            with torch.overrides.enable_reentrant_dispatch():
                name = str(getattr(function, "__name__", "")).partition(".")[0]
                args, kwargs = mapped((args, kwargs), StandIn, lambda s: s.scope.lend(s, name))
            return function(*args, **(kwargs or {}))


def realised(value: Any, why: Reason | None) -> Any:
    """The same containers, with the real tensor in place of each stand-in."""
    return mapped(value, StandIn, lambda each: each.scope.real(each, why))
