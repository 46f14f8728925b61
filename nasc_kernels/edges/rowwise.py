"""The table of torch's functions that work row by row, and how a call of each is recorded.

A recorder takes the call with an `Expr` for each deferred argument, and `lift`, which makes one of
a real tensor with a row for each edge. It gives None for whatever it is not sure of.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels.edges.expression import Expr, applied
from nasc_kernels.runtime.nested import found_in, mapped

Function = Callable[..., Any]
Lift = Callable[[Tensor, int], Expr]


class Call(NamedTuple):
    name: str
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return (
            self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)
        )

    def recorded(self) -> Expr:
        """Every tensor that is left is shared by the edges, and small, so a copy stands for it."""
        args, kwargs = mapped((self.args, self.kwargs), Tensor, Tensor.clone)
        return applied(self.name, self.function, *args, **kwargs)


Recorder = Callable[[Call, Lift], Expr | tuple[Expr, ...] | None]


def record(call: Call, lift: Lift) -> Expr | tuple[Expr, ...] | None:
    """The call's result. None also for a mistake, which the real call then reports."""
    try:
        return RECORDERS[call.name](call, lift)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None


def is_view(expr: Expr) -> bool:
    """Whether the real result may share its memory with its operand."""
    return expr.name in _VIEWS and expr.call not in (torch.clone, _repeated)


def named(names: str) -> list[Function]:
    """The functions and tensor methods that have one of these names."""
    owners = (torch, Tensor, functional, torch.linalg)
    found = (getattr(owner, name, None) for name in names.split() for owner in owners)
    return [function for function in found if callable(function)]


def index_entries(index: Any, dims: int) -> list[int | slice | None] | None:
    """A plain index with an entry for each dimension, and None for each new one."""
    entries = list(index) if type(index) is tuple else [index]
    if not all(each is None or each is ... or type(each) in (int, slice) for each in entries):
        return None
    bounds = [(s.start, s.stop, s.step) for s in entries if type(s) is slice]
    if found_in(bounds, (Tensor, Expr)):
        return None
    rest = [slice(None)] * (dims - sum(each is not None and each is not ... for each in entries))
    at = entries.index(...) if ... in entries else len(entries)
    return [*entries[:at], *rest, *entries[at + 1 :]]


def _aligned(call: Call, lift: Lift, skipped: int = 0) -> Call | None:
    """The call with all its operands' edges on one axis, as broadcasting counts them."""
    first = found_in((call.args, call.kwargs), Expr)[0]
    back = first.axis - len(first.shape)
    if back >= -skipped:
        return None

    def aligned(operand: Expr | Tensor) -> Expr | Tensor:
        if isinstance(operand, Expr):
            if (operand.axis - len(operand.shape), operand.edges) != (back, first.edges):
                raise ValueError("the edges are on different axes")
        elif operand.dim() >= -back and operand.size(back) == first.edges:
            return lift(operand, operand.dim() + back)
        return operand

    return Call(*call[:2], *mapped((call.args, call.kwargs), (Expr, Tensor), aligned))


def _elementwise(call: Call, lift: Lift) -> Expr | None:
    if call.name in ("add", "sub") and len(call.args) > 2:  # Torch's old `add(a, alpha, b)`.
        return None
    lifted = _aligned(call, lift)
    return None if lifted is None else lifted.recorded()


def _reflected(call: Call, lift: Lift) -> Expr | None:
    """`2 - x`, which has an order that the kernels know."""
    x, other = call.args
    return _elementwise(Call("sub", torch.sub, (other, x), {}), lift)


def _alone(call: Call) -> Expr | None:
    """The first argument, if it is the only one that is deferred."""
    is_alone = not found_in((call.args[1:], call.kwargs), Expr)
    return call.args[0] if is_alone and isinstance(call.args[0], Expr) else None


def _spares_edges(x: Expr, dims: Any) -> bool:
    dims = dims if isinstance(dims, (tuple, list)) else [dims]
    return bool(dims) and all(type(d) is int and d % len(x.shape) != x.axis for d in dims)


def _along(position: int, default: int | None = None, keyword: str = "dim") -> Recorder:
    """For a function along the dimensions that this argument names."""

    def recorder(call: Call, lift: Lift) -> Expr | None:
        x = _alone(call)
        dims = call.argument(position, keyword, default)
        return call.recorded() if x is not None and _spares_edges(x, dims) else None

    return recorder


