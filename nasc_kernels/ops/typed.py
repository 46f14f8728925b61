"""`Σ x[j] W[type]` over the edges j → i, in one pass for all relations.

Propagation leads to the (type, node) pairs of `graph/relations.py` and on to the targets, with one
matrix product a relation in between. Backward makes the pairs' rows again, so only `x` is saved.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, Form, cast, wide_dtype
from nasc_kernels.backends.memory import empty
from nasc_kernels.graph.relations import (
    INDEX_DTYPES,
    Group,
    Relations,
    check_relations,
    prepare_groups,
)
from nasc_kernels.ops.messages import check_plain_pattern
from nasc_kernels.ops.products import product
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.compat import in_transform
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors
from nasc_kernels.runtime.registration import register


def typed_sum(x: Tensor, weight: Tensor, relations: Relations) -> Tensor:
    """The op on checked arguments. The result has the accumulation dtype.

    Args:
        x: `[sources, blocks * in]`, or integers `[sources]` that each choose a row of one block.
        weight: `[relations, blocks, in, out]`, in the dtype of the products.
    """
    out = _op(_Args(weight, x, relations, backends.chosen()))[0]
    assert out is not None
    return out


class _Args(NamedTuple):
    weight: Tensor
    x: Tensor
    relations: Relations
    backend: str


def _check(a: _Args) -> None:
    weight, x = a.weight, a.x
    checks.check_beside("weight", weight, weight, (None,) * 4, checks.FLOATS)
    if 0 in weight.shape[1:]:
        raise ValueError(f"weight must have no empty matrices, got {list(weight.shape)}")
    if isinstance(x, Tensor) and x.dtype in INDEX_DTYPES and weight.size(1) == 1:
        checks.check_beside("x", x, weight, (None,), INDEX_DTYPES)
    else:
        checks.check_beside("x", x, weight, (None, weight.size(1) * weight.size(2)))
    check_plain_pattern(a.relations.pattern, x)
    check_relations(a.relations, weight)


def _outputs(a: _Args) -> list[Output]:
    shape = a.relations.pattern.num_targets, a.weight.size(1) * a.weight.size(3)
    return [Output(shape, wide_dtype(a.weight.dtype))]


def _groups(backend: Backend, a: _Args) -> list[Group]:
    wide = wide_dtype(a.weight.dtype)
    return prepare_groups(backend, a.relations, len(a.weight), wide, a.x.dim() == 1)


def _forward(backend: Backend, a: _Args) -> Tensors:
    ((shape, wide),), weight, out = _outputs(a), a.weight, None
    for group in _groups(backend, a):
        if a.x.dim() == 1:
            rows = weight.flatten(0, 2).index_select(0, _chosen_rows(a, group))
        else:
            rows = backend.propagate(*group.inward.form(), a.x, weight.dtype)
            rows = _by_relation(backend, rows, weight, group)
        out = _added(backend, group.outward.form(), rows, out, wide)
    return [weight.new_zeros(shape, dtype=wide) if out is None else out]


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (grad,), weight, to_x = grads, a.weight, None
    assert grad is not None
    to_weight = weight.new_zeros(weight.shape) if "weight" in needs else None
    for group in _groups(backend, a):
        to_rows = backend.propagate(*group.outward.form(True), grad, weight.dtype)
        if to_weight is not None and a.x.dim() == 1:
            table, index = to_weight.flatten(0, 2), _chosen_rows(a, group)
            if table.is_cpu:  # Each device has one of the two that adds in a fixed order.
                table.index_add_(0, index, to_rows)
            else:
                table.index_put_((index,), to_rows, accumulate=True)
        elif to_weight is not None:
            rows = backend.propagate(*group.inward.form(), a.x, weight.dtype)
            parts = (_blocks(each, weight, group) for each in (rows, to_rows))
            for relation, left, right in zip(group.relations, *parts, strict=True):
                _product(backend, left.mT, right, _matrices(to_weight)[relation])
            del rows, left
        if "x" in needs:
            to_rows = _by_relation(backend, to_rows, weight.mT, group)
            to_x = _added(backend, group.inward.form(True), to_rows, to_x, grad.dtype)
    if "x" in needs:
        to_x = a.x.new_zeros(a.x.shape) if to_x is None else cast(to_x, a.x.dtype)
    return {"weight": to_weight, "x": to_x}


def _chosen_rows(a: _Args, group: Group) -> Tensor:
    """Each pair's row among those of all the relations. Indexing checks `x`, as it does in PyG."""
    sources, size = len(a.x), a.weight.size(2)
    own = torch.arange(size, device=a.x.device)[a.x].index_select(0, group.keys % sources)
    return own.add_(group.keys // sources, alpha=size)


def _added(
    backend: Backend, form: Form, rows: Tensor, total: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return backend.propagate(*form, rows, dtype, 1.0, None, total, 1.0, total)


def _by_relation(backend: Backend, rows: Tensor, weight: Tensor, group: Group) -> Tensor:
    """Each relation's run of the rows, times its matrix."""
    factors = zip(_blocks(rows, weight, group), group.relations, strict=True)
    matrices = _matrices(weight)
    if torch.is_grad_enabled() or in_transform():
        parts = [(left @ matrices[relation]).movedim(-2, 0) for left, relation in factors]
        return torch.cat(parts).flatten(1)
    out = empty((len(rows), weight.size(1) * weight.size(3)), rows)
    for (left, relation), place in zip(factors, _blocks(out, weight, group), strict=True):
        _product(backend, left, matrices[relation], place)
    return out


def _blocks(rows: Tensor, weight: Tensor, group: Group) -> Sequence[Tensor]:
    """A view for each relation: `[pairs, width]`, or with blocks `[blocks, pairs, width]`."""
    if weight.size(1) > 1:
        rows = rows.unflatten(1, (weight.size(1), -1)).transpose(0, 1)
    return rows.split_with_sizes(group.counts, -2)


def _matrices(weight: Tensor) -> Tensor:
    return weight.squeeze(1)


def _product(backend: Backend, left: Tensor, right: Tensor, out: Tensor) -> None:
    if out.dim() == 2:
        product(backend, left, right, out=out)
    else:
        out.copy_(torch.bmm(left, right))


def _unsaved(a: _Args, needs: Collection[str]) -> list[str]:
    return [name for name, other in (("x", "weight"), ("weight", "x")) if other not in needs]


_op = register(
    Op(
        "typed_sum",
        _Args,
        check=_check,
        outputs=_outputs,
        forward=_forward,
        backward=_backward,
        differentiable=1,
        unsaved=_unsaved,
    )
)
