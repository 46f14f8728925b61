"""Registers an op's forward and backward with torch, and picks the way that each call takes.

Eager calls go through the autograd Function alone, which is cheaper. Compiled and exported calls
go through `torch.ops.nasc_kernels`. Both run the same two functions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.runtime.checks import check_beside
from nasc_kernels.runtime.compat import (
    in_transform,
    is_plainly_eager,
    is_traced,
    may_be_checkpointed,
    portable_reason,
)
from nasc_kernels.runtime.fields import Args
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors, Values, make_stand_in
from nasc_kernels.runtime.replay import as_in_forward

_LIBRARY = torch.library.Library("nasc_kernels", "FRAGMENT")
# A replayed CUDA graph would skip the look-up of the edges' preparation.
_TAGS = [getattr(torch.Tag, name) for name in ("cudagraph_unsafe",) if hasattr(torch.Tag, name)]


def register(op: Op[Args]) -> Callable[[Args], Tensors]:
    """Return the function that calls `op` on its `args_type`."""
    fields = op.fields
    schema = ", ".join(map(" ".join, zip(fields.schema_types, fields.names, strict=True)))
    # At least two, so that torch always hands autograd a tuple.
    count = max(op.differentiable, max(op.saved_outputs, default=0) + 1, 2)

    def filled(outputs: Tensors, like: Tensor) -> tuple[Tensor, ...]:
        return tuple(like.new_empty(0) if t is None else t for t in [*outputs, None][:count])

    def named(needs: Sequence[bool]) -> list[str]:
        return [name for name, need in zip(fields.names, needs, strict=True) if need]

    @torch.no_grad()
    def forward(*values: Any) -> tuple[Tensor, ...]:
        op.check(fields.nest(values))
        return filled(op.run_forward(op.densely(list(values)), list(values)), values[0])

    def fake_forward(*values: Any) -> tuple[Tensor, ...]:
        like, outputs = values[0], op.outputs(fields.nest(values))
        return filled([out and like.new_empty(out.shape, dtype=out.dtype) for out in outputs], like)

    @torch.no_grad()
    def backward(grads: Tensors, outputs: Tensors, needs: list[bool], *values: Any) -> list[Tensor]:
        op.check(args := fields.nest(values))
        expected, like = op.outputs(args), values[0]
        grads = _checked("grads", grads, expected[: op.differentiable], like, may_lack=True)
        outputs = _checked("outputs", outputs, [expected[i] for i in op.saved_outputs], like)
        _check_needs(needs, values)
        if not any(needs) or all(grad is None for grad in grads):
            return [v.new_zeros(v.shape) for v, need in zip(values, needs, strict=True) if need]
        names = named(needs)
        found = op.run_backward(list(values), outputs, grads, names, op.unsaved(args, names))
        return _unaliased([found[name] for name in names], grads)

    def fake_backward(grads: Tensors, outputs: Tensors, needs: list[bool], *values: Any) -> Tensors:
        return [v.new_empty(v.shape) for v, need in zip(values, needs, strict=True) if need]

    forward_op = _define(
        op.name, f"({schema}) -> ({', '.join(['Tensor'] * count)})", forward, fake_forward
    )
    backward_op = _define(
        f"{op.name}_backward",
        f"(Tensor?[] grads, Tensor?[] outputs, bool[] needs, {schema}) -> Tensor[]",
        backward,
        fake_backward,
    )

    def call_backward(
        values: Values, outputs: Tensors, grads: Tensors, needs: list[str], unsaved: object
    ) -> Grads:
        flags = [name in needs for name in fields.names]
        found = backward_op(list(grads), list(outputs), flags, *values)
        return dict(zip(needs, found, strict=True))

    def autograd(ctx: Any, *grads: Tensor | None) -> Tensors:
        return tuple(
            map(op.differentiate(ctx, grads, call_backward, make_stand_in).get, fields.names)
        )

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        needs = named([getattr(value, "requires_grad", False) for value in inputs])
        op.save(ctx, fields.nest(inputs), list(inputs), output, needs)
        ctx.mark_non_differentiable(*output[op.differentiable :])

    torch.library.register_autograd(forward_op, autograd, setup_context=setup_context, lib=_LIBRARY)

    def call(args: Args) -> Tensors:
        first = args[0] if isinstance(args[0], Tensor) else args[0][0]
        if is_plainly_eager(first):
            return op.apply(args)
        if in_transform():
            return op.fall_back(args, "under a torch.func transform or forward-mode AD")
        if not torch.compiler.is_compiling() and may_be_checkpointed():
            args = op.as_in_forward(args)
        if not takes_registered_op(first):
            return op.apply(args)
        if (reason := portable_reason()) is not None:
            return op.fall_back(args, reason)
        return forward_op(*fields.flatten(args))

    return call


def takes_registered_op(x: Tensor) -> bool:
    """Whether an op on these features leaves the eager route, and so takes only tensors."""
    if is_plainly_eager(x):
        return False
    if torch.compiler.is_compiling():
        return True
    return as_in_forward("traced", None, is_traced(x)) if may_be_checkpointed() else is_traced(x)


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema, tags=_TAGS)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nasc_kernels::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.nasc_kernels, name).default


def _checked(
    name: str,
    tensors: Tensors,
    expected: Sequence[Output | None],
    like: Tensor,
    may_lack: bool = False,
) -> Tensors:
    """Tensors that must have the outputs' shapes and dtypes, with None for the absent outputs."""
    if len(tensors) != len(expected):
        raise ValueError(f"{name} must have {len(expected)} items, got {len(tensors)}")
    for i, (tensor, out) in enumerate(zip(tensors, expected, strict=True)):
        if out is not None and not (may_lack and tensor is None):
            check_beside(f"{name}[{i}]", tensor, like, out.shape, (out.dtype,))
    return [out and tensor for tensor, out in zip(tensors, expected, strict=True)]


def _check_needs(needs: Sequence[bool], values: Sequence[object]) -> None:
    if len(needs) != len(values):
        raise ValueError(f"needs must have {len(values)} items, got {len(needs)}")
    for i, (need, value) in enumerate(zip(needs, values, strict=True)):
        if need and not (isinstance(value, Tensor) and value.is_floating_point()):
            raise ValueError(
                f"needs[{i}] asks for the gradient of what is no floating-point tensor"
            )


def _unaliased(results: Tensors, inputs: Tensors) -> list[Tensor]:
    """A registered op may return neither its input nor one buffer twice."""
    seen = {id(tensor.untyped_storage()) for tensor in inputs if tensor is not None}
    fresh = []
    for tensor in results:
        assert tensor is not None
        storage = id(tensor.untyped_storage())
        fresh.append(tensor.clone() if storage in seen else tensor)
        seen.add(storage)
    return fresh
