"""`Watch`: the real tensors that deferred calls read, by the memory that a write would change."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor

from nasc_kernels.edges.expression import NARROW, Expr, Held, rows
from nasc_kernels.runtime.compat import PLAIN_TYPES

AnyHeld = TypeVar("AnyHeld", bound=Held)


class Watch:
    def __init__(self) -> None:
        self._readers: dict[int, list[weakref.ref[Held]]] = {}

    def add(self, held: AnyHeld) -> AnyHeld:
        if not held.is_private:
            self._readers.setdefault(storage_of(held.tensor), []).append(weakref.ref(held))
        return held

    def hold(self, tensor: Tensor) -> Held:
        """A copy, if nothing would show a write that Python does not see.

        Torch marks numpy's memory as not resizable, and counts no writes to an inference tensor.
        """
        if tensor.untyped_storage().resizable() and not tensor.is_inference():
            return self.add(Held(tensor))
        return Held(tensor.clone(), is_private=True)

    def lift(self, tensor: Tensor, axis: int) -> Expr:
        """A leaf for a real tensor with a row for each edge. A narrow one is simply copied."""
        is_narrow = tensor.numel() <= NARROW * tensor.size(axis)
        return rows(Held(tensor.clone(), is_private=True) if is_narrow else self.hold(tensor), axis)

    def take(self, storages: Iterable[int] | None = None) -> list[Held]:
        """Stop watching these, or all, and give whatever still reads them."""
        keys = list(self._readers) if storages is None else storages
        found = (ref() for key in keys for ref in self._readers.pop(key, ()))
        return [held for held in found if held is not None]


def storage_of(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
