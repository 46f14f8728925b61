"""Values inside nested tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

Kind = TypeVar("Kind")


def mapped(value: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each `kind`."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([mapped(item, kind, change) for item in value])
    if type(value) is dict:
        return {key: mapped(item, kind, change) for key, item in value.items()}
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        items = [mapped(item, kind, change) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", type(value))(items)
    return value


def found_in(value: Any, kind: type[Kind] | tuple[type[Kind], ...]) -> list[Kind]:
    """Each `kind`, in the order in which `mapped` meets them."""
    found: list[Kind] = []
    _find([value], kind, found)
    return found


def _find(items: Iterable[Any], kind: Any, found: list[Any]) -> None:
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif type(item) is dict:
            _find(item.values(), kind, found)
        elif isinstance(item, (tuple, list)):
            _find(item, kind, found)


def tensors_in(value: Any) -> list[Tensor]:
    return found_in(value, Tensor)
