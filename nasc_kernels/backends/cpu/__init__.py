"""Thin calls into the C++ kernels of csrc/."""

from nasc_kernels.backends.cpu.attention import attention, attention_backward
from nasc_kernels.backends.cpu.csr import build, same_contents, survey
from nasc_kernels.backends.cpu.dot_attention import dot_attention, dot_attention_backward
from nasc_kernels.backends.cpu.epilogue import epilogue, epilogue_backward, gate_backward
from nasc_kernels.backends.cpu.extension import INSTRUCTION_SET, THREADED
from nasc_kernels.backends.cpu.filters import filter_pass, smooth
from nasc_kernels.backends.cpu.layer import layer, layer_backward, layer_pays
from nasc_kernels.backends.cpu.messages import messages, messages_backward
from nasc_kernels.backends.cpu.outer import outer_sum, product_left, product_right
from nasc_kernels.backends.cpu.product import product, product_pays
from nasc_kernels.backends.cpu.propagate import (
    edge_dot,
    propagate,
    propagate_mix,
    scatter,
    scatter_pays,
)
from nasc_kernels.backends.reference.sample import sample

HAS_KERNELS = True


def status() -> str:
    return f"ready ({INSTRUCTION_SET}, {'OpenMP' if THREADED else 'one thread'})"


__all__ = [
    "HAS_KERNELS",
    "INSTRUCTION_SET",
    "THREADED",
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
