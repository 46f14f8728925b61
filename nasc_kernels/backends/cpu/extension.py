"""Passes arguments to the extension, which fills the structs of csrc/kernels.h field by field."""

from __future__ import annotations

import importlib
import os
import zlib
from pathlib import Path
from typing import Any

import torch


def _check_is_current(extension: Any, source: Path) -> None:
    """An editable install keeps its binary when the checkout moves on to other argument structs."""
    if not (source / "vector" / "sweep.h").is_file():
        return
    interface = b"".join(path.read_bytes() for path in sorted(source.glob("*.h")))
    if getattr(extension, "INTERFACE", None) != zlib.crc32(interface):
        raise ImportError(f"it was built from another version of {source}")


def _check_setting() -> None:
    name = os.environ.get("NASC_INSTRUCTION_SET")
    if name and name not in ("baseline", "avx2", "avx512"):
        raise ValueError(f"NASC_INSTRUCTION_SET is {name!r}; use baseline, avx2 or avx512")


_check_setting()
# Loaded after torch, so that both use one pool of OpenMP threads.
_C = importlib.import_module("nasc_kernels._C")
_check_is_current(_C, Path(__file__).parents[3] / "csrc")
_C.set_dtypes(torch.float64, torch.bfloat16, torch.float16)

INSTRUCTION_SET: str = _C.INSTRUCTION_SET
THREADED: bool = _C.THREADED
VECTOR_BYTES: int = _C.VECTOR_BYTES
PRODUCT_IS_FASTER: bool = _C.PRODUCT_IS_FASTER


def launch(kernel: str, *fields: Any) -> Any:
    # The count is read on every call: a forked DataLoader worker has its own, and no pool.
    return getattr(_C, kernel)(torch.get_num_threads(), *fields)