def _unary(call: Call, lift: Lift) -> Expr | None:
    """For a function that fails on no edges, or loses their axis, unless it keeps them apart."""
    return None if _alone(call) is None else call.recorded()


def _converted(call: Call, lift: Lift) -> Expr | None:
    x, rest = call.args[0], (*call.args[1:], *call.kwargs.values())
    if not isinstance(x, Expr) or not all(isinstance(each, torch.dtype) for each in rest):
        return None
    out = applied("to", call.function, *call.args, **call.kwargs)
    return _reshaped(x, x.shape, x.axis) if out.dtype == x.dtype else out


def _copied(call: Call, lift: Lift) -> Expr | None:
    if len(call.args) > 1 or call.kwargs:
        return None
    function = torch.clone if call.name == "clone" else Tensor.contiguous
    return applied("reshape", function, call.args[0])


def _normalised(call: Call, lift: Lift) -> Expr | None:
    x, shape = _alone(call), call.argument(1, "normalized_shape")
    if x is None or isinstance(shape, int) or len(shape) >= len(x.shape) - x.axis:
        return None
    return call.recorded()


def _by_channel(call: Call, lift: Lift) -> Expr | None:
    """For a function of `[edges, channels, ...]`."""
    x = _alone(call)
    is_training = call.name == "batch_norm" and call.argument(5, "training", False)
    return None if x is None or x.axis or is_training else call.recorded()


def _linear(call: Call, lift: Lift) -> Expr | None:
    x, weight, bias = _alone(call), call.argument(1, "weight"), call.argument(2, "bias")
    if x is None or x.axis == len(x.shape) - 1 or weight.dim() != 2:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    return Call("linear", functional.linear, (x, weight, bias), {}).recorded()


def _matmul(call: Call, lift: Lift) -> Expr | None:
    """By a matrix that the edges share, or with a matrix for each edge."""
    x, other = call.args
    if isinstance(x, Expr) and isinstance(other, Tensor) and other.dim() == 2:
        is_fit = call.name == "matmul" or (call.name == "mm" and len(x.shape) == 2)
        return _linear(call._replace(args=(x, other.T)), lift) if is_fit else None
    lifted = _aligned(call, lift, skipped=2) if min(len(x.shape), len(other.shape)) > 2 else None
    return None if lifted is None else lifted._replace(name="matmul").recorded()


def _einsum(call: Call, lift: Lift) -> Expr | None:
    equation, *operands = call.args
    given, _, result = equation.replace(" ", "").partition("->")
    if "." in equation or not all(isinstance(each, Expr | Tensor) for each in operands):
        return None
    pairs = list(zip(given.split(","), operands, strict=True))
    (edge,) = {letters[x.axis] for letters, x in pairs if isinstance(x, Expr)}
    if edge not in result or any(letters.count(edge) > 1 for letters, _ in pairs):
        return None
    lifted = [
        lift(x, letters.index(edge)) if isinstance(x, Tensor) and edge in letters else x
        for letters, x in pairs
    ]
    if len({x.edges for x in lifted if isinstance(x, Expr)}) > 1:
        return None
    return call._replace(args=(equation, *lifted)).recorded()


def _joined(call: Call, lift: Lift) -> Expr | None:
    parts, dim = call.args[0], call.argument(1, "dim", call.kwargs.get("axis", 0))
    lifted = _aligned(Call(call.name, getattr(torch, call.name), (list(parts),), {}), lift)
    if lifted is None or not all(isinstance(part, Expr) for part in lifted.args[0]):
        return None
    first = lifted.args[0][0]
    if call.name == "cat" and not _spares_edges(first, dim):
        return None
    return applied(call.name, lifted.function, lifted.args[0], dim)


def _reshape(call: Call, lift: Lift) -> Expr | None:
    x = _alone(call)
    if x is None or found_in((call.args, call.kwargs), torch.dtype):
        return None
    shape = call.function(_SCALAR.expand(x.shape), *call.args[1:], **call.kwargs).shape
    before = math.prod(x.shape[: x.axis])
    for axis, size in enumerate(shape):
        if size == x.edges and math.prod(shape[:axis]) == before:
            return _reshaped(x, tuple(shape), axis)
    return None


def _reshaped(x: Expr, shape: tuple[int, ...], axis: int) -> Expr:
    args = x, (*shape[:axis], -1, *shape[axis + 1 :])
    return Expr("reshape", Tensor.reshape, args, shape, axis, x.dtype, x.requires_grad)


