"""Reads what a layer's `propagate` returns, where a hook of PyG's would force PyG's path."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch_geometric.nn import MessagePassing


class Tap:
    """Stands in for one layer's `propagate` during one call, and keeps copies of its results."""

    def __init__(self, conv: MessagePassing) -> None:
        self.inner: Callable[..., Any] = conv.propagate
        self.shadowed = vars(conv).get("propagate")
        self.results: list[Any] = []
        if not hasattr(self.shadowed, "__wrapped__"):
            self.__module__ = self.inner.__module__  # By this, PyG's own `propagate` is recognised.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.keep(self.inner(*args, **kwargs))

    def keep(self, result: Any) -> Any:
        """The layer goes on with a copy, since it may change its aggregate in place."""
        self.results.append(result)
        return result.clone() if isinstance(result, Tensor) else result


def tap_of(conv: MessagePassing) -> Tap | None:
    found = conv.__dict__.get("propagate")
    return found if isinstance(found, Tap) else None


@contextmanager
def tapped(conv: MessagePassing) -> Iterator[list[Any]]:
    tap = conv.__dict__["propagate"] = Tap(conv)
    try:
        yield tap.results
    finally:
        if tap.shadowed is None:
            conv.__dict__.pop("propagate")
        else:
            conv.__dict__["propagate"] = tap.shadowed
