"""Messages of the form `act(src[j] + dst[i] + edge) gate weight`, reduced for each target."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from nasc_kernels.backends.interface import Csr, MessageGrads, Messages, wide_dtype
from nasc_kernels.backends.reference.csr import entry_rows
from nasc_kernels.backends.reference.epilogue import from_bits, to_bits
from nasc_kernels.backends.reference.propagate import extreme_by, sum_by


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
        pairs = zip(pick(inputs.edge, ids).T, inputs.proj, strict=True)
        z = z + sum(feature[:, None, None] * row for feature, row in pairs)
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
        signs = None
        if inputs.with_signs:
            assert csr.ids is not None
            signs = to_bits(_passes(z, inputs))[csr.ids.argsort()]
        return sum_by(rows, values, csr.num_rows).to(out_dtype), signs, None
    best = extreme_by(rows, values, csr.num_rows, inputs.extreme > 0)
    ties = sum_by(rows, (values == best[rows]).to(best.dtype), csr.num_rows) + (best == 0)
    return best.to(out_dtype, copy=True), best.detach(), ties


def messages_backward(
    csr: Csr,
    by_source: bool,
    inputs: Messages,
    grad_out: Tensor,
    kept: Tensor | None,
    needs: Collection[str],
) -> MessageGrads:
    rows = entry_rows(csr)
    sources, targets = (rows, csr.col) if by_source else (csr.col, rows)
    grad = grad_out.to(wide_dtype(inputs.src.dtype)).index_select(0, targets)
    if inputs.unread(needs):
        dz = grad if inputs.weight is None else grad * inputs.weight[csr.ids].unsqueeze(2)
        if kept is not None:
            dz = _by_sign(dz, from_bits(kept[csr.ids], grad.size(2)), inputs)
    else:
        z, gate, weight = terms(inputs, sources, targets, csr.ids)
        act = activate(z, inputs.act, inputs.slope)
        if inputs.extreme and kept is not None:
            # The best of these very values, since torch may round an activation by its position.
            values, how = act * gate * weight, "amax" if inputs.extreme > 0 else "amin"
            index = targets.long()[:, None, None].expand_as(values)
            best = kept.scatter_reduce(0, index, values, how, include_self=False)
            grad = grad * (values == best[targets])
        dz = _through_activation(grad * weight * gate, z, act, inputs)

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


def _passes(z: Tensor, inputs: Messages) -> Tensor:
    """Where the slope is 1. As in torch, that includes NaN for ReLU but not for LeakyReLU."""
    return ~(z <= 0) if inputs.act == "relu" else z > 0


def _by_sign(grad: Tensor, passes: Tensor, inputs: Messages) -> Tensor:
    """ReLU stops even an infinite gradient."""
    return torch.where(passes, grad, 0.0 if inputs.act == "relu" else grad * inputs.slope)


def _through_activation(grad: Tensor, z: Tensor, act: Tensor, inputs: Messages) -> Tensor:
    if inputs.act in ("relu", "leaky_relu"):
        return _by_sign(grad, _passes(z, inputs), inputs)
    if inputs.act == "sigmoid":
        low = (-z.abs()).sigmoid()
        return grad * (low * (1 - low))
    if inputs.act == "silu":
        return grad * (z.sigmoid() * (1 + z * (-z).sigmoid()))
    return grad * (1 - act * act) if inputs.act == "tanh" else grad
