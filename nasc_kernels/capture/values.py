"""`Values`: the stand-ins of one forward pass, and how each is computed or reduced."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from nasc_kernels.capture import links
from nasc_kernels.capture.ends import Ends
from nasc_kernels.capture.memory import Watch
from nasc_kernels.capture.stand_in import Owner, StandIn, Step
from nasc_kernels.capture.state import State
from nasc_kernels.edges.expression import MIXING, NARROW, Expr, Held, Index, rows
from nasc_kernels.edges.program import Program
from nasc_kernels.edges.reductions import reduce_real
from nasc_kernels.edges.rowwise import is_view
from nasc_kernels.edges.schedule import whole
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.runtime import compat

_SAVE_RESULTS = frozenset(["sigmoid", "tanh", "exp", "sqrt", "rsqrt", "reciprocal", "softmax"])

# An edge state is kept after this many linear maps in a row, even with `recompute`. Otherwise each
# layer of an included model would make all those before it again.
_MAX_DEPTH = 6


class Values(Owner):
    """Makes stand-ins, and computes them when it must.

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
        as_written = _as_written(step, index, how)
        with self.working():
            if self._is_comparing and expr.end is None:
                return as_written(self.real(held.pop(), Why.COMPARED()))
            held.clear()
            if step.is_pending or step.holder() is None:
                out = program.reduce_filtered(expr, index, how, step.holder() is None)
                if out is not None:
                    return self.insured(out, step, as_written)
            needed = program.needed(expr, index) if how in ("sum", "mean") else None
            root, reused, out = step.holder(), self._reused(step, needed), None
            if step.is_pending or root is None:
                out = program.reduce_on_kernel(expr, index, how, is_last_use=root is None)
                is_kept = out is None and root is not None and program.is_dear(expr, is_root=True)
                if out is None and (program.recompute or not is_kept):
                    out = program.reduce(expr, index, how, root is None, reused + [expr] * is_kept)
            if out is None:
                assert root is not None
                return as_written(self.real(root, None))
            return self.insured(out, step, as_written)

    def sum_on_kernel(self, stand_in: StandIn, index: Index) -> Tensor | None:
        """Each node's sum of rows that no user holds, if a kernel takes it."""
        step, program = stand_in.step, self.program
        with self.working():
            self._reused(step, program.needed(step.expr, index))
            out = program.reduce_on_kernel(step.expr, index, "sum", is_last_use=True)
            return out if out is None else self.insured(out, step, _as_written(step, index, "sum"))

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

    def mark(self) -> int:
        return len(self._stand_ins)

    def compute_kept(self, mark: int, beside: Sequence[object]) -> None:
        """Compute the stand-ins made since the mark that still live, and so are being kept.

        `beside` are the messages, and any others that are to be left.
        """
        for ref in self._stand_ins[mark:]:
            if (each := ref()) is None or not each.step.expr.requires_grad:
                continue
            if any(each is other for other in beside):
                continue
            step = each.step
            self._compute_scores(beside[0])
            if step.is_pending and step.expr.name in _SAVE_RESULTS and not needs_link(each):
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

    def _compute_scores(self, messages: object) -> None:
        """Make those that no softmax follows, while a kernel can still read their factors."""
        steps = messages.step.lineage(True) if isinstance(messages, StandIn) else []
        if not any(step.expr.name in MIXING for step in steps):
            with self.working():
                for step in steps:
                    if (
                        step.expr.name == "sum"
                        and step.is_pending
                        and self.program.is_score(step.expr)
                    ):
                        self._compute(step, None)

    def _reused(self, step: Step, needed: Collection[Expr] | None = None) -> list[Expr]:
        """Compute the dear steps that the user still holds, or with `recompute` list them."""
        is_needed = {
            each: needed is None or self.program.rewritten(each.expr) in needed
            for each in step.lineage(stops_at_values=True)[:-1]
        }
        reused, depths, skipped = [], dict[Step, int](), self.program.skipped(step.expr)
        for each in is_needed:
            before = max((depths.get(parent, 0) for parent in each.parents), default=0)
            holder, depths[each] = each.holder(), before + (each.expr.name == "linear")
            if holder is None or not (each.is_pending and is_needed[each]):
                continue
            if skipped and self.program.rewritten(each.expr) in skipped:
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


class _Working:
    """It is entered for each deferred call, so it spares a generator's cost."""

    def __init__(self, scope: Values) -> None:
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


def _as_written(step: Step, index: Index, how: Reduce) -> links.Finish:
    return partial(reduce_real, axis=step.expr.axis, index=index.tensor, count=index.count, how=how)


def needs_link(stand_in: StandIn) -> bool:
    return stand_in.follows is None and bool(stand_in.insurance or stand_in.step.is_armed)
