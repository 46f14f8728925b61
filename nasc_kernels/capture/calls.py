"""What can be told about a call of one of torch's functions without making it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.edges.rowwise import NAMES, Function, named
from nasc_kernels.runtime.nested import tensors_in

_PROPERTIES = "shape ndim dtype device requires_grad is_cpu is_cuda is_meta is_sparse"
METADATA = frozenset(
    named("size dim ndimension numel __len__ is_floating_point is_complex element_size")
    + [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
)
LAYOUT = Tensor.layout.__get__  # type: ignore[attr-defined]

# These ask for the gradient of their first argument, which may be in the middle of the graph.
TAPS = frozenset(
    named("register_hook retain_grad")
    + [getattr(Tensor, name).__get__ for name in ("grad", "retains_grad")]
)
BACKWARDS = frozenset([torch.autograd.grad, torch.autograd.backward, Tensor.backward])

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITERS = frozenset(["__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS.split())])
_EXPORTS = ("numpy", "__array__", "__dlpack__", "data_ptr")


@functools.lru_cache(maxsize=4096)
def name_of(function: Function) -> str:
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        return str(getattr(getattr(function, "__self__", None), "__name__", name))
    return name.partition(".")[0]  # Without an operator's overload.


def written_by(function: Function, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that the call may change in place, or hands to code that may."""
    is_in_place, is_foreign = _habits(function)
    if is_foreign or (kwargs and kwargs.get("max_norm")):
        return tensors_in((args, kwargs))
    if is_in_place or (kwargs and kwargs.get("inplace")):
        return tensors_in(args[0] if args else kwargs)
    return tensors_in(kwargs["out"]) if "out" in kwargs else []


@functools.lru_cache(maxsize=4096)
def out_of_place(function: Function) -> Function | None:
    """The function that works row by row of which this is the form in place, if there is one."""
    name = name_of(function)
    if not _habits(function)[0] or name in ("__setitem__", "__set__"):
        return None
    plain = f"__{name[3:]}" if name in _WRITERS else name[:-1]
    return next((each for each in named(plain)[::-1] if each in NAMES), None)


@functools.lru_cache(maxsize=4096)
def _habits(function: Function) -> tuple[bool, bool]:
    name, origin = name_of(function), getattr(function, "__module__", None) or ""
    is_in_place = name in _WRITERS or (name[-1] == "_" and name[-2:] != "__")
    return is_in_place, name in _EXPORTS or origin.startswith("torch._ops")
