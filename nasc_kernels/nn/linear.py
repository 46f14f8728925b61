"""A layer's dense parts: when their weights may be read instead of calling them, and products."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import Linear

from nasc_kernels.ops.products import linear
from nasc_kernels.routing.decision import acts_as
from nasc_kernels.runtime.compat import (
    PLAIN_TYPES,
    has_global_hooks,
    has_hooks,
    in_autocast,
    is_traced,
    own_parameters,
)


def is_plain_linear(module: torch.nn.Module | None) -> bool:
    """Whether reading this module's weights is the same as calling it. None counts as plain."""
    if module is None:
        return True
    stock = acts_as(module, Linear) or acts_as(module, torch.nn.Linear)
    if not stock or has_global_hooks() or has_hooks(module):
        return False
    stored = own_parameters(module)
    if "weight" not in stored or "bias" not in stored:
        return False
    # A tensor subclass, such as a quantised weight, may define only what a linear layer calls.
    return torch.compiler.is_compiling() or type(stored["weight"]) in PLAIN_TYPES


def products_are_plain(x: Tensor, lin: Linear, lin_root: Linear | None) -> bool:
    """Whether an op may compute `lin(h) + lin_root(x)` itself, from the weights."""
    plain = is_plain_linear(lin) and is_plain_linear(lin_root) and not in_autocast(x)
    return plain and (lin_root is None or own_parameters(lin_root)["bias"] is None)


def is_plain_relu(module: object) -> bool:
    return (
        isinstance(module, torch.nn.ReLU)
        and acts_as(module, torch.nn.ReLU)
        and not has_hooks(module)
    )


def project(lin: Linear, x: Tensor) -> Tensor:
    """`lin(x)`, by a faster product than torch's where there is one."""
    if is_traced(x) or not is_plain_linear(lin):
        return lin(x)
    stored = own_parameters(lin)
    return (linear if x.is_cpu else functional.linear)(x, stored["weight"], stored["bias"])
