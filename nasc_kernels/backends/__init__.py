"""The three back ends, and the choice between them."""

from __future__ import annotations

import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Backend

if TYPE_CHECKING:
    from nasc_kernels.backends import cpu, reference, triton

    _CPU: Backend = cpu
    _REFERENCE: Backend = reference
    _TRITON: Backend = triton

NAMES = ("cpu", "triton", "reference")
AUTO = "auto"

_REMEDIES = {
    "cpu": "With a C++17 compiler installed, reinstall nasc_kernels with pip's --no-cache-dir.",
    "triton": "Install a build of torch that comes with Triton 3.4 or later, as 2.8 and later do.",
}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = AUTO


_choice = _Choice()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's layers and ops on one back end: "cpu", "triton" or "reference".

    Outside this context the tensors' device decides. Backward runs where its forward ran.
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {NAMES}, got {name!r}")
    load(name)
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def chosen() -> str:
    """The name given to the innermost `use_backend`, or `AUTO`."""
    return _choice.name


@functools.cache
def load(name: str) -> Backend:
    """Import a back end, or raise an ImportError that says how to get it."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
    try:
        if name == "triton":
            _check_triton()
        return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
    except ImportError as error:
        raise ImportError(
            f"the {name} back end cannot be loaded ({error}). {_REMEDIES[name]}"
        ) from error


@functools.cache
def select(name: str, device_type: str, dtype: torch.dtype) -> Backend:
    """The back end that runs a call on such features."""
    if name == AUTO:
        if device_type == "cpu":
            return _load_or_reference("cpu")
        on_triton = device_type == "cuda" and dtype != torch.float64
        return _load_or_reference("triton" if on_triton else "reference")
    backend = load(name)
    if name == "cpu" and device_type != "cpu":
        raise ValueError(f"the cpu back end takes CPU tensors, got the device {device_type}")
    if name == "triton":
        if dtype == torch.float64:
            raise TypeError(f"the triton back end takes fp32, bf16 and fp16, got {dtype}")
        if device_type != "cuda" and not importlib.import_module("triton").knobs.runtime.interpret:
            raise ValueError(
                f"the triton back end takes GPU tensors, got the device {device_type}; "
                "to interpret its kernels, set TRITON_INTERPRET=1 before Python starts"
            )
    return backend


def for_indices(indices: Tensor) -> Backend:
    """The back end that surveys, sorts or compares a tensor. Unlike `select`, it refuses none."""
    device_type = "cpu" if indices.is_cpu else indices.device.type
    try:
        return select(chosen(), device_type, torch.float32)
    except ValueError:  # A sampler on the CPU may feed the chosen back end on a GPU.
        return select(AUTO, device_type, torch.float32)


def plain() -> Backend:
    """The reference back end, which torch can differentiate and transform."""
    return load("reference")


def _check_triton() -> None:
    version = importlib.import_module("triton").__version__
    if tuple(map(int, version.split(".")[:2])) < (3, 4):
        raise ImportError(f"Triton {version} cannot compile its kernels")


@functools.cache
def _load_or_reference(name: str) -> Backend:
    try:
        return load(name)
    except ImportError as error:
        warnings.warn(f"nasc_kernels is on its slow path, plain PyTorch: {error}", stacklevel=2)
        return load("reference")
