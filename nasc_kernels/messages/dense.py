"""Gives the linear maps in any layer's `forward` the faster product that the twins use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nasc_kernels.ops.products import linear
from nasc_kernels.runtime.compat import PLAIN_TYPES, is_traced

_MIN_ROWS = 4096  # Below this, watching every call costs more than the products gain.


def with_own_products(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or not any(map(_is_large, (*args, *kwargs.values()))):
        return function(*args, **kwargs)
    with _OwnProducts():
        return function(*args, **kwargs)


def _is_large(value: Any) -> bool:
    if type(value) in (tuple, dict):
        return any(map(_is_large, value.values() if isinstance(value, dict) else value))
    if type(value) not in PLAIN_TYPES or value.dim() != 2 or torch.jit.is_tracing():
        return False
    rows = value.size(0)
    return type(rows) is int and rows >= _MIN_ROWS and value.is_cpu and not is_traced(value)


class _OwnProducts(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear and not kwargs and args[1].dim() == 2:
            function = linear
        return function(*args, **(kwargs or {}))
