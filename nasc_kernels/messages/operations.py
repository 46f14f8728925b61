"""What can be told about a call of one of torch's functions without making it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]


def named(names: str) -> list[Function]:
    """The functions and tensor methods that have one of these names."""
    owners = (torch, Tensor, functional)
    found = (getattr(owner, name, None) for name in names.split() for owner in owners)
    return [function for function in found if callable(function)]


_PROPERTIES = "shape ndim dtype device layout requires_grad is_cpu is_cuda is_meta is_sparse"
METADATA = frozenset(
    named("size dim ndimension numel __len__ is_floating_point is_complex element_size")
    + [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
)

# These ask for the gradient of a tensor in the middle of the graph.
TAPS = frozenset(
    [*named("register_hook retain_grad backward"), torch.autograd.grad, torch.autograd.backward]
)

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITERS = frozenset(["__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS.split())])
_EXPORTS = ("numpy", "__array__", "__dlpack__", "data_ptr")


def name_of(function: Function) -> str:
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        return str(getattr(getattr(function, "__self__", None), "__name__", name))
    return name.partition(".")[0]  # Without an operator's overload.


def written_by(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that the call may change in place, or hands to code that may."""
    if name in _WRITERS or (name[-1] == "_" and name[-2:] != "__") or kwargs.get("inplace"):
        return tensors_in(args[0] if args else kwargs)
    origin = getattr(function, "__module__", None) or ""
    if name in _EXPORTS or origin.startswith("torch._ops") or kwargs.get("max_norm"):
        return tensors_in((args, kwargs))
    return tensors_in(kwargs["out"]) if "out" in kwargs else []


def mapped(value: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each `kind` in nested tuples, lists and dicts."""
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


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(value, Tensor, note)
    return found
