"""The product of each edge's two ends.

It and the weighted sum by head are each other's gradients, so it needs no kernel of its own.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, Messages, cast, wide_dtype
from nasc_kernels.graph.pattern import Edges, Pattern, count_edges, read_edges
from nasc_kernels.graph.prepare import looked_up, prepare_pattern
from nasc_kernels.ops.filtered import Form, derivatives
from nasc_kernels.ops.messages import check_plain_pattern
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors
from nasc_kernels.runtime.registration import register


def edge_dot(x_src: Tensor, x_dst: Tensor, edge_index: Edges) -> Tensor:
    """`(x_src[j] * x_dst[i]).sum(-1)` for each edge j → i, such as a score for link prediction.

    Args:
        x_src: `[sources, channels]` or `[sources, heads, channels]`.
        x_dst: The same for the targets, in the same dtype.
        edge_index: A `[2, edges]` tensor, a `Graph` or a CSR `adj_t`.

    Returns:
        `[edges]` or `[edges, heads]`, in the edges' order and the features' dtype.
    """
    checks.check_features("x_src", x_src, checks.node_axes(x_src))
    checks.check_beside("x_dst", x_dst, x_src, (None, *x_src.shape[1:]), (x_src.dtype,))
    pattern, _ = read_edges(edge_index, x_src, x_dst)
    if x_src.dim() == 3:
        dots = dot_by_head(x_src, x_dst, pattern)
    else:
        dots = dot_by_head(x_src.unsqueeze(1), x_dst.unsqueeze(1), pattern).squeeze(1)
    return cast(dots, x_src.dtype)


def dot_by_head(x_src: Tensor, x_dst: Tensor, pattern: Pattern) -> Tensor:
    """The op on checked `[nodes, heads, channels]`. The result has the accumulation dtype."""
    x_dst = x_dst.view_as(x_dst) if x_dst is x_src else x_dst
    out = _op(_Args(x_src, x_dst, pattern, backends.chosen()))[0]
    assert out is not None
    return out


class _Args(NamedTuple):
    x_src: Tensor
    x_dst: Tensor
    pattern: Pattern
    backend: str


def _check(a: _Args) -> None:
    checks.check_features("x_src", a.x_src, ("nodes", "heads", "channels"))
    check_plain_pattern(a.pattern, a.x_src)
    shape = (a.pattern.num_targets, *a.x_src.shape[1:])
    checks.check_beside("x_dst", a.x_dst, a.x_src, shape, (a.x_src.dtype,))


def _forward(backend: Backend, a: _Args) -> Tensors:
    csr = prepare_pattern(backend, a.pattern, False, True)
    return [
        backend.messages_backward(csr, False, Messages(a.x_src), a.x_dst, None, ["weight"]).weight
    ]


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    pattern, result = looked_up(a.pattern), Grads()
    for name, by_source, other in (("x_src", True, a.x_dst), ("x_dst", False, a.x_src)):
        if name in needs:
            csr = prepare_pattern(backend, pattern, by_source, True)
            result[name] = backend.messages(csr, Messages(other, weight=grads[0]), other.dtype)[0]
    return result


def _backward_by_ops(a: _Args, grad: Tensor, needs: Sequence[str]) -> Grads:
    wanted = [name.removeprefix("x_") for name in needs]
    found = derivatives(Form(a.x_dst, a.x_src, weight=grad), a.pattern, wanted, a.backend)
    return {f"x_{name}": tensor for name, tensor in found.items()}


_op = register(
    Op(
        "edge_dot",
        _Args,
        check=_check,
        outputs=lambda a: [
            Output((count_edges(a.pattern), a.x_src.size(1)), wide_dtype(a.x_src.dtype))
        ],
        forward=_forward,
        backward=_backward,
        backward_by_ops=_backward_by_ops,
        differentiable=1,
    )
)
