"""An op: a forward and a hand-written backward, as an autograd Function on any back end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend
from nasc_kernels.runtime.compat import (
    PLAIN_TYPES,
    has_memory,
    in_autocast,
    in_transform,
    is_traced,
    outside_modes,
)
from nasc_kernels.runtime.fields import Args, Fields
from nasc_kernels.runtime.records import record_fallback, record_fused
from nasc_kernels.runtime.replay import as_in_forward

Tensors = Sequence[Tensor | None]
Grads = dict[str, Tensor | None]
Values = list[Any]  # An op's arguments, flat.


class Context(Protocol):
    """The `ctx` of an autograd Function. A subclass declares what one Function adds to it."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class Output(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


@dataclass
class Op(Generic[Args]):
    """The definition of an op. `registration.register` makes it callable.

    Attributes:
        name: The name under `torch.ops.nasc_kernels`.
        args_type: A NamedTuple of the arguments. Its first flat field is a feature tensor, which
            chooses the back end, and one is named `backend`.
        check: Refuses all arguments that a kernel could not take as they are. It guards the
            registered op, which anybody may call; in eager mode the op's function has checked.
        outputs: The shape and dtype of each output. An absent output is None; a caller must
            ignore it, because a registered op has to return an empty tensor in its place.
        forward: Computes the outputs. On the reference back end it must be differentiable, and
            for a public op also such that TorchScript's tracer and ONNX can follow it.
        backward: Takes the arguments, the saved outputs, the outputs' gradients and the names
            of the arguments that need a gradient, and returns at least those gradients.
        differentiable: How many of the leading outputs have a gradient.
        saved_outputs: The positions of the other outputs, and of any that backward needs.
        unsaved: Given the names that need a gradient, names the arguments of which backward needs
            only shape and dtype. The op must be linear in them, unless it is `piecewise_linear`.
        is_layer: Whether a call counts in `record_calls`.
        piecewise_linear: Whether backward depends on the unsaved arguments only through masks and
            differentiable outputs, so that it can be differentiated as it stands.
        backward_by_ops: For a backward pass that is itself differentiated. It takes the arguments,
            the first output's gradient and the names, and gives gradients that are made of
            differentiable ops, or None to leave these arguments to the reference.
    """

    name: str
    args_type: type[Args]
    check: Callable[[Args], None]
    outputs: Callable[[Args], Sequence[Output | None]]
    forward: Callable[[Backend, Args], Tensors]
    backward: Callable[[Backend, Args, Tensors, Tensors, Collection[str]], Grads]
    differentiable: int
    saved_outputs: Sequence[int] = ()
    unsaved: Callable[[Args, Collection[str]], Collection[str]] = lambda args, needs: ()
    is_layer: bool = True
    piecewise_linear: bool = False
    backward_by_ops: Callable[[Args, Tensor, Sequence[str]], Grads | None] | None = None

    def __post_init__(self) -> None:
        self.fields = Fields(self.args_type)
        self._backend_slot = self.fields.names.index("backend")
        function: Any = type(
            self.name.title().replace("_", ""),
            (torch.autograd.Function,),
            {
                "forward": staticmethod(self._function_forward),
                "backward": staticmethod(self._function_backward),
            },
        )
        # Past `Function.apply`, which only looks for the transforms that never get this far.
        self._apply_function = cast(Any, super(torch.autograd.Function, function)).apply

    def apply(self, args: Args) -> Tensors:
        """Run eagerly, as an autograd Function. Only the differentiable outputs need come."""
        values, names, needs, tensors = self.fields.flatten(args), self.fields.names, [], []
        is_dense = True
        for slot in self.fields.tensors:
            if (tensor := values[slot]) is None:
                continue
            if type(tensor) not in PLAIN_TYPES and not has_memory(tensor):
                return self.fall_back(args, f"{names[slot]} is a {type(tensor).__name__}")
            is_dense = is_dense and tensor.is_contiguous()
            if tensor.requires_grad:
                needs.append(names[slot])
                tensors.append(tensor)
        args = args if is_dense else self.densely(values)
        if not torch.is_grad_enabled():
            return self.run_forward(args, values)
        return self._apply_function((args, values, needs), *tensors)

    def fall_back(self, args: Args, reason: str) -> Tensors:
        if self.is_layer:
            record_fallback(f"{self.name}: {reason}")
        return self._run_reference(self.fields.flatten(args))

    def run_forward(self, args: Args, values: Values) -> Tensors:
        backend = backends.for_features(values[0], values[self._backend_slot])
        outputs = _without_autocast(values[0], self.forward, backend, args)
        if self.is_layer and backend.HAS_KERNELS:
            record_fused()
        elif self.is_layer:
            record_fallback(f"{self.name}: on the reference back end")
        return outputs

    def run_backward(
        self,
        values: Values,
        outputs: Tensors,
        grads: Tensors,
        needs: list[str],
        unsaved: Collection[str],
        backend: Backend | None = None,
    ) -> Grads:
        outputs = [None if t is None else t.contiguous() for t in outputs]
        grads = [None if t is None else t.contiguous() for t in grads]
        args = self.densely(values, unsaved)
        backend = backend or backends.for_features(values[0], values[self._backend_slot])
        return _without_autocast(values[0], self.backward, backend, args, outputs, grads, needs)

    def save(
        self, ctx: Any, args: Args, values: Values, outputs: Tensors, needs: list[str]
    ) -> None:
        dropped, names = self.unsaved(args, needs), self.fields.names
        constants, slots, stand_ins = values.copy(), [], []
        for slot in self.fields.tensors_and_handles:
            value = values[slot]
            if value is not None and isinstance(value, Tensor):
                constants[slot] = None
                if names[slot] in dropped:
                    stand_ins.append((slot, value.shape, value.dtype))
                else:
                    slots.append(slot)
        device = values[0].device if stand_ins else None
        ctx.layout = constants, slots, stand_ins, needs, dropped, device
        ctx.save_for_backward(
            *map(values.__getitem__, slots), *map(outputs.__getitem__, self.saved_outputs)
        )
        ctx.set_materialize_grads(False)

    def differentiate(
        self,
        ctx: Any,
        grads: Tensors,
        first_order: Callable[[Values, Tensors, Tensors, list[str], Collection[str]], Grads] | None,
        stand_in: Callable[[torch.Size, torch.dtype, torch.device], Tensor],
    ) -> Grads:
        """The gradients that are needed, in the fields' order, from what `save` has kept.

        The reference back end stands in for `first_order` if that is None, and whenever backward
        is batched, or is itself differentiated and not made of ops.
        """
        constants, slots, stand_ins, needs, dropped, device = ctx.layout
        grads = grads[: self.differentiable]
        if grads[0] is None and all(grad is None for grad in grads):
            return dict.fromkeys(needs)
        values, saved = constants.copy(), ctx.saved_tensors
        for slot, tensor in zip(slots, saved, strict=False):
            values[slot] = tensor
        for slot, shape, dtype in stand_ins:
            values[slot] = stand_in(shape, dtype, device)
        if first_order is not None and not torch.is_grad_enabled() and not in_transform():
            found = first_order(values, saved[len(slots) :], grads, needs, dropped)
        elif first_order is not None and (by_ops := self._by_ops(values, grads[0], needs)):
            found = by_ops
        elif self.piecewise_linear:
            found = self.run_backward(
                values, saved[len(slots) :], grads, needs, dropped, backends.plain()
            )
        else:
            for slot, _, _ in stand_ins:
                values[slot] = torch.zeros_like(values[slot])
            found = self._through_reference(values, grads, needs)
        return {name: found[name] for name in needs}

    # The Function takes the arguments as one object, and beside it those that need a gradient.
    def _function_forward(
        self, ctx: Any, call: tuple[Args, Values, list[str]], *_: Tensor
    ) -> Tensors:
        args, values, needs = call
        outputs = tuple(self.run_forward(args, values))
        self.save(ctx, args, values, outputs, needs)
        return outputs[: self.differentiable]  # Autograd would charge for each of the others.

    def _function_backward(self, ctx: Any, *grads: Tensor | None) -> Tensors:
        first_order = self.run_backward
        for grad in grads:
            if grad is not None and not has_memory(grad):
                return None, *self.differentiate(ctx, grads, None, make_stand_in).values()
        return None, *self.differentiate(ctx, grads, first_order, _kept_stand_in).values()

    def as_in_forward(self, args: Args) -> Args:
        """The arguments, in a checkpoint's recomputation with the back end of its forward pass."""
        values = self.fields.flatten(args)
        values[self._backend_slot] = as_in_forward("backend", self, values[self._backend_slot])
        return self.fields.nest(values)

    def densely(self, values: Values, unread: Collection[str] = ()) -> Args:
        """The arguments, nested, with every tensor that a kernel reads made contiguous."""
        for slot in self.fields.tensors:
            value = values[slot]
            if not (value is None or value.is_contiguous() or self.fields.names[slot] in unread):
                values = [*values[:slot], value.contiguous(), *values[slot + 1 :]]
        return self.fields.nest(values)

    def _run_reference(self, values: Values) -> Tensors:
        """Forward in operations that torch can differentiate and transform."""
        return _without_autocast(values[0], self.forward, backends.plain(), self.densely(values))

    def _by_ops(self, values: Values, grad: Tensor | None, needs: list[str]) -> Grads | None:
        if self.backward_by_ops is None or grad is None or in_transform() or is_traced(grad):
            return None
        return self.backward_by_ops(self.fields.nest(values), grad, needs)

    def _through_reference(self, values: Values, grads: Tensors, needs: list[str]) -> Grads:
        """Gradients from autograd on the reference's forward, which follows any transform."""
        slots, again = [self.fields.names.index(name) for name in needs], torch.is_grad_enabled()
        with outside_modes(), torch.enable_grad():
            for slot in slots:
                # An alias each keeps apart arguments that are, or derive from, the same tensor.
                value = values[slot]
                values[slot] = value.view_as(value) if value.requires_grad else Parameter(value)
            recomputed = self._run_reference(values)
        pairs = [
            (out, grad)
            for out, grad in zip(recomputed, grads, strict=False)
            if grad is not None and out is not None and out.requires_grad
        ]
        if not pairs:
            return dict.fromkeys(needs)
        outputs, upstream = zip(*pairs, strict=True)
        inputs = [values[slot] for slot in slots]
        found = torch.autograd.grad(
            outputs, inputs, upstream, create_graph=again, materialize_grads=True
        )
        return dict(zip(needs, found, strict=True))


def make_stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """In place of an argument that was not saved: its shape and dtype, on one element."""
    return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


@functools.lru_cache(maxsize=256)
def _kept_stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    with outside_modes():
        return make_stand_in(shape, dtype, device)


def _without_autocast(x: Tensor, step: Callable[..., Any], *args: object) -> Any:
    """The caller has settled every dtype, so products inside an op must keep theirs."""
    if not in_autocast(x):
        return step(*args)
    with torch.autocast(x.device.type, enabled=False):
        return step(*args)
