"""Checks of the arguments that the models' constructors share."""

from __future__ import annotations

from numbers import Integral

from nasc_kernels.runtime.checks import check_fraction


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not (isinstance(size, Integral) and size > 0):
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def check_fractions(**fractions: float) -> None:
    for name, fraction in fractions.items():
        check_fraction(name, fraction)
