"""How a wrapper and its layer share one aggregate, so that the edges are swept only once.

The wrapper either listens to what the layer's `propagate` returns, or offers that result itself.
Both hold for one call, in one thread.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from nasc_kernels.runtime import compat


class _Share(NamedTuple):
    conv: object
    offered: Tensor | None
    heard: list[Any] | None


class _Open(threading.local):
    def __init__(self) -> None:
        self.shares: list[_Share] = []


_open, _hooking = _Open(), threading.Lock()


@contextmanager
def offering(conv: object, aggregate: Tensor) -> Iterator[None]:
    """Let the layer take `aggregate`, the sum or mean of its input's rows, in place of a sweep."""
    _open.shares.append(_Share(conv, aggregate, None))
    try:
        yield
    finally:
        _open.shares.pop()


def known_aggregate(conv: object) -> Tensor | None:
    """What is on offer to this layer. Whoever offers has checked that nobody watches its steps."""
    for share in _open.shares:
        if share.conv is conv:
            return share.offered
    return None


@contextmanager
def listening(conv: MessagePassing) -> Iterator[list[Any]]:
    """Collect each result of the layer's `propagate`, without taking it off the kernels."""
    heard: list[Any] = []
    hooks, lock = compat.propagate_hooks(conv), _lock()
    with lock:
        if compat.LISTENER not in hooks:
            hooks[compat.LISTENER] = _Listener()
        listener = hooks[compat.LISTENER]
        listener.calls += 1
    _open.shares.append(_Share(conv, None, heard))
    try:
        with compat.hooks_despite_compiler(conv):
            yield heard
    finally:
        _open.shares.pop()
        with lock:
            listener.calls -= 1
            if not listener.calls:
                del hooks[compat.LISTENER]


def is_heard(conv: object) -> bool:
    return bool(_open.shares) and _heard_of(conv) is not None


def report(conv: object, result: Any, may_change: bool = True) -> Any:
    """For code that stands in for PyG's `propagate`: pass its result to whoever listens.

    The layer goes on with what is returned, which is a copy if it `may_change` that in place.
    """
    if (heard := _heard_of(conv)) is None:
        return result
    heard.append(result)
    return result.clone() if may_change and isinstance(result, Tensor) else result


class _Listener:
    """PyG's forward hook on `propagate`. Threads share it: the last of their calls removes it."""

    def __init__(self) -> None:
        self.calls = 0

    def __call__(self, conv: MessagePassing, inputs: object, result: Any) -> Any:
        return report(conv, result)


def _heard_of(conv: object) -> list[Any] | None:
    for share in _open.shares:
        if share.conv is conv:
            return share.heard
    return None


def _lock() -> Any:
    return nullcontext() if torch.compiler.is_compiling() else _hooking
