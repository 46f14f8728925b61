"""A call's route, and the checks that twins and edge programs share."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from nasc_kernels import backends
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.runtime import compat


class Route(Enum):
    TWIN = auto()  # The layer's own kernels.
    EDGE_PROGRAM = auto()  # PyG's code, whose messages may still reach a kernel.
    STOCK = auto()  # PyG's code as it is.


class Decision(NamedTuple):
    """A route, and what kept the call off the one before it in `Route`."""

    route: Route
    reason: Reason | None = None


def tracer_reason() -> Reason | None:
    """Why this call may use nothing but torch's own operations."""
    stated = compat.portable_reason()
    return None if stated is None else Why.PORTABLE(stated)


def transform_reason() -> Reason | None:
    return Why.TRANSFORM() if compat.in_transform() else None


def kernels_reason(x: Tensor) -> Reason | None:
    """The reference back end is slower than PyG, so only `use_backend` leads a layer to it."""
    stated = backends.missing_kernels(x)
    return None if stated is None else Why.NO_BACKEND(stated)


def meta_reason(x: Tensor) -> Reason | None:
    """Only a twin's ops can work out their shapes on the meta device."""
    return Why.META(x.dtype) if x.is_meta and backends.chosen() == backends.AUTO else None


def pyg_only_reason(conv: MessagePassing) -> Reason | None:
    """Why someone must see this layer's messages as PyG makes them."""
    if conv.explain:
        return Why.EXPLAIN()
    if conv.decomposed_layers != 1:
        return Why.DECOMPOSED(conv.decomposed_layers)
    if kind := compat.message_hooks(conv):
        return Why.MESSAGE_HOOKS(kind)
    aggregation = compat.part(conv, "aggr_module")
    if isinstance(aggregation, torch.nn.Module) and compat.has_hooks(aggregation):
        return Why.HOOKS("aggr_module")
    return None


def acts_as(module: object, cls: type[torch.nn.Module]) -> bool:
    # Not a test of the exact type: torch.export stands subclasses in for shared modules.
    inherited = isinstance(module, cls) and type(module).forward is cls.forward
    return inherited and "forward" not in module.__dict__


def is_pygs(driver: Callable[..., Any], name: str) -> bool:
    """Whether this `propagate` or `edge_updater` is PyG's own, or one that it has generated."""
    origin = driver.__module__
    return bool(origin == MessagePassing.__module__ or origin.endswith("_" + name))
