"""Calls of the back-end functions, shared by the parity tests and the offline compilation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.gpu.kernels.support import TRITON_DEVICE, sorted_edges
from nasc_kernels.backends import reference
from nasc_kernels.backends import triton as kernels
from nasc_kernels.backends.interface import Attention, Csr, Dropout, Messages, Mix

DEVICE = TRITON_DEVICE
SEED = -0x1234_5678_9ABC_DEF1  # Both halves matter, and so does the sign.

Results = tuple[Any, ...]


class Call(NamedTuple):
    """`function(backend, *args)` returns a tuple of tensors and Nones."""

    function: Callable[..., Results]
    args: tuple

    def on(self, backend: Any, dtype: torch.dtype | None = None) -> Results:
        """Run it, with every floating-point argument and result as `dtype` if that is given."""
        args = self.args if dtype is None else _cast(self.args, dtype)
        return self.function(backend, *args)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.dtype):
        return dtype
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.to(dtype)
    if isinstance(value, tuple):
        items = [_cast(item, dtype) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value


def patterns(row: Any, col: Any, rows: int, cols: int, loops: int = 0) -> list[Csr]:
    """The forms by target and by source. With `loops`, the old loops' ids go unused."""
    row, col = (torch.as_tensor(ends, dtype=torch.int32, device=DEVICE) for ends in (row, col))
    sides = ((row, col, rows, cols), (col, row, cols, rows))
    return [sorted_edges(kernels, *s, loops > 0, loops).csr for s in sides]


