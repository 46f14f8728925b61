"""The op for the forms of `Messages` that the schema of `messages`, which is fixed, cannot state.

Those are pairs, tables by kind, a gate inside the activation, a shift, a threshold and the softmax.
Backward recomputes the messages. A softmax also saves three numbers for each one of its result.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import ACTIVATIONS, Backend, Messages, wide_dtype
from nasc_kernels.backends.interface.messages import Activation
from nasc_kernels.graph.pattern import Pattern, count_edges
from nasc_kernels.ops import message_passes as passes
from nasc_kernels.ops.message_passes import Reduce
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Op, Tensors
from nasc_kernels.runtime.registration import register

MAX_PAIR_RANK = 65  # The rows of `proj`: crystals' bonds come as 40 to 64 features, and a bias.

_FIRST = Messages._fields.index("with_signs") + 1
_DEFAULTS = Messages(torch.empty(0))[_FIRST:]


class _Args(NamedTuple):
    src: Tensor
    dst: Tensor | None
    edge: Tensor | None
    proj: Tensor | None
    gate: Tensor | None
    weight: Tensor | None
    temperature: Tensor | None
    kinds: Tensor | None
    pattern: Pattern
    gate_of_source: bool
    gate_of_kind: bool
    edge_of_kind: bool
    is_gate_inside: bool
    is_semi_grad: bool
    is_pair: bool
    act: str
    slope: float
    threshold: float
    second_act: str
    second_slope: float
    second_threshold: float
    shift: float
    reduce: Reduce
    backend: str


def is_general(inputs: Messages) -> bool:
    has_tensor = inputs.third is not None or inputs.temperature is not None
    return has_tensor or tuple(inputs)[_FIRST:] != _DEFAULTS


def general_messages(inputs: Messages, pattern: Pattern, reduce: Reduce) -> Tensor:
    """The op on checked operands that nobody else will change."""
    args = _Args._make(
        [
            *(*inputs.operands(), inputs.third, pattern),
            *(inputs.gate_of_source, inputs.gate_of_kind, inputs.edge_of_kind),
            *(inputs.is_gate_inside, inputs.is_semi_grad, inputs.second is not None),
            *(*inputs.activation, *(inputs.second or Activation())),
            *(inputs.shift, reduce, backends.chosen()),
        ]
    )
    out = _op(args)[0]
    assert out is not None
    return out


def _inputs(a: _Args) -> Messages:
    return Messages(
        *a[:6],
        a.gate_of_source,
        a.act,
        a.slope,
        passes.EXTREMES[a.reduce],
        threshold=a.threshold,
        second=Activation(a.second_act, a.second_slope, a.second_threshold) if a.is_pair else None,
        shift=a.shift,
        is_gate_inside=a.is_gate_inside,
        third=a.kinds,
        edge_of_kind=a.edge_of_kind,
        gate_of_kind=a.gate_of_kind,
        temperature=a.temperature,
        is_semi_grad=a.is_semi_grad,
    )


def _check(a: _Args) -> None:
    checks.check_choice("reduce", a.reduce, passes.REDUCTIONS)
    checks.check_choice("second_act", a.second_act, ACTIVATIONS)
    checks.check_features("src", a.src, ("nodes", "heads", "channels"))
    inputs, has_table = _inputs(a), a.edge_of_kind or a.gate_of_kind
    for name, is_wanted in (("edge", a.edge_of_kind), ("gate", a.gate_of_kind or a.is_gate_inside)):
        if is_wanted:
            checks.check_beside(name, getattr(a, name), a.src, (None, *a.src.shape[1:]))
    kinds = passes.count_kinds(inputs)
    passes.check_operands(inputs, a.pattern, MAX_PAIR_RANK, kinds)
    wide = (wide_dtype(a.src.dtype),)
    checks.check_optional("temperature", a.temperature, a.src, inputs.shape, wide)
    for is_wrong, rule in (
        (a.is_pair and a.src.size(1) != 2, "src must have two heads for a pair"),
        (a.is_pair and a.gate is not None, "gate must be absent from a pair"),
        (a.is_gate_inside and a.gate_of_source, "is_gate_inside excludes gate_of_source"),
        (a.gate_of_kind and a.gate_of_source, "gate_of_kind excludes gate_of_source"),
        (a.temperature is not None and a.reduce != "sum", "temperature needs reduce 'sum'"),
        (a.kinds is not None and not has_table, "kinds needs edge_of_kind or gate_of_kind"),
    ):
        if is_wrong:
            raise ValueError(rule)
    if has_table:
        checks.check_beside("kinds", a.kinds, a.src, (count_edges(a.pattern),), (torch.int32,))
        assert a.kinds is not None
        if ((a.kinds < 0) | (a.kinds >= kinds)).any():
            raise IndexError(f"kinds must be between 0 and {kinds - 1}, the table's last row")


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    assert grads[0] is not None
    is_constant = a.is_semi_grad and "temperature" in needs
    wanted = set(needs) - {"temperature"} if is_constant else needs
    found = passes.backward_passes(
        backend, _inputs(a), a.pattern, a.reduce, grads[0], outputs, wanted
    )
    if is_constant and a.temperature is not None:
        found["temperature"] = torch.zeros_like(a.temperature)
    return found


_op = register(
    Op(
        "general_messages",
        _Args,
        check=_check,
        outputs=lambda a: passes.outputs_of(_inputs(a), a.pattern),
        forward=lambda backend, a: passes.forward_pass(backend, _inputs(a), a.pattern, a.reduce),
        backward=_backward,
        differentiable=1,
        saved_outputs=[1, 2],
        unsaved=lambda a, needs: _inputs(a).unread(needs),
    )
)
