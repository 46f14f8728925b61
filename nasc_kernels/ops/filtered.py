"""`Σ x[j] filter[e]`, whose derivatives of any order stay on the messages' kernels.

It and the product of an edge's two ends are each other's gradients.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Messages
from nasc_kernels.graph.pattern import Pattern, edge_tensor
from nasc_kernels.ops.messages import reduce_messages
from nasc_kernels.runtime.compat import has_memory


def filtered_sum(x: Tensor, filters: Tensor, pattern: Pattern) -> Tensor:
    """The op on checked `[sources, width]` and `[edges, width]`. It saves `filters` itself."""
    inputs = Messages(torch.zeros_like(x), edge=filters, gate=x, gate_of_source=True)
    out = reduce_messages(inputs, pattern, "sum", shares_edge=True)
    return _Differentiable.apply(out, x.clone(), filters, pattern) if out.requires_grad else out


def _reversed(pattern: Pattern) -> Pattern:
    edges, sources, targets, flip, loops = pattern
    return Pattern(edges, targets, sources, not flip, loops)


class _Differentiable(torch.autograd.Function):
    """A first derivative takes the op's one pass. One that is differentiated again takes two."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, filters: Tensor, pattern: Pattern) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(x, filters)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled() or not has_memory(grad):
            return grad, None, None, None
        (x, filters), needs, pattern = ctx.saved_tensors, ctx.needs_input_grad, ctx.pattern
        to_x = filtered_sum(grad, filters, _reversed(pattern)) if needs[1] else None
        return None, to_x, _EndsProduct.apply(x, grad, pattern) if needs[2] else None, None


class _EndsProduct(torch.autograd.Function):
    """`x_src[j] * x_dst[i]` for each edge, which keeps only the nodes' rows."""

    @staticmethod
    def forward(ctx: Any, x_src: Tensor, x_dst: Tensor, pattern: Pattern) -> Tensor:
        ctx.pattern, ends = pattern, edge_tensor(pattern.edges)
        ctx.save_for_backward(x_src, x_dst)
        sources, targets = ends.flip(0) if pattern.flip else ends
        return x_src.index_select(0, sources).mul_(x_dst.index_select(0, targets))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x_src, x_dst), needs, pattern = ctx.saved_tensors, ctx.needs_input_grad, ctx.pattern
        to_src = filtered_sum(x_dst, grad, _reversed(pattern)) if needs[0] else None
        return to_src, filtered_sum(x_src, grad, pattern) if needs[1] else None, None
