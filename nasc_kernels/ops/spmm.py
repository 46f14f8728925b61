"""Sparse propagation, `scale A x + bias + addend_scale addend`.

Backward is the same kernel on the transpose. `x` is saved only for a gradient of the weights.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, cast, wide_dtype
from nasc_kernels.graph.graph import Graph, as_sizes
from nasc_kernels.graph.matrix import Adjacency, may_keep
from nasc_kernels.graph.prepare import COMPLETE, KEEP, edge_tensor, resolve
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Op, Tensors
from nasc_kernels.runtime.registration import register


def spmm(
    x: Tensor,
    edge_index: Tensor | Graph,
    *,
    norm: str | None = None,
    self_loops: bool | None = None,
    edge_weight: Tensor | None = None,
    num_targets: int | None = None,
) -> Tensor:
    """Sum each node's neighbours: `out[i] = Σ A[i, j] x[j]` over the edges j → i.

    Args:
        x: The sources' features, `[sources, channels]`.
        edge_index: A `[2, edges]` tensor or a `Graph`.
        norm: "sym" for GCN's `D^-1/2 A D^-1/2`, "mean" to divide by a target's number of edges,
            or None.
        self_loops: Whether each node gets exactly one loop; an existing loop keeps its weight.
            By default, on with "sym" and otherwise off.
        edge_weight: `[edges]`, differentiable through the normalisation.
        num_targets: The rows of the result: by default a `Graph`'s targets, or else `x`'s rows.

    Returns:
        `[targets, channels]`, in `x`'s dtype.
    """
    checks.check_norm(norm)
    if num_targets is not None and not torch.compiler.is_compiling():
        num_targets = as_sizes("num_targets", num_targets)[1]
    return propagate(
        x,
        edge_index,
        num_targets=num_targets,
        sym=norm == "sym",
        mean=norm == "mean",
        loops=loops_for(norm, self_loops),
        edge_weight=edge_weight,
    )


def loops_for(norm: str | None, self_loops: bool | None) -> str:
    return COMPLETE if (norm == "sym" if self_loops is None else self_loops) else KEEP


def propagate(
    x: Tensor,
    edge_index: Tensor | Graph,
    *,
    num_targets: int | None = None,
    flip: bool = False,
    loops: str = KEEP,
    sym: bool = False,
    mean: bool = False,
    edge_weight: Tensor | None = None,
    fill: float = 1.0,
    scale: float = 1.0,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`spmm` with the options and the epilogue that the layers need."""
    checks.check_features("x", x)
    if num_targets is None:
        num_targets = x.size(0)
        if isinstance(edge_index, Graph):
            num_targets = edge_index.num_sources if flip else edge_index.num_targets
    edges = resolve(edge_index, x, x.size(0), num_targets, flip)
    checks.check_edge_weight(edge_weight, x, edge_tensor(edges).size(1))
    if bias is not None:
        checks.check_beside("bias", bias, x, (x.size(1),))
        bias = cast(bias, wide_dtype(x.dtype))
    if addend is not None:
        checks.check_beside("addend", addend, x, (num_targets, x.size(1)))
    out_dtype = out_dtype or x.dtype
    if wide_dtype(out_dtype) != wide_dtype(x.dtype):  # fp64 weights beside narrower features
        raise TypeError(f"edge_weight has the dtype {out_dtype} but the features have {x.dtype}")
    args = _Args(
        x=x,
        bias=bias,
        addend=addend,
        edge_weight=edge_weight,
        edges=edges,
        num_sources=x.size(0),
        num_targets=num_targets,
        flip=flip,
        loops=loops,
        sym=sym,
        mean=mean,
        fill=fill,
        keep=may_keep(edge_weight),
        scale=scale,
        addend_scale=addend_scale,
        out_dtype=out_dtype,
        backend=backends.chosen(),
    )
    out = _op(args)[0]
    assert out is not None
    return out


class _Args(NamedTuple):
    x: Tensor
    bias: Tensor | None
    addend: Tensor | None
    edge_weight: Tensor | None
    edges: Tensor | Graph
    num_sources: int
    num_targets: int
    flip: bool
    loops: str
    sym: bool
    mean: bool
    fill: float
    keep: bool
    scale: float
    addend_scale: float
    out_dtype: torch.dtype
    backend: str


def _forward(backend: Backend, a: _Args) -> Tensors:
    matrix = Adjacency(backend, a).matrix()
    return [backend.propagate(*matrix, a.x, a.out_dtype, a.scale, a.bias, a.addend, a.addend_scale)]


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (grad,) = grads
    assert grad is not None
    adjacency = Adjacency(backend, a)
    result: Grads = {}
    if "x" in needs:
        result["x"] = backend.propagate(*adjacency.matrix(True), grad, a.x.dtype, a.scale)
    if "edge_weight" in needs:
        result["edge_weight"] = adjacency.weight_grad(grad, a.x).mul_(a.scale)
    if "bias" in needs:
        result["bias"] = grad.sum(0, dtype=wide_dtype(grad.dtype))
    if a.addend is not None and "addend" in needs:
        scaled = grad if a.addend_scale == 1 else grad * a.addend_scale
        result["addend"] = cast(scaled, a.addend.dtype)
    return result


_op = register(
    Op(
        "spmm",
        _Args,
        forward=_forward,
        fake=lambda a: [a.x.new_empty(a.num_targets, a.x.size(1), dtype=a.out_dtype)],
        backward=_backward,
        differentiable=1,
        unsaved=lambda a: ("x", "bias", "addend") if a.keep else ("bias", "addend"),
    )
)
