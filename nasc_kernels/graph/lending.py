"""Lends a `Graph`'s edges as a tensor to code that takes nothing else, and knows them again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nasc_kernels.graph.graph import Graph
from nasc_kernels.graph.pattern import for_pyg
from nasc_kernels.runtime.compat import outside_modes, version_of

_lenders = WeakIdKeyDictionary()


def as_tensors(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments with a tensor for each `Graph`, also among the values of a dict."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, (Graph, dict)):
            break
    else:
        return args, kwargs
    return tuple([_lent(each) for each in args]), {k: _lent(each) for k, each in kwargs.items()}


def lender_of(edge_index: Tensor) -> Graph | None:
    """The graph that this tensor was lent from, if it has not been changed since."""
    if torch.compiler.is_compiling() or not _lenders:
        return None
    graph, version = _lenders.get(edge_index, (None, None))
    return graph if graph is not None and version == version_of(edge_index) else None


def _lent(value: Any) -> Any:
    if isinstance(value, dict) and any(isinstance(each, Graph) for each in value.values()):
        return {key: _lent(each) for key, each in value.items()}
    if not isinstance(value, Graph):
        return value
    if torch.compiler.is_compiling():
        return for_pyg(value, sized=True)
    with outside_modes():
        edges = for_pyg(value, sized=True)
    assert isinstance(edges, Tensor)
    _lenders[edges] = value, version_of(edges)
    return edges