def hub_graph(rows: int = 13, cols: int = 17, edges: int = 50, loops: bool = True) -> list[Csr]:
    """A hub and an isolated last node on each side, duplicates, and removed and added loops."""
    row, col = torch.randint(rows - 1, (edges,)), torch.randint(cols - 1, (edges,))
    row[: edges // 3], col[-edges // 3 :] = 2, 3
    row[0] = col[0] = 1
    return patterns(row, col, rows, cols, loops=loops * min(rows, cols) // 2)


def randn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape).to(DEVICE, dtype)


def dropout(p: float) -> Dropout | None:
    return Dropout(p, torch.tensor(SEED, device=DEVICE)) if p else None


def _single(name: str) -> Callable[..., Results]:
    return lambda backend, *args: (getattr(backend, name)(*args),)


def propagate(
    graph: Sequence[Csr],
    width: int,
    dtype: torch.dtype = torch.float32,
    out_dtype: torch.dtype | None = None,
    weighted: bool = True,
    tail: bool = False,
) -> Call:
    csr = graph[0]
    values = randn(csr.col.numel()) if weighted else None
    args: tuple[Any, ...] = (
        csr,
        values,
        randn(csr.num_cols, width, dtype=dtype),
        out_dtype or dtype,
    )
    if tail:
        args += (0.7, randn(width), randn(csr.num_rows // 2, width, dtype=dtype), -0.3)
    return Call(_single("propagate"), args)


def propagate_mix(
    graph: Sequence[Csr],
    width: int,
    dtype: torch.dtype = torch.float32,
    gated: bool = True,
    with_skip: bool = True,
) -> Call:
    csr = graph[0]
    x, x_dst = randn(csr.num_cols, width, dtype=dtype), randn(csr.num_rows, width, dtype=dtype)
    gate = randn(2 * width) / width**0.5 if gated else None
    args = (csr, randn(csr.col.numel()), x, x_dst, gate, 0.3, 0.6, with_skip)
    return Call(lambda backend, *args: backend.propagate_mix(*args), args)


def edge_dot(graph: Sequence[Csr], width: int, dtype: torch.dtype = torch.float32) -> Call:
    csr = graph[0]
    sides = (randn(size, width, dtype=dtype) for size in (csr.num_rows, csr.num_cols))
    return Call(_single("edge_dot"), (csr, *sides))


def mix(kind: str | None, rows: int, width: int, dtype: torch.dtype) -> Mix | None:
    if kind is None:
        return None
    x, h, by_channel = (randn(rows, width, dtype=dtype) for _ in range(3))
    logits = {"node": 3 * randn(rows), "channel": by_channel}.get(kind)
    return Mix(x, None if kind == "addend" else h, logits, 0.3, 0.6)


def _epilogue_and_backward(backend: Any, grad_out: Tensor, *args: Any) -> Results:
    out, bits = backend.epilogue(*args)
    if bits is None:
        return (out,)
    passes = reference.epilogue_backward(torch.ones_like(out), bits, 1.0, torch.float32).bool()
    return out, passes, backend.epilogue_backward(grad_out, bits, 1.5, args[0].dtype)


def epilogue(
    rows: int,
    width: int,
    dtype: torch.dtype = torch.float32,
    out_dtype: torch.dtype | None = None,
    relu: bool = True,
    p: float = 0.5,
    skip: str | None = "node",
) -> Call:
    out_dtype, bias = out_dtype or dtype, randn(width) if relu else None
    grad_out, y = randn(rows, width, dtype=out_dtype), randn(rows, width, dtype=dtype)
    args = (grad_out, y, bias, relu, dropout(p), mix(skip, rows, width, dtype), out_dtype)
    return Call(_epilogue_and_backward, args)


def gate_backward(
    rows: int,
    width: int,
    dtype: torch.dtype = torch.float32,
    skip: str | None = "node",
    with_grad_h: bool = True,
) -> Call:
    grad_skip, grad_h = randn(rows, width, dtype=dtype), randn(rows, width, dtype=dtype)
    gate = randn(2 * width) if skip == "node" else None
    args = (grad_skip, grad_h if with_grad_h else None, mix(skip, rows, width, dtype), gate)
    return Call(lambda backend, *args: backend.gate_backward(*args), args)


def _messages_and_backward(
    backend: Any, graph: Sequence[Csr], inputs: Any, grad_out: Tensor
) -> Results:
    out, best, ties = backend.messages(graph[0], inputs, grad_out.dtype)
    by_edge = [name for name in ("edge", "proj", "weight") if getattr(inputs, name) is not None]
    needs = {True: ["own", *by_edge], False: ["own"] * (inputs.dst is not None)}
    needs[inputs.gate_of_source] += ["gate"] * (inputs.gate is not None)
    passes = [
        backend.messages_backward(graph[side], side, inputs, grad_out, best, names)
        for side, names in needs.items()
        if names
    ]
    return out, ties, *(grad for grads in passes for grad in grads)


def messages(
    graph: Sequence[Csr],
    heads: int,
    channels: int,
    dtype: torch.dtype = torch.float32,
    extreme: int = 0,
    act: str = "identity",
    gate: str | None = None,
    edge: Any = None,
) -> Call:
    """An activation brings a `dst`. `gate` is "src" or "dst", and `edge` "full" or a rank."""
    csr = graph[0]
    src, dst, grad_out = (
        randn(n, heads, channels, dtype=dtype) for n in (csr.num_cols, csr.num_rows, csr.num_rows)
    )
    edges: tuple[Any, Any] = (None, None)
    if edge == "full":
        edges = (randn(csr.num_ids, heads, channels, dtype=dtype), None)
    elif edge:
        edges = (randn(csr.num_ids, edge), randn(edge, channels))
    gate_rows: Any = gate and randn(*(src if gate == "src" else dst).shape, dtype=dtype)
    operands = (
        src,
        None if act == "identity" else dst,
        *edges,
        gate_rows,
        randn(csr.num_ids, heads),
    )
    inputs = Messages(*operands, gate == "src", act, 0.1, extreme)
    return Call(_messages_and_backward, (graph, inputs, grad_out))


def _messages_and_slopes(
    backend: Any, graph: Sequence[Csr], inputs: Any, grad_out: Tensor
) -> Results:
    out, signs, _ = backend.messages(graph[0], inputs, grad_out.dtype)
    spoiled = {name: getattr(inputs, name) * torch.nan for name in ("src", "dst", "edge")}
    inputs = inputs._replace(**spoiled)
    by_source = backend.messages_backward(graph[1], True, inputs, grad_out, signs, ["own", "edge"])
    by_target = backend.messages_backward(graph[0], False, inputs, grad_out, signs, ["own"])
    return out, *by_source, *by_target


def messages_by_slope(
    graph: Sequence[Csr],
    heads: int,
    channels: int,
    dtype: torch.dtype = torch.float32,
    act: str = "relu",
) -> Call:
    """A backward pass that must read no term of the sum."""
    _, inputs, grad_out = messages(graph, heads, channels, dtype, act="relu", edge="full").args
    inputs = inputs._replace(act=act, with_signs=act != "identity")
    return Call(_messages_and_slopes, (graph, inputs, grad_out))


def _attention_and_backward(
    backend: Any,
    graph: Sequence[Csr],
    inputs: Any,
    bias: Tensor | None,
    addend: Tensor | None,
    grad_out: Tensor,
    grad_weights: Tensor | None,
) -> Results:
    with_weights = grad_weights is not None
    out, stats, weights = backend.attention(
        graph[0], inputs, bias, addend, grad_out.dtype, with_weights
    )
    grads = backend.attention_backward(*graph, inputs, stats, grad_out, grad_weights)
    stats = torch.where(graph[0].rowptr.diff()[:, None, None] > 0, stats, 0)
    return out, weights, *stats.unbind(2), *grads


def attention(
    graph: Sequence[Csr],
    heads: int,
    channels: int,
    dtype: torch.dtype = torch.float32,
    out_dtype: torch.dtype | None = None,
    v2: bool = True,
    edge: Any = None,
    p: float = 0.0,
    extras: bool = False,
    slope: float = 0.2,
) -> Call:
    """`edge` is "full" or the rank of a projection; `extras` are bias, addend and weights."""
    csr, out_dtype = graph[0], out_dtype or dtype
    shape = (csr.num_rows, heads, channels)
    x = randn(csr.num_cols, heads, channels, dtype=dtype)
    keys: tuple[Any, Any, Any]
    if v2:
        keys = (None, randn(*shape, dtype=dtype), randn(heads, channels) / channels**0.5)
    else:
        keys = (randn(csr.num_cols, heads), randn(csr.num_rows, heads), None)
    edges: tuple[Any, Any] = (None, None)
    if edge == "full":
        edges = (randn(csr.num_ids, heads * channels if v2 else heads), None)
    elif edge:
        edges = (randn(csr.num_ids, edge), randn(edge, heads * channels) / edge**0.5)
    bias = addend = grad_weights = None
    if extras:
        bias, addend = randn(heads * channels), randn(*shape, dtype=dtype)
        grad_weights = randn(csr.num_ids, heads)
    inputs = Attention(x, keys[0], keys[1], keys[2], edges[0], edges[1], slope, dropout(p))
    args = (graph, inputs, bias, addend, randn(*shape, dtype=out_dtype), grad_weights)
    return Call(_attention_and_backward, args)
