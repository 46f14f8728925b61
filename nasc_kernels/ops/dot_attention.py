"""Dot attention in one pass, with optional edge terms in the key and the value.

A term that is a linear map of edge features is projected on the nodes: `q . K e = (Kᵀ q) . e`, and
`Σ p V e = V Σ p e`. The kernels then read one row of features for all heads. Backward keeps each
edge's scores `[edges, heads]`, the softmax's statistics, and the sums `Σ p e`.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, cast, wide_dtype
from nasc_kernels.backends.interface.dot_attention import DotAttention
from nasc_kernels.backends.memory import empty
from nasc_kernels.graph.pattern import Pattern, count_edges
from nasc_kernels.graph.prepare import looked_up, prepare_pattern
from nasc_kernels.ops.messages import check_plain_pattern
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.compat import in_autocast, in_capture, in_transform
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors
from nasc_kernels.runtime.registration import register

_AXES = ("nodes", "heads", "channels")
_MODERATE = 2.0**24
_COST_OF_A_FLOAT = 24  # Of writing one to memory and reading it back, in multiply-adds.


class EdgeTerm(NamedTuple):
    """What an edge adds to its source's key or value."""

    features: Tensor  # [E, D] by edge number; without `weight`, the term itself, [E, H, C]
    weight: Tensor | None  # [H * C, D], as in F.linear(features, weight).view(E, H, C)


def dot_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    scale: float = 1.0,
    *,
    key_term: EdgeTerm | None = None,
    value_term: EdgeTerm | None = None,
    bias: Tensor | None = None,
    keep: Tensor | None = None,
) -> Tensor:
    """`out[i] = Σ softmax(score) keep[e] (value[j] + value term)`, over the edges e: j → i.

    The score is `scale query[i] · (key[j] + key term) + bias[e]`, for each head.

    Args:
        query: `[targets, heads, channels]`.
        key: `[sources, heads, channels]`.
        value: `[sources, heads, value channels]`.
        pattern: The edges, which keep their self-loops.
        scale: The product's factor.
        key_term: Added to the key.
        value_term: Added to the value. Tensors that are also the key's are read once.
        bias: `[edges, heads]`. It may be -inf; a target with nothing else gets NaN, as in PyG.
        keep: `[edges, heads]`, such as a dropout mask. It gets no gradient.

    Returns:
        `[targets, heads, value channels]`, which is 0 for a target without edges. Its dtype is the
        widest of the operands', where a projected term has the dtype that `F.linear` would give.
    """
    _check_nodes(query, key, value, pattern)
    checks.check_number("scale", scale)
    edges, wide = count_edges(pattern), wide_dtype(query.dtype)
    dtypes = [query.dtype, key.dtype, value.dtype]
    for name, factor in (("bias", bias), ("keep", keep)):
        if factor is not None:
            checks.check_beside(name, factor, query, (edges, query.size(1)))
            dtypes.append(factor.dtype)
    for name, term, nodes in (("key_term", key_term, key), ("value_term", value_term, value)):
        if term is not None:
            _check_term(f"{name}.features", f"{name}.weight", *term, nodes, edges)
            dtypes.append(_dtype_of(term))
    key_edge, key_weight = _placed(key_term, key, pattern)
    if key_term and value_term and all(a is b for a, b in zip(key_term, value_term, strict=True)):
        value_edge, value_weight = key_edge, key_weight
    else:
        value_edge, value_weight = _placed(value_term, value, pattern)
    is_shared = key_edge is not None and value_edge is key_edge
    key_edge, key_weight = _in_whole_vectors(key_edge, key_weight)
    value_edge, value_weight = _in_whole_vectors(None if is_shared else value_edge, value_weight)
    tensors = _distinct(
        *(query, key, value, key_edge, value_edge),
        *(None if t is None else cast(t, wide) for t in (bias, key_weight, value_weight)),
    )
    args = _Args._make(
        [
            *tensors,
            None if keep is None else cast(keep.detach(), wide),
            pattern,
            float(scale),
            is_shared,
            torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors),
            functools.reduce(torch.promote_types, dtypes),
            backends.chosen(),
        ]
    )
    out = _op(args)[0]
    assert out is not None
    return out


def pays_on_nodes(targets: int, edges: int, channels: int, features: int) -> bool:
    """Whether a term is better projected for each target than made for each edge.

    It must take less time, and no more than twice the memory.
    """
    if type(targets) is not int or type(edges) is not int or torch.compiler.is_compiling():
        return features > 0  # A comparison would narrow the range of a dynamic size.
    on_nodes = features * (targets * (channels + _COST_OF_A_FLOAT) + edges)
    on_edges = edges * channels * (features + _COST_OF_A_FLOAT)
    return 0 < on_nodes < on_edges and targets * features <= 2 * edges * channels


