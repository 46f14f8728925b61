"""What torch is doing around a call. Most of this it tells only through private names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_traced(tensor: Tensor) -> bool:
    """Whether something must see this call as a registered op: a compiler, a tracer or a mode."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.jit.is_tracing()
    )


def in_export() -> bool:
    # In older torch, `torch.compiler.is_exporting()` is also true under torch.compile.
    return torch.compiler._is_exporting_flag


def in_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_capture(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded into a CUDA graph instead of run."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def in_autocast() -> bool:
    return torch._C._is_any_autocast_enabled()


def emulated_cpu_dtypes() -> frozenset[torch.dtype]:
    """The half-precision dtypes that this CPU has no matrix instructions for."""
    tests = {
        torch.bfloat16: "_is_mkldnn_bf16_supported",
        torch.float16: "_is_mkldnn_fp16_supported",
    }
    present = torch.backends.mkldnn.is_available()
    return frozenset(
        dtype
        for dtype, name in tests.items()
        if not (present and getattr(torch.ops.mkldnn, name)())
    )


def for_keeps() -> AbstractContextManager[None]:
    """Make plain tensors that can outlive the caller's inference mode or transform."""
    return (
        _outside_modes() if torch.is_inference_mode_enabled() or in_transform() else nullcontext()
    )


@contextmanager
def _outside_modes() -> Iterator[None]:
    with torch._C._DisableFuncTorch(), torch.inference_mode(False), torch.no_grad():
        yield
