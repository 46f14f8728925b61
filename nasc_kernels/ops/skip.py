"""What `nasc_propagate` and `nasc_layer` share: h and the skip term `α x + (1 − α) h`.

Their arguments begin with the fields of `SkipArgs`. Without `x_dst` the targets are the first rows
of `x`, and their gradient is summed in the transposed propagation instead of by autograd.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, Mix, cast, wide_dtype
from nasc_kernels.backends.memory import empty
from nasc_kernels.graph import Graph
from nasc_kernels.graph.matrix import Adjacency, may_keep
from nasc_kernels.graph.prepare import edge_tensor, resolve
from nasc_kernels.ops.products import product
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads

# The gate's weight, or the constant shares of x and h.
Shares = Tensor | tuple[float, float]


class SkipArgs(NamedTuple):
    x: Tensor
    x_dst: Tensor | None
    gate: Tensor | None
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
    x_share: float
    h_share: float
    backend: str


def skip_args(
    x: Tensor | tuple[Tensor, Tensor],
    edge_index: Tensor | Graph,
    shares: Shares,
    norm: str | None,
    loops: str,
    edge_weight: Tensor | None,
    flip: bool = False,
) -> SkipArgs:
    """Check the arguments and put them in order."""
    if isinstance(x, (tuple, list)) and len(x) != 2:
        raise ValueError(f"x must be a tensor or a (source, target) pair, got {len(x)} items")
    x, x_dst = x if isinstance(x, (tuple, list)) else (x, None)
    checks.check_features("x", x)
    num_targets, width = x.shape
    if x_dst is not None:
        checks.check_beside("x[1]", x_dst, x, (None, width), (x.dtype,))
        num_targets = x_dst.size(0)
    elif isinstance(edge_index, Graph):
        stated = edge_index.num_sources if flip else edge_index.num_targets
        num_targets = min(stated, num_targets)
    edges = resolve(edge_index, x, x.size(0), num_targets, flip)
    checks.check_edge_weight(edge_weight, x, edge_tensor(edges).size(1))
    gate = None
    if isinstance(shares, Tensor):
        checks.check_beside("alpha", shares, x, (None, 2 * width))
        if shares.size(0) != 1 and shares.size(0) != width:
            raise ValueError(f"alpha must have 1 or {width} rows, got {list(shares.shape)}")
        gate = cast(shares, wide_dtype(x.dtype) if shares.size(0) == 1 else x.dtype)
        shares = (0.0, 0.0)
    return SkipArgs(
        x=x,
        x_dst=None if x_dst is x else x_dst,
        gate=gate,
        edge_weight=edge_weight,
        edges=edges,
        num_sources=x.size(0),
        num_targets=num_targets,
        flip=flip,
        loops=loops,
        sym=norm == "sym",
        mean=norm == "mean",
        fill=1.0,
        keep=may_keep(edge_weight),
        x_share=shares[0],
        h_share=shares[1],
        backend=backends.chosen(),
    )


def targets_of(a: Any) -> Tensor:
    if a.x_dst is not None:
        return a.x_dst
    return a.x if a.num_targets == a.num_sources else a.x[: a.num_targets]


def fake_logits(a: Any) -> Tensor | None:
    if a.gate is None:
        return None
    return a.gate.new_empty(a.num_targets, *(() if a.gate.size(0) == 1 else a.gate.shape[:1]))


def propagate_and_gate(
    backend: Backend, a: Any, with_skip: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """h, the skip term if asked for, and the gate's logits if there is a gate."""
    matrix, x_dst = Adjacency(backend, a).matrix(), targets_of(a)
    if a.gate is None and not with_skip:
        return backend.propagate(*matrix, a.x, a.x.dtype), None, None
    if a.gate is None or a.gate.size(0) == 1:
        gate = None if a.gate is None else a.gate.view(-1)
        return backend.propagate_mix(*matrix, a.x, x_dst, gate, a.x_share, a.h_share, with_skip)
    h = backend.propagate(*matrix, a.x, a.x.dtype)
    gate_x, gate_h = a.gate.chunk(2, dim=1)
    logits = product(backend, x_dst, gate_x.T)
    logits = product(backend, h, gate_h.T, logits, out=logits)
    return h, torch.lerp(h, x_dst, logits.sigmoid()) if with_skip else None, logits


class RowGrads(NamedTuple):
    """The gradients that stay within a row. That of the targets' features is `share * direct`."""

    h: Tensor
    direct: Tensor | None
    share: float
    gate: Tensor | None


def grad_buffers(a: Any) -> tuple[Tensor, Tensor]:
    """Room for the gradient of `x` and for that of the targets, which may be its first rows."""
    grad_x = empty(a.x.shape, a.x)
    if a.x_dst is not None:
        return grad_x, empty(a.x_dst.shape, a.x_dst)
    return grad_x, grad_x if a.num_targets == a.num_sources else grad_x[: a.num_targets]


def mix_backward(
    backend: Backend,
    a: Any,
    mix: Mix,
    grad_skip: Tensor,
    grad_h: Tensor | None,
    reuse_h: Tensor | None,
    reuse_x: Tensor,
) -> RowGrads:
    """Pass the skip term's gradient back to h, the targets' features and the gate."""
    if a.gate is None:
        if grad_h is None:
            grad_h = grad_skip * a.h_share
        elif a.h_share != 0:
            grad_h = torch.add(grad_h, grad_skip, alpha=a.h_share, out=reuse_h)
        return RowGrads(grad_h, grad_skip if a.x_share != 0 else None, a.x_share, None)
    weight = a.gate.view(-1) if a.gate.size(0) == 1 else None
    to_h, to_x, third = backend.gate_backward(grad_skip, grad_h, mix, weight, reuse_h, reuse_x)
    if weight is not None:
        return RowGrads(to_h, to_x, 1.0, third.view(1, -1))
    gate_x, gate_h = a.gate.chunk(2, dim=1)
    assert mix.h is not None
    grad_gate = torch.cat(
        [product(backend, third.T, mix.x), product(backend, third.T, mix.h)], dim=1
    )
    to_h, to_x = (
        product(backend, third, gate_h, to_h, out=to_h),
        product(backend, third, gate_x, to_x, out=to_x),
    )
    return RowGrads(to_h, to_x, 1.0, grad_gate)


def propagate_back(
    backend: Backend, a: Any, needs: Collection[str], rows: RowGrads, buffers: tuple[Tensor, Tensor]
) -> Grads:
    """The gradients of `x`, `x_dst`, `gate` and `edge_weight`."""
    (grad_h, direct, share, grad_gate), (grad_x, own_rows) = rows, buffers
    result: Grads = {"gate": grad_gate}
    if a.gate is not None and grad_gate is None:
        result["gate"] = torch.zeros_like(a.gate)
    if a.x_dst is not None:
        if direct is None:
            direct = own_rows.zero_()
        elif share != 1:
            direct = torch.mul(direct, share, out=own_rows)
        result["x_dst"], direct = direct, None
    adjacency = Adjacency(backend, a)
    if "edge_weight" in needs:
        result["edge_weight"] = adjacency.weight_grad(grad_h, a.x)
    if "x" in needs:
        result["x"] = backend.propagate(
            *adjacency.matrix(True), grad_h, a.x.dtype, 1.0, None, direct, share, grad_x
        )
    return result
