"""`aggregate`: a plain or weighted sum runs as `spmm`, and all else as the messages' op."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Messages, cast, wide_dtype
from nasc_kernels.graph.matrix import make_matrix
from nasc_kernels.graph.pattern import Edges, Pattern, count_edges
from nasc_kernels.ops.messages import REDUCTIONS, Reduce, reduce_messages
from nasc_kernels.ops.spmm import propagate, read_sized
from nasc_kernels.runtime import checks


def aggregate(
    x: Tensor,
    edge_index: Edges,
    *,
    reduce: Reduce = "sum",
    edge_weight: Tensor | None = None,
    num_targets: int | None = None,
) -> Tensor:
    """Reduce `edge_weight[e] * x[j]` over the edges e = j → i. A target without edges gets 0.

    Args:
        x: `[sources, channels]` or `[sources, heads, channels]`.
        edge_index: A `[2, edges]` tensor, a `Graph` or a CSR `adj_t`.
        reduce: "sum", "mean", "max" or "min". Ties share the gradient as in `scatter_reduce`.
        edge_weight: `[edges]`, or with heads `[edges, heads]`. By default an `adj_t`'s values.
        num_targets: The rows of the result: by default the targets of a `Graph` or `adj_t`, or
            else `x`'s rows.

    Returns:
        `x`'s shape and dtype, with a row for each target.
    """
    checks.check_features("x", x, checks.node_axes(x))
    checks.check_choice("reduce", reduce, REDUCTIONS)
    pattern, stored = read_sized(edge_index, x, num_targets)
    weight = stored if edge_weight is None else edge_weight
    if weight is not None:
        heads = x.shape[1:-1] if isinstance(weight, Tensor) and weight.dim() > 1 else ()
        checks.check_beside("edge_weight", weight, x, (count_edges(pattern), *heads), checks.FLOATS)
        weight = weight if heads else weight.unsqueeze(1)
    return reduce_rows(x.flatten(1), weight, pattern, reduce).view(-1, *x.shape[1:])


def reduce_rows(x: Tensor, weight: Tensor | None, pattern: Pattern, reduce: Reduce) -> Tensor:
    """The same on checked `[sources, heads * channels]` and `[edges, heads]`."""
    if reduce in ("sum", "mean") and (weight is None or weight.size(1) == 1):
        vector = None if weight is None else weight.squeeze(1)
        if vector is not None and vector.requires_grad and torch.is_grad_enabled():
            x = x.clone()  # PyG saves a gathered copy, so its callers may change `x` afterwards.
        vector = None if vector is None else cast(vector, wide_dtype(x.dtype))
        return propagate(x, make_matrix(pattern, x, vector, mean=reduce == "mean"))
    return reduce_messages(Messages(x, weight=weight), pattern, reduce)