def _placed(
    term: EdgeTerm | None, nodes: Tensor, pattern: Pattern
) -> tuple[Tensor | None, Tensor | None]:
    """The term as the op takes it: as it is, or made for each edge."""
    if term is None or term.weight is None:
        return term or (None, None)
    features, weight = term.features, term.weight
    sizes = pattern.num_targets, features.size(0), nodes.size(2), features.size(1)
    if pays_on_nodes(*sizes) and _is_moderate(features, weight):
        return term
    dtype = _dtype_of(term)
    made = functional.linear(cast(features, dtype), cast(weight, dtype))
    return made.unflatten(1, nodes.shape[1:]), None


def _is_moderate(features: Tensor, weight: Tensor) -> bool:
    """Whether the products keep to fp32's range in either order. On a GPU this waits."""
    if (
        torch.compiler.is_compiling()
        or in_transform()
        or in_capture(weight)
        or not features.numel()
    ):
        return True
    ends = torch.stack([*features.detach().aminmax(), *weight.detach().aminmax()]).tolist()
    largest = [max(-least, most) for least, most in (ends[:2], ends[2:])]
    return all(size == 0 or 1 / _MODERATE <= size <= _MODERATE for size in largest)


def _in_whole_vectors(
    features: Tensor | None, weight: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """A few features get zeros up to 8 or 16 columns, which a CPU reads and multiplies faster."""
    if weight is None or not weight.is_cpu or weight.size(1) > 16 or weight.size(1) % 8 == 0:
        return features, weight
    zeros = (0, -weight.size(1) % 8)
    padded = None if features is None else functional.pad(features, zeros)
    return padded, functional.pad(weight, zeros)


def _dtype_of(term: EdgeTerm) -> torch.dtype:
    features, weight = term
    if weight is None:
        return features.dtype
    if features.dtype != torch.float64 and in_autocast(features):
        return torch.get_autocast_dtype(features.device.type)
    return torch.promote_types(features.dtype, weight.dtype)


def _distinct(*tensors: Tensor | None) -> list[Tensor | None]:
    """An alias in place of each repeat, since a compiler refuses one tensor as two arguments."""
    return [
        t.view_as(t) if t is not None and any(t is earlier for earlier in tensors[:i]) else t
        for i, t in enumerate(tensors)
    ]


class _Args(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    key_edge: Tensor | None
    value_edge: Tensor | None
    bias: Tensor | None
    key_weight: Tensor | None
    value_weight: Tensor | None
    keep: Tensor | None
    pattern: Pattern
    scale: float
    is_shared: bool  # Whether `key_edge` is the value's too.
    with_scores: bool  # Without them, backward runs forward again.
    out_dtype: torch.dtype
    backend: str


def _check_nodes(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> None:
    checks.check_features("query", query, _AXES, pattern.num_targets)
    checks.check_beside("key", key, query, (None, *query.shape[1:]))
    check_plain_pattern(pattern, key)
    checks.check_features("value", value, _AXES)
    checks.check_beside("value", value, query, (*key.shape[:2], None))


def _check_term(
    name: str,
    weight_name: str,
    edge: Tensor | None,
    weight: Tensor | None,
    nodes: Tensor,
    edges: int,
) -> None:
    _, heads, channels = nodes.shape
    checks.check_beside(
        name, edge, nodes, (edges, heads, channels) if weight is None else (edges, None)
    )
    if edge is not None and weight is not None:
        checks.check_beside(weight_name, weight, nodes, (heads * channels, edge.size(1)))


def _check(a: _Args) -> None:
    _check_nodes(a.query, a.key, a.value, a.pattern)
    edges, wide = count_edges(a.pattern), (wide_dtype(a.query.dtype),)
    if a.is_shared and (a.key_edge is None or a.value_edge is not None):
        raise ValueError("is_shared needs key_edge, and takes no value_edge")
    for side, nodes, edge, weight in (
        ("key", a.key, a.key_edge, a.key_weight),
        ("value", a.value, a.key_edge if a.is_shared else a.value_edge, a.value_weight),
    ):
        if edge is not None or weight is not None:
            _check_term(f"{side}_edge", f"{side}_weight", edge, weight, nodes, edges)
        if weight is not None:
            checks.check_beside(f"{side}_weight", weight, nodes, (None, None), wide)
            checks.check_width(f"the width of {side}_edge", weight.size(1))
    for name, factor in (("bias", a.bias), ("keep", a.keep)):
        checks.check_optional(name, factor, a.query, (edges, a.query.size(1)), wide)
    checks.check_out_dtype(a.out_dtype, a.query)


def _outputs(a: _Args) -> list[Output | None]:
    (targets, heads, _), wide = a.query.shape, wide_dtype(a.query.dtype)
    return [
        Output((targets, heads, a.value.size(2)), a.out_dtype),
        None if a.value_weight is None else Output((targets, heads, a.value_weight.size(1)), wide),
        Output((count_edges(a.pattern), heads), wide) if a.with_scores else None,
        Output((targets, heads, 2), wide),
    ]


def _inputs(backend: Backend, a: _Args, with_edge_query: bool) -> DotAttention:
    edge_query = None
    if a.key_weight is not None and with_edge_query:
        edge_query = _to_features(backend, a.query, a.key_weight)
    return DotAttention(*a[:6], edge_query, a.keep, a.scale, a.is_shared)


def _forward(backend: Backend, a: _Args) -> Tensors:
    inputs = _inputs(backend, a, True)
    csr = prepare_pattern(backend, a.pattern, False, a.with_scores or inputs.reads_by_edge)
    dtype = a.out_dtype if a.value_weight is None else a.value_weight.dtype
    out, edge_sums, scores, stats = backend.dot_attention(csr, inputs, dtype, a.with_scores)
    if edge_sums is not None and a.value_weight is not None:
        out = cast(_add_projected(backend, out, edge_sums, a.value_weight), a.out_dtype)
    return out, edge_sums, scores, stats


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (edge_sums, scores, stats), (grad,), pattern = outputs, grads, looked_up(a.pattern)
    if not a.with_scores:
        _, edge_sums, scores, stats = _forward(backend, a._replace(with_scores=True))
    assert scores is not None and stats is not None and grad is not None
    found = backend.dot_attention_backward(
        prepare_pattern(backend, pattern, False, True),
        prepare_pattern(backend, pattern, True, True),
        _inputs(backend, a, "key_edge" in needs),
        scores,
        stats,
        grad,
        None if a.value_weight is None else _to_features(backend, grad, a.value_weight),
        {*needs, "query"} if "key_weight" in needs else needs,
    )
    result: Grads = found._asdict()
    if found.query is not None and found.edge_query is not None and a.key_weight is not None:
        if "query" in needs:
            total = _add_projected(backend, found.query, found.edge_query, a.key_weight)
            result["query"] = cast(total, a.query.dtype)
        if "key_weight" in needs:
            result["key_weight"] = _weight_gradient(a.query, found.edge_query)
    if "value_weight" in needs and edge_sums is not None:
        result["value_weight"] = _weight_gradient(grad, edge_sums)
    if "keep" in needs and a.keep is not None:  # Only for a direct caller of the registered op.
        result["keep"] = torch.zeros_like(a.keep)
    return result


# The three products on the nodes. Each head is one matrix of a batch, read and written in place.
def _to_features(backend: Backend, rows: Tensor, weight: Tensor) -> Tensor:
    """`[T, H, C]` through a term's weight backwards, as `[T, H, D]`."""
    left, right = cast(rows, weight.dtype).transpose(0, 1), weight.unflatten(0, rows.shape[1:])
    if not backend.HAS_KERNELS:
        return torch.bmm(left, right).transpose(0, 1).contiguous()
    out = empty((*rows.shape[:2], weight.size(1)), weight)
    torch.bmm(left, right, out=out.transpose(0, 1))
    return out


def _add_projected(backend: Backend, rows: Tensor, sums: Tensor, weight: Tensor) -> Tensor:
    """`rows` `[T, H, C]`, which it may overwrite, plus `[T, H, D]` through a term's weight."""
    left, right = sums.transpose(0, 1), weight.unflatten(0, rows.shape[1:]).mT
    if not backend.HAS_KERNELS:
        return rows + torch.bmm(left, right).transpose(0, 1)
    rows.transpose(0, 1).baddbmm_(left, right)
    return rows


def _weight_gradient(rows: Tensor, sums: Tensor) -> Tensor:
    rows, sums = cast(rows, sums.dtype).transpose(0, 1), sums.transpose(0, 1)
    if sums.size(2) < rows.size(2):  # A result with few columns takes up to ten times as long.
        return torch.bmm(sums.mT, rows).mT.contiguous().flatten(0, 1)
    return torch.bmm(rows.mT, sums).flatten(0, 1)


_op = register(
    Op(
        "dot_attention",
        _Args,
        check=_check,
        outputs=_outputs,
        forward=_forward,
        backward=_backward,
        differentiable=1,
        saved_outputs=[1, 2, 3],
    )
)
