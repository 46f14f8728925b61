"""What `nasc_propagate` and `nasc_layer` share: h and the skip term `α x + (1 − α) h`.

Their arguments are, or hold, `SkipArgs`. Without `x_dst` the targets are the first rows
of `x`, and their gradient is summed in the transposed propagation instead of by autograd.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, Mix, cast, wide_dtype
from nasc_kernels.backends.memory import empty
from nasc_kernels.graph.matrix import Matrix, check_matrix, prepare
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.ops.products import product
from nasc_kernels.ops.spmm import transposed_form
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Output

# The gate's weight, or the constant shares of x and h.
Shares = Tensor | tuple[float, float]


class Mixing(Protocol):
    """The arguments of an op that say how x and h are mixed."""

    @property
    def gate(self) -> Tensor | None: ...

    @property
    def x_share(self) -> float: ...

    @property
    def h_share(self) -> float: ...


class SkipArgs(NamedTuple):
    x: Tensor
    x_dst: Tensor | None
    gate: Tensor | None
    matrix: Matrix
    x_share: float
    h_share: float
    backend: str


def split_sides(
    x: Tensor | Sequence[Tensor | None], dst_width: int | None = None
) -> tuple[Tensor, Tensor | None]:
    """The checked features of the sources, and of the targets if those are given apart."""
    if isinstance(x, (tuple, list)) and len(x) != 2:
        raise ValueError(f"x must be a tensor or a (source, target) pair, got {len(x)} items")
    x_src, x_dst = x if isinstance(x, (tuple, list)) else (x, None)
    checks.check_features("x", x_src)
    checks.check_optional("x[1]", x_dst, x_src, (None, dst_width or x_src.size(1)), (x_src.dtype,))
    return x_src, x_dst


def check_first_rows(num_targets: int, num_sources: int) -> None:
    """Without features of their own, the targets are the first sources."""
    if num_targets > num_sources:
        raise ValueError(
            f"edge_index has {num_targets} targets but x has only {num_sources} rows: "
            "pass x as a (source, target) pair"
        )


def skip_args(x: Tensor, x_dst: Tensor | None, matrix: Matrix, shares: Shares) -> SkipArgs:
    """Put features from `split_sides`, and the matrix that was read with them, in order."""
    if x_dst is None:
        check_first_rows(matrix.pattern.num_targets, x.size(0))
    gate, x_share, h_share = as_gate(shares, x)
    x_dst = None if x_dst is x else x_dst
    return SkipArgs(x, x_dst, gate, matrix, x_share, h_share, backends.chosen())


def as_gate(shares: Shares, x: Tensor) -> tuple[Tensor | None, float, float]:
    """The checked gate in the dtype that the kernels take, and the constant shares."""
    if not isinstance(shares, Tensor):
        return None, shares[0], shares[1]
    width = x.size(1)
    checks.check_beside("alpha", shares, x, (None, 2 * width))
    if shares.size(0) != 1 and shares.size(0) != width:
        raise ValueError(f"alpha must have 1 or {width} rows, got {list(shares.shape)}")
    return cast(shares, wide_dtype(x.dtype) if shares.size(0) == 1 else x.dtype), 0.0, 0.0


def check_skip_args(a: SkipArgs) -> None:
    """For a registered op, whose caller may pass anything."""
    checks.check_features("x", a.x)
    check_matrix(a.matrix, a.x)
    rows, width = a.matrix.pattern.num_targets, a.x.size(1)
    checks.check_optional("x_dst", a.x_dst, a.x, (rows, width), (a.x.dtype,))
    if a.x_dst is None:
        check_first_rows(rows, a.x.size(0))
    check_gate(a, a.x)


def check_gate(a: Mixing, x: Tensor) -> None:
    if a.gate is not None:
        by_node, width = a.gate.shape[:1] == (1,), x.size(1)
        dtype = wide_dtype(x.dtype) if by_node else x.dtype
        checks.check_beside("gate", a.gate, x, (1 if by_node else width, 2 * width), (dtype,))
        if a.x_share or a.h_share:
            raise ValueError("x_share and h_share must be 0 beside a gate")


def targets_of(a: SkipArgs) -> Tensor:
    return _first_rows(a.x, a.matrix.pattern) if a.x_dst is None else a.x_dst


def _first_rows(rows: Tensor, pattern: Pattern) -> Tensor:
    if not torch.jit.is_tracing() and pattern.num_targets == pattern.num_sources:
        return rows
    return rows[: pattern.num_targets]


def h_output(a: SkipArgs) -> Output:
    return Output((a.matrix.pattern.num_targets, a.x.size(1)), a.x.dtype)


def logits_output(a: SkipArgs) -> Output | None:
    return gate_output(a.gate, a.matrix.pattern.num_targets)


def gate_output(gate: Tensor | None, rows: int) -> Output | None:
    if gate is None:
        return None
    return Output((rows, *(() if gate.size(0) == 1 else gate.shape[:1])), gate.dtype)


def gate_logits(backend: Backend, gate: Tensor, x: Tensor, h: Tensor) -> Tensor:
    """`[x, h] gateᵀ`, without the last axis for a gate a node."""
    gate_x, gate_h = gate.chunk(2, dim=1)
    if gate.size(0) == 1:
        return x.to(gate.dtype) @ gate_x[0] + h.to(gate.dtype) @ gate_h[0]
    if torch.jit.is_tracing() or torch.compiler.is_compiling():  # Neither may record an `out`.
        return torch.addmm(x @ gate_x.T, h, gate_h.T)
    logits = product(backend, x, gate_x.T)
    return product(backend, h, gate_h.T, logits, out=logits)


def propagate_and_gate(
    backend: Backend, a: SkipArgs, with_skip: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """h, the skip term if asked for, and the gate's logits if there is a gate."""
    form, x_dst = prepare(backend, a.matrix, a.x.dtype), targets_of(a)
    if a.gate is None and not with_skip:
        return backend.propagate(*form, a.x, a.x.dtype), None, None
    if a.gate is None or a.gate.size(0) == 1:
        gate = None if a.gate is None else a.gate.view(-1)
        return backend.propagate_mix(*form, a.x, x_dst, gate, a.x_share, a.h_share, with_skip)
    h = backend.propagate(*form, a.x, a.x.dtype)
    logits = gate_logits(backend, a.gate, x_dst, h)
    return h, torch.lerp(h, x_dst, logits.sigmoid()) if with_skip else None, logits


