"""The whole models of the NASC and FDGATII papers, and their baselines."""

from nasc_kernels.models.fdgatii import FDGATII
from nasc_kernels.models.features import SparseFeatures
from nasc_kernels.models.gcnii import GCNII
from nasc_kernels.models.nasc import NASC
from nasc_kernels.models.plain import GCN, GraphSAGE
from nasc_kernels.models.sgformer import SGFormer
from nasc_kernels.models.sgformer_nasc import SGFormerNASC

__all__ = [
    "FDGATII",
    "GCN",
    "GCNII",
    "NASC",
    "GraphSAGE",
    "SGFormer",
    "SGFormerNASC",
    "SparseFeatures",
]
