"""A pattern with values: edge weights, their normalisation, and its gradient."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from nasc_kernels.backends.interface import Backend, Form, Weighting, wide_dtype
from nasc_kernels.graph.cache import note_growth
from nasc_kernels.graph.graph import Graph
from nasc_kernels.graph.pattern import Pattern, check_pattern, count_edges, count_loops, edge_tensor
from nasc_kernels.graph.prepare import (
    build_form,
    graph_of,
    looked_up,
    may_store,
    prepare_pattern,
    stays_unsorted,
)
from nasc_kernels.runtime.checks import FLOATS, check_beside
from nasc_kernels.runtime.compat import (
    PLAIN_TYPES,
    in_capture,
    in_export,
    in_transform,
    outside_modes,
)

# For a copy of constant weights that serves one call: its `weigh`, which backward needs again.
_weighed = WeakIdKeyDictionary()


class Matrix(NamedTuple):
    """The matrix that propagation multiplies by.

    Attributes:
        edge_weight: `[edges]`, or None for ones.
        sym: Divide by the roots of both ends' weighted in-degrees.
        mean: Divide by the target's number of edges.
        fill: The weight of an added loop, if there are weights.
        keep: Whether the values may be kept for later calls.
    """

    edge_weight: Tensor | None
    pattern: Pattern
    sym: bool
    mean: bool
    fill: float
    keep: bool


def make_matrix(
    pattern: Pattern,
    x: Tensor,
    edge_weight: Tensor | None = None,
    *,
    sym: bool = False,
    mean: bool = False,
    fill: float = 1.0,
) -> Matrix:
    """Check the weights against the edges, and take a copy that the caller cannot change."""
    if edge_weight is None:
        return Matrix(None, pattern, sym, mean, fill, True)
    check_beside("edge_weight", edge_weight, x, (count_edges(pattern),), FLOATS)
    is_constant = not (edge_weight.requires_grad or in_transform())
    if not isinstance(pattern.edges, Graph):
        # On a GPU, knowing them again would take a second wait.
        is_compiled = torch.compiler.is_dynamo_compiling() and not in_export()
        keep = is_constant and is_compiled and edge_weight.device.type == "cpu"
        return Matrix(edge_weight.clone(), pattern, sym, mean, fill, keep)
    is_constant = is_constant and type(edge_weight) in PLAIN_TYPES
    if is_constant and not in_capture(edge_weight):  # A replay may bring others in that memory.
        kept = pattern.edges._store.weights_for(edge_weight)
        if kept is not None:
            return Matrix(kept.copy, pattern, sym, mean, fill, True)
    copy = edge_weight.clone()
    if is_constant and sym:
        _weighed[copy] = {}
    return Matrix(copy, pattern, sym, mean, fill, False)


def check_matrix(matrix: Matrix, x: Tensor) -> None:
    """For a registered op, whose caller may pass anything."""
    check_pattern(matrix.pattern, x)
    if matrix.edge_weight is not None:
        check_beside("edge_weight", matrix.edge_weight, x, (count_edges(matrix.pattern),), FLOATS)
    if not matrix.fill > 0:
        raise ValueError(f"fill must be above 0, got {matrix.fill}")


def prepare(
    backend: Backend,
    matrix: Matrix,
    dtype: torch.dtype,
    transposed: bool = False,
    weighting: Weighting | None = None,
) -> Form:
    """The matrix or its transpose, for features of `dtype`. `weighting` spares a `weigh`."""
    weight, pattern, sym, mean, fill, keep = matrix
    wide = wide_dtype(dtype)
    if stays_unsorted(backend, pattern):
        return _form(backend, matrix, weigh(backend, matrix, wide), transposed)
    graph = graph_of(pattern)
    key = (backend, transposed, pattern.flip, pattern.loops, sym, mean, fill, wide)
    forms: dict[Hashable, Form] | None = graph._store.forms
    if weight is not None:
        # A program that was traced on constant weights says `keep` whatever it is given.
        kept = graph._store.weights_for(weight) if keep and not weight.requires_grad else None
        forms = None if kept is None else kept.forms
    if forms is not None and (form := forms.get(key)) is not None:
        return form
    if pattern.edges is not graph:
        matrix = matrix._replace(pattern=pattern._replace(edges=graph))
    if forms is None:
        return _form(backend, matrix, weighting or _weigh_once(backend, matrix, wide), transposed)
    with outside_modes():
        form = _form(backend, matrix, weigh(backend, matrix, wide), transposed)
    if may_store(graph):
        forms[key] = form
        note_growth(form.csr.col.nbytes)
    return form


def weigh(backend: Backend, matrix: Matrix, dtype: torch.dtype) -> Weighting:
    """The weights by id and the roots of the weighted degrees, which both directions share."""
    pattern, weight, root = matrix.pattern, None, None
    # A source that is no target has at most its own loop, as in the square graph.
    lone = 0.0 if pattern.loops == "keep" else 1.0
    if matrix.edge_weight is not None:
        weight = _weight_by_id(backend, pattern, matrix.edge_weight.to(dtype), matrix.fill)
        lone *= matrix.fill**-0.5
        if matrix.sym:
            degree = _row_sums(backend, pattern, weight)
            isolated = degree == 0
            root = degree.masked_fill(isolated, 1).rsqrt().masked_fill(isolated, 0)
    return Weighting(dtype, weight, matrix.sym, matrix.mean, root, lone)


def weight_gradient(
    backend: Backend, matrix: Matrix, grad_h: Tensor, x: Tensor
) -> tuple[Tensor, Weighting]:
    """The gradient of `edge_weight`, given that of `h = A x`, and the `weigh` that it took."""
    pattern = looked_up(matrix.pattern)
    matrix = matrix._replace(pattern=pattern)
    weighting, num_edges = weigh(backend, matrix, wide_dtype(x.dtype)), count_edges(pattern)
    csr = prepare_pattern(backend, pattern, False, True)
    assert csr.ids is not None and weighting.weight is not None and matrix.edge_weight is not None
    grad = backend.edge_dot(csr, grad_h, x)
    if matrix.sym or matrix.mean:
        scales = _form(backend, matrix, weighting._replace(weight=None), False).values
        assert scales is not None
        grad = grad * scales
    by_id = grad.new_zeros(csr.num_ids).index_copy_(0, csr.ids, grad)
    ends, other_ends = edge_tensor(pattern.edges)
    if weighting.root is not None:
        # A node's degree scales every entry of its row and of its column.
        terms = by_id * weighting.weight
        as_source = _row_sums(backend, pattern, terms, by_source=True)
        as_source = pad(as_source, (0, pattern.num_targets - pattern.num_sources))
        grad_degree = (_row_sums(backend, pattern, terms) + as_source) * weighting.root**2 / -2
        of_edges = grad_degree.index_select(0, ends if pattern.flip else other_ends)
        by_id += torch.cat([of_edges, grad_degree[: count_loops(pattern)]])
    grad = by_id[:num_edges]
    if pattern.loops in ("replace", "complete") and graph_of(pattern)._survey.num_loops:
        is_loop = ends == other_ends
        of_loops = by_id[num_edges:][ends * is_loop] if pattern.loops == "complete" else 0.0
        grad = torch.where(is_loop, of_loops, grad)
    return grad.to(matrix.edge_weight.dtype, copy=True), weighting


def _weigh_once(backend: Backend, matrix: Matrix, dtype: torch.dtype) -> Weighting:
    copy = matrix.edge_weight
    known = _weighed.get(copy) if _weighed and not in_transform() else None
    if known is None:
        return weigh(backend, matrix, dtype)
    if (weighting := known.get((backend, dtype))) is None:
        weighting = weigh(backend, matrix, dtype)
        # An entry that held its own key would never go.
        weighting = weighting._replace(weight=None) if weighting.weight is copy else weighting
        known[backend, dtype] = weighting
    return weighting._replace(weight=copy) if weighting.weight is None else weighting


def _form(backend: Backend, matrix: Matrix, weighting: Weighting, transposed: bool) -> Form:
    pattern, has_weights = matrix.pattern, weighting.weight is not None
    if not (has_weights or matrix.sym or matrix.mean):
        return build_form(backend, pattern, transposed, False, None)
    if has_weights:  # Sorted apart, since the values may belong to a transform that soon ends.
        prepare_pattern(backend, pattern, transposed, True)
    if transposed and (matrix.sym or matrix.mean):
        by_target = prepare_pattern(backend, pattern, False, has_weights)
        weighting = weighting._replace(target_rowptr=by_target.rowptr)
    return build_form(backend, pattern, transposed, has_weights, weighting)


def _weight_by_id(backend: Backend, pattern: Pattern, weight: Tensor, fill: float) -> Tensor:
    if pattern.loops == "keep":
        return weight
    num_loops, is_traced = count_loops(pattern), stays_unsorted(backend, pattern)
    if pattern.loops != "complete" or not (is_traced or graph_of(pattern)._survey.num_loops):
        return pad(weight, (0, num_loops), value=fill)
    ends, other_ends = edge_tensor(pattern.edges)
    # One spare place takes the writes of the edges that are no loops.
    places = torch.where(ends == other_ends, ends, num_loops).long()
    fills = weight.new_full((num_loops + 1,), fill)
    if is_traced:  # `_last_wins` would fix in the program whether the weights have a gradient.
        return torch.cat([weight, fills.index_put((places,), weight)[:-1]])
    return torch.cat([weight, _last_wins(fills, places, weight)[:-1]])


def _row_sums(backend: Backend, pattern: Pattern, by_id: Tensor, by_source: bool = False) -> Tensor:
    matrix = Matrix(None, pattern, False, False, 1.0, False)
    csr, values = _form(backend, matrix, Weighting(by_id.dtype, by_id), by_source)
    ones = torch.ones((csr.num_cols, 1), dtype=by_id.dtype, device=by_id.device)
    return backend.propagate(csr, values, ones, by_id.dtype).view(-1)


def _last_wins(target: Tensor, index: Tensor, source: Tensor) -> Tensor:
    """`target[index] = source`, repeatably. As in PyG, each writer gets its place's gradient."""
    order = torch.arange(index.numel(), device=index.device)
    last = torch.zeros_like(target, dtype=torch.int64).scatter_reduce(0, index, order, "amax")
    agreed = source.detach()[last[index]]
    if source.requires_grad or in_transform():
        agreed = agreed + (source - source.detach())
    return target.index_put((index,), agreed)
