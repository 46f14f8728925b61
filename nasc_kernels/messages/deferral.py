"""`Deferral`: sees each of torch's functions that a layer calls while stand-ins are about."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from nasc_kernels.messages.operations import METADATA, Function, mapped, tensors_in
from nasc_kernels.messages.rules import IMMEDIATE, RULES
from nasc_kernels.messages.stand_in import Node, Scope, StandIn, resolved
from nasc_kernels.runtime.compat import PLAIN_TYPES, in_transform, resets_hooks

# These read nothing but the shape or dtype of their second tensor.
_LIKE: dict[Function, tuple[Function, str]] = {
    Tensor.expand_as: (Tensor.expand, "shape"),
    Tensor.view_as: (Tensor.view, "shape"),
    Tensor.reshape_as: (Tensor.reshape, "shape"),
    Tensor.type_as: (Tensor.to, "dtype"),
}


class Deferral(TorchFunctionMode):
    """A tensor subclass alone would miss changes in place to the real tensors behind a stand-in."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.scope = scope

    @torch.compiler.disable  # A message may call a compiled function.
    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, scope = kwargs or {}, self.scope
        if function in METADATA or resets_hooks(function, args):
            return function(*args, **kwargs)
        is_like = StandIn in types and function in _LIKE and len(args) == 2
        if is_like and args[0].device == args[1].device:
            function, attribute = _LIKE[function]
            args = args[0], getattr(args[1], attribute)
        rule = RULES.get(function) if StandIn in types or function is linear else None
        if rule is not None and args and self._may_defer(args, kwargs, function is linear):
            kept = (
                (args, kwargs) if rule in IMMEDIATE else mapped((args, kwargs), Tensor, scope.fixed)
            )
            operands, options = mapped(kept, StandIn, resolved)
            result = rule(scope, function, *operands, **options)
            if isinstance(result, Node):
                return scope.stand_in(result, function, *kept)
            if result is not None:
                return result
        return scope.call(function, args, kwargs)

    def _may_defer(self, args: Any, kwargs: dict[str, Any], takes_real: bool) -> bool:
        if kwargs.get("inplace") or kwargs.get("out") is not None:
            return False
        scope, has_node = self.scope, takes_real
        for tensor in tensors_in((args, kwargs)):
            if isinstance(tensor, StandIn):
                if tensor.scope is not scope:
                    return False
                has_node = has_node or tensor.node.value is None
            elif (
                type(tensor) not in PLAIN_TYPES
                or tensor.layout != torch.strided
                or (tensor.device != scope.device and (tensor.dim() or not tensor.is_cpu))
            ):
                return False
        return has_node and not scope.lent and scope.is_unchanged() and not in_transform()
