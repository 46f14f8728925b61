"""The whole models of the NASC and FDGATII papers."""

from nasc_kernels.models.fdgatii import FDGATII
from nasc_kernels.models.features import SparseFeatures
from nasc_kernels.models.gcnii import GCNII
from nasc_kernels.models.nasc import NASC
from nasc_kernels.models.sgformer_nasc import SGFormerNASC

__all__ = ["FDGATII", "GCNII", "NASC", "SGFormerNASC", "SparseFeatures"]
