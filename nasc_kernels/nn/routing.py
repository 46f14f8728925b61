"""The one place that decides between the kernels and PyG's own path."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.nn.aggr import MeanAggregation, SumAggregation
from torch_geometric.typing import SparseTensor

from nasc_kernels.graph import Graph
from nasc_kernels.ops.products import linear
from nasc_kernels.runtime.compat import in_autocast, in_transform, is_traced
from nasc_kernels.runtime.records import record_fallback

_STEPS = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")
_DRIVERS = ("propagate", "edge_updater")
_HOOKS = tuple(
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
)


def falls_back(
    conv: MessagePassing, base: type, x: Any, edge_index: Any, own_reason: str | None = None
) -> bool:
    """Whether this call must take PyG's path; if so, the reason is recorded.

    `base` is the class whose message passing the kernels compute, and `own_reason` a reason that
    only this kind of layer has. Options can change after construction, so each call asks anew.
    """
    reason = _layer_reason(conv, base) or _input_reason(conv, x, edge_index) or own_reason
    if reason is not None:
        record_fallback(f"{type(conv).__name__}: {reason}")
    return reason is not None


def for_pyg(edge_index: Any) -> Any:
    """The edges in a form that PyG's path takes."""
    return edge_index.edge_index if isinstance(edge_index, Graph) else edge_index


def takes_mean(conv: MessagePassing) -> bool:
    return _acts_as(conv.aggr_module, MeanAggregation)


def is_flipped(conv: MessagePassing) -> bool:
    return bool(conv.flow == "target_to_source")


def is_adjacency(edge_index: Any) -> bool:
    """Whether the edges come as a sparse `adj_t`."""
    if isinstance(edge_index, Tensor):
        return edge_index.layout != torch.strided
    return isinstance(edge_index, SparseTensor)


def is_plain_linear(module: torch.nn.Module | None) -> bool:
    """Whether reading this module's weights is the same as calling it. None counts as plain."""
    if module is None:
        return True
    stock = _acts_as(module, Linear) or _acts_as(module, torch.nn.Linear)
    watched = (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
    return stock and not watched and not _has_hooks(module) and _is_dense(module.weight)


def products_are_plain(lin: Any, lin_root: Any) -> bool:
    """Whether an op may compute `lin(h) + lin_root(x)` itself, from the weights."""
    plain = is_plain_linear(lin) and is_plain_linear(lin_root) and not in_autocast()
    return plain and (lin_root is None or lin_root.bias is None)


def project(lin: Any, x: Tensor) -> Tensor:
    """`lin(x)`, by a faster product than torch's where there is one."""
    direct = x.is_cpu and not is_traced(x) and is_plain_linear(lin)
    return linear(x, lin.weight, lin.bias) if direct else lin(x)


def is_plain_relu(module: Any) -> bool:
    return _acts_as(module, torch.nn.ReLU) and not _has_hooks(module)


def _has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _is_dense(weight: Any) -> bool:
    """A tensor subclass, such as a quantised weight, may define only what a linear layer calls."""
    return torch.compiler.is_compiling() or type(weight) in (Tensor, torch.nn.Parameter)


def _acts_as(module: torch.nn.Module | None, cls: Any) -> bool:
    # Not a test of the exact type: torch.export stands subclasses in for shared modules.
    inherited = isinstance(module, cls) and type(module).forward is cls.forward
    return inherited and "forward" not in module.__dict__


def _layer_reason(conv: MessagePassing, base: type) -> str | None:
    if conv.explain:
        return "explain is on"
    if conv.decomposed_layers != 1:
        return f"decomposed_layers is {conv.decomposed_layers}"
    if not (_acts_as(conv.aggr_module, SumAggregation) or takes_mean(conv)):
        return f"aggr is {conv.aggr}"
    for hooks in _HOOKS:
        if getattr(conv, hooks):
            return f"it has {hooks[1:]}"
    if _has_hooks(conv.aggr_module):
        return "aggr_module has hooks"
    cls = type(conv)
    for step in _STEPS:
        if getattr(cls, step) is not getattr(base, step) or step in conv.__dict__:
            return f"{step} is overridden"
    for driver in _DRIVERS:
        # PyG puts versions of these that it has generated on classes and instances.
        origin = getattr(conv if driver in conv.__dict__ else cls, driver).__module__
        if origin != MessagePassing.__module__ and not origin.endswith("_" + driver):
            return f"{driver} is overridden"
    return None


def _input_reason(conv: MessagePassing, x: Any, edge_index: Any) -> str | None:
    if in_transform():
        return "under a torch.func transform or forward-mode AD"
    pair = x if isinstance(x, (tuple, list)) else (x,)
    for features in pair:
        if isinstance(features, Tensor) and features.dim() > 2:
            return f"x has {features.dim()} dimensions"
    if conv.node_dim not in (0, -2):
        return f"node_dim is {conv.node_dim}"
    if is_adjacency(edge_index):
        if is_flipped(conv):
            return "adj_t with flow='target_to_source'"
        if isinstance(edge_index, Tensor) and edge_index.layout != torch.sparse_csr:
            return f"adj_t has the layout {edge_index.layout}"
        if edge_index.dim() != 2:
            return "adj_t has vector values or a batch dimension"
    return None
