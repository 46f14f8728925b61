"""`record_calls`: which calls ran on a kernel, and why the others did not."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels.runtime.compat import in_export


class Way(Enum):
    """How an edge program made a sum or a tensor."""

    KERNEL = "on a kernel"
    BLOCKS = "in blocks"
    WHOLE = "on all edges at once"


class Explanation(NamedTuple):
    """What the edge program of one module's call got.

    Attributes:
        rewrites: The names of the rewrites that were made.
        reason: What kept some of it off the kernels and blocks, if that matters.
    """

    module: str
    ways: tuple[Way, ...]
    rewrites: tuple[str, ...]
    reason: object | None

    def __str__(self) -> str:
        words = " and ".join(way.value for way in self.ways)
        return words + (f", after {', '.join(self.rewrites)}" if self.rewrites else "")


@dataclass(eq=False)
class CallRecord:
    """The value of `record_calls()`.

    Attributes:
        fused: The number of layer and op calls that ran on a C++ or Triton kernel, or in blocks.
        fallbacks: The reason for each call that did not.
        programs: What each edge program got.
    """

    fused: int = 0
    fallbacks: list[str] = field(default_factory=list)
    programs: list[Explanation] = field(default_factory=list)


class _Open(threading.local):
    def __init__(self) -> None:
        self.records: list[CallRecord] = []


_open = _Open()


@contextmanager
def record_calls() -> Iterator[CallRecord]:
    """Count this thread's forward calls that ran on a kernel, and list why others fell back."""
    record, records = CallRecord(), _open.records
    records.append(record)
    try:
        yield record
    finally:
        records.remove(record)


def is_recording() -> bool:
    """Whether a reason may be read. Compiled code finds that out only when it runs."""
    return torch.compiler.is_compiling() or bool(_open.records)


def record_fused() -> None:
    for record in _open.records:
        record.fused += 1


def record_program(explanation: Explanation) -> None:
    for record in _open.records:
        record.programs.append(explanation)


def record_fallback(reason: str) -> None:
    if not torch.compiler.is_compiling():
        _append(_token, reason)
    elif not in_export():
        # Traced Python runs only once. An op that claims to write to a tensor runs on every call.
        torch.ops.nasc_kernels.record_fallback(_token, reason)


def _append(token: Tensor, reason: str) -> None:
    for record in _open.records:
        record.fallbacks.append(reason)


with torch.inference_mode(False):
    _token = torch.zeros(1, device="cpu")

torch.library.custom_op("nasc_kernels::record_fallback", _append, mutates_args=["token"])
