"""Fused kernels behind PyTorch Geometric layers."""

from nasc_kernels import models, nn, ops
from nasc_kernels.backends import use_backend
from nasc_kernels.fusion.compare import compare
from nasc_kernels.fusion.swap import fuse, unfuse
from nasc_kernels.graph import Graph
from nasc_kernels.graph.cache import clear_cache
from nasc_kernels.runtime.records import record_calls

__all__ = [
    "Graph",
    "clear_cache",
    "compare",
    "fuse",
    "models",
    "nn",
    "ops",
    "record_calls",
    "unfuse",
    "use_backend",
]
