"""`Deferral`: the torch function mode that sees a module's calls, and defers those on edges."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from nasc_kernels.capture import calls, indexing, softmax
from nasc_kernels.capture.memory import is_plain
from nasc_kernels.capture.scope import Scope
from nasc_kernels.capture.stand_in import StandIn
from nasc_kernels.edges import rowwise, statistics
from nasc_kernels.edges.expression import NARROW, Expr
from nasc_kernels.edges.filters import has_filtered_parts
from nasc_kernels.edges.rowwise import NAMES, Call, Function, named
from nasc_kernels.ops.products import linear
from nasc_kernels.runtime import compat
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.nested import mapped, tensors_in

# These read nothing but the shape or dtype of their second tensor.
_LIKE: dict[Function, tuple[Function, str]] = {
    Tensor.expand_as: (Tensor.expand, "shape"),
    Tensor.view_as: (Tensor.view, "shape"),
    Tensor.reshape_as: (Tensor.reshape, "shape"),
    Tensor.type_as: (Tensor.to, "dtype"),
}
_NEW = frozenset(named("new_zeros new_ones new_empty new_full new_tensor"))
_STARTS = frozenset([*indexing.GATHERS, functional.linear, functional.embedding])
# With `recompute`, a real tensor's first costly step starts an expression too.
_NO_STARTS = """reshape expand __getitem__ detach transpose permute movedim split chunk unbind to
contiguous"""  # These may give the tensor's own memory.
_COSTLY = frozenset(f for f, name in NAMES.items() if name not in _NO_STARTS.split())
_STARTS_TO_RECOMPUTE = _STARTS | _COSTLY | {functional.dropout}


class Deferral(TorchFunctionMode):
    """A tensor subclass alone would miss gathers, and writes to what a stand-in has yet to read."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._scope = scope
        self._starts = _STARTS_TO_RECOMPUTE if scope.program.recompute else _STARTS

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_compiling() and function in calls.METADATA and not kwargs:
            return function(*args)
        return self._seen(function, types, args, kwargs or {})

    @torch.compiler.disable  # A module may call a compiled function.
    def _seen(self, function: Function, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        scope, has_stand_ins = self._scope, StandIn in types
        if function in calls.METADATA:
            return function(*args, **kwargs)
        if (has_stand_ins and function == calls.LAYOUT) or compat.resets_hooks(function, args):
            return function(*args, **kwargs)
        if (has_stand_ins or function in self._starts) and args and scope.may_defer():
            with scope.working():
                result = _deferred(scope, function, args, kwargs)
            if result is not None:
                return result
        is_product = function is functional.linear and not (kwargs or has_stand_ins or scope.pauses)
        if is_product and is_plain(args[1]) and args[1].dim() == 2:
            return linear(*args)
        if not has_stand_ins and not calls.written_by(function, args, kwargs):
            return function(*args, **kwargs)
        return scope.call(function, args, kwargs)


def _deferred(scope: Scope, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's result, or None if it must be made for real."""
    first = args[0]
    if function in _LIKE and len(args) == 2 and first.device == args[1].device:
        like, (function, attribute) = args[1], _LIKE[function]
        args = first, getattr(like, attribute)
        if not isinstance(first, StandIn):
            return function(*args)
    if function in _NEW and isinstance(first, StandIn) and not tensors_in((args[1:], kwargs)):
        new = function(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        return softmax.new_zeros(scope, first, new) if function is Tensor.new_zeros else new
    args, kwargs = mapped((args, kwargs), StandIn, lambda each: _unless_real(scope, each))
    if function is functional.embedding:
        return indexing.embedded(scope, args, kwargs)
    if function in indexing.GATHERS and not isinstance(args[0], StandIn):
        return indexing.gathered(scope, function, args, kwargs)
    if function in indexing.GATHERS and isinstance(args[-1], Tensor):
        return softmax.gathered(scope, function, args, kwargs)
    if function in indexing.SCATTERS:
        scattered = softmax.scattered if isinstance(args[0], StandIn) else indexing.scattered
        return scattered(scope, function, args, kwargs)
    into = None
    if kwargs.get("inplace") or function not in NAMES:
        plain = function if kwargs.get("inplace") else calls.out_of_place(function)
        if plain is not None:
            if not isinstance(into := args[0], StandIn) or into.step.is_shared():
                return None
            function, kwargs = plain, {k: v for k, v in kwargs.items() if k != "inplace"}
    if (function not in NAMES and function is not functional.dropout) or kwargs.get(
        "out"
    ) is not None:
        return None
    operands = tensors_in((args, kwargs))
    parents = list({id(each): each for each in operands if isinstance(each, StandIn)}.values())
    if not operands or not _are_fit(operands, (parents or operands)[0].device):
        return None
    call = Call(
        NAMES.get(function, "dropout"), function, *mapped((args, kwargs), StandIn, _expr_of)
    )
    if not parents and (call := _started(scope, call)) is None:  # type: ignore[assignment]
        return None
    if call.name == "dropout" and not (
        call.argument(1, "p", 0.5) and call.argument(2, "training", 1)
    ):
        return first if parents else None
    result = _recorded(scope, call, parents)
    if isinstance(result, tuple):
        return tuple([scope.defer(piece, parents) for piece in result])
    if result is None or result.dtype.is_complex:
        return None
    if into is not None:
        fits = (result.shape, result.dtype) == (into.shape, into.dtype) and not rowwise.is_view(
            result
        )
        return scope.defer(result, parents, into) if fits else None
    made = scope.defer(result, parents)
    is_narrow = call.name == "sum" and len(result.operands[0].shape) - 1 == _last_dim(call, result)
    if is_narrow and result.end is None and not scope.program.is_score(result):
        return scope.real(made, None)
    return made


def _recorded(scope: Scope, call: Call, parents: list[StandIn]) -> Expr | tuple[Expr, ...] | None:
    x, recompute = call.args[0], scope.program.recompute
    if call.name == "dropout":
        rate = call.argument(1, "p", 0.5)
        if not (isinstance(x, Expr) and 0 < rate < 1):
            return None
        return statistics.dropped(x, rate) if recompute else softmax.dropped(x, rate)
    if call.name == "batch_norm" and call.argument(5, "training", False):
        is_fit = recompute and isinstance(x, Expr) and len(x.shape) == 2 and x.axis == 0
        return _batch_norm(scope, call, parents) if is_fit and len(parents) <= 1 else None
    result = rowwise.record(call, scope.watch.lift)
    # Torch's backward joins the pieces' gradients in one step, where slices would take one each.
    is_split = isinstance(result, tuple) and x.end is None and not recompute
    return None if is_split and not has_filtered_parts(x) else result


def _batch_norm(scope: Scope, call: Call, parents: list[StandIn]) -> Expr | None:
    x = call.args[0]
    names = ("running_mean", "running_var", "weight", "bias")
    mean, variance, weight, bias = given = [call.argument(*each) for each in enumerate(names, 1)]
    if any(each is not None and each.shape != x.shape[1:] for each in given):
        return None
    stats = scope.program.moments(x)
    stats = scope.insured(stats, parents[0].step, statistics.moments_of) if parents else stats
    statistics.update_running(stats, x.edges, (mean, variance), call.argument(6, "momentum", 0.1))
    return statistics.normalised(x, stats, weight, bias, call.argument(7, "eps", 1e-5))


def _started(scope: Scope, call: Call) -> Call | None:
    """The call with a leaf for its first real tensor of edge features, if it is worth deferring."""
    data = call.args[:1] if call.name in ("linear", "matmul", "mm", "dropout") else call.args
    found = [
        (tensor, tensor.shape.index(count))
        for tensor in tensors_in(data)
        for count in scope.counts
        if tensor.dim() > 1 and count in tensor.shape[:-1] and tensor.dtype in FLOATS
    ]
    if not found:
        return None
    tensor, axis = found[0]
    edges = tensor.size(axis)
    if call.name == "linear":
        width = tensor.numel() // edges // max(tensor.size(-1), 1) * len(call.argument(1, "weight"))
    else:
        shapes = [each.shape for each in tensors_in(data)]
        width = sum(map(math.prod, shapes)) if call.name == "cat" else _broadcast_size(shapes)
        width //= edges
    if not tensor.numel() or not indexing.is_worth(scope, 0, edges, width, tensor):
        return None
    leaf = scope.watch.lift(tensor, axis)
    return call._replace(args=mapped(call.args, Tensor, lambda t: leaf if t is tensor else t))


def _broadcast_size(shapes: list[torch.Size]) -> int:
    return math.prod(
        max(s[-d] for s in shapes if len(s) >= d) for d in range(1, max(map(len, shapes)) + 1)
    )


def _last_dim(call: Call, result: Expr) -> int | None:
    """The one dimension of a sum, if the sum is narrow."""
    dim = call.argument(1, "dim")
    is_one = type(dim) is int and result.width <= NARROW
    return dim % len(result.operands[0].shape) if is_one else None


def _unless_real(scope: Scope, stand_in: StandIn) -> Tensor:
    is_ours = stand_in.scope is scope and stand_in.step.is_pending
    return stand_in if is_ours else stand_in.scope.real(stand_in, None)


def _expr_of(stand_in: StandIn) -> Expr:
    return stand_in.step.expr


def _are_fit(operands: list[Tensor], device: torch.device) -> bool:
    return all(
        (isinstance(each, StandIn) or is_plain(each))
        and (each.device == device or (not each.dim() and each.is_cpu))
        for each in operands
    )
