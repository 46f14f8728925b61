"""A sum of messages, each weighed channel by channel by its softmax over the target's edges."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.interface import cast, wide_dtype
from nasc_kernels.edges import lowering, matching
from nasc_kernels.edges.expression import Expr, Index
from nasc_kernels.edges.site import Site
from nasc_kernels.ops.messages import reduce_messages
from nasc_kernels.runtime.checks import FLOATS


def softmax_reduced(
    messages: Expr, temperature: Tensor | float, is_semi_grad: bool, index: Index, site: Site
) -> Tensor | None:
    """Each node's `Σ softmax(temperature * m) * m` of rewritten messages, if the kernel takes it.

    Args:
        temperature: A number, or a tensor that is broadcast against the messages and is the same
            for every edge. The result has the dtype of that product.
        is_semi_grad: Whether no gradient passes through the softmax.
    """
    match = matching.parsed(messages, index, site.seen)
    if match is None or (by_channel := _by_channel(temperature, messages)) is None:
        return None
    wide = match.wide_term
    if site.recompute and wide is not None:  # The kernel would keep it, or a copy.
        return None
    if (pattern := site.patterns(match.source, index)) is None:
        return None
    if (inputs := lowering.operands_of(match, pattern, site.computed)) is None:
        return None
    dtype = messages.dtype
    if isinstance(temperature, Tensor) and temperature.dim():
        dtype = torch.promote_types(dtype, temperature.dtype)
    site.spared(messages.width)
    # Torch's own product of real messages and their softmax would save them too.
    is_saved_anyway = wide is site.seen(messages) and messages.requires_grad and not is_semi_grad
    out = reduce_messages(
        inputs._replace(temperature=by_channel, is_semi_grad=is_semi_grad),
        pattern,
        "sum",
        shares_edge=is_saved_anyway or lowering.owns_term(match),
        dtype=None if dtype == messages.dtype else torch.promote_types(dtype, inputs.src.dtype),
    )
    return lowering.from_rows(cast(out, dtype), messages.shape, messages.axis)


def _by_channel(temperature: Tensor | float, messages: Expr) -> Tensor | None:
    """A vector as wide as a message."""
    if not isinstance(temperature, Tensor):
        dtype = wide_dtype(messages.dtype)
        return torch.full((messages.width,), temperature, dtype=dtype, device=messages.device)
    one_edge = messages.resized(1)
    sizes = zip(temperature.shape[::-1], one_edge[::-1], strict=False)
    is_shared = temperature.dim() <= len(one_edge) and all(own in (1, full) for own, full in sizes)
    if not is_shared or temperature.dtype not in FLOATS or temperature.device != messages.device:
        return None
    wide = torch.promote_types(temperature.dtype, torch.float32)  # Its gradient is summed in this.
    return cast(temperature, wide).expand(one_edge).flatten()
