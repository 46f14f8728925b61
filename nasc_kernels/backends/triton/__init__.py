"""The GPU back end: Triton kernels, each in one file with its launcher."""

import torch

from nasc_kernels.backends.no_shortcuts import (
    layer,
    layer_backward,
    layer_pays,
    product,
    product_pays,
    scatter,
    scatter_pays,
)
from nasc_kernels.backends.triton.attention import attention
from nasc_kernels.backends.triton.attention_backward import attention_backward
from nasc_kernels.backends.triton.contents import same_contents
from nasc_kernels.backends.triton.csr import build
from nasc_kernels.backends.triton.dot_attention import dot_attention
from nasc_kernels.backends.triton.dot_attention_backward import dot_attention_backward
from nasc_kernels.backends.triton.edge_dot import edge_dot
from nasc_kernels.backends.triton.epilogue import epilogue, epilogue_backward
from nasc_kernels.backends.triton.filters import filter_pass
from nasc_kernels.backends.triton.gate import gate_backward
from nasc_kernels.backends.triton.messages import messages
from nasc_kernels.backends.triton.messages_backward import messages_backward
from nasc_kernels.backends.triton.outer import outer_sum, product_left, product_right
from nasc_kernels.backends.triton.propagate import propagate, propagate_mix
from nasc_kernels.backends.triton.readiness import fault_of
from nasc_kernels.backends.triton.sample import sample
from nasc_kernels.backends.triton.smooth import smooth
from nasc_kernels.backends.triton.survey import survey

HAS_KERNELS = True


def status() -> str:
    if not torch.cuda.is_available():
        return "installed, but there is no GPU"
    faults = [fault_of(torch.device("cuda", i)) for i in range(torch.cuda.device_count())]
    if len(set(faults)) == 1:
        return faults[0] or "ready"
    return "; ".join(f"cuda:{i}: {fault or 'ready'}" for i, fault in enumerate(faults))


__all__ = [
    "HAS_KERNELS",
    "attention",
    "attention_backward",
    "build",
    "dot_attention",
    "dot_attention_backward",
    "edge_dot",
    "epilogue",
    "epilogue_backward",
    "filter_pass",
    "gate_backward",
    "layer",
    "layer_backward",
    "layer_pays",
    "messages",
    "messages_backward",
    "outer_sum",
    "product",
    "product_left",
    "product_pays",
    "product_right",
    "propagate",
    "propagate_mix",
    "same_contents",
    "sample",
    "scatter",
    "scatter_pays",
    "smooth",
    "status",
    "survey",
]
