"""How much memory a call takes, and whether it ran out."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels.runtime.compat import is_view_of_parameter

_OUT_OF_MEMORY = (
    "bad_alloc",
    "can't allocate memory",
    "not enough memory",
    "out of memory",
    "size calculation overflowed",
)


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a plain RuntimeError on a CPU, so only its words tell."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


class MemoryUse(NamedTuple):
    """Bytes that torch's allocator held, above what it held before a call."""

    peak: int
    kept: int  # After the call, while its result is alive.


def memory_use(call: Callable[[], object], device: torch.device | str) -> MemoryUse:
    device = torch.device(device)
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _result = call()
        torch.cuda.synchronize(device)
        peak, after = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
        return MemoryUse(peak - before, after - before)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces itself on stderr.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _result = call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    held = list(accumulate((event.nbytes() for event in events), initial=0))
    return MemoryUse(max(held), held[-1])


def peak_memory(call: Callable[[], object], device: torch.device | str) -> int:
    """The most bytes that torch's allocator held during `call`, above what it held before."""
    return memory_use(call, device).peak


def saved_bytes(call: Callable[[], object]) -> int:
    """The bytes that `call` saves for backward, each buffer once.

    Inputs count. Parameters, and the graph's indices and sparse matrices, are left out.
    """
    buffers: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        is_parameter = isinstance(tensor, torch.nn.Parameter) or is_view_of_parameter(tensor)
        is_graph = tensor.layout != torch.strided or tensor.dtype in (torch.int32, torch.int64)
        if not is_graph and not is_parameter:
            buffers[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(buffer.nbytes() for buffer in buffers.values())
