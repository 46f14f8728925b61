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
from nasc_kernels.backends.reference.csr import same_contents
from nasc_kernels.backends.triton.attention import attention
from nasc_kernels.backends.triton.attention_backward import attention_backward
from nasc_kernels.backends.triton.csr import build
from nasc_kernels.backends.triton.edge_dot import edge_dot
from nasc_kernels.backends.triton.epilogue import epilogue, epilogue_backward
from nasc_kernels.backends.triton.gate import gate_backward
from nasc_kernels.backends.triton.messages import messages
from nasc_kernels.backends.triton.messages_backward import messages_backward
from nasc_kernels.backends.triton.propagate import propagate, propagate_mix
from nasc_kernels.backends.triton.sample import sample
from nasc_kernels.backends.triton.survey import survey

HAS_KERNELS = True


def status() -> str:
    return "ready" if torch.cuda.is_available() else "installed, but there is no GPU"


__all__ = [
    "HAS_KERNELS",
    "attention",
    "attention_backward",
    "build",
    "edge_dot",
    "epilogue",
    "epilogue_backward",
    "gate_backward",
    "layer",
    "layer_backward",
    "layer_pays",
    "messages",
    "messages_backward",
    "product",
    "product_pays",
    "propagate",
    "propagate_mix",
    "same_contents",
    "sample",
    "scatter",
    "scatter_pays",
    "status",
    "survey",
]
