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

    Outside this context the tensors' device decides. Backward, and a checkpoint's recomputation,
    run where their forward ran.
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
def select(name: str, device: str | torch.device, dtype: torch.dtype) -> Backend:
    """The back end that runs an op on such features."""
    device = torch.device(device)
    if name == AUTO:
        own = "cpu" if device.type == "cpu" else "triton"
        return load(
            "reference" if _missing_kernels(device, dtype) or device.type == "meta" else own
        )
    backend = load(name)
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"the cpu back end takes CPU tensors, got the device {device.type}")
    if name == "triton":
        if dtype == torch.float64:
            raise TypeError(f"the triton back end takes fp32, bf16 and fp16, got {dtype}")
        if device.type != "cuda" and not importlib.import_module("triton").knobs.runtime.interpret:
            raise ValueError(
                f"the triton back end takes GPU tensors, got the device {device.type}; "
                "to interpret its kernels, set TRITON_INTERPRET=1 before Python starts"
            )
    return backend


def for_features(x: Tensor, name: str) -> Backend:
    """`select` for a tensor. The GPUs of one machine may get different answers."""
    return select(name, "cpu" if x.is_cpu else x.device if x.is_cuda else x.device.type, x.dtype)


def for_indices(indices: Tensor, name: str | None = None) -> Backend:
    """The back end that surveys, sorts or compares a tensor. Unlike `select`, it refuses none."""
    device = "cpu" if indices.is_cpu else indices.device if indices.is_cuda else indices.device.type
    try:
        return select(name or _choice.name, device, torch.float32)
    except ValueError:  # A sampler on the CPU may feed the chosen back end on a GPU.
        return select(AUTO, device, torch.float32)


def missing_kernels(x: Tensor) -> str | None:
    """Why there are no kernels for this tensor's device and dtype, so that a layer should take
    PyG's path. None if there are, if `use_backend` has chosen, or on the meta device, where nothing
    runs. A fault that the user can mend also warns, once.
    """
    if _choice.name != AUTO:
        return None
    if torch.compiler.is_dynamo_compiling():
        return _missing_while_compiling(x.device, x.dtype) or None
    return _missing_kernels(x.device, x.dtype)


def plain() -> Backend:
    """The reference back end, which torch can differentiate and transform."""
    return load("reference")


def _check_triton() -> None:
    version = importlib.import_module("triton").__version__
    if tuple(map(int, version.split(".")[:2])) < (3, 4):
        raise ImportError(f"Triton {version} cannot compile its kernels")


@torch.compiler.assume_constant_result
def _missing_while_compiling(device: torch.device, dtype: torch.dtype) -> str:
    return _missing_kernels(device, dtype) or ""


@functools.cache
def _missing_kernels(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "meta":
        return None
    if device.type != "cpu" and (device.type != "cuda" or dtype == torch.float64):
        return f"there are no kernels for {dtype} on {device.type}"
    if (fault := _fault_of(device)) is not None:
        _warn_once(fault)
    return fault


@functools.cache
def _fault_of(device: torch.device) -> str | None:
    try:
        load("cpu" if device.type == "cpu" else "triton")
    except ImportError as error:
        return str(error)
    if device.type == "cpu":
        return None
    fault: str | None = importlib.import_module(f"{__name__}.triton.readiness").fault_of(device)
    return fault


@functools.cache
def _warn_once(fault: str) -> None:
    warnings.warn(
        f"nasc_kernels is on its slow path, PyG's for layers and plain PyTorch for ops: {fault}",
        stacklevel=1,
    )
