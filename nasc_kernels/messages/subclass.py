"""Pickles of fused modules without a twin name `new_layer` in this module, so it must stay."""

from nasc_kernels.capture.subclass import new_layer

__all__ = ["new_layer"]
