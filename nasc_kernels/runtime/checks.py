"""Argument checks. They run before any kernel, and name the argument and its value."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from nasc_kernels.backends.interface import MAX_NODES

MAX_WIDTH = 2**20

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DENSE = torch.strided


def check_features(
    name: str, x: Tensor, dims: Sequence[str] = ("nodes", "channels"), rows: int | None = None
) -> None:
    """A dense floating-point tensor with the given axes, within the limits."""
    if not (isinstance(x, Tensor) and x.layout == _DENSE and x.dtype in FLOATS):
        _check_float(name, dense_tensor(name, x))
    shape = x.shape
    if len(shape) != len(dims):
        raise ValueError(f"{name} must have shape [{', '.join(dims)}], got {list(shape)}")
    if rows is not None and shape[0] != rows:
        raise ValueError(f"{name} has {shape[0]} rows, but the edges are for {rows} nodes")
    if type(shape[0]) is not int or torch.compiler.is_compiling():
        return  # A comparison would narrow the range of a dynamic size.
    if not 0 < shape[1:].numel() <= MAX_WIDTH:
        raise ValueError(
            f"{name} must have 1 to {MAX_WIDTH} values a node, got the shape {list(shape)}"
        )
    if shape[0] > MAX_NODES:
        raise ValueError(f"{name} has {shape[0]} rows; the limit is {MAX_NODES}")


def node_axes(x: object) -> tuple[str, ...]:
    """The axes of features that may have heads."""
    has_heads = isinstance(x, Tensor) and x.dim() > 2
    return ("nodes", "heads", "channels") if has_heads else ("nodes", "channels")


def check_beside(
    name: str,
    tensor: Tensor | None,
    x: Tensor,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype] | None = None,
) -> None:
    """A companion of the features `x`. None in `shape` is any size.

    By default it may have any dtype that is accumulated like `x`'s, as autocast produces.
    """
    if not (isinstance(tensor, Tensor) and tensor.layout == _DENSE):
        tensor = dense_tensor(name, tensor)
    if dtypes is None:
        dtypes = FLOATS[3:] if x.dtype == torch.float64 else FLOATS[:3]
    has_dtype = tensor.dtype in dtypes
    if not has_dtype and dtypes[0].is_floating_point:
        _check_float(name, tensor)
    if not _has_shape(tensor, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")
    if not has_dtype:
        raise TypeError(f"{name} has the dtype {tensor.dtype} but the features have {x.dtype}")
    if not (tensor.is_cpu and x.is_cpu) and tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device} but the features are on {x.device}")


def check_optional(
    name: str,
    tensor: Tensor | None,
    x: Tensor,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype] | None = None,
) -> None:
    if tensor is not None:
        check_beside(name, tensor, x, shape, dtypes)


def check_out_dtype(out_dtype: torch.dtype, x: Tensor) -> None:
    if out_dtype not in FLOATS or (out_dtype == torch.float64) != (x.dtype == torch.float64):
        raise TypeError(f"out_dtype is {out_dtype} but the features have {x.dtype}")


def check_norm(norm: str | None) -> None:
    check_choice("norm", norm, ("sym", "mean", None))


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def check_width(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not 0 < value <= MAX_WIDTH:
        raise ValueError(f"{name} must be between 1 and {MAX_WIDTH}, got {value}")


def check_number(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")


def check_fraction(name: str, value: float) -> None:
    check_number(name, value)
    if not 0.0 <= value <= 1.0:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not (isinstance(size, Integral) and size > 0):
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def check_fractions(**fractions: float) -> None:
    for name, fraction in fractions.items():
        check_fraction(name, fraction)


def _has_shape(tensor: Tensor, shape: Sequence[int | None]) -> bool:
    sizes = tensor.shape
    if len(sizes) != len(shape):
        return False
    for axis, wanted in enumerate(shape):
        if wanted is not None and wanted != sizes[axis]:
            return False
    return True


def dense_tensor(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got the layout {tensor.layout}")
    return tensor


def _check_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")
