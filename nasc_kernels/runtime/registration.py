"""Registers an op's forward and backward with torch, and picks the way that each call takes.

Eager calls go through the autograd Function alone, which is cheaper. Compiled, exported and traced
calls go through `torch.ops.nasc_kernels`. Both run the same two functions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.runtime.compat import in_transform, is_traced
from nasc_kernels.runtime.op import Grads, Op, Tensors
from nasc_kernels.runtime.records import record_fallback

_LIBRARY = torch.library.Library("nasc_kernels", "FRAGMENT")
# A replayed CUDA graph would skip the look-up of the edges' preparation.
_TAGS = [getattr(torch.Tag, name) for name in ("cudagraph_unsafe",) if hasattr(torch.Tag, name)]
_SCHEMA_TYPES = {
    "Tensor": "Tensor",
    "Tensor | Graph": "Tensor",
    "Tensor | None": "Tensor?",
    "bool": "bool",
    "float": "float",
    "int": "SymInt",
    "str": "str",
    "torch.dtype": "ScalarType",
}


def register(op: Op) -> Callable[[Any], Tensors]:
    """Return the function that calls `op` on its `args_type`."""
    make = op.args_type._make
    schema = ", ".join(f"{_SCHEMA_TYPES[t]} {f}" for t, f in zip(op.types, op.fields, strict=True))
    # At least two, so that torch always hands autograd a tuple.
    count = max(op.differentiable, max(op.saved_outputs, default=0) + 1, 2)

    def filled(outputs: Tensors, like: Tensor) -> tuple[Tensor, ...]:
        return tuple(like.new_empty(0) if t is None else t for t in [*outputs, None][:count])

    def named(needs: Sequence[bool]) -> list[str]:
        return [field for field, need in zip(op.fields, needs, strict=True) if need]

    @torch.no_grad()
    def forward(*values: Any) -> tuple[Tensor, ...]:
        return filled(op.run_forward(make(values)), values[0])

    @torch.no_grad()
    def backward(grads: Tensors, outputs: Tensors, needs: list[bool], *values: Any) -> list[Tensor]:
        found = op.run_backward(make(values), outputs, grads, named(needs))
        return _unaliased([found[name] for name in named(needs)], grads)

    def fake_backward(grads: Tensors, outputs: Tensors, needs: list[bool], *values: Any) -> Tensors:
        return [v.new_empty(v.shape) for v, need in zip(values, needs, strict=True) if need]

    forward_op = _define(
        op.name,
        f"({schema}) -> ({', '.join(['Tensor'] * count)})",
        forward,
        lambda *values: filled(op.fake(make(values)), values[0]),
    )
    backward_op = _define(
        f"{op.name}_backward",
        f"(Tensor?[] grads, Tensor?[] outputs, bool[] needs, {schema}) -> Tensor[]",
        backward,
        fake_backward,
    )

    def call_backward(args: Any, outputs: Tensors, grads: Tensors, names: list[str]) -> Grads:
        found = backward_op(list(grads), list(outputs), [f in names for f in op.fields], *args)
        return dict(zip(names, found, strict=True))

    def autograd(ctx: Any, *grads: Tensor | None) -> Tensors:
        names = named(ctx.needs_input_grad)
        found = op.differentiate(ctx, grads, names, call_backward)
        return tuple(found[field] if field in names else None for field in op.fields)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        args = make(inputs)
        if getattr(getattr(args, "edge_weight", None), "requires_grad", False):
            args = args._replace(keep=False)  # A program traced on constant weights says otherwise.
        op.save(ctx, args, output)

    torch.library.register_autograd(forward_op, autograd, setup_context=setup_context, lib=_LIBRARY)

    def call(args: Any) -> Tensors:
        if in_transform():
            if op.is_layer:
                record_fallback(f"{op.name}: under a torch.func transform or forward-mode AD")
            return op.run_reference(args)
        return forward_op(*args) if is_traced(args[0]) else op.apply(args)

    return call


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema, tags=_TAGS)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nasc_kernels::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.nasc_kernels, name).default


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
