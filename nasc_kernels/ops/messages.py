"""Messages of the form `act(src[j] + dst[i] + edge) gate weight`, reduced for each target.

Backward recomputes them, in one pass for each direction that has a gradient to sum. A maximum or
minimum also saves its values and their numbers of ties.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple, get_args

from torch import Tensor
from torch_geometric.utils import scatter

from nasc_kernels import backends
from nasc_kernels.backends.interface import ACTIVATIONS, Backend, Csr, Messages, cast, wide_dtype
from nasc_kernels.backends.reference.messages import activate, terms
from nasc_kernels.graph.pattern import Edges, Pattern, check_pattern, count_edges
from nasc_kernels.graph.prepare import looked_up, prepare_pattern
from nasc_kernels.ops import portable
from nasc_kernels.ops.attention import MAX_PROJECTED_EDGE_DIM
from nasc_kernels.ops.spmm import read_sized
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors
from nasc_kernels.runtime.registration import register

Reduce = Literal["sum", "mean", "max", "min"]
REDUCTIONS: tuple[Reduce, ...] = get_args(Reduce)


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
        act: "relu", "leaky_relu", "sigmoid", "tanh", "silu" or None.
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
        _check_rank("edge_proj", edge_proj)
    edge_width = width if edge_proj is None else edge_proj.size(0)
    checks.check_optional("edge_attr", edge_attr, x_src, (count_edges(pattern), edge_width))
    gate, of_source = (gate_dst, False) if gate_src is None else (gate_src, True)
    options = of_source, act or "identity", float(negative_slope)
    inputs = Messages(x_src, x_dst, edge_attr, edge_proj, gate, None, *options)
    return reduce_messages(inputs, pattern, reduce)


def reduce_messages(inputs: Messages, pattern: Pattern, reduce: Reduce) -> Tensor:
    """The op on checked `[rows, width]` matrices. The columns of `weight` cut a row into heads."""
    src, dst, edge, proj, gate, weight, *options, _ = inputs
    heads, wide = 1 if weight is None else weight.size(1), wide_dtype(src.dtype)

    def by_head(rows: Tensor | None) -> Tensor | None:
        return None if rows is None else rows.view(-1, heads, src.size(1) // heads)

    def widened(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else cast(tensor, wide)

    if weight is not None:  # As it is small, a copy lets the caller change it before backward.
        weight = weight.to(wide, copy=True)
    edge = by_head(edge) if proj is None else widened(edge)
    operands = by_head(src), by_head(dst), edge, widened(proj), by_head(gate), weight
    out = _op(_Args._make([*operands, pattern, *options, reduce, backends.chosen()]))[0]
    assert out is not None
    return out.flatten(1)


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


def _check_rank(name: str, proj: Tensor) -> None:
    if not 0 < proj.size(0) <= MAX_PROJECTED_EDGE_DIM:
        raise ValueError(
            f"{name} must have 1 to {MAX_PROJECTED_EDGE_DIM} rows, got {list(proj.shape)}; "
            "multiply wider edge features by it first"
        )


def check_plain_pattern(pattern: Pattern, x_src: Tensor) -> None:
    check_pattern(pattern, x_src)
    checks.check_choice("loops", pattern.loops, ("keep",))


def _check(a: _Args) -> None:
    checks.check_features("src", a.src, ("nodes", "heads", "channels"))
    check_plain_pattern(a.pattern, a.src)
    checks.check_choice("act", a.act, ACTIVATIONS)
    checks.check_choice("reduce", a.reduce, REDUCTIONS)
    (sources, heads, width), targets, edges = (
        a.src.shape,
        a.pattern.num_targets,
        count_edges(a.pattern),
    )
    same, wide = (a.src.dtype,), (wide_dtype(a.src.dtype),)
    checks.check_optional("dst", a.dst, a.src, (targets, heads, width), same)
    gate_rows = sources if a.gate_of_source else targets
    checks.check_optional("gate", a.gate, a.src, (gate_rows, heads, width), same)
    checks.check_optional("weight", a.weight, a.src, (edges, heads), wide)
    if a.proj is None:
        checks.check_optional("edge", a.edge, a.src, (edges, heads, width))
        return
    checks.check_beside("src beside proj", a.src, a.src, (sources, 1, width))
    checks.check_beside("proj", a.proj, a.src, (None, width), wide)
    _check_rank("proj", a.proj)
    checks.check_beside("edge", a.edge, a.src, (edges, a.proj.size(0)), wide)


def _inputs(a: _Args) -> Messages:
    extreme = {"max": 1, "min": -1}.get(a.reduce, 0)
    return Messages(*a[:6], a.gate_of_source, a.act, a.slope, extreme)


def _outputs(a: _Args) -> list[Output | None]:
    shape = (a.pattern.num_targets, *a.src.shape[1:])
    kept = Output(shape, wide_dtype(a.src.dtype)) if a.reduce in ("max", "min") else None
    return [Output(shape, a.src.dtype), kept, kept]


def _by(backend: Backend, a: _Args, pattern: Pattern, by_source: bool) -> Csr:
    return prepare_pattern(backend, pattern, by_source, a.edge is not None or a.weight is not None)


def _counts(by_target: Csr) -> Tensor:
    return by_target.rowptr.diff().clamp_(min=1).view(-1, 1, 1)


def _forward(backend: Backend, a: _Args) -> Tensors:
    csr = _by(backend, a, a.pattern, False)
    if a.reduce != "mean":
        return backend.messages(csr, _inputs(a), a.src.dtype)
    total = backend.messages(csr, _inputs(a), wide_dtype(a.src.dtype))[0]
    return cast(total / _counts(csr), a.src.dtype), None, None


def _portable(a: _Args) -> Tensors:
    sources, targets, _ = portable.entries(a.pattern)
    z, gate, weight = terms(_inputs(a), sources, targets, None)
    values = activate(z, a.act, a.slope) * gate * weight
    return [scatter(values, targets, 0, a.pattern.num_targets, a.reduce).to(a.src.dtype)]


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (grad,), (best, ties), inputs, pattern = grads, outputs, _inputs(a), looked_up(a.pattern)
    assert grad is not None
    if not inputs.extreme:
        best = None
    elif ties is not None:
        grad = grad / ties
    if a.reduce == "mean":
        grad = cast(grad, wide_dtype(grad.dtype)) / _counts(_by(backend, a, pattern, False))
    of_side = {True: {"src"}, False: {"dst"}}
    of_side[a.gate_of_source].add("gate")
    # What belongs to an edge comes from whichever pass runs anyway.
    of_side[not of_side[True].isdisjoint(needs)] |= {"edge", "proj", "weight"}
    result: Grads = {}
    for by_source, names in of_side.items():
        wanted = {
            "own" if name in ("src", "dst") else name: name for name in names if name in needs
        }
        if wanted:
            csr = _by(backend, a, pattern, by_source)
            found = backend.messages_backward(csr, by_source, inputs, grad, best, wanted)
            result |= {name: getattr(found, field) for field, name in wanted.items()}
    return result


_op = register(
    Op(
        "messages",
        _Args,
        check=_check,
        outputs=_outputs,
        forward=_forward,
        backward=_backward,
        portable=_portable,
        differentiable=1,
        saved_outputs=[1, 2],
    )
)
