"""Turns an op's forward and backward into an autograd Function and two registered torch ops.

Eager calls go through the Function alone, which is the cheaper way. Compiled, exported and traced
calls go through `torch.ops.nasc_kernels`. Both run the same two functions.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend
from nasc_kernels.ops.modes import in_autocast, in_transform, is_traced
from nasc_kernels.ops.records import record_fallback, record_fused

Tensors = Sequence[Tensor | None]
Grads = dict[str, Tensor | None]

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


def define(
    name: str,
    args_type: Any,
    *,
    forward: Callable[[Backend, Any], Tensors],
    fake: Callable[[Any], Tensors],
    backward: Callable[[Backend, Any, Tensors, Tensors, Collection[str]], Grads],
    differentiable: int,
    saved_outputs: Sequence[int] = (),
    unsaved: Callable[[Any], Collection[str]] = lambda args: (),
    is_layer: bool = True,
    piecewise_linear: bool = False,
) -> Callable[[Any], Tensors]:
    """Register an op, and return the function that calls it on an `args_type`.

    Args:
        name: The name under `torch.ops.nasc_kernels`.
        args_type: A NamedTuple of the arguments. Its first field is a feature tensor, which
            chooses the back end, and it has a field `backend`.
        forward: Computes the outputs. On the reference back end it must be differentiable.
        fake: Gives empty outputs of the right shapes. An absent output is None; a caller must
            ignore it, because a registered op has to return an empty tensor in its place.
        backward: Takes the arguments, the saved outputs, the outputs' gradients and the names
            of the arguments that need a gradient, and returns at least those gradients.
        differentiable: How many of the leading outputs have a gradient.
        saved_outputs: The positions of the outputs that backward needs.
        unsaved: Names the arguments of which backward needs only shape and dtype. The op must
            be linear in them, unless it is `piecewise_linear`.
        is_layer: Whether a call counts in `record_calls`.
        piecewise_linear: Whether backward depends on the arguments only through saved masks, so
            that it can be differentiated as it stands.
    """
    fields: tuple[str, ...] = args_type._fields

    def run_forward(*values: Any) -> Tensors:
        args = _contiguous(args_type, values)
        backend = _backend_for(args)
        outputs = _without_autocast(forward, backend, args)
        if is_layer and backend.NAME == "reference":
            record_fallback(f"{name}: on the reference back end")
        elif is_layer:
            record_fused()
        return outputs

    def run_backward(
        grads: Tensors, outputs: Tensors, needs: Sequence[bool], *values: Any
    ) -> list[Tensor]:
        args = args_type(*values)
        args = _contiguous(args_type, values, skip=unsaved(args))
        names = [field for field, need in zip(fields, needs, strict=True) if need]
        grads, outputs = ([_dense(t) for t in group] for group in (grads, outputs))
        backend = backends.load("reference") if torch.is_grad_enabled() else _backend_for(args)
        result = _without_autocast(backward, backend, args, outputs, grads, names)
        return [result[field] for field in names]

    def fake_backward(
        grads: Tensors, outputs: Tensors, needs: Sequence[bool], *values: Any
    ) -> list[Tensor]:
        return [v.new_empty(v.shape) for v, need in zip(values, needs, strict=True) if need]

    def registered_backward(grads: Tensors, *rest: Any) -> list[Tensor]:
        with torch.no_grad():
            return _unaliased(run_backward(grads, *rest), grads)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        args = args_type(*inputs)
        dropped = unsaved(args)
        ctx.constants, ctx.slots, ctx.stand_ins, tensors = list(inputs), [], [], []
        for slot, value in enumerate(inputs):
            if isinstance(value, Tensor):
                ctx.constants[slot] = None
                if fields[slot] in dropped:
                    ctx.stand_ins.append((slot, value.shape, value.dtype))
                else:
                    ctx.slots.append(slot)
                    tensors.append(value)
        ctx.save_for_backward(*tensors, *(output[i] for i in saved_outputs))
        ctx.mark_non_differentiable(*(t for t in output[differentiable:] if t is not None))
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grads: Tensors, first_order: Callable[..., Tensors]) -> Tensors:
        grads, needs = grads[:differentiable], ctx.needs_input_grad
        some_grad = next((grad for grad in grads if grad is not None), None)
        if some_grad is None:
            return (None,) * len(fields)
        values, saved = list(ctx.constants), ctx.saved_tensors
        for slot, tensor in zip(ctx.slots, saved, strict=False):
            values[slot] = tensor
        for slot, shape, dtype in ctx.stand_ins:
            values[slot] = torch.zeros((), dtype=dtype, device=some_grad.device).expand(shape)
        outputs = saved[len(ctx.slots) :]
        if not torch.is_grad_enabled():
            result = first_order(list(grads), list(outputs), list(needs), *values)
        elif piecewise_linear:
            result = run_backward(grads, outputs, needs, *values)
        else:
            result = _through_reference(forward, args_type(*values), grads, needs)
        found = iter(result)
        return tuple(next(found) if need else None for need in needs)

    def function_forward(ctx: Any, *values: Any) -> Tensors:
        outputs = tuple(run_forward(*values))
        setup_context(ctx, values, outputs)
        return outputs

    function: Any = type(
        name.title().replace("_", ""),
        (torch.autograd.Function,),
        {
            "forward": staticmethod(function_forward),
            "backward": staticmethod(lambda ctx, *grads: differentiate(ctx, grads, run_backward)),
        },
    )

    def registered_forward(*values: Any) -> tuple[Tensor, ...]:
        with torch.no_grad():
            return _filled(run_forward(*values), values[0])

    schema = ", ".join(
        f"{_SCHEMA_TYPES[annotation.__forward_arg__]} {field}"
        for field, annotation in args_type.__annotations__.items()
    )
    returns = ", ".join(["Tensor"] * max(differentiable, max(saved_outputs, default=0) + 1, 2))
    backward_op = _register(
        f"{name}_backward",
        f"(Tensor?[] grads, Tensor?[] outputs, bool[] needs, {schema}) -> Tensor[]",
        registered_backward,
        fake_backward,
    )
    op = _register(
        name,
        f"({schema}) -> ({returns})",
        registered_forward,
        lambda *values: _filled(fake(args_type(*values)), values[0]),
    )
    torch.library.register_autograd(
        op,
        lambda ctx, *grads: differentiate(ctx, grads, backward_op),
        setup_context=setup_context,
        lib=_LIBRARY,
    )

    def call(args: Any) -> Tensors:
        if in_transform():
            if is_layer:
                record_fallback(f"{name}: under a torch.func transform or forward-mode AD")
            return forward(backends.load("reference"), _contiguous(args_type, args))
        if is_traced(args[0]):
            return op(*args)
        return function.apply(*args) if torch.is_grad_enabled() else run_forward(*args)

    return call


def _register(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema, tags=_TAGS)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nasc_kernels::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.nasc_kernels, name).default


def _backend_for(args: Any) -> Backend:
    return backends.select(args.backend, args[0].device.type, args[0].dtype)


def _dense(value: Any) -> Any:
    return value.contiguous() if isinstance(value, Tensor) else value


def _contiguous(args_type: Any, values: Sequence[Any], skip: Collection[str] = ()) -> Any:
    # The edges stay as they are: the cache knows them by their storage.
    return args_type._make(
        value if field in skip or field in ("edges", "edge_weight") else _dense(value)
        for field, value in zip(args_type._fields, values, strict=True)
    )


def _without_autocast(step: Callable[..., Any], backend: Backend, args: Any, *rest: Any) -> Any:
    """The caller has settled every dtype, so products inside an op must keep theirs."""
    if not in_autocast():
        return step(backend, args, *rest)
    with torch.autocast(args[0].device.type, enabled=False):
        return step(backend, args, *rest)


def _filled(outputs: Tensors, like: Tensor) -> tuple[Tensor, ...]:
    padded = [*outputs, None][: max(len(outputs), 2)]
    return tuple(like.new_empty(0) if output is None else output for output in padded)


def _unaliased(results: list[Tensor], inputs: Tensors) -> list[Tensor]:
    """A registered op may return neither its input nor one buffer twice."""
    seen = {id(tensor.untyped_storage()) for tensor in inputs if tensor is not None}
    fresh = []
    for tensor in results:
        storage = id(tensor.untyped_storage())
        fresh.append(tensor.clone() if storage in seen else tensor)
        seen.add(storage)
    return fresh


def _through_reference(
    forward: Callable[[Backend, Any], Tensors], args: Any, grads: Tensors, needs: Sequence[bool]
) -> Tensors:
    """Gradients that can be differentiated again, from autograd on the reference's forward."""
    # An alias an argument keeps apart arguments that are, or derive from, the same tensor.
    values = [
        (v.view_as(v) if v.requires_grad else v.detach().requires_grad_()) if need else v
        for v, need in zip(args, needs, strict=True)
    ]
    outputs = _without_autocast(
        forward, backends.load("reference"), _contiguous(type(args), values)
    )
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=False) if grad is not None]
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    inputs = [value for value, need in zip(values, needs, strict=True) if need]
    if not pairs:
        return [None] * len(inputs)
    outputs, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, grads, create_graph=True, materialize_grads=True)
