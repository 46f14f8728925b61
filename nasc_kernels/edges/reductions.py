"""Reductions of real rows by torch's own operations, and the rewrite of a reduction."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nasc_kernels.backends.interface import cast, wide_dtype
from nasc_kernels.edges.blocks import spread
from nasc_kernels.edges.expression import Expr, Index, applied
from nasc_kernels.edges.schedule import wide_product
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.routing.costs import pays_on_nodes


def reduce_real(rows: Tensor, axis: int, index: Tensor, count: int, how: Reduce) -> Tensor:
    """Each of `count` nodes' sum, mean, maximum or minimum, which is 0 without edges."""
    out = rows.new_zeros(*rows.shape[:axis], count, *rows.shape[axis + 1 :])
    where = spread(index.long(), rows, axis)
    if how in ("max", "min"):
        return out.scatter_reduce_(axis, where, rows, "a" + how, include_self=False)
    out.scatter_add_(axis, where, rows)
    return out if how == "sum" else averaged(out, axis, index)


def averaged(sums: Tensor, axis: int, index: Tensor) -> Tensor:
    return cast(sums / _degrees(sums, axis, index).clamp_(min=1), sums.dtype)


def linear_after_sum(
    root: Expr, index: Index, how: Reduce, reduce: Callable[[Expr], Tensor]
) -> Tensor | None:
    """Σ (W h + b) is W Σ h + degree · b. It pays where there are more edges than nodes."""
    if root.name != "linear" or how in ("max", "min") or not pays_on_nodes(index.count, root.edges):
        return None
    hidden, weight, bias = root.args
    if hidden.name == "rows" and hidden.width > root.width:
        return None
    wide = wide_dtype(root.dtype)
    hidden = hidden if hidden.dtype == wide else applied("widen", Tensor.to, hidden, wide)
    out = wide_product(reduce(hidden), weight)
    if bias is not None:
        degrees = _degrees(out, root.axis, index.tensor)
        out = torch.addcmul(
            out, degrees if how == "sum" else degrees.clamp_(max=1), cast(bias, wide)
        )
    return cast(out, root.dtype)


def _degrees(like: Tensor, axis: int, index: Tensor) -> Tensor:
    counts = like.new_zeros(like.size(axis), dtype=wide_dtype(like.dtype))
    counts.index_add_(0, index, counts.new_ones(1).expand(len(index)))
    return counts.view(-1, *[1] * (like.dim() - axis - 1))
