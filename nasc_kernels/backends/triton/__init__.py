"""The GPU back end: Triton kernels, each in one file with its launcher."""

from nasc_kernels.backends.reference.csr import build_csr, degree_scale, edge_values
from nasc_kernels.backends.triton.attention import attention
from nasc_kernels.backends.triton.attention_backward import attention_backward
from nasc_kernels.backends.triton.edge_dot import edge_dot
from nasc_kernels.backends.triton.epilogue import epilogue, epilogue_backward
from nasc_kernels.backends.triton.gate import gate_backward
from nasc_kernels.backends.triton.propagate import propagate, propagate_mix

NAME = "triton"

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
