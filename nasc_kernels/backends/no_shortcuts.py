"""The optional kernels, for a back end that has none. Ops ask before they call one."""

from __future__ import annotations

from typing import NoReturn

from torch import Tensor


def scatter_pays(edges: int, x: Tensor) -> bool:
    return False


def product_pays(left: Tensor, cols: int) -> bool:
    return False


def layer_pays(rows: int, weight: Tensor) -> bool:
    return False


def _absent(*args: object, **keywords: object) -> NoReturn:
    raise RuntimeError("an op called a kernel whose `*_pays` test answers False")


scatter = product = layer = layer_backward = _absent
