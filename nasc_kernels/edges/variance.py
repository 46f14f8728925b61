"""Each node's variance of messages that are a sum of both ends and a term, on the kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Messages, cast, wide_dtype
from nasc_kernels.edges import lowering, matching
from nasc_kernels.edges.expression import Expr, Index
from nasc_kernels.edges.reductions import reduce_real
from nasc_kernels.edges.site import Site
from nasc_kernels.ops.messages import reduce_messages


def variance_on_kernels(messages: Expr, index: Index, site: Site) -> Tensor | None:
    """`mean(z²) - mean(z)²`, where z is a message less a constant near its node's mean.

    Without that constant the two gradients would be large, and cancel only after each had been
    summed. It takes the place of the target's own term, on which no variance depends.
    """
    match = matching.matched(messages, index, site.seen)
    if match is None or match.act or match.gate or match.second or match.weights or match.shift:
        return None
    if site.recompute and match.wide_term:
        return None
    if (pattern := site.patterns(match.source, index)) is None:
        return None
    if (inputs := lowering.operands_of(match, pattern, site.computed)) is None:
        return None
    site.spared(messages.width)
    wide, is_owned = wide_dtype(inputs.src.dtype), lowering.owns_term(match)

    def mean(terms: Messages) -> Tensor:
        return reduce_messages(terms, pattern, "mean", shares_edge=is_owned, dtype=wide)

    with torch.no_grad():
        centred = inputs._replace(dst=(0 if inputs.dst is None else inputs.dst) - mean(inputs))
    rest = mean(centred)
    out = mean(centred._replace(act="square")) - rest * rest
    if inputs.dst is not None and inputs.dst.requires_grad:  # Its gradient is 0, and not absent.
        out = torch.where(out.new_zeros((), dtype=torch.bool), inputs.dst, out)
    return lowering.from_rows(cast(out, messages.dtype), messages.shape, messages.axis)


def variance_of(rows: Tensor, axis: int, index: Index) -> Tensor:
    """The same of real rows, as PyG computes it."""
    mean = reduce_real(rows, axis, index.tensor, index.count, "mean")
    return reduce_real(rows * rows, axis, index.tensor, index.count, "mean") - mean * mean
