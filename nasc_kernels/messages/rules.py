"""The rules that build a `Form`, those that hand one to a kernel, and the table of all rules.

A rule takes the call's scope, the function and its arguments, with a `Node` for each stand-in. It
gives the result's `Node`, or a real result, or None if it does not apply.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.interface import cast, wide_dtype
from nasc_kernels.messages import forms, hoisting
from nasc_kernels.messages.forms import SOURCE, TARGET, Form
from nasc_kernels.messages.hoisting import side_of
from nasc_kernels.messages.operations import Function, name_of, named
from nasc_kernels.messages.stand_in import Node, Scope
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import in_capture

Rule = Callable[..., Node | Tensor | None]
Combination = Callable[[Scope, Node, Form | Tensor, bool], Form | None]

_FP32 = torch.finfo(torch.float32)


def reduce_node(scope: Scope, node: Node, reduce: Reduce, dim: int) -> Tensor | None:
    """The node reduced for each target along `dim`, on a kernel."""
    form = node.form
    if not isinstance(form, Form) or dim not in (node.axis, node.axis - len(node.shape)):
        return None
    if (form.fold > 1 and reduce in ("max", "min")) or node.has_rounded_ancestor():
        return None
    scope.consume(node)
    rows = forms.reduced(form, scope.pattern, reduce, node.dtype)
    return forms.from_rows(rows, node.shape, node.axis)


def unchanged(scope: Scope, function: Function, node: Node, *args: Any, **kwargs: Any) -> Node:
    return Node(node.form, node.shape, node.axis, node.dtype)


def _dropout(
    scope: Scope, function: Function, node: Node, *args: Any, **kwargs: Any
) -> Node | None:
    is_off = kwargs.get("p") == 0 or kwargs.get("training") is False
    return unchanged(scope, function, node) if is_off else None


def _view(scope: Scope, function: Function, node: Node, *args: Any, **kwargs: Any) -> Node | None:
    if not isinstance(node.form, Form) or any(isinstance(a, torch.dtype | Node) for a in args):
        return None
    shape = tuple(function(_SCALAR.expand(node.shape), *args, **kwargs).shape)
    before, edges = math.prod(node.shape[: node.axis]), node.shape[node.axis]
    for axis, size in enumerate(shape):
        if size == edges and math.prod(shape[:axis]) == before and "dtype" not in kwargs:
            return Node(node.form, shape, axis, node.dtype)
    return None


def _new(scope: Scope, function: Function, node: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if not isinstance(node, Node):
        return None
    made: Tensor = function(scope.ends[0].new_empty(0, dtype=node.dtype), *args, **kwargs)
    scope.zeros = made if function is Tensor.new_zeros else None
    return made


def _activation(
    scope: Scope, function: Function, node: Node, *args: Any, **kwargs: Any
) -> Node | None:
    if side_of(node) is not None:
        return hoisting.pointwise(scope, function, node, *args, **kwargs)
    if not isinstance(node.form, Form) or not node.form.is_sum or args:
        return None
    slope = float(kwargs.get("negative_slope", 0.0))
    form = node.form._replace(act=name_of(function), slope=slope)
    return Node(form, node.shape, node.axis, node.dtype)


def _binary(
    combine: Combination, scope: Scope, function: Function, *args: Any, **kwargs: Any
) -> Any:
    """Hoist, or else `combine` a node of the result's shape with a like one or a real operand."""
    if (hoisted := hoisting.pointwise(scope, function, *args, **kwargs)) is not None:
        return hoisted
    if kwargs or len(args) != 2:
        return None
    is_first = isinstance(args[0], Node) and _covers(args[0], args[1])
    node, other = args if is_first else args[::-1]
    if not isinstance(node, Node) or not _covers(node, other) or not isinstance(node.form, Form):
        return None
    if isinstance(other, Node) and (other.shape, other.axis) != (node.shape, node.axis):
        other = scope.real(other, f"no rule for {name_of(function)}")
    dtype = (
        torch.promote_types(node.dtype, other.dtype) if getattr(other, "shape", ()) else node.dtype
    )
    if dtype not in FLOATS or node.form.fold > 1:
        return None
    operand: Form | Tensor | None
    if isinstance(other, Node):
        operand = other.form if isinstance(other.form, Form) and other.form.fold == 1 else None
    else:
        operand = _as_rows(scope, other, node, dtype)
    form = None if operand is None else combine(scope, node, operand, is_first)
    return None if form is None else Node(form, node.shape, node.axis, dtype)


