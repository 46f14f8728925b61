"""Messages of the form `act(src[j] + dst[i] + edge) gate weight`, reduced for each target."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels.backends.interface import Csr, MessageGrads, Messages, wide_dtype
from nasc_kernels.backends.reference.csr import entry_rows
from nasc_kernels.backends.reference.propagate import sum_by


def activate(z: Tensor, act: str, slope: float) -> Tensor:
    if act == "leaky_relu":
        return functional.leaky_relu(z, slope)
    return z if act == "identity" else getattr(functional, act)(z)


def terms(
    inputs: Messages, sources: Tensor, targets: Tensor, ids: Tensor | None
) -> tuple[Tensor, Tensor | float, Tensor | float]:
    """Each entry's argument of the activation, its gate and its weight. No `ids` means in order."""
    wide = wide_dtype(inputs.src.dtype)

    def pick(rows: Tensor, index: Tensor | None) -> Tensor:
        return rows.to(wide) if index is None else rows.to(wide).index_select(0, index)

    z = pick(inputs.src, sources)
    if inputs.dst is not None:
        z = z + pick(inputs.dst, targets)
    if inputs.edge is not None and inputs.proj is None:
        z = z + pick(inputs.edge, ids)
    elif inputs.edge is not None and inputs.proj is not None:
        # A matrix product might round an edge differently in another order of the edges.
        for feature, row in zip(pick(inputs.edge, ids).T, inputs.proj, strict=True):
            z = z + feature[:, None, None] * row
    gate_rows = sources if inputs.gate_of_source else targets
    gate = 1.0 if inputs.gate is None else pick(inputs.gate, gate_rows)
    return z, gate, 1.0 if inputs.weight is None else pick(inputs.weight, ids).unsqueeze(2)


def messages(
    csr: Csr, inputs: Messages, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    rows = entry_rows(csr)
    z, gate, weight = terms(inputs, csr.col, rows, csr.ids)
    values = activate(z, inputs.act, inputs.slope) * gate * weight
    if not inputs.extreme:
        return sum_by(rows, values, csr.num_rows).to(out_dtype), None, None
    best = values.new_zeros(csr.num_rows, *values.shape[1:]).scatter_reduce(
        0,
        rows[:, None, None].expand_as(values),
        values,
        "amax" if inputs.extreme > 0 else "amin",
        include_self=False,
    )
    ties = sum_by(rows, (values == best[rows]).to(best.dtype), csr.num_rows) + (best == 0)
    return best.to(out_dtype, copy=True), best.detach(), ties.clamp(min=1)


def messages_backward(
    csr: Csr,
    by_source: bool,
    inputs: Messages,
    grad_out: Tensor,
    best: Tensor | None,
    needs: Collection[str],
) -> MessageGrads:
    rows = entry_rows(csr)
    sources, targets = (rows, csr.col) if by_source else (csr.col, rows)
    z, gate, weight = terms(inputs, sources, targets, csr.ids)
    act, grad = activate(z, inputs.act, inputs.slope), grad_out.to(z.dtype)[targets]
    if best is not None:
        # The best of these very values, since torch may round an activation by its position.
        values, how = act * gate * weight, "amax" if inputs.extreme > 0 else "amin"
        index = targets.long()[:, None, None].expand_as(values)
        best = best.scatter_reduce(0, index, values, how, include_self=False)
        grad = torch.where(values == best[targets], grad, 0)
    dz = grad * weight * gate * _derivative(z, act, inputs)

    def by_id(by_entry: Tensor, like: Tensor | None) -> Tensor:
        assert csr.ids is not None
        return sum_by(csr.ids, by_entry, csr.num_ids).to(by_entry if like is None else like)

    own = gate_grad = edge = proj = weight_grad = None
    if "own" in needs:
        own = sum_by(rows, dz, csr.num_rows).to(inputs.src.dtype)
    if "gate" in needs:
        gate_grad = sum_by(rows, grad * weight * act, csr.num_rows).to(inputs.src.dtype)
    if "edge" in needs:
        edge = by_id(dz if inputs.proj is None else dz[:, 0] @ inputs.proj.T, inputs.edge)
    if "proj" in needs and inputs.edge is not None:
        proj = inputs.edge[csr.ids].T @ dz[:, 0]
    if "weight" in needs:
        weight_grad = by_id((grad * act * gate).sum(2), None)
    return MessageGrads(own, gate_grad, edge, proj, weight_grad)


def _derivative(z: Tensor, act: Tensor, inputs: Messages) -> Tensor | float:
    if inputs.act == "relu":
        return (~(z <= 0)).to(z.dtype)
    if inputs.act == "leaky_relu":
        return torch.full_like(z, inputs.slope).masked_fill(z > 0, 1)
    if inputs.act == "sigmoid":
        return act * (-z).sigmoid()
    if inputs.act == "silu":
        return z.sigmoid() * (1 + z * (-z).sigmoid())
    return 1 - act * act if inputs.act == "tanh" else 1.0
