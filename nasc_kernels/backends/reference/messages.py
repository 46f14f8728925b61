"""Messages of the form `act(src[j] + dst[i] + edge) gate weight`, reduced for each target."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from nasc_kernels.backends.interface import Csr, MessageGrads, Messages, wide_dtype
from nasc_kernels.backends.interface.messages import KIND, SOURCE, TARGET
from nasc_kernels.backends.reference.activations import (
    activate,
    by_sign,
    passes,
    through_activation,
)
from nasc_kernels.backends.reference.csr import entry_rows
from nasc_kernels.backends.reference.epilogue import from_bits, to_bits
from nasc_kernels.backends.reference.propagate import extreme_by, sum_by

Ends = tuple[Tensor, Tensor, Tensor | None]  # Each entry's index on each side.


class Steps(NamedTuple):
    """What each entry's message is made from. An absent factor is 1."""

    src: Tensor
    scale: Tensor | float  # The gate, if it is inside.
    z: Tensor
    act: Tensor
    factor: Tensor | float  # Any other gate, or a pair's second activation.
    weight: Tensor | float
    message: Tensor


def _steps(inputs: Messages, ends: Ends, ids: Tensor | None) -> Steps:
    wide = wide_dtype(inputs.src.dtype)

    def pick(rows: Tensor, index: Tensor | None) -> Tensor:
        assert index is not None
        return rows.to(wide).index_select(0, index)

    src = pick(inputs.src, ends[SOURCE])
    gate = 1.0 if inputs.gate is None else pick(inputs.gate, ends[inputs.gate_side])
    z, scale, factor = (src * gate, gate, 1.0) if inputs.is_gate_inside else (src, 1.0, gate)
    if inputs.dst is not None:
        z = z + pick(inputs.dst, ends[TARGET])
    if inputs.edge is not None and inputs.proj is None:
        z = z + pick(inputs.edge, ends[KIND] if inputs.edge_of_kind else ids)
    elif inputs.edge is not None and inputs.proj is not None:
        # A matrix product might round an edge differently in another order of the edges.
        pairs = zip(pick(inputs.edge, ids).T, inputs.proj.view(-1, *z.shape[1:]), strict=True)
        z = z + sum(feature[:, None, None] * row for feature, row in pairs)
    act = activate(z[:, :1] if inputs.second else z, inputs.activation)
    factor = activate(z[:, 1:], inputs.second) if inputs.second else factor
    weight = 1.0 if inputs.weight is None else pick(inputs.weight, ids).unsqueeze(2)
    message = act * factor * weight
    message = message + inputs.shift if inputs.shift else message
    return Steps(src, scale, z, act, factor, weight, message)


def messages(
    csr: Csr, inputs: Messages, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    rows, *_ = ends = _ends(csr, TARGET, inputs)
    made = _steps(inputs, ends, csr.ids)
    values, count = made.message, csr.num_rows
    if inputs.temperature is not None:
        lead, apart = _apart(values, inputs.temperature, rows, count)
        powers = (apart * inputs.temperature).exp()
        powers = powers.detach() if inputs.is_semi_grad else powers
        sums = sum_by(rows, powers, count)
        shares = powers / sums[rows]
        kept = torch.stack([lead, sum_by(rows, shares * apart, count)], 1)
        return sum_by(rows, shares * values, count).to(out_dtype), kept.detach(), sums.detach()
    if not inputs.extreme:
        signs = None
        if inputs.with_signs:
            assert csr.ids is not None
            signs = to_bits(passes(made.z, inputs.activation))[csr.ids.argsort()]
        return sum_by(rows, values, count).to(out_dtype), signs, None
    best = extreme_by(rows, values, count, inputs.extreme > 0)
    ties = sum_by(rows, (values == best[rows]).to(best.dtype), count) + (best == 0)
    return best.to(out_dtype, copy=True), best.detach(), ties


def messages_backward(
    csr: Csr,
    side: int,
    inputs: Messages,
    grad_out: Tensor,
    kept: Tensor | None,
    needs: Collection[str],
) -> MessageGrads:
    ends, found = _ends(csr, side, inputs), dict[str, Tensor]()
    rows, (targets, *_) = ends[side], ends
    grad = grad_out.to(wide_dtype(inputs.src.dtype)).index_select(0, targets)

    def by_row(by_entry: Tensor, dtype: torch.dtype = inputs.src.dtype) -> Tensor:
        assert rows is not None
        return sum_by(rows, by_entry, csr.num_rows).to(dtype)

    def by_id(by_entry: Tensor, like: Tensor | None) -> Tensor:
        assert csr.ids is not None
        return sum_by(csr.ids, by_entry, csr.num_ids).to(by_entry if like is None else like)

    if inputs.unread(needs):
        dz = grad if inputs.weight is None else grad * inputs.weight[csr.ids].unsqueeze(2)
        if kept is not None:
            dz = by_sign(dz, from_bits(kept[csr.ids], grad.size(2)), inputs.activation)
        to_own = dz
    else:
        src, scale, z, act, factor, weight, values = _steps(inputs, ends, csr.ids)
        # The best is that of these very values, since torch may round an activation by its place.
        if inputs.extreme:
            best = extreme_by(targets, values, len(grad_out), inputs.extreme > 0)
            grad = grad * (values == best[targets])
        elif inputs.temperature is not None and kept is not None:
            _, apart = _apart(values, inputs.temperature, targets, len(grad_out))
            grad, apart = grad * (apart * inputs.temperature).exp(), apart - kept[targets, 1]
            if "temperature" in needs:
                found["temperature"] = by_row(grad * apart * apart, grad.dtype)
            grad = grad if inputs.is_semi_grad else grad + grad * apart * inputs.temperature
        if "weight" in needs:
            found["weight"] = by_id((grad * act * factor).sum(2), None)
        grad = grad * weight
        dz = through_activation(grad * factor, z[:, : act.size(1)], inputs.activation)
        if inputs.second:
            dz = torch.cat([dz, through_activation(grad * act, z[:, 1:], inputs.second)], 1)
        if "gate" in needs:
            found["gate"] = by_row(dz * src if inputs.is_gate_inside else grad * act)
        to_own = dz * scale if side == SOURCE else dz
    if "own" in needs:
        found["own"] = by_row(to_own)
    if "edge" in needs:
        to_edge = dz if inputs.proj is None else dz.flatten(1) @ inputs.proj.T
        found["edge"] = by_id(to_edge, inputs.edge)
    if "proj" in needs and inputs.edge is not None:
        found["proj"] = inputs.edge[csr.ids].T @ dz.flatten(1)
    return MessageGrads._make(map(found.get, MessageGrads._fields))


def _ends(csr: Csr, side: int, inputs: Messages) -> Ends:
    rows, third = entry_rows(csr), None if inputs.third is None else inputs.third[csr.ids]
    if side == KIND and third is not None:
        return csr.col, third, rows
    return (csr.col, rows, third) if side == SOURCE else (rows, csr.col, third)


def _apart(
    values: Tensor, temperature: Tensor, targets: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Each target's message with the highest score, and each message less its target's."""
    sign = torch.where(temperature < 0, -1, 1)
    lead = extreme_by(targets, values.detach() * sign, count, True) * sign
    return lead, values - lead[targets]