def _covers(node: Node, other: object) -> bool:
    """Whether `other` broadcasts to the node's shape."""
    if not isinstance(other, Node | Tensor):
        return isinstance(other, int | float)
    pairs = zip(other.shape[::-1], node.shape[::-1], strict=False)
    return len(other.shape) <= len(node.shape) and all(size in (1, full) for size, full in pairs)


def _as_rows(scope: Scope, value: Tensor | float, node: Node, dtype: torch.dtype) -> Tensor | None:
    """`[1 or edges, heads]`: each column holds for one of the equal pieces of the node's rows."""
    if not isinstance(value, Tensor):
        return torch.full((1, 1), value, dtype=wide_dtype(dtype), device=scope.device)
    if value.is_complex():
        return None
    if not value.is_floating_point() or value.device != scope.device:
        value = value.to(scope.device, dtype)
    shape = [1] * (len(node.shape) - value.dim()) + list(value.shape)
    last = max((d for d, size in enumerate(shape) if size != 1 and d != node.axis), default=-1)
    full = [node.shape[d] if d < last and d != node.axis else size for d, size in enumerate(shape)]
    return forms.as_rows(value if list(value.shape) == full else value.expand(full), node.axis)


def _as_term(node: Node, operand: Form | Tensor) -> Form | None:
    if isinstance(operand, Form):
        return operand if operand.is_sum else None
    rows, heads = operand.shape
    if rows == 1:
        row = operand.repeat_interleave(node.width // heads, dim=1)
        return Form(edge=row.new_ones(node.shape[node.axis], 1), proj=row)
    if heads == node.width:
        return Form(edge=operand)
    return Form(edge=operand, proj=operand.new_ones(1, node.width)) if heads == 1 else None


def _negated(form: Form) -> Form:
    src, dst, edge, proj = form[:4]
    src, dst = (None if rows is None else -rows for rows in (src, dst))
    if proj is not None:
        return Form(src, dst, edge, -proj)
    return Form(src, dst, None if edge is None else -edge)


def _add(scope: Scope, node: Node, operand: Any, is_first: bool, subtracts: bool = False) -> Any:
    """Only in the kernels' order: the two ends meet first, and then the edge's term."""
    a, b = node.form, _as_term(node, operand)
    assert isinstance(a, Form)
    if b is None or not a.is_sum:
        return None
    if subtracts:
        a, b = (a, _negated(b)) if is_first else (_negated(a), b)
    if {a.side, b.side} == {SOURCE, TARGET}:
        return a._replace(dst=b.dst) if a.side == SOURCE else a._replace(src=b.src)
    for ends, term in ((a, b), (b, a)):
        if ends.edge is None and term.src is None and term.dst is None:
            return Form(ends.src, ends.dst, term.edge, term.proj)
    return None


def _multiply(scope: Scope, node: Node, operand: Form | Tensor, is_first: bool) -> Any:
    """Only in the kernels' order, since another could overflow: the gate, and then the weight."""
    form = node.form
    assert isinstance(form, Form)
    if isinstance(operand, Tensor):
        rows, heads = operand.shape
        if heads < node.width or heads == 1:
            return _weighted(form, operand.expand(node.shape[node.axis], -1))
        if rows == 1:
            operand = Form(dst=operand.expand(scope.pattern.num_targets, -1))
        else:
            operand = Form(edge=operand, shares_edge=any(t.requires_grad for t in form.tensors))
    for side in (TARGET, SOURCE):
        for inner, outer in ((form, operand), (operand, form)):
            if inner.gate is None and inner.weight is None and outer.side == side:
                return inner._replace(gate=outer.tensors[0], gate_of_source=side == SOURCE)
    return None


def _divide(scope: Scope, node: Node, operand: Form | Tensor, is_first: bool) -> Any:
    if not is_first or not isinstance(operand, Tensor) or operand.size(1) == node.width > 1:
        return None
    assert isinstance(node.form, Form)
    return _weighted(node.form, operand.expand(node.shape[node.axis], -1), divides=True)


def _weighted(form: Form, weight: Tensor, divides: bool = False) -> Form | None:
    """Weights meet in fp64, where neither they nor their gradients overflow, if fp32 holds them."""
    if form.weight is None and not divides:
        return form._replace(weight=weight)
    first = weight.new_ones(1, 1) if form.weight is None else form.weight
    if len({first.size(1), weight.size(1)} - {1}) > 1 or in_capture(weight):
        return None
    first, weight = (each.to(torch.float64, copy=True) for each in (first, weight))
    joint = first / weight if divides else first * weight
    size, least = joint.detach().abs(), torch.minimum(first.abs(), weight.abs())
    # The tail of a softmax has hardly a digit to lose.
    fits = (size <= _FP32.max) & ((size >= _FP32.tiny) | (least < _FP32.tiny / _FP32.eps))
    return form._replace(weight=joint) if fits.all() else None


def _sum(scope: Scope, function: Function, node: Node, *args: Any, **kwargs: Any) -> Any:
    if side_of(node) is not None:
        return hoisting.along(scope, function, node, *args, **kwargs)
    options = dict(zip(("dim", "keepdim"), args, strict=False)) | kwargs
    dim, keep, form = options.pop("dim", None), options.pop("keepdim", False), node.form
    if options or not isinstance(form, Form) or not hoisting.is_after_edges(node, dim):
        return None
    dim %= len(node.shape)
    shape = (*node.shape[:dim], *[1] * bool(keep), *node.shape[dim + 1 :])
    # Autocast on a GPU sums in fp32.
    is_widened = scope.state.autocast and scope.device.type != "cpu"
    dtype = wide_dtype(node.dtype) if is_widened else node.dtype
    if dim == len(node.shape) - 1:
        dots = forms.dotted(form, scope.pattern, node.shape[dim], node.dtype)
        if dots is None:
            return None
        scope.consume(node)
        return forms.from_rows(cast(dots, dtype), shape, node.axis)
    if (node.axis, dim) != (0, 1):
        return None
    return Node(form._replace(fold=form.fold * node.shape[1]), shape, 0, dtype)


def _scatter(scope: Scope, function: Function, *args: Any, **kwargs: Any) -> Tensor | None:
    """`scatter_add`, `index_add` and `scatter_reduce` by the edges' targets."""
    name, options = name_of(function), dict(zip(["reduce"], args[4:], strict=False)) | kwargs
    if len(args) < 4 or not isinstance(args[3], Node) or not isinstance(args[0], Tensor):
        return None
    out, dim, index, node = args[:4]
    reduce: Reduce = "sum"
    if name.startswith("scatter_reduce"):
        kind = options.pop("reduce", None)
        if kind not in ("amax", "amin") or options.pop("include_self", True):
            return None
        if out.requires_grad or id(out) != id(scope.zeros):
            return None
        reduce = "max" if kind == "amax" else "min"
    targets, axis = scope.ends[TARGET], node.axis
    shape = (*node.shape[:axis], scope.pattern.num_targets, *node.shape[axis + 1 :])
    if options or out.shape != shape or out.dtype != node.dtype or scope.is_watched(out):
        return None
    if not isinstance(index, Tensor) or (index.data_ptr(), index.dtype) != (
        targets.data_ptr(),
        targets.dtype,
    ):
        return None
    sizes, along = (targets.shape, 0) if name.startswith("index") else (node.shape, axis)
    if index.shape != sizes or any(
        stride != (targets.stride(0) if d == along else 0) and sizes[d] > 1
        for d, stride in enumerate(index.stride())
    ):
        return None
    if (result := reduce_node(scope, node, reduce, dim)) is None:
        return None
    scope.zeros = None
    return out.add_(result) if name.endswith("_") else out + result


with torch.inference_mode(False):
    _SCALAR = torch.zeros((), device="cpu")

_POINTWISE = """abs neg exp expm1 log log1p sqrt rsqrt square reciprocal sin cos pow __pow__ clamp
    clamp_min clamp_max maximum minimum __rsub__ __rtruediv__ relu6 elu selu celu gelu mish softplus
    hardtanh hardswish logsigmoid"""

_TABLE: dict[str, Rule] = {
    "contiguous clone": unchanged,
    "dropout": _dropout,
    "view reshape flatten unflatten squeeze unsqueeze": _view,
    "new_zeros new_ones new_empty new_full": _new,
    "relu leaky_relu sigmoid tanh silu": _activation,
    "add __add__ __radd__": partial(_binary, _add),
    "sub __sub__": partial(_binary, partial(_add, subtracts=True)),
    "mul __mul__ __rmul__": partial(_binary, _multiply),
    "div true_divide __truediv__": partial(_binary, _divide),
    "sum": _sum,
    "scatter_add scatter_add_ index_add index_add_ scatter_reduce scatter_reduce_": _scatter,
    _POINTWISE: hoisting.pointwise,
    "detach to float double half bfloat16": hoisting.converted,
    "mean amax amin softmax log_softmax normalize": hoisting.along,
    "layer_norm": hoisting.layer_norm,
    "__getitem__": hoisting.sliced,
    "cat concat": hoisting.joined,
    "matmul __matmul__ mm": hoisting.matmul,
    "linear": hoisting.linear,
}
RULES = {function: rule for names, rule in _TABLE.items() for function in named(names)}
IMMEDIATE = (_new, _scatter)  # These keep none of their operands for later.
