"""Passes arguments to the extension, which fills the structs of csrc/kernels.h field by field."""

from __future__ import annotations

import importlib
from typing import Any

import torch

# Loaded after torch, so that both use one pool of OpenMP threads.
_C = importlib.import_module("nasc_kernels._C")
_C.set_dtypes(torch.float64, torch.bfloat16, torch.float16)

INSTRUCTION_SET: str = _C.INSTRUCTION_SET
THREADED: bool = _C.THREADED
VECTOR_BYTES: int = _C.VECTOR_BYTES
PRODUCT_IS_FASTER: bool = _C.PRODUCT_IS_FASTER


def launch(kernel: str, *fields: Any) -> Any:
    # The count is read on every call: a forked DataLoader worker has its own, and no pool.
    return getattr(_C, kernel)(torch.get_num_threads(), *fields)
