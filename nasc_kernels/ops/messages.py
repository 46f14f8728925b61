"""Messages of the form `act(src[j] + dst[i] + edge) gate weight`, reduced for each target.

Backward recomputes them, in one pass for each direction that has a gradient to sum. A maximum or
minimum also saves its values and their numbers of ties. A sum without a gate or a weight's gradient
needs only the activation's slope, so `signed_messages` saves a bit an element in place of a wide
`edge`, and without an activation no term is saved.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import ACTIVATIONS, Backend, Messages, wide_dtype
from nasc_kernels.graph.pattern import Edges, Pattern, count_edges
from nasc_kernels.ops import message_passes as passes
from nasc_kernels.ops.attention import MAX_PROJECTED_EDGE_DIM
from nasc_kernels.ops.filtered import weighted_sum_backward
from nasc_kernels.ops.general_messages import general_messages, is_general
from nasc_kernels.ops.message_passes import EXTREMES, REDUCTIONS, Reduce, check_plain_pattern
from nasc_kernels.ops.spmm import read_sized
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors
from nasc_kernels.runtime.registration import register

__all__ = [
    "MAX_RANK",
    "REDUCTIONS",
    "Reduce",
    "check_plain_pattern",
    "edge_aggregate",
    "reduce_messages",
]

MAX_RANK = MAX_PROJECTED_EDGE_DIM + 1  # The rows of `proj`: a linear map's, and its bias.


def edge_aggregate(
    x_src: Tensor,
    x_dst: Tensor | None,
    edge_index: Edges,
    *,
    edge_attr: Tensor | None = None,
    edge_proj: Tensor | None = None,
    act: str | None = "relu",
    negative_slope: float = 0.01,
    gate_src: Tensor | None = None,
    gate_dst: Tensor | None = None,
    reduce: Reduce = "sum",
    num_targets: int | None = None,
) -> Tensor:
    """Reduce `act(x_src[j] + x_dst[i] + edge_attr[e]) * gate` over the edges e = j → i.

    Args:
        x_src: `[sources, channels]`.
        x_dst: `[targets, channels]`, or None to leave it out.
        edge_index: A `[2, edges]` tensor, a `Graph` or a CSR `adj_t`.
        edge_attr: `[edges, channels]`, or with `edge_proj` `[edges, k]`.
        edge_proj: `[k, channels]`, k at most 16. The edges' term is then `edge_attr @ edge_proj`.
        act: "relu", "leaky_relu", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "elu",
            "softplus", "square" or None. ELU and softplus have torch's default parameters.
        negative_slope: LeakyReLU's slope.
        gate_src, gate_dst: `[sources, channels]` or `[targets, channels]`; at most one of them.
        reduce, num_targets: As in `aggregate`.

    Returns:
        `[targets, channels]`, in the dtype of `x_src`, which the other nodes' features share.
    """
    checks.check_features("x_src", x_src)
    checks.check_choice("act", act, (*ACTIVATIONS[1:], None))
    checks.check_number("negative_slope", negative_slope)
    checks.check_choice("reduce", reduce, REDUCTIONS)
    if gate_src is not None and gate_dst is not None:
        raise ValueError("gate_src and gate_dst are both given; at most one may be")
    if edge_proj is not None and edge_attr is None:
        raise ValueError("edge_proj is given without edge_attr")
    (sources, width), same = x_src.shape, (x_src.dtype,)
    for name, of_dst in (("x_dst", x_dst), ("gate_dst", gate_dst)):
        checks.check_optional(name, of_dst, x_src, (None, width), same)
        num_targets = of_dst.size(0) if num_targets is None and of_dst is not None else num_targets
    pattern, _ = read_sized(edge_index, x_src, num_targets)
    for name, of_dst in (("x_dst", x_dst), ("gate_dst", gate_dst)):
        checks.check_optional(name, of_dst, x_src, (pattern.num_targets, width))
    checks.check_optional("gate_src", gate_src, x_src, (sources, width), same)
    checks.check_optional("edge_proj", edge_proj, x_src, (None, width))
    if edge_proj is not None:
        passes.check_rank("edge_proj", edge_proj, MAX_PROJECTED_EDGE_DIM)
    edge_width = width if edge_proj is None else edge_proj.size(0)
    checks.check_optional("edge_attr", edge_attr, x_src, (count_edges(pattern), edge_width))
    gate, of_source = (gate_dst, False) if gate_src is None else (gate_src, True)
    options = of_source, act or "identity", float(negative_slope) if act == "leaky_relu" else 1.0
    inputs = Messages(x_src, x_dst, edge_attr, edge_proj, gate, None, *options)
    return reduce_messages(inputs, pattern, reduce)


def reduce_messages(
    inputs: Messages,
    pattern: Pattern,
    reduce: Reduce,
    *,
    shares_edge: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The op on checked `[rows, width]` matrices. The columns of `weight` cut a row into heads.

    A pair's two sums lie side by side in a row. The temperature is a vector as wide as a message.
    What backward reads is copied, so the caller may change any tensor afterwards.

    Args:
        shares_edge: Whether a wide `edge` may be saved as it is, because nobody else holds it or
            because torch's own operations would save it too.
        dtype: What the nodes' rows and a wide `edge` are cast to, which then serves as their copy.
    """
    # Torch 2.7 cannot compile a named tuple's slices, `_make` or `_replace`.
    src, dst, edge, proj, gate, weight, *_ = inputs
    is_sum, is_own_op = not EXTREMES[reduce], is_general(inputs)
    heads, width = 2 if inputs.second else 1 if weight is None else weight.size(1), src.size(1)
    of_nodes = dtype or src.dtype
    is_saved = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in inputs.operands()
    )
    needs = ("weight",) if weight is not None and weight.requires_grad else ()
    with_signs = is_saved and is_sum and not needs and not is_own_op and _takes_signs(inputs)
    copies_terms = is_saved and not with_signs and not (is_sum and inputs.unread(needs))

    def by_head(rows: Tensor, to: torch.dtype, copies: bool) -> Tensor:
        return _operand(rows, to, copies).view(-1, heads, width // heads)

    def widened(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else _operand(tensor, wide_dtype(of_nodes), is_saved)

    own_src = by_head(src, of_nodes, copies_terms)

    def like_src(rows: Tensor | None) -> Tensor | None:
        if rows is None:
            return None
        return own_src if rows is src else by_head(rows, of_nodes, copies_terms)

    if edge is None or proj is not None:
        edge = widened(edge)
    elif inputs.edge_of_kind:
        edge = like_src(edge)
    else:
        edge = by_head(edge, dtype or edge.dtype, copies_terms and not shares_edge)
    operands = own_src, like_src(dst), edge, widened(proj), like_src(gate), widened(weight)
    if is_own_op:
        inputs = Messages._make([*operands, *inputs[6:]])
        if (temperature := widened(inputs.temperature)) is not None:
            inputs = inputs._replace(temperature=temperature.view(inputs.shape))
        if inputs.third is not None:
            inputs = inputs._replace(third=_operand(inputs.third, torch.int32, is_saved))
        return general_messages(inputs, pattern, reduce).flatten(1)
    options = inputs.gate_of_source, inputs.act, inputs.slope
    args = _Args(*operands, pattern, *options, reduce, backends.chosen())
    out = (_signed_op if with_signs else _op)(args)[0]
    assert out is not None
    return out.flatten(1)


def _operand(tensor: Tensor, dtype: torch.dtype, copies: bool) -> Tensor:
    if tensor.dtype == dtype and not copies:
        return tensor
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


class _Args(NamedTuple):
    src: Tensor
    dst: Tensor | None
    edge: Tensor | None
    proj: Tensor | None
    gate: Tensor | None
    weight: Tensor | None
    pattern: Pattern
    gate_of_source: bool
    act: str
    slope: float
    reduce: Reduce
    backend: str


def _check(a: _Args) -> None:
    checks.check_choice("reduce", a.reduce, REDUCTIONS)
    passes.check_operands(_inputs(a), a.pattern, MAX_RANK)


def _inputs(a: _Args, with_signs: bool = False) -> Messages:
    return Messages(*a[:6], a.gate_of_source, a.act, a.slope, EXTREMES[a.reduce], with_signs)


def _outputs(a: _Args) -> list[Output | None]:
    return passes.outputs_of(_inputs(a), a.pattern)


def _forward(backend: Backend, a: _Args, with_signs: bool = False) -> Tensors:
    return passes.forward_pass(backend, _inputs(a, with_signs), a.pattern, a.reduce)


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    assert grads[0] is not None
    return passes.backward_passes(
        backend, _inputs(a), a.pattern, a.reduce, grads[0], outputs, needs
    )


def _backward_by_ops(a: _Args, grad: Tensor, needs: Sequence[str]) -> Grads | None:
    """For a weighted sum."""
    is_plain = a.dst is None and a.edge is None and a.gate is None and a.act == "identity"
    if not is_plain or EXTREMES[a.reduce]:
        return None
    is_mean = a.reduce == "mean"
    return Grads(weighted_sum_backward(a.src, a.weight, a.pattern, is_mean, grad, needs, a.backend))


_op = register(
    Op(
        "messages",
        _Args,
        check=_check,
        outputs=_outputs,
        forward=_forward,
        backward=_backward,
        backward_by_ops=_backward_by_ops,
        differentiable=1,
        saved_outputs=[1, 2],
        unsaved=lambda a, needs: _inputs(a).unread(needs),
    )
)


def _takes_signs(inputs: Messages) -> bool:
    return (
        inputs.act in ("relu", "leaky_relu")
        and inputs.edge is not None
        and inputs.proj is None
        and inputs.gate is None
        and not inputs.extreme
    )


def _check_signed(a: _Args) -> None:
    _check(a)
    if not _takes_signs(_inputs(a)):
        raise ValueError(
            "signed_messages takes act 'relu' or 'leaky_relu', reduce 'sum' or 'mean', "
            "an edge, and neither proj nor gate"
        )


def _signed_outputs(a: _Args) -> list[Output | None]:
    signs = _inputs(a).shape_of_signs(count_edges(a.pattern))
    return [_outputs(a)[0], Output((0,), a.src.dtype), Output(signs, torch.uint8)]


def _signed_forward(backend: Backend, a: _Args) -> Tensors:
    out, signs, _ = _forward(backend, a, with_signs=True)
    return out, a.src.new_empty(0), signs


def _signed_backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    """The empty output links these gradients to the arguments, though none of those is saved.

    So a second derivative by them is 0, as it is for torch's ReLU, and not an error.
    """
    grad, (link, signs) = grads[0], outputs
    if grad is None:
        grad = a.src.new_zeros(a.pattern.num_targets, *a.src.shape[1:])
    if link is not None and torch.is_grad_enabled():
        grad = grad + link.sum()
    inputs = _inputs(a, with_signs=True)
    return passes.backward_passes(backend, inputs, a.pattern, a.reduce, grad, (signs, None), needs)


_signed_op = register(
    Op(
        "signed_messages",
        _Args,
        check=_check_signed,
        outputs=_signed_outputs,
        forward=_signed_forward,
        backward=_signed_backward,
        differentiable=2,
        saved_outputs=[1, 2],
        unsaved=lambda a, needs: _inputs(a, with_signs=True).unread(needs),
        piecewise_linear=True,
    )
)
