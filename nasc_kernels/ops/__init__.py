"""Differentiable fused functions on a `Graph` or an `edge_index`, for layers of your own."""

from nasc_kernels.ops.aggregate import aggregate
from nasc_kernels.ops.attention import gat_aggregate, gatv2_aggregate
from nasc_kernels.ops.edge_dot import edge_dot
from nasc_kernels.ops.messages import edge_aggregate
from nasc_kernels.ops.nasc_propagate import nasc_propagate
from nasc_kernels.ops.skip_mix import skip_mix
from nasc_kernels.ops.spmm import spmm

__all__ = [
    "aggregate",
    "edge_aggregate",
    "edge_dot",
    "gat_aggregate",
    "gatv2_aggregate",
    "nasc_propagate",
    "skip_mix",
    "spmm",
]
