"""`captured`: one module's call under capture, from the first stand-in to the report."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nasc_kernels import backends
from nasc_kernels.capture.deferral import Deferral
from nasc_kernels.capture.scope import Scope
from nasc_kernels.capture.stand_in import StandIn, realised
from nasc_kernels.edges.account import Account
from nasc_kernels.graph.lending import is_lent
from nasc_kernels.routing.reasons import Why, record
from nasc_kernels.runtime import compat
from nasc_kernels.runtime.nested import mapped, tensors_in
from nasc_kernels.runtime.records import Explanation, is_recording, record_program
from nasc_kernels.runtime.replay import as_in_forward

RECOMPUTE = "nasc_kernels_recompute"  # The attribute by which `fuse` asks a module for it.
EXCLUDED = "nasc_kernels_excluded"  # And that by which it shields one inside a fused module.


class _Open(threading.local):
    scope: Scope | None = None


_open = _Open()


def wants_recompute(module: Module) -> bool:
    return RECOMPUTE in module.__dict__


def open_scope() -> Scope | None:
    """The scope that is deferring this thread's calls, if there is one."""
    scope = _open.scope
    return scope if scope is not None and scope.may_defer() else None


@torch.compiler.disable  # After a graph break, the compiler would take up the frames inside.
def captured(
    module: Module,
    run: Callable[[Scope], Any],
    arguments: Any,
    is_opaque: Callable[[Module], bool],
) -> Any:
    """`run(scope)`, with the calls on edges deferred. A module inside another joins its scope.

    Args:
        arguments: The call's, in which a lent `Graph` may be.
        is_opaque: Whether an inner module must be given real tensors, whatever its hooks.
    """
    outer, recompute = open_scope(), wants_recompute(module)
    lent = [tensor for tensor in tensors_in(arguments) if is_lent(tensor)]
    if outer is not None and outer.program.recompute == recompute:
        outer.ends.lent += lent
        with _accounted(outer, module):
            return run(outer)
    is_chosen = as_in_forward("chosen", module, backends.chosen() != backends.AUTO)
    scope, before = Scope(recompute, is_forced=is_chosen or bool(lent)), _open.scope
    scope.ends.lent += lent
    with ExitStack() as stack, _accounted(scope, module):
        if outer is not None:
            stack.enter_context(paused(outer))
        inner = [each for each in module.modules() if each is not module]
        flags = as_in_forward("opaque", module, [is_opaque(m) or _is_hooked(m) for m in inner])
        for each in (each for each, is_shut in zip(inner, flags, strict=True) if is_shut):
            _shut(scope, each, stack)
        _open.scope = scope
        try:
            with Deferral(scope):
                out = run(scope)
        except BaseException:
            scope.pauses += 1
            raise
        finally:
            _open.scope = before
        out = _released(out, scope)
        if scope.close():
            for stored in map(vars, (module, *inner)):
                for name in [name for name, value in stored.items() if type(value) is StandIn]:
                    stored[name] = _released(stored[name], scope)
    return out


def _released(value: Any, scope: Scope) -> Any:
    return mapped(
        value, StandIn, lambda each: scope.released(each) if each.scope is scope else each
    )


@contextmanager
def _accounted(scope: Scope, module: Module) -> Iterator[None]:
    outer, account = scope.program.account, Account()
    scope.program.account = account
    try:
        yield
    finally:
        scope.program.account = outer
    outer.has_inner = outer.has_inner or account.has_inner or bool(account.ways)
    if is_recording():
        if account.reason is not None:
            record(module, account.reason)
        if account.ways:
            got = tuple(account.ways), tuple(account.rewrites), account.reason
            record_program(Explanation(type(module).__name__, *got))


@contextmanager
def paused(scope: Scope) -> Iterator[None]:
    scope.pauses += 1
    try:
        yield
    finally:
        scope.pauses -= 1


def _is_hooked(module: Module) -> bool:
    own = compat.own_parameters(module).values()
    # A lazy module's hook only reads a size.
    return compat.has_hooks(module) and not any(map(torch.nn.parameter.is_lazy, own))


def _shut(scope: Scope, module: Module, stack: ExitStack) -> None:
    """Until the stack is left, this module and its hooks get real tensors, and give real ones."""
    if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks, and computes what it reads.
        return
    thread, why = threading.get_ident(), Why.SEEN(f"a hooked or unfused {type(module).__name__}")

    @compat.as_listener
    def enter(_: Module, args: tuple[Tensor, ...], kwargs: Any = None) -> Any:
        if threading.get_ident() != thread:  # It may call a hook that is half removed.
            return None
        scope.pauses += 1
        return realised((args, kwargs), why)

    @compat.as_listener
    def leave(*_: Any) -> None:
        scope.pauses -= threading.get_ident() == thread

    stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
    stack.enter_context(module.register_forward_hook(leave, always_call=True))
