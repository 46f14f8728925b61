"""`Form`: a tensor with a row for each edge, written in the terms that the kernels take."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Messages, cast, wide_dtype
from nasc_kernels.graph import Graph
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.ops.aggregate import reduce_rows
from nasc_kernels.ops.edge_dot import dot_by_head
from nasc_kernels.ops.messages import Reduce, reduce_messages

SOURCE, TARGET = 0, 1


class Form(NamedTuple):
    """Edge j -> i has the row `act(src[j] + dst[i] + edge @ proj) gate weight`; see `Messages`.

    Every tensor is a matrix, and None is left out. The sums and products are made from left to
    right, in at least fp32. A row is then cut into `fold` pieces, which are summed. With
    `shares_edge`, backward may read `edge` itself, since it is ours or PyG's backward reads it too.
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
    shares_edge: bool = False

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
        terms.append(edge_term(form))
    return cast(sum(terms[1:], terms[0]), dtype)


def reduced(form: Form, pattern: Pattern, reduce: Reduce, dtype: torch.dtype) -> Tensor:
    """`[targets, width]`, from a kernel."""
    src, dst, edge, proj, gate, weight = form[:6]
    of_ends = [rows.dtype for rows in (src, dst) if rows is not None]
    inner = functools.reduce(torch.promote_types, of_ends, dtype)
    src, dst, gate = (rows if rows is None else cast(rows, inner) for rows in (src, dst, gate))
    if src is None:
        like = next(t for t in (dst, proj, edge) if t is not None)
        src = like.new_zeros(pattern.num_sources, like.size(1), dtype=inner)
    if dst is None and edge is None and gate is None and form.act == "identity":
        out = reduce_rows(src, weight, pattern, reduce)
    else:
        if proj is not None and weight is not None and weight.size(1) > 1:
            edge, proj = edge_term(form), None
        if edge is not None and proj is None:
            edge = cast(edge, inner)
        inputs = Messages(
            src, dst, edge, proj, gate, weight, form.gate_of_source, form.act, form.slope
        )
        out = reduce_messages(inputs, pattern, reduce, shares_edge=form.shares_edge)
    return cast(out if form.fold == 1 else out.unflatten(1, (form.fold, -1)).sum(1), dtype)


def as_on_a_kernel(form: Form, ends: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The rows themselves, rounded as `reduced` rounds them. Each edge gets a target of its own."""
    sources, targets = ends
    if form.dst is not None:
        form = form._replace(dst=form.dst.index_select(0, targets))
    if form.gate is not None:
        index = sources if form.gate_of_source else targets
        form = form._replace(gate=form.gate.index_select(0, index), gate_of_source=False)
    if form.src is not None:
        form = form._replace(src=form.src.index_select(0, sources))
    each = torch.arange(len(sources), device=sources.device)
    pattern = Pattern(Graph(each.expand(2, -1), len(each)), len(each), len(each), False, "keep")
    return reduced(form, pattern, "sum", dtype)


def dotted(form: Form, pattern: Pattern, channels: int, dtype: torch.dtype) -> Tensor | None:
    """The sums of each `channels` columns, if the form is a product of the two ends."""
    own = form._replace(gate=None)
    if form.gate is None or own.side != (TARGET if form.gate_of_source else SOURCE):
        return None
    pair = (form.gate, own.tensors[0]) if form.gate_of_source else (own.tensors[0], form.gate)
    is_saved = torch.is_grad_enabled() and any(rows.requires_grad for rows in pair)
    # PyG saves only gathered copies, so its callers may change the nodes' rows before backward.
    src, dst = (rows.to(dtype, copy=is_saved).unflatten(1, (-1, channels)) for rows in pair)
    return dot_by_head(src, dst, pattern)


def edge_term(form: Form) -> Tensor:
    assert form.edge is not None
    if form.proj is None:
        return form.edge
    wide = wide_dtype(form.proj.dtype)
    with torch.autocast(form.edge.device.type, enabled=False):
        return cast(form.edge, wide) @ cast(form.proj, wide)
