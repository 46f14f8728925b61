"""Lends a `Graph`'s edges as a tensor to code that takes nothing else, and knows them again."""

from __future__ import annotations

import weakref
from typing import cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric import EdgeIndex

from nasc_kernels.graph.graph import Graph
from nasc_kernels.graph.pattern import for_pyg
from nasc_kernels.graph.store import view_of
from nasc_kernels.runtime.compat import (
    has_memory,
    in_capture,
    is_traced,
    is_untouched,
    outside_modes,
    watched,
)
from nasc_kernels.runtime.replay import backend_for

_loans = WeakIdKeyDictionary()


def as_tensors(
    args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """A call's arguments with a tensor for each `Graph`, also among the values of a dict."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, (Graph, dict)):
            break
    else:
        return args, kwargs
    return tuple([_lent(each) for each in args]), {k: _lent(each) for k, each in kwargs.items()}


def is_lent(edge_index: Tensor) -> bool:
    """Whether this tensor came from a `Graph`, whatever it holds now."""
    return not torch.compiler.is_compiling() and bool(_loans) and edge_index in _loans


def lender_of(edge_index: Tensor) -> Graph | None:
    """The graph that this tensor was lent from, if it still holds that graph's edges.

    A GPU is waited for only if the borrower has written to the tensor, or has taken its address.
    """
    if torch.compiler.is_compiling() or not _loans or (loan := _loans.get(edge_index)) is None:
        return None
    graph, storage, view = loan
    edges = edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index
    if storage() is not edges.untyped_storage() or view != view_of(edges):
        return None
    if is_untouched(edges):
        return graph
    if in_capture(edges) or not has_memory(edges):
        return None
    return graph if backend_for(edges).same_contents([(edges, graph._edges)])[0] else None


def _lent(value: object) -> object:
    if isinstance(value, dict) and any(isinstance(each, Graph) for each in value.values()):
        return {key: _lent(each) for key, each in value.items()}
    return lend(value) if isinstance(value, Graph) else value


def lend(graph: Graph) -> Tensor:
    """The edges as a tensor that `lender_of` knows again, with its sizes if they differ."""
    if torch.compiler.is_compiling():
        return cast(Tensor, for_pyg(graph, sized=True))
    with outside_modes():
        plain, sizes = graph.edge_index, graph._sizes
        # On the CPU a comparison is cheap, and some operations refuse watched memory.
        if not (plain.is_cpu or is_traced(plain)):
            plain = watched(plain)
        edges = plain if sizes[0] == sizes[1] else EdgeIndex(plain, sparse_size=sizes)
    _loans[edges] = graph, weakref.ref(plain.untyped_storage()), view_of(plain)
    return edges
