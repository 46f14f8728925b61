"""Sparse propagation, `scale A x + bias + addend_scale addend`.

Backward is the same kernel on the transpose, except on the tiniest graphs. `x` is saved only for a
gradient of the weights. Second derivatives stay on kernels too, unless they are by weights that get
loops or the symmetric normalisation.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, Form, cast, wide_dtype
from nasc_kernels.graph.graph import as_sizes
from nasc_kernels.graph.matrix import Matrix, check_matrix, make_matrix, prepare, weight_gradient
from nasc_kernels.graph.pattern import (
    Edges,
    Loops,
    Pattern,
    count_edges,
    for_one_set,
    read_edges,
    without_size,
)
from nasc_kernels.ops.filtered import are_readable, backend_for, weighted_sum_backward
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.compat import is_traced
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors
from nasc_kernels.runtime.registration import register


def spmm(
    x: Tensor,
    edge_index: Edges,
    *,
    norm: str | None = None,
    self_loops: bool | None = None,
    edge_weight: Tensor | None = None,
    num_targets: int | None = None,
) -> Tensor:
    """Sum each node's neighbours: `out[i] = Σ A[i, j] x[j]` over the edges j → i.

    Args:
        x: The sources' features, `[sources, channels]`.
        edge_index: A `[2, edges]` tensor, a `Graph` or a CSR `adj_t`.
        norm: "sym" for GCN's `D^-1/2 A D^-1/2`, "mean" to divide by a target's number of edges,
            or None.
        self_loops: Whether each node gets exactly one loop; an existing loop keeps its weight.
            By default, on with "sym" and otherwise off.
        edge_weight: `[edges]`, differentiable through the normalisation. By default, the values
            that an `adj_t` stores.
        num_targets: The rows of the result: by default the targets of a `Graph` or `adj_t`, or
            else `x`'s rows.

    Returns:
        `[targets, channels]`, in `x`'s dtype.
    """
    checks.check_norm(norm)
    checks.check_features("x", x)
    loops = loops_for(norm, self_loops)
    pattern, weight = read_sized(edge_index, x, num_targets, loops, edge_weight)
    matrix = make_matrix(pattern, x, weight, sym=norm == "sym", mean=norm == "mean")
    return _run(_Args(x, None, None, matrix, 1.0, 1.0, x.dtype, backends.chosen()))


def read_sized(
    edge_index: Edges,
    x: Tensor,
    num_targets: int | None,
    loops: Loops = "keep",
    weight: Tensor | None = None,
) -> tuple[Pattern, Tensor | None]:
    """`read_edges` for a public op, whose caller may state `num_targets`."""
    if num_targets is None:
        edge_index = for_one_set(edge_index, x.size(0), loops=loops != "keep")
        return read_edges(edge_index, x, loops=loops, weight=weight)
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        num_targets = as_sizes("num_targets", num_targets)[1]
    size = None, num_targets
    pattern, weight = read_edges(without_size(edge_index), x, None, size, False, loops, weight)
    if pattern.num_targets != num_targets:
        raise ValueError(f"num_targets is {num_targets} but adj_t has {pattern.num_targets} rows")
    return pattern, weight


def loops_for(norm: str | None, self_loops: bool | None) -> Loops:
    return "complete" if (norm == "sym" if self_loops is None else self_loops) else "keep"


def propagate(
    x: Tensor,
    matrix: Matrix,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`spmm` on a matrix that has been read, with the epilogue that the layers need."""
    checks.check_features("x", x, rows=matrix.pattern.num_sources)
    if out_dtype == torch.float64:  # As fp64 weights or an fp64 bias promote PyG's result.
        x, bias = cast(x, out_dtype), None if bias is None else cast(bias, out_dtype)
    if bias is not None:
        checks.check_beside("bias", bias, x, (x.size(1),))
        bias = cast(bias, wide_dtype(x.dtype))
    checks.check_optional("addend", addend, x, (matrix.pattern.num_targets, x.size(1)))
    out_dtype = out_dtype or x.dtype
    return _run(_Args(x, bias, addend, matrix, scale, addend_scale, out_dtype, backends.chosen()))


def kept_for_weights(x: Tensor, matrix: Matrix) -> Tensor:
    """A layer's input, copied if the weights' gradient will read it. PyG keeps gathered rows."""
    weight = matrix.edge_weight
    is_read = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    return x.clone() if is_read else x


def is_tiny(pattern: Pattern, x: Tensor) -> bool:
    """Whether the graph is so small that the steps around the kernels take most of the time."""
    if not x.is_cpu or is_traced(x):
        return False
    return backends.select(backends.chosen(), "cpu", x.dtype).scatter_pays(count_edges(pattern), x)


