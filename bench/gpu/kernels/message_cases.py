"""Calls of the messages' kernels with pairs, tables, a gate inside the activation, or a softmax."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.gpu.kernels.cases import DEVICE, Call, Results, randn
from nasc_kernels.backends.interface import Csr, Messages
from nasc_kernels.backends.interface.messages import KIND, SOURCE, TARGET, Activation


def _forward_and_passes(
    backend: Any, graph: Sequence[Csr], inputs: Messages, grad_out: Tensor
) -> Results:
    """The pattern by source also serves as one by kind, since each pass is judged alone."""
    out, kept, sums = backend.messages(graph[0], inputs, grad_out.dtype)
    by_edge = ["edge"] * (not inputs.edge_of_kind) + ["proj", "weight", "temperature"]
    needs = {
        TARGET: ["own"] * (inputs.dst is not None),
        SOURCE: ["own", *(name for name in by_edge if getattr(inputs, name) is not None)],
        KIND: ["own"] * inputs.edge_of_kind,
    }
    needs[inputs.gate_side] += ["gate"] * (inputs.gate is not None)
    passes = [
        backend.messages_backward(graph[side != TARGET], side, inputs, grad_out, kept, names)
        for side, names in needs.items()
        if names
    ]
    return out, sums, *(grad for grads in passes for grad in grads)


def general(
    graph: Sequence[Csr],
    channels: int,
    dtype: torch.dtype = torch.float32,
    *,
    rank: int = 0,
    has_dst: bool = False,
    is_softmax: bool = False,
    **options: Any,
) -> Call:
    """`options` are fields of `Messages`, and bring the operands that they speak of."""
    csr, heads = graph[0], 2 if "second" in options else 1

    def rows(count: int) -> Tensor:
        return randn(count, heads, channels, dtype=dtype)

    inputs = Messages(rows(csr.num_cols), rows(csr.num_rows) if has_dst else None, **options)
    if rank:
        proj = randn(rank, heads * channels) / rank**0.5
        inputs = inputs._replace(edge=randn(csr.num_ids, rank), proj=proj)
    if inputs.edge_of_kind or inputs.gate_of_kind:
        third = torch.randint(csr.num_cols, (csr.num_ids,), dtype=torch.int32)
        inputs = inputs._replace(third=third.to(DEVICE))
    if inputs.edge_of_kind:
        inputs = inputs._replace(edge=rows(csr.num_cols))
    if inputs.gate_of_kind or inputs.is_gate_inside:
        inputs = inputs._replace(gate=rows(csr.num_cols if inputs.gate_of_kind else csr.num_rows))
    if is_softmax:
        inputs = inputs._replace(temperature=randn(1, channels))
    return Call(_forward_and_passes, (graph, inputs, randn(csr.num_rows, 1, channels, dtype=dtype)))


_CRYSTAL: dict[str, Any] = {"has_dst": True, "act": "sigmoid", "second": Activation("softplus", 1)}


def pair_and_softmax(
    graph: Sequence[Csr], channels: int, dtype: torch.dtype = torch.float32
) -> Call:
    """Both of the forms that take the heavy tiles."""
    return general(graph, channels, dtype, is_softmax=True, **_CRYSTAL)


def layers(
    graph: Sequence[Csr], channels: int, dtype: torch.dtype = torch.float32
) -> Iterator[Call]:
    """The forms of CGConv, GENConv and FiLMConv, and of messages that read a row by type."""
    forms: list[dict[str, Any]] = [
        {"rank": 8, **_CRYSTAL},
        {"rank": 41, **_CRYSTAL},
        {"rank": 17, "act": "relu", "shift": 1e-7, "is_softmax": True},
        {"is_softmax": True, "is_semi_grad": True},
        {"has_dst": True, "is_gate_inside": True, "act": "gelu", "extreme": 1},
        {"gate_of_kind": True, "act": "gelu_tanh"},
        {"edge_of_kind": True, "act": "elu", "slope": 0.7},
    ]
    return (general(graph, channels, dtype, **form) for form in forms)
