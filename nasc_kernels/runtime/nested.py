"""Values inside nested tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable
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
    if isinstance(value, kind):
        return [value]
    if type(value) is dict:
        value = value.values()
    elif not isinstance(value, (tuple, list)):
        return []
    return [each for item in value for each in found_in(item, kind)]


def tensors_in(value: Any) -> list[Tensor]:
    return found_in(value, Tensor)
