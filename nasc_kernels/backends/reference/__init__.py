"""Plain PyTorch: the specification, and the route for other devices and higher derivatives.

Every forward function is differentiable, so none of them writes to a `reuse` buffer.
"""

from nasc_kernels.backends.no_shortcuts import (
    layer,
    layer_backward,
    layer_pays,
    product,
    product_pays,
    scatter,
    scatter_pays,
)
from nasc_kernels.backends.reference.attention import attention, attention_backward
from nasc_kernels.backends.reference.csr import build, same_contents, survey
from nasc_kernels.backends.reference.dot_attention import dot_attention, dot_attention_backward
from nasc_kernels.backends.reference.epilogue import epilogue, epilogue_backward, gate_backward
from nasc_kernels.backends.reference.filters import filter_pass, smooth
from nasc_kernels.backends.reference.messages import messages, messages_backward
from nasc_kernels.backends.reference.outer import outer_sum, product_left, product_right
from nasc_kernels.backends.reference.propagate import edge_dot, propagate, propagate_mix
from nasc_kernels.backends.reference.sample import sample

HAS_KERNELS = False


def status() -> str:
    return "ready"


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
