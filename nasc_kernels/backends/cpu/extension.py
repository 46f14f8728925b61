"""Passes arguments to the extension, as tuples of the fields of the structs in csrc/kernels.h."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Dropout, Mix
from nasc_kernels.graph import Csr

# Loaded after torch, so that both use one pool of OpenMP threads.
_C = importlib.import_module("nasc_kernels._C")

INSTRUCTION_SET: str = _C.INSTRUCTION_SET
THREADED: bool = _C.THREADED

_DTYPES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3, torch.uint8: 0}


def launch(kernel: str, *fields: Any) -> Any:
    # The count is read on every call: a forked DataLoader worker has its own, and no pool.
    return getattr(_C, kernel)(torch.get_num_threads(), *map(_plain, fields))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.data_ptr(), _DTYPES[value.dtype], value.numel()
    if isinstance(value, Csr):
        return value.rowptr.data_ptr(), value.col.data_ptr(), address(value.ids), value.num_rows
    if isinstance(value, Dropout):
        return True, int(value.seed), value.threshold, value.scale
    if isinstance(value, Mix):
        by_channel = value.logits is not None and value.logits.dim() == 2
        return *map(_plain, value[:3]), by_channel, value.a, value.b
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value
