"""An op: a forward and a hand-written backward, as an autograd Function on any back end."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend
from nasc_kernels.runtime.compat import in_autocast
from nasc_kernels.runtime.records import record_fallback, record_fused

Tensors = Sequence[Tensor | None]
Grads = dict[str, Tensor | None]

# The cache knows these by their storage, so they reach an op as they are.
_KEPT_STRIDED = ("edges", "edge_weight")


@dataclass
class Op:
    """The definition of an op. `registration.register` makes it callable.

    Attributes:
        name: The name under `torch.ops.nasc_kernels`.
        args_type: A NamedTuple of the arguments. Its first field is a feature tensor, which
            chooses the back end, and it has a field `backend`.
        forward: Computes the outputs. On the reference back end it must be differentiable.
        fake: Gives empty outputs of the right shapes. An absent output is None; a caller must
            ignore it, because a registered op has to return an empty tensor in its place.
        backward: Takes the arguments, the saved outputs, the outputs' gradients and the names
            of the arguments that need a gradient, and returns at least those gradients.
        differentiable: How many of the leading outputs have a gradient.
        saved_outputs: The positions of the other outputs, and of any that backward needs.
        unsaved: Names the arguments of which backward needs only shape and dtype. The op must
            be linear in them, unless it is `piecewise_linear`.
        is_layer: Whether a call counts in `record_calls`.
        piecewise_linear: Whether backward depends on the arguments only through saved masks, so
            that it can be differentiated as it stands.
    """

    name: str
    args_type: Any
    forward: Callable[[Backend, Any], Tensors]
    fake: Callable[[Any], Tensors]
    backward: Callable[[Backend, Any, Tensors, Tensors, Collection[str]], Grads]
    differentiable: int
    saved_outputs: Sequence[int] = ()
    unsaved: Callable[[Any], Collection[str]] = lambda args: ()
    is_layer: bool = True
    piecewise_linear: bool = False

    def __post_init__(self) -> None:
        self.fields: tuple[str, ...] = self.args_type._fields
        self.types = [hint.__forward_arg__ for hint in self.args_type.__annotations__.values()]
        self.tensor_slots = [i for i, kind in enumerate(self.types) if kind.startswith("Tensor")]
        self._dense_slots = [i for i in self.tensor_slots if self.fields[i] not in _KEPT_STRIDED]
        function: Any = type(
            self.name.title().replace("_", ""),
            (torch.autograd.Function,),
            {
                "forward": staticmethod(self._function_forward),
                "backward": staticmethod(self._function_backward),
            },
        )
        # What `Function.apply` does before this serves transforms, which never come this way.
        self._apply_function = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def run_forward(self, args: Any) -> Tensors:
        backend = _backend_for(args)
        outputs = _without_autocast(self.forward, backend, self._dense(args))
        if self.is_layer and backend.NAME == "reference":
            record_fallback(f"{self.name}: on the reference back end")
        elif self.is_layer:
            record_fused()
        return outputs

    def run_reference(self, args: Any) -> Tensors:
        """Forward in operations that torch can differentiate and transform."""
        return _without_autocast(self.forward, backends.load("reference"), self._dense(args))

    def run_backward(self, args: Any, outputs: Tensors, grads: Tensors, names: list[str]) -> Grads:
        backend = backends.load("reference") if torch.is_grad_enabled() else _backend_for(args)
        outputs = [None if t is None else t.contiguous() for t in outputs]
        grads = [None if t is None else t.contiguous() for t in grads]
        args = self._dense(args, self.unsaved(args))
        return _without_autocast(self.backward, backend, args, outputs, grads, names)

    def save(self, ctx: Any, args: Any, outputs: Tensors) -> None:
        dropped = self.unsaved(args)
        constants, slots, stand_ins = list(args), [], []
        for slot in self.tensor_slots:
            value = args[slot]
            if isinstance(value, Tensor):
                constants[slot] = None
                if self.fields[slot] in dropped:
                    stand_ins.append((slot, value.shape, value.dtype))
                else:
                    slots.append(slot)
        ctx.layout = constants, slots, stand_ins
        ctx.save_for_backward(*[args[i] for i in slots], *[outputs[i] for i in self.saved_outputs])
        if others := outputs[self.differentiable :]:
            ctx.mark_non_differentiable(*[t for t in others if t is not None])
        ctx.set_materialize_grads(False)

    def differentiate(
        self, ctx: Any, grads: Tensors, names: list[str], first_order: Callable[..., Grads]
    ) -> Grads:
        """The gradients of the arguments `names`, from what `save` has kept."""
        grads = grads[: self.differentiable]
        given = [grad for grad in grads if grad is not None]
        if not given:
            return dict.fromkeys(names)
        (constants, slots, stand_ins), saved = ctx.layout, ctx.saved_tensors
        values = constants.copy()
        for slot, tensor in zip(slots, saved, strict=False):
            values[slot] = tensor
        for slot, shape, dtype in stand_ins:
            values[slot] = given[0].new_empty_strided(shape, [0] * len(shape), dtype=dtype)
        args, outputs = self.args_type._make(values), saved[len(slots) :]
        if not torch.is_grad_enabled():
            return first_order(args, outputs, grads, names)
        if self.piecewise_linear:
            return self.run_backward(args, outputs, grads, names)
        zeros = {self.fields[slot]: torch.zeros_like(values[slot]) for slot, _, _ in stand_ins}
        return self._through_reference(args._replace(**zeros), grads, names)

    # The Function takes the arguments as one object, and beside it those that need a gradient.
    def _function_forward(self, ctx: Any, args: Any, names: list[str], *_: Tensor) -> Tensors:
        outputs = tuple(self.run_forward(args))
        self.save(ctx, args, outputs)
        ctx.names = names
        return outputs

    def _function_backward(self, ctx: Any, *grads: Tensor | None) -> Tensors:
        found = self.differentiate(ctx, grads, ctx.names, self.run_backward)
        return None, None, *[found[name] for name in ctx.names]

    def apply(self, args: Any) -> Tensors:
        """Run eagerly, as the autograd Function if anything needs a gradient."""
        if not torch.is_grad_enabled():
            return self.run_forward(args)
        names, tensors = [], []
        for slot in self.tensor_slots:
            if getattr(args[slot], "requires_grad", False):
                names.append(self.fields[slot])
                tensors.append(args[slot])
        return self._apply_function(args, names, *tensors)

    def _dense(self, args: Any, skip: Collection[str] = ()) -> Any:
        for slot in self._dense_slots:
            value = args[slot]
            if value is not None and not value.is_contiguous() and self.fields[slot] not in skip:
                args = args._replace(**{self.fields[slot]: value.contiguous()})
        return args

    def _through_reference(self, args: Any, grads: Tensors, names: list[str]) -> Grads:
        """Gradients that can be differentiated again, from autograd on the reference's forward."""
        # An alias each keeps apart arguments that are, or derive from, the same tensor.
        inputs = {
            name: value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
            for name, value in args._asdict().items()
            if name in names
        }
        pairs = [
            (out, grad)
            for out, grad in zip(self.run_reference(args._replace(**inputs)), grads, strict=False)
            if grad is not None and out is not None and out.requires_grad
        ]
        if not pairs:
            return dict.fromkeys(names)
        outputs, upstream = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            outputs, list(inputs.values()), upstream, create_graph=True, materialize_grads=True
        )
        return dict(zip(inputs, found, strict=True))


def _backend_for(args: Any) -> Backend:
    x = args[0]
    return backends.select(args.backend, "cpu" if x.is_cpu else x.device.type, x.dtype)


def _without_autocast(step: Callable[..., Any], backend: Backend, args: Any, *rest: Any) -> Any:
    """The caller has settled every dtype, so products inside an op must keep theirs."""
    if not in_autocast():
        return step(backend, args, *rest)
    with torch.autocast(args[0].device.type, enabled=False):
        return step(backend, args, *rest)
