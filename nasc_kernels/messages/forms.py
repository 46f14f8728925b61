"""`Form`: a tensor with a row for each edge, written in the terms that the kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Messages, cast
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.ops.aggregate import reduce_rows
from nasc_kernels.ops.edge_dot import dot_by_head
from nasc_kernels.ops.messages import Reduce, reduce_messages

SOURCE, TARGET = 0, 1


class Form(NamedTuple):
    """Edge j -> i has the row `act(src[j] + dst[i] + edge @ proj) gate weight`; see `Messages`.

    Every tensor is a matrix, and None is left out. A row is then cut into `fold` pieces, which are
    summed.
    """

    src: Tensor | None = None
    dst: Tensor | None = None
    edge: Tensor | None = None
    proj: Tensor | None = None
    gate: Tensor | None = None
    weight: Tensor | None = None
    gate_of_source: bool = False
    act: str = "identity"
    slope: float = 0.0
    fold: int = 1

    @property
    def is_sum(self) -> bool:
        """Whether there is nothing but `src[j] + dst[i] + edge @ proj`."""
        return self.weight is None and self.gate is None and self.is_linear

    @property
    def is_linear(self) -> bool:
        return self.act == "identity" and self.fold == 1

    @property
    def side(self) -> int | None:
        """SOURCE or TARGET, if the rows are plain copies of that end's."""
        if not self.is_sum or self.edge is not None or (self.src is None) == (self.dst is None):
            return None
        return SOURCE if self.dst is None else TARGET

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self[:6] if tensor is not None]


def of_side(rows: Tensor, side: int) -> Form:
    return Form(src=rows) if side == SOURCE else Form(dst=rows)


def as_rows(tensor: Tensor, axis: int) -> Tensor:
    """A matrix with a row for each index along `axis`."""
    if axis == 0 and tensor.dim() == 2:
        return tensor
    moved = tensor.movedim(axis, 0)
    return moved.reshape(moved.size(0), math.prod(moved.shape[1:]))


def from_rows(rows: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """The reverse of `as_rows`, for a tensor like `shape` in all but the number of rows."""
    if axis == 0 and len(shape) == 2:
        return rows
    tensor = rows.reshape(rows.size(0), *shape[:axis], *shape[axis + 1 :])
    return tensor.movedim(0, axis).contiguous() if axis else tensor


def gathered(form: Form, ends: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The rows themselves, of a form that `is_sum`."""
    pairs = zip(form[:2], ends, strict=True)
    terms = [rows.index_select(0, index) for rows, index in pairs if rows is not None]
    if form.edge is not None:
        terms.append(_edge_term(form))
    return cast(sum(terms[1:], terms[0]), dtype)


def reduced(form: Form, pattern: Pattern, reduce: Reduce, dtype: torch.dtype) -> Tensor:
    """`[targets, width]`, from a kernel."""
    src, dst, edge, proj, gate, weight, *_, fold = form
    is_spmm = reduce in ("sum", "mean") and (weight is None or weight.size(1) == 1)
    is_weighted = dst is None and edge is None and gate is None and form.act == "identity"
    is_saved = torch.is_grad_enabled() and (
        weight is not None and weight.requires_grad
        if is_weighted and is_spmm
        else any(t is not None and t.requires_grad for t in (src, dst, edge, proj, gate, weight))
    )
    src, dst, gate = (t if t is None else _operand(t, dtype, is_saved) for t in (src, dst, gate))
    if src is None:
        like = next(t for t in (dst, proj, edge) if t is not None)
        src = like.new_zeros(pattern.num_sources, like.size(1), dtype=dtype)
    if is_weighted:
        out = reduce_rows(src, weight, pattern, reduce)
    else:
        if proj is not None and weight is not None and weight.size(1) > 1:
            edge, proj = _edge_term(form), None
        if edge is not None:
            edge = cast(edge, dtype) if proj is None else _operand(edge, edge.dtype, is_saved)
        options = form.gate_of_source, form.act, form.slope
        out = reduce_messages(
            Messages(src, dst, edge, proj, gate, weight, *options), pattern, reduce
        )
    return out if fold == 1 else cast(out.unflatten(1, (fold, -1)).sum(1), dtype)


def dotted(form: Form, pattern: Pattern, channels: int, dtype: torch.dtype) -> Tensor | None:
    """The sums of each `channels` columns, if the form is a product of the two ends."""
    own = form._replace(gate=None)
    if form.gate is None or own.side != (TARGET if form.gate_of_source else SOURCE):
        return None
    pair = (form.gate, own.tensors[0]) if form.gate_of_source else (own.tensors[0], form.gate)
    is_saved = torch.is_grad_enabled() and any(rows.requires_grad for rows in pair)
    src, dst = (_operand(rows, dtype, is_saved).unflatten(1, (-1, channels)) for rows in pair)
    return dot_by_head(src, dst, pattern)


def _edge_term(form: Form) -> Tensor:
    assert form.edge is not None
    return form.edge if form.proj is None else cast(form.edge, form.proj.dtype) @ form.proj


def _operand(rows: Tensor, dtype: torch.dtype, is_saved: bool) -> Tensor:
    """PyG saves only gathered copies, so its callers may change the nodes' rows before backward."""
    return rows.to(dtype, copy=True) if is_saved else cast(rows, dtype)
