"""Copies of models and inputs, also of those that `deepcopy` refuses or leaves tied together."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module

from nasc_kernels.graph import Graph

Value = TypeVar("Value")

_ATOMS = (str, bytes, int, float, type, type(None), Tensor, Graph)


def reachable(root: Any, skipped: tuple[type, ...] = ()) -> Iterator[Any]:
    """`root` and all that it holds, in a fixed order. Each object comes once, except numbers."""
    seen: dict[int, Any] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, skipped) or (id(value) in seen and not isinstance(value, int | float)):
            continue
        seen[id(value)] = value
        yield value
        if not isinstance(value, _ATOMS):
            pending += reversed(list(_held_by(value)))


def replica(
    root: Value, on_tensor: Callable[[Tensor], Tensor | None], on_graph: Callable[[Graph], Any]
) -> Value:
    """A deep copy. `on_tensor` gives a tensor's copy, or None to leave that to torch.

    What cannot be copied, such as a lock or an open file, is shared. A closure over a part of
    `root` becomes one over the copy of that part.
    """
    memo: dict[int, Any] = {}
    originals, cells = list(reachable(root)), dict[int, tuple[CellType, CellType]]()
    for value in originals:
        if isinstance(value, Tensor):
            if (changed := on_tensor(value)) is not None:
                memo[id(value)] = changed
        elif isinstance(value, Graph):
            memo[id(value)] = on_graph(value)
        elif isinstance(value, FunctionType):
            own = [cells.setdefault(id(c), (c, CellType()))[1] for c in value.__closure__ or ()]
            memo[id(value)] = FunctionType(value.__code__, value.__globals__, closure=tuple(own))
        elif not _can_be_copied(value):
            memo[id(value)] = value
    result = copy.deepcopy(root, memo)

    def moved(value: Any) -> Any:
        if isinstance(value, MethodType):
            return MethodType(value.__func__, moved(value.__self__))
        return copy.deepcopy(value, memo) if type(value) is partial else memo.get(id(value), value)

    for old, new in cells.values():
        with suppress(ValueError):  # It is empty.
            new.cell_contents = moved(old.cell_contents)
    for function in (value for value in originals if isinstance(value, FunctionType)):
        twin = memo[id(function)]
        twin.__defaults__ = function.__defaults__ and tuple(map(moved, function.__defaults__))
        twin.__kwdefaults__ = {k: moved(v) for k, v in (function.__kwdefaults__ or {}).items()}
        for name in ("__module__", "__name__", "__qualname__", "__annotations__"):
            setattr(twin, name, getattr(function, name))
        vars(twin).update(vars(function))
    return result


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                if isinstance(cell.cell_contents, FunctionType | partial):
                    yield cell.cell_contents
    elif isinstance(value, MethodType):
        yield value.__self__
    elif _can_be_copied(value):
        if isinstance(value, Mapping | tuple | list | set | frozenset | deque):
            yield from value.values() if isinstance(value, Mapping) else value
        yield from getattr(value, "__dict__", {}).values()
        for cls in type(value).__mro__:
            for name, slot in vars(cls).items():
                if isinstance(slot, MemberDescriptorType) and not name.endswith("__"):
                    yield getattr(value, name, None)


def _can_be_copied(value: Any) -> bool:
    if isinstance(value, (*_ATOMS, Module, dict, list, tuple)) or hasattr(
        type(value), "__deepcopy__"
    ):
        return True
    try:
        value.__reduce_ex__(4)
    except Exception:
        return False
    return True