def _expand(call: Call, lift: Lift) -> Expr | None:
    """`expand`, or a `repeat` of dimensions of size 1."""
    x = _alone(call)
    if x is None or call.kwargs:
        return None
    sizes = call.args[1] if isinstance(call.args[1], (tuple, list)) else call.args[1:]
    if len(sizes) != len(x.shape):
        return None
    if call.name == "repeat":
        if any(times != 1 != size for times, size in zip(sizes, x.shape, strict=True)):
            return None
        sizes = [times * size for times, size in zip(sizes, x.shape, strict=True)]
    if sizes[x.axis] not in (-1, x.edges):
        return None
    function = _repeated if call.name == "repeat" else Tensor.expand
    return applied("expand", function, x, (*sizes[: x.axis], -1, *sizes[x.axis + 1 :]))


def _repeated(x: Tensor, sizes: tuple[int, ...]) -> Tensor:
    return x.expand(sizes).clone(memory_format=torch.contiguous_format)


def _getitem(call: Call, lift: Lift) -> Expr | None:
    x = call.args[0]
    entries = index_entries(call.args[1], len(x.shape)) if isinstance(x, Expr) else None
    if entries is None or [each for each in entries if each is not None][x.axis] != slice(None):
        return None
    return applied("getitem", Tensor.__getitem__, x, tuple(entries))


def _split(call: Call, lift: Lift) -> tuple[Expr, ...] | None:
    """Each piece is a slice."""
    x, dim = _alone(call), call.argument(1 if call.name == "unbind" else 2, "dim", 0)
    if x is None or not _spares_edges(x, dim):
        return None
    dim %= len(x.shape)
    start, entries = 0, list[int | slice]()
    for piece in call.function(_SCALAR.expand(x.shape), *call.args[1:], **call.kwargs):
        size = 1 if call.name == "unbind" else piece.size(dim)
        entries.append(start if call.name == "unbind" else slice(start, start + size))
        start += size
    before, after = (slice(None),) * dim, (slice(None),) * (len(x.shape) - dim - 1)
    return tuple(applied("getitem", Tensor.__getitem__, x, (*before, at, *after)) for at in entries)


with torch.inference_mode(False):
    _SCALAR = torch.zeros((), device="cpu")

_VIEWS = frozenset(["reshape", "getitem", "expand", "detach", "transpose", "permute", "movedim"])

_TABLE: dict[str, Recorder] = {
    """add sub mul div pow neg abs exp expm1 log log1p sqrt rsqrt square reciprocal sin cos erf sign
    clamp clamp_min clamp_max maximum minimum atan2 lerp addcmul where masked_fill nan_to_num
    gt lt ge le __rtruediv__ __rpow__ relu relu6 leaky_relu elu selu celu gelu silu mish softplus
    softsign sigmoid tanh hardtanh hardswish hardsigmoid logsigmoid tanhshrink softshrink
    hardshrink threshold""": _elementwise,
    "__rsub__": _reflected,
    "sum mean amax amin logsumexp softmax log_softmax cumsum": _along(1),
    "norm vector_norm": _along(2),
    "normalize": _along(2, 1),
    "glu": _along(1, -1),
    "detach transpose permute movedim": _unary,
    "to": _converted,
    "clone contiguous": _copied,
    "layer_norm rms_norm": _normalised,
    "batch_norm group_norm prelu": _by_channel,
    "linear": _linear,
    "matmul mm bmm": _matmul,
    "einsum": _einsum,
    "cat stack": _joined,
    "reshape": _reshape,
    "expand repeat": _expand,
    "__getitem__": _getitem,
    "split chunk unbind": _split,
}
_SYNONYMS = {
    "add": "__add__ __radd__",
    "sub": "__sub__ subtract",
    "mul": "__mul__ __rmul__ multiply",
    "div": "__truediv__ true_divide divide",
    "pow": "__pow__",
    "neg": "__neg__",
    "clamp": "clip",
    "to": "float double half bfloat16",
    "matmul": "__matmul__",
    "cat": "concat concatenate",
    "reshape": "view flatten unflatten squeeze unsqueeze",
    **{name: f"__{name}__" for name in ("gt", "lt", "ge", "le")},
}
RECORDERS = {name: recorder for names, recorder in _TABLE.items() for name in names.split()}
NAMES = {f: name for name in RECORDERS for f in named(f"{name} {_SYNONYMS.get(name, '')}")}
del NAMES[torch.batch_norm], NAMES[torch.group_norm]  # Their arguments have another order.
