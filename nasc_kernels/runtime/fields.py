"""An op's arguments are a NamedTuple that may hold others. Torch sees them flat, depth first."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

Args = TypeVar("Args", bound=tuple[Any, ...])

_SCHEMA_TYPES = {bool: "bool", float: "float", int: "SymInt", str: "str", torch.dtype: "ScalarType"}


class Fields(Generic[Args]):
    """The flat fields of a NamedTuple type.

    Attributes:
        names, schema_types: Of each field.
        tensors: The positions of the fields that are a tensor or None.
        tensors_and_handles: Those, and the fields that are a tensor in traced code and otherwise
            an object that stands for it. No kernel reads such a handle, so it is passed as it is.
    """

    def __init__(self, args_type: type[Args]) -> None:
        self._type = args_type
        self._inner: list[tuple[int, Fields[Any]]] = []
        self.names: list[str] = []
        self.hints: list[Any] = []
        for position, (name, hint) in enumerate(typing.get_type_hints(args_type).items()):
            inner = Fields(hint) if hasattr(hint, "_fields") else None
            self._inner += [(position, inner)] if inner else []
            self.names += inner.names if inner else [name]
            self.hints += inner.hints if inner else [hint]
        self._outward = self._inner[::-1]
        self._spans = [(at, at + len(inner.names), inner) for at, inner in self._inner]
        self.schema_types = [_schema_type(hint) for hint in self.hints]
        slots = [i for i, kind in enumerate(self.schema_types) if kind.startswith("Tensor")]
        self.tensors = [i for i in slots if self.hints[i] in (Tensor, Tensor | None)]
        self.tensors_and_handles = slots

    def flatten(self, args: Args) -> list[Any]:
        values = list(args)
        for position, inner in self._outward:
            held = args[position]
            values[position : position + 1] = inner.flatten(held) if inner._spans else held
        return values

    def nest(self, values: Sequence[Any]) -> Args:
        if self._spans:
            values = list(values)
            for start, end, inner in self._spans:
                values[start:end] = [inner.nest(values[start:end])]
        return tuple.__new__(self._type, values)


def _schema_type(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return "str"
    members = typing.get_args(hint) or (hint,)
    if Tensor in members:
        return "Tensor?" if type(None) in members else "Tensor"
    return _SCHEMA_TYPES[hint]
