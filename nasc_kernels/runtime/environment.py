"""The hardware, versions and back ends that a result was produced with."""

from __future__ import annotations

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from nasc_kernels import backends

_PACKAGES = ("nasc_kernels", "torch", "torch_geometric", "triton", "numpy", "dgl")


def describe() -> dict[str, Any]:
    """A JSON-ready description of this machine and installation."""
    return {
        "cpu": _cpu_name(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in _PACKAGES},
        "backends": {name: _state(name) for name in backends.NAMES},
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _state(name: str) -> str:
    try:
        return backends.load(name).status()
    except ImportError as error:
        return f"unavailable: {error}"
