"""`Scope`: keeps stand-ins true through real calls, writes, and the end of the forward pass."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nasc_kernels.capture import calls, links
from nasc_kernels.capture.memory import is_plain, storage_of
from nasc_kernels.capture.stand_in import StandIn, Step, realised
from nasc_kernels.capture.values import Values, needs_link
from nasc_kernels.edges.expression import Held, rows
from nasc_kernels.edges.rowwise import NAMES, Function
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.runtime import compat
from nasc_kernels.runtime.nested import found_in, mapped


class Scope(Values):
    def __init__(self, recompute: bool, is_forced: bool) -> None:
        super().__init__(recompute, is_forced)
        self._lent = WeakIdKeyDictionary()  # Those that unseen code may write to, with versions.

    def real(self, stand_in: StandIn, why: Reason | None) -> Tensor:
        if self._lent:
            self._adopt_writes()
        return super().real(stand_in, why)

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call for real."""
        given = found_in((args, kwargs), StandIn)
        written = calls.written_by(function, args, kwargs)
        if not given and not written:
            return function(*args, **kwargs)
        name, tapped = calls.name_of(function), self._tapped(function, args, kwargs)
        why = self._why(function, name, bool(found_in(written, StandIn)))
        if compat.in_function_forward():
            for each in given:
                each.scope.expose(each)
        first = args[0] if args else None
        args, kwargs = mapped(
            (args, kwargs), StandIn, lambda s: s if id(s) in tapped else s.scope.real(s, why)
        )
        if tapped:
            if function in calls.BACKWARDS:
                args = realised(args[0], why), *args[1:]
            with compat.without_subclass_handlers():
                return function(*args, **kwargs)
        if not written:
            return function(*args, **kwargs)
        scopes = list(
            dict.fromkeys([self, *(s.scope for s in given if isinstance(s.scope, Scope))])
        )
        with compat.without_function_handlers():
            written = realised([torch.func.debug_unwrap(each) for each in written], why)
            storages = {storage_of(each) for each in written if is_plain(each)}
        for scope in scopes:
            scope._before_write(storages)
        result = function(*args, **kwargs)
        for scope in scopes:
            scope._after_write(storages)
        if not isinstance(first, StandIn) or result is not args[0]:
            return result
        if compat.in_function_forward():  # It may mark the stand-in as changed.
            self._lent[first] = _version(first)
        return first

    def lend(self, stand_in: StandIn, name: str) -> Tensor:
        """A stand-in's memory, for code that may write to it, and that autograd sees use it."""
        with compat.outside_transforms():
            self.expose(stand_in)
            value = self.real(stand_in, Why.SEEN(f"compiled or transformed code, at {name},"))
            self._before_write({storage_of(value)})
            self._lent.setdefault(stand_in, _version(stand_in))
            return value.detach()

    def expose(self, stand_in: StandIn) -> None:
        """Something has taken the stand-in's own place in the autograd graph."""
        if not (self.is_working or stand_in.step.is_armed) and stand_in.follows is None:
            with self.working():
                if stand_in.requires_grad:
                    links.arm(stand_in.step, self.state)

    def released(self, stand_in: StandIn) -> Tensor:
        """What may outlive the call: the real tensor, unless only the stand-in has its gradient."""
        value = self.real(stand_in, Why.KEPT())
        return stand_in if needs_link(stand_in) else value

    def close(self) -> list[StandIn]:
        """Compute the stand-ins that outlive the call, and part them from what may change."""
        self.pauses += 1
        self.program.blocks.loans.clear()
        kept = [each for ref in self._stand_ins if (each := ref()) is not None]
        values = [self.real(each, Why.KEPT()) for each in kept]
        with self.working():
            for each, value in zip(kept, values, strict=True):
                if not needs_link(each):  # Let go of all that it was made from.
                    self._follow(each, value)
                    each.step, each.bridge = Step(rows(Held(value), 0), [], value=value), None
                for bridge in _bridges_of(each):
                    bridge.is_wary = True
            if any(map(needs_link, kept)):
                self._before_write(None)
        return kept

    def _why(self, function: Function, name: str, is_written: bool) -> Reason:
        if not self.may_defer():
            return Why.SEEN(f"{name}, under a hook or in another mode of torch,")
        if name in ("batch_norm", "dropout") and not self.program.recompute:
            return Why.OVER_ALL_EDGES(name)
        has_rule = function in NAMES or name == "dropout" or bool(calls.out_of_place(function))
        if is_written and has_rule:
            return Why.IN_PLACE(name)
        if name.startswith(("scatter", "index_add", "index_put", "index_reduce")):
            return Why.SCATTER(name)
        return Why.NO_RULE(f"this call of {name}" if has_rule else name)

    def _tapped(self, function: Function, args: Any, kwargs: dict[str, Any]) -> set[int]:
        """The ids of the stand-ins whose gradient the call asks for, and only their links have."""
        if function in calls.BACKWARDS:
            asked = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
        else:
            asked = args[:1] if function in calls.TAPS else ()
        tapped = [each for each in found_in(asked, StandIn) if needs_link(each)]
        for each in tapped:
            scope = each.scope
            assert isinstance(scope, Scope)
            scope.real(each, Why.SEEN(calls.name_of(function)))
            if each.step.base is not None:
                raise RuntimeError(
                    "the gradient of a view of an edge value is asked for after a kernel has "
                    "bypassed it; ask for that of the value, or use fuse(model, exclude=...)"
                )
            with scope.working():
                for bridge in _bridges_of(each):
                    bridge.arm()
        return set(map(id, tapped))

    def _before_write(self, storages: set[int] | None) -> None:
        """Give whatever has yet to read this memory, or any, a copy."""
        for ref in self._stand_ins:  # What passes for a view, such as `contiguous`, may be a copy.
            if (view := ref()) is not None and not view.step.is_pending and view.step.value is None:
                self.real(view, None)
        loans = [each for each in self.program.blocks.loans if each.storage in (storages or ())]
        readers = self.watch.take(storages)
        if not readers and not loans:
            return
        stale = set(readers)
        self.program.forget(stale.__contains__)
        self.ends.forget()
        alive = [weakref.ref(held) for held in readers]
        del readers, stale
        with self.working():
            for each in (*loans, *(ref() for ref in alive)):
                if each is not None:
                    each.protect()

    def _after_write(self, storages: set[int]) -> None:
        self._adopt_writes()
        with self.working():
            for ref in self._stand_ins:
                if (each := ref()) is None or each.step.is_pending:
                    continue
                if storage_of(value := self.real(each, None)) in storages:
                    self._follow(each, value)

    def _follow(self, stand_in: StandIn, value: Tensor) -> None:
        """From now on the stand-in is only another name for its tensor."""
        history = value.grad_fn or value
        if value.requires_grad and stand_in.follows is not history:
            stand_in.follows, stand_in.insurance = history, ()
            links.follow(stand_in, value)

    def _adopt_writes(self) -> None:
        """Give each real tensor the history of what unseen code has written to its stand-in."""
        for stand_in, version in list(self._lent.items()):
            if _version(stand_in) != version and (value := stand_in.step.value) is not None:
                self._lent[stand_in] = _version(stand_in)
                with self.working():
                    if stand_in.requires_grad:
                        links.follow(value, stand_in)
                    self._after_write({storage_of(value)})


def _bridges_of(stand_in: StandIn) -> list[links.Bridge]:
    return [*stand_in.insurance, *filter(None, [stand_in.bridge])]


def _version(stand_in: StandIn) -> int | None:
    with compat.without_function_handlers():
        return compat.version_of(stand_in)
