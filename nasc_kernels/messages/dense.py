"""Gives the linear maps in any layer's `forward` the faster product that the twins use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nasc_kernels.messages.operations import tensors_in
from nasc_kernels.ops.products import linear
from nasc_kernels.runtime.compat import is_traced

_MIN_ROWS = 4096  # Below this, watching every call costs more than the products gain.


def with_own_products(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or not any(map(_is_large, tensors_in((args, kwargs)))):
        return function(*args, **kwargs)
    with _OwnProducts():
        return function(*args, **kwargs)


def _is_large(tensor: Tensor) -> bool:
    is_plain = not is_traced(tensor) and tensor.is_cpu and tensor.layout == torch.strided
    return is_plain and tensor.dim() == 2 and tensor.size(0) >= _MIN_ROWS


class _OwnProducts(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear and not kwargs and args[1].dim() == 2:
            function = linear
        return function(*args, **(kwargs or {}))
