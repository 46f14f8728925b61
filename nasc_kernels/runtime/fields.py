"""An op's arguments are a NamedTuple that may hold others. Torch sees them flat, depth first."""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

Args = TypeVar("Args", bound=tuple[Any, ...])

_SCHEMA_TYPES = {bool: "bool", float: "float", int: "SymInt", str: "str", torch.dtype: "ScalarType"}


class Fields(Generic[Args]):
    """The flat fields of a NamedTuple type.

    Attributes:
        names, schema_types: Of each field.
        flatten, nest: From the arguments to a list of their fields, and back.
        tensors: The positions of the fields that are a tensor or None.
        tensors_and_handles: Those, and the fields that are a tensor in traced code and otherwise
            an object that stands for it. No kernel reads such a handle, so it is passed as it is.
    """

    def __init__(self, args_type: type[Args]) -> None:
        leaves = list(_leaves(args_type, "args"))
        self.names = [name for name, _, _ in leaves]
        self.hints = [hint for _, hint, _ in leaves]
        # Every call pays for these two, so each is compiled to one expression.
        scope = {"__name__": __name__, "new": tuple.__new__}
        paths, nesting = (path for _, _, path in leaves), _nesting(args_type, count(), scope)
        self.flatten: Callable[[Args], list[Any]] = eval(
            f"lambda args: [{', '.join(paths)}]", scope
        )
        self.nest: Callable[[Sequence[Any]], Args] = eval(f"lambda values: {nesting}", scope)
        self.schema_types = [_schema_type(hint) for hint in self.hints]
        slots = [i for i, kind in enumerate(self.schema_types) if kind.startswith("Tensor")]
        self.tensors = [i for i in slots if self.hints[i] in (Tensor, Tensor | None)]
        self.tensors_and_handles = slots


def _leaves(nested: type, path: str) -> Iterator[tuple[str, Any, str]]:
    """Each flat field's name, its type, and the expression that reads it."""
    for position, (name, hint) in enumerate(typing.get_type_hints(nested).items()):
        if hasattr(hint, "_fields"):
            yield from _leaves(hint, f"{path}[{position}]")
        else:
            yield name, hint, f"{path}[{position}]"


def _nesting(nested: type, slots: Iterator[int], scope: dict[str, Any]) -> str:
    """The expression that builds this type from the next `values`. The types go in `scope`."""
    scope[name := f"type_{len(scope)}"] = nested
    items = [
        _nesting(hint, slots, scope) if hasattr(hint, "_fields") else f"values[{next(slots)}]"
        for hint in typing.get_type_hints(nested).values()
    ]
    return f"new({name}, ({', '.join(items)},))"


def _schema_type(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return "str"
    members = typing.get_args(hint) or (hint,)
    if Tensor in members:
        return "Tensor?" if type(None) in members else "Tensor"
    return _SCHEMA_TYPES[hint]