class RowGrads(NamedTuple):
    """The gradients that stay within a row. That of the targets' features is `share * direct`."""

    h: Tensor
    direct: Tensor | None
    share: float
    gate: Tensor | None


def grad_buffers(a: SkipArgs) -> tuple[Tensor, Tensor]:
    """Room for the gradient of `x` and for that of the targets, which may be its first rows."""
    grad_x = empty(a.x.shape, a.x)
    if a.x_dst is not None:
        return grad_x, empty(a.x_dst.shape, a.x_dst)
    return grad_x, _first_rows(grad_x, a.matrix.pattern)


def mix_backward(
    backend: Backend,
    a: Mixing,
    mix: Mix,
    grad_skip: Tensor,
    grad_h: Tensor | None,
    reuse_h: Tensor | None,
    reuse_x: Tensor | None,
) -> RowGrads:
    """Pass the skip term's gradient back to h, the targets' features and the gate."""
    if a.gate is None:
        if grad_h is None:
            grad_h = grad_skip * a.h_share
        elif a.h_share != 0:
            grad_h = torch.add(grad_h, grad_skip, alpha=a.h_share, out=reuse_h)
        return RowGrads(grad_h, grad_skip if a.x_share != 0 else None, a.x_share, None)
    weight = a.gate.view(-1) if a.gate.size(0) == 1 else None
    to_h, to_x, to_gate = backend.gate_backward(grad_skip, grad_h, mix, weight, reuse_h, reuse_x)
    if weight is not None:
        return RowGrads(to_h, to_x, 1.0, to_gate.view(1, -1))
    gate_x, gate_h = a.gate.chunk(2, dim=1)
    assert mix.h is not None
    grad_gate = torch.cat(
        [product(backend, to_gate.T, mix.x), product(backend, to_gate.T, mix.h)], dim=1
    )
    to_h, to_x = (
        product(backend, to_gate, gate_h, to_h, out=to_h),
        product(backend, to_gate, gate_x, to_x, out=to_x),
    )
    return RowGrads(to_h, to_x, 1.0, grad_gate)


def propagate_back(
    backend: Backend,
    a: SkipArgs,
    needs: Collection[str],
    rows: RowGrads,
    buffers: tuple[Tensor, Tensor],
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
    form, result["edge_weight"] = transposed_form(backend, a.matrix, a.x, grad_h, needs)
    if form is not None:
        result["x"] = backend.propagate(*form, grad_h, a.x.dtype, 1.0, None, direct, share, grad_x)
    return result
