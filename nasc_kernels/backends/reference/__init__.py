"""Plain PyTorch: the specification, and the route for other devices and higher derivatives.

Every forward function is differentiable, so none of them writes to a `reuse` buffer.
"""

from nasc_kernels.backends.reference.attention import attention, attention_backward
from nasc_kernels.backends.reference.csr import build_csr, degree_scale, edge_values
from nasc_kernels.backends.reference.epilogue import epilogue, epilogue_backward, gate_backward
from nasc_kernels.backends.reference.propagate import edge_dot, propagate, propagate_mix

NAME = "reference"

__all__ = [
    "attention",
    "attention_backward",
    "build_csr",
    "degree_scale",
    "edge_dot",
    "edge_values",
    "epilogue",
    "epilogue_backward",
    "gate_backward",
    "propagate",
    "propagate_mix",
]
