"""What a back end provides, in a file for each family of kernels. `reference/` specifies them.

The ops have checked all arguments. Tensors are contiguous and on one device, and any size but a
width may be zero. *Features* may each be fp32, bf16 or fp16, in any mixture, or all fp64.
Everything marked *wide* has the accumulation dtype: fp64 beside fp64 features, else fp32.
A `reuse` argument is a buffer of the result's shape and dtype that the back end may fill and
return; it may share memory with the input that its description names.
"""

from collections.abc import Hashable
from typing import Protocol

from nasc_kernels.backends.interface.attention import Attention, AttentionGrads, AttentionKernels
from nasc_kernels.backends.interface.dot_attention import DotAttentionKernels
from nasc_kernels.backends.interface.dropout import Dropout
from nasc_kernels.backends.interface.dtypes import cast, wide_dtype
from nasc_kernels.backends.interface.filters import FilterKernels
from nasc_kernels.backends.interface.messages import (
    ACTIVATIONS,
    MessageGrads,
    MessageKernels,
    Messages,
)
from nasc_kernels.backends.interface.outer import OuterKernels
from nasc_kernels.backends.interface.patterns import (
    MAX_EDGES,
    MAX_NODES,
    Csr,
    Cuts,
    Form,
    PatternKernels,
    Schedule,
    Sorting,
    Survey,
    Weighting,
)
from nasc_kernels.backends.interface.sampling import (
    ALL,
    Hop,
    Neighbours,
    SamplingKernels,
    block_survey,
)
from nasc_kernels.backends.interface.sums import SumKernels
from nasc_kernels.backends.interface.tails import Layer, Mix, TailKernels

__all__ = [
    "ACTIVATIONS",
    "ALL",
    "MAX_EDGES",
    "MAX_NODES",
    "Attention",
    "AttentionGrads",
    "Backend",
    "Csr",
    "Cuts",
    "Dropout",
    "Form",
    "Hop",
    "Layer",
    "MessageGrads",
    "Messages",
    "Mix",
    "Neighbours",
    "Schedule",
    "Sorting",
    "Survey",
    "Weighting",
    "block_survey",
    "cast",
    "wide_dtype",
]


class Backend(
    AttentionKernels,
    DotAttentionKernels,
    FilterKernels,
    MessageKernels,
    OuterKernels,
    PatternKernels,
    SamplingKernels,
    SumKernels,
    TailKernels,
    Hashable,
    Protocol,
):
    """A back end is a package with these names.

    `product` stands in for torch's, and `layer` and `layer_backward` for several kernels in a row.
    A back end without those takes them from `no_shortcuts.py`, whose `*_pays` tests answer False.
    """

    HAS_KERNELS: bool  # False if it is plain PyTorch.

    def status(self) -> str:
        """A few words for `python -m nasc_kernels`."""
