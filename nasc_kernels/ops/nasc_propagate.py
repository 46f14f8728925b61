"""Propagation with NASC's gate and mix in the same kernel. A gate saves x, h and its logits."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor

from nasc_kernels.backends.interface import Backend, Mix
from nasc_kernels.graph.matrix import make_matrix
from nasc_kernels.graph.pattern import Edges, for_one_set, read_edges
from nasc_kernels.ops.skip import (
    RowGrads,
    Shares,
    SkipArgs,
    check_skip_args,
    grad_buffers,
    h_output,
    logits_output,
    mix_backward,
    propagate_and_gate,
    propagate_back,
    skip_args,
    split_sides,
    targets_of,
)
from nasc_kernels.ops.spmm import loops_for
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Op, Tensors
from nasc_kernels.runtime.registration import register


def nasc_propagate(
    x: Tensor | tuple[Tensor, Tensor],
    edge_index: Edges,
    alpha: Tensor | float | None = None,
    *,
    norm: str | None = "sym",
    self_loops: bool | None = None,
    edge_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `h = Â x` and NASC's skip term `α x + (1 − α) h`.

    Args:
        x: `[nodes, channels]`, or a (source, target) pair. With one tensor and a `Graph` that
            has fewer targets than sources, the targets are the first rows.
        edge_index: A `[2, edges]` tensor, a `Graph` or a CSR `adj_t`.
        alpha: A number; None for the unweighted `x + h`; or the weight of the gate
            `α = sigmoid([x, h] weightᵀ)`, which is `[1, 2 * channels]` for one α a node and
            `[channels, 2 * channels]` for one a node and channel.
        norm, self_loops, edge_weight: Define Â as in `spmm`.

    Returns:
        Two `[targets, channels]` tensors in `x`'s dtype.
    """
    checks.check_norm(norm)
    x_src, x_dst = split_sides(x)
    loops = loops_for(norm, self_loops)
    if x_dst is None:
        edge_index = for_one_set(edge_index, x_src.size(0), loops=loops != "keep")
    pattern, weight = read_edges(edge_index, x_src, x_dst, loops=loops, weight=edge_weight)
    matrix = make_matrix(pattern, x_src, weight, sym=norm == "sym", mean=norm == "mean")
    return propagate_with_skip(skip_args(x_src, x_dst, matrix, shares_of(alpha)))


def shares_of(alpha: Tensor | float | None) -> Shares:
    if alpha is None:
        return 1.0, 1.0
    if isinstance(alpha, Tensor):
        return alpha
    checks.check_fraction("alpha", alpha)
    return float(alpha), 1.0 - alpha


def propagate_with_skip(args: SkipArgs) -> tuple[Tensor, Tensor]:
    h, skip, *_ = _op(args)
    assert h is not None and skip is not None
    return h, skip


def _unsaved(a: SkipArgs, needs: Collection[str]) -> Collection[str]:
    return ("x", "x_dst") if a.gate is None and "edge_weight" not in needs else ()


def _backward(
    backend: Backend, a: SkipArgs, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (h, logits), (grad_h, grad_skip) = outputs, grads
    buffers = grad_buffers(a)
    if grad_skip is None:
        assert grad_h is not None
        rows = RowGrads(grad_h, None, 1.0, None)
    else:
        mix = Mix(targets_of(a), h, logits)
        rows = mix_backward(backend, a, mix, grad_skip, grad_h, None, buffers[1])
    return propagate_back(backend, a, needs, rows, buffers)


_op = register(
    Op(
        "nasc_propagate",
        SkipArgs,
        check=check_skip_args,
        outputs=lambda a: [h_output(a), h_output(a), logits_output(a)],
        forward=lambda backend, a: propagate_and_gate(backend, a, with_skip=True),
        backward=_backward,
        differentiable=2,
        saved_outputs=[0, 2],
        unsaved=_unsaved,
    )
)
