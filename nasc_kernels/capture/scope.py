"""`Scope`: the stand-ins of one forward pass, and what becomes of them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nasc_kernels.capture import calls, links
from nasc_kernels.capture.ends import Ends
from nasc_kernels.capture.memory import Watch, is_plain, storage_of
from nasc_kernels.capture.stand_in import StandIn, Step, realised
from nasc_kernels.capture.state import State
from nasc_kernels.edges.expression import NARROW, Expr, Held, Index, rows
from nasc_kernels.edges.program import Program
from nasc_kernels.edges.reductions import reduce_real
from nasc_kernels.edges.rowwise import NAMES, Function, is_view
from nasc_kernels.edges.schedule import whole
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.runtime import compat
from nasc_kernels.runtime.nested import found_in, mapped

_SAVE_RESULTS = frozenset(["sigmoid", "tanh", "exp", "sqrt", "rsqrt", "reciprocal", "softmax"])

# An edge state is kept after this many linear maps in a row, even with `recompute`. Otherwise each
# layer of an included model would make all those before it again.
_MAX_DEPTH = 6


class Scope:
    """Makes stand-ins, computes them when it must, and keeps them true through writes.

    Attributes:
        counts: The numbers of edges, by which their features are recognised.
        is_forced: Whether to defer at any size.
        least_width: The fewest values an edge for which a gather is deferred.
        pauses: While above 0, nothing is deferred.
    """

    def __init__(self, recompute: bool, is_forced: bool) -> None:
        self.state, self.watch = State.now(), Watch()
        self.ends = Ends(self.watch)
        self.program = Program(self.ends.pattern, recompute)
        self.is_forced, self.least_width, self.pauses = is_forced or recompute, NARROW + 1, 0
        self.counts: set[int] = set()
        self._stand_ins: list[weakref.ref[StandIn]] = []
        self._lent = WeakIdKeyDictionary()  # Those that unseen code may write to, with versions.
        self.is_working = self._is_comparing = False

    def may_defer(self) -> bool:
        return not self.pauses and State.now() == self.state

    def working(self) -> AbstractContextManager[None]:
        """The scope's own calls are made as the deferred ones were written, and are not watched."""
        return _Working(self)

    @contextmanager
    def comparing(self, is_so: bool) -> Iterator[None]:
        """In a variance, two routes' gradients would cancel only after each had been summed."""
        before, self._is_comparing = self._is_comparing, is_so
        try:
            yield
        finally:
            self._is_comparing = before

    def defer(
        self, expr: Expr, parents: Sequence[StandIn] = (), into: StandIn | None = None
    ) -> StandIn:
        """A stand-in for an expression of the parents'. `into` is changed in place to be that."""
        step = Step(expr, [parent.step for parent in parents])
        made = links.linked(step, parents, into)
        if into is not None:
            into.step.holder, into.insurance = lambda: None, ()
        else:
            self._stand_ins.append(weakref.ref(made))
            if is_view(expr) and parents:
                step.base = parents[0].step.base or parents[0].step
                step.base.views.append(weakref.ref(step))
        made.scope, made.step, step.holder = self, step, weakref.ref(made)
        return made

    def real(self, stand_in: StandIn, why: Reason | None) -> Tensor:
        step = stand_in.step
        if self._lent:
            self._adopt_writes()
        if step.value is not None:
            return step.value
        with self.working():
            if step.base is None or (step.base.value is None and not step.is_shared()):
                step.base = None
                return self._compute(step, why)
            if (base := step.base.value) is None:
                base = self._compute(step.base, why)
            known = {step.base.expr: rows(Held(base), step.base.expr.axis)}
            step.value = whole([step.expr], known)[0]
            return step.value

    def reduce(self, held: list[StandIn], index: Index, how: Reduce) -> Tensor:
        """Each node's sum, mean, maximum or minimum of the rows of the one stand-in in `held`.

        If the stand-in lives on after the list has given it up, its rows may be wanted again.
        """
        step, program = held[0].step, self.program
        expr = step.expr
        as_written = partial(
            reduce_real, axis=expr.axis, index=index.tensor, count=index.count, how=how
        )
        with self.working():
            if self._is_comparing and expr.end is None:
                return as_written(self.real(held.pop(), Why.COMPARED()))
            held.clear()
            root, reused, out = step.holder(), self._reused(step), None
            if step.is_pending or root is None:
                out = program.reduce_on_kernel(expr, index, how, is_last_use=root is None)
                is_kept = out is None and root is not None and program.is_dear(expr, is_root=True)
                if out is None and (program.recompute or not is_kept):
                    out = program.reduce(expr, index, how, root is None, reused + [expr] * is_kept)
            if out is None:
                assert root is not None
                return as_written(self.real(root, None))
            return self.insured(out, step, as_written)

    def insured(self, result: Tensor, step: Step, finish: links.Finish | None = None) -> Tensor:
        """`finish` of the step's tensor, able to pass its gradient through what it bypassed."""
        holders = (each.holder() for each in step.lineage(stops_at_values=True))
        bypassed = [each for each in holders if each is not None and each.requires_grad]
        if not (bypassed and step.link is not None and result.requires_grad):
            return result
        bridge = links.Bridge(step, self.state, finish)
        for each in bypassed:
            if finish is None and each.step is step:
                each.bridge = bridge
            else:
                each.insurance += (bridge,)
        return bridge.across(result)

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

    def mark(self) -> int:
        return len(self._stand_ins)

    def compute_kept(self, mark: int, beside: object) -> None:
        """Compute the stand-ins made since the mark that still live, and so are being kept."""
        for ref in self._stand_ins[mark:]:
            if (each := ref()) is None or each is beside or not each.step.expr.requires_grad:
                continue
            step = each.step
            if step.is_pending and step.expr.name in _SAVE_RESULTS and not _needs_link(each):
                # Second derivatives pass through the very tensor that is kept.
                with self.working():
                    known = {
                        parent.expr: rows(Held(self._compute(parent, Why.KEPT())), parent.expr.axis)
                        for parent in step.parents
                        if parent.base is None
                    }
                    if known:
                        step.value = whole([step.expr], known)[0]
                        self.program.remember(step.expr, self.watch.add(Held(step.value)))
            self.real(each, Why.KEPT())

    def released(self, stand_in: StandIn) -> Tensor:
        """What may outlive the call: the real tensor, unless only the stand-in has its gradient."""
        value = self.real(stand_in, Why.KEPT())
        return stand_in if _needs_link(stand_in) else value

    def close(self) -> list[StandIn]:
        """Compute the stand-ins that outlive the call, and part them from what may change."""
        self.pauses += 1
        self.program.blocks.loans.clear()
        kept = [each for ref in self._stand_ins if (each := ref()) is not None]
        values = [self.real(each, Why.KEPT()) for each in kept]
        with self.working():
            for each, value in zip(kept, values, strict=True):
                if not _needs_link(each):  # Let go of all that it was made from.
                    self._follow(each, value)
                    each.step, each.bridge = Step(rows(Held(value), 0), [], value=value), None
                for bridge in _bridges_of(each):
                    bridge.is_wary = True
            if any(map(_needs_link, kept)):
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

    def _reused(self, step: Step) -> list[Expr]:
        """Compute the dear steps that the user still holds, or with `recompute` list them."""
        reused, depths = [], dict[Step, int]()
        for each in step.lineage(stops_at_values=True)[:-1]:
            before = max((depths.get(parent, 0) for parent in each.parents), default=0)
            holder, depths[each] = each.holder(), before + (each.expr.name == "linear")
            if holder is None or not each.is_pending:
                continue
            if depths[each] >= _MAX_DEPTH or self.program.is_dear(each.expr):
                if self.program.recompute and depths[each] < _MAX_DEPTH:
                    reused.append(each.expr)
                else:
                    self.real(holder, None)
                    depths[each] = 0
        return reused

    def _compute(self, step: Step, why: Reason | None) -> Tensor:
        reused = self._reused(step)
        if step.value is not None:
            return step.value
        value = step.value = self.insured(self.program.rows(step.expr, why, reused), step)
        self.program.remember(step.expr, self.watch.add(Held(value)))
        if not step.expr.requires_grad:
            step.parents = []
        return value

    def _tapped(self, function: Function, args: Any, kwargs: dict[str, Any]) -> set[int]:
        """The ids of the stand-ins whose gradient the call asks for, and only their links have."""
        if function in calls.BACKWARDS:
            asked = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
        else:
            asked = args[:1] if function in calls.TAPS else ()
        tapped = [each for each in found_in(asked, StandIn) if _needs_link(each)]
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


class _Working:
    """It is entered for each deferred call, so it spares a generator's cost."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._before = scope, scope.is_working
        self._unwatched = compat.without_function_handlers()
        self._restored = None if State.now() == scope.state else scope.state.restored()

    def __enter__(self) -> None:
        self._scope.is_working = True
        self._unwatched.__enter__()
        if self._restored is not None:
            self._restored.__enter__()

    def __exit__(self, *error: Any) -> None:
        if self._restored is not None:
            self._restored.__exit__(*error)
        self._unwatched.__exit__(*error)
        self._scope.is_working = self._before


def _needs_link(stand_in: StandIn) -> bool:
    return stand_in.follows is None and bool(stand_in.insurance or stand_in.step.is_armed)


def _bridges_of(stand_in: StandIn) -> list[links.Bridge]:
    return [*stand_in.insurance, *filter(None, [stand_in.bridge])]


def _version(stand_in: StandIn) -> int | None:
    with compat.without_function_handlers():
        return compat.version_of(stand_in)