def transposed_form(
    backend: Backend, matrix: Matrix, x: Tensor, grad_h: Tensor, needs: Collection[str]
) -> tuple[Form | None, Tensor | None]:
    """For the backward of `h = A x`: Aᵀ if `x` needs it, and the gradient of the edge weights."""
    grad_weight = weighting = None
    if "edge_weight" in needs:
        grad_weight, weighting = weight_gradient(backend, matrix, grad_h, x)
    form = prepare(backend, matrix, x.dtype, True, weighting) if "x" in needs else None
    return form, grad_weight


class _Args(NamedTuple):
    x: Tensor
    bias: Tensor | None
    addend: Tensor | None
    matrix: Matrix
    scale: float
    addend_scale: float
    out_dtype: torch.dtype
    backend: str


def _run(args: _Args) -> Tensor:
    out = _op(args)[0]
    assert out is not None
    return out


def _check(a: _Args) -> None:
    checks.check_features("x", a.x)
    check_matrix(a.matrix, a.x)
    checks.check_optional("bias", a.bias, a.x, a.x.shape[1:], (wide_dtype(a.x.dtype),))
    checks.check_optional("addend", a.addend, a.x, _outputs(a)[0].shape)
    checks.check_out_dtype(a.out_dtype, a.x)


def _outputs(a: _Args) -> list[Output]:
    return [Output((a.matrix.pattern.num_targets, a.x.size(1)), a.out_dtype)]


def _forward(backend: Backend, a: _Args) -> Tensors:
    form = prepare(backend, a.matrix, a.x.dtype)
    return [backend.propagate(*form, a.x, a.out_dtype, a.scale, a.bias, a.addend, a.addend_scale)]


def _scatters(backend: Backend, a: _Args, grad: Tensor) -> bool:
    """Whether backward does without the transpose. Forward has kept a matrix without weights."""
    is_plain = a.matrix.edge_weight is None and a.x.dtype == grad.dtype
    return is_plain and backend.scatter_pays(count_edges(a.matrix.pattern), grad)


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (grad,) = grads
    assert grad is not None
    result = _tail_backward(a, grad, needs)
    form = grad_weight = None
    if "x" in needs and _scatters(backend, a, grad):
        result["x"] = backend.scatter(*prepare(backend, a.matrix, grad.dtype), grad, a.scale)
    else:
        form, grad_weight = transposed_form(backend, a.matrix, a.x, grad, needs)
    if form is not None:
        result["x"] = backend.propagate(*form, grad, a.x.dtype, a.scale)
    if grad_weight is not None:
        result["edge_weight"] = grad_weight if a.scale == 1 else grad_weight.mul_(a.scale)
    return result


def _tail_backward(a: _Args, grad: Tensor, needs: Collection[str]) -> Grads:
    result: Grads = {}
    if "bias" in needs:
        result["bias"] = grad.sum(0, dtype=wide_dtype(grad.dtype))
    if a.addend is not None and "addend" in needs:
        scaled = grad if a.addend_scale == 1 else grad * a.addend_scale
        result["addend"] = cast(scaled, a.addend.dtype)
    return result


def _backward_by_ops(a: _Args, grad: Tensor, needs: Sequence[str]) -> Grads | None:
    weight, pattern, sym, mean = a.matrix[:4]
    result = _tail_backward(a, grad, needs)
    grad = grad if a.scale == 1 else a.scale * cast(grad, wide_dtype(grad.dtype))
    if weight is None or "edge_weight" not in needs:
        if "x" in needs:
            result["x"] = _Product.apply(grad, a.matrix, True, a.x.dtype, a.backend)
        return result
    if sym or pattern.loops != "keep":
        return None
    wanted = ["src"] * ("x" in needs) + ["weight"]
    x, by_head = a.x.unsqueeze(1), cast(weight, wide_dtype(a.x.dtype)).unsqueeze(1)
    found = weighted_sum_backward(x, by_head, pattern, mean, grad.unsqueeze(1), wanted, a.backend)
    result["edge_weight"] = cast(found["weight"].squeeze(1), weight.dtype)
    return result | {"x": found["src"].squeeze(1)} if "x" in needs else result


class _Product(torch.autograd.Function):
    """`A x` or `Aᵀ x` for a constant matrix. Each is the other's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Matrix, transposed: bool, dtype: torch.dtype, name: str
    ) -> Tensor:
        ctx.back = matrix, not transposed, x.dtype, name
        backend = backend_for(x, name)
        return backend.propagate(
            *prepare(backend, matrix, dtype, transposed), x.contiguous(), dtype
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if are_readable([grad]):
            return _Product.apply(grad, *ctx.back), None, None, None, None
        (matrix, transposed, dtype, _), plain = ctx.back, backends.plain()
        out = plain.propagate(*prepare(plain, matrix, dtype, transposed), grad, dtype)
        return out, None, None, None, None


_op = register(
    Op(
        "spmm",
        _Args,
        check=_check,
        outputs=_outputs,
        forward=_forward,
        backward=_backward,
        backward_by_ops=_backward_by_ops,
        differentiable=1,
        unsaved=lambda a, needs: ("bias", "addend", *["x"] * ("edge_weight" not in needs)),
    )
)
