"""Edge attention in one pass: score, softmax, dropout and weighted sum.

Backward recomputes the weights from the inputs and, per target and head, the softmax's maximum and
sum. Nothing of size edges × channels is stored, and the output is not saved.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch_geometric.utils import add_self_loops, remove_self_loops

from nasc_kernels import backends
from nasc_kernels.backends.interface import Attention, Backend, cast, wide_dtype
from nasc_kernels.graph import Graph
from nasc_kernels.graph.pattern import (
    Edges,
    Pattern,
    as_edge_index,
    check_pattern,
    count_edges,
    count_loops,
    for_pyg,
    is_adjacency,
    read_edges,
)
from nasc_kernels.graph.prepare import looked_up, prepare_pattern
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Op, Output, Tensors
from nasc_kernels.runtime.registration import register
from nasc_kernels.runtime.seeds import check_seed, draw_seed, dropout_of

MAX_PROJECTED_EDGE_DIM = 16

WithWeights = tuple[Tensor, tuple[Edges, Tensor]]  # The result, the edges and their weights.

_AXES = ("nodes", "heads", "channels")


def gatv2_aggregate(
    x_src: Tensor,
    x_dst: Tensor,
    att: Tensor,
    edge_index: Edges,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    self_loops: bool = True,
    bias: Tensor | None = None,
    return_attention_weights: bool = False,
) -> Tensor | WithWeights:
    """GATv2's aggregation: `out[i] = Σ_j softmax_j(att · LeakyReLU(x_src[j] + x_dst[i])) x_src[j]`.

    Args:
        x_src: `[sources, heads, channels]`.
        x_dst: `[targets, heads, channels]`.
        att: `[heads, channels]`, or PyG's `[1, heads, channels]`.
        edge_index: A `[2, edges]` tensor, a `Graph` or a CSR `adj_t`.
        negative_slope: LeakyReLU's slope.
        dropout: The rate at which attention weights are dropped; pass 0 in evaluation.
        self_loops: Whether to replace the graph's loops with one on each of the first
            min(sources, targets) nodes.
        bias: `[heads * channels]`, added to the result.
        return_attention_weights: As in PyG, return `(out, (edge_index, weights))`: the edges with
            their loops replaced, and the `[edges, heads]` weights after dropout.

    Returns:
        `[targets, heads, channels]`, in the wider of the dtypes of `x_src` and `att`.
    """
    pattern = _read(edge_index, x_src, "x_dst", x_dst, _AXES, self_loops)
    operands, returns = (x_src, None, x_dst, att), bool(return_attention_weights)
    out, weights = attend(
        *operands, pattern, negative_slope, dropout, bias=bias, with_weights=returns
    )
    return out if weights is None else (out, in_pyg_order(edge_index, pattern, weights))


def gat_aggregate(
    x_src: Tensor,
    score_src: Tensor,
    score_dst: Tensor,
    edge_index: Edges,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    self_loops: bool = True,
    bias: Tensor | None = None,
    return_attention_weights: bool = False,
) -> Tensor | WithWeights:
    """GAT's aggregation: `out[i] = Σ_j softmax_j(LeakyReLU(score_src[j] + score_dst[i])) x_src[j]`.

    `score_src` is `[sources, heads]` and `score_dst` is `[targets, heads]`. The rest is as in
    `gatv2_aggregate`.
    """
    pattern = _read(edge_index, x_src, "score_dst", score_dst, _AXES[:2], self_loops)
    operands, returns = (x_src, score_src, score_dst, None), bool(return_attention_weights)
    out, weights = attend(
        *operands, pattern, negative_slope, dropout, bias=bias, with_weights=returns
    )
    return out if weights is None else (out, in_pyg_order(edge_index, pattern, weights))


def in_pyg_order(given: Edges, pattern: Pattern, weights: Tensor) -> tuple[Edges, Tensor]:
    """The edges and `attend`'s weights, with the added loops after the edges that are no loops."""
    edges = for_pyg(given) if isinstance(given, Graph) else given
    edges = as_edge_index(edges)[0] if is_adjacency(edges) else edges
    if pattern.loops == "keep":
        return edges, weights
    num_edges = count_edges(pattern)
    edges, kept = remove_self_loops(edges, weights[:num_edges])
    edges, _ = add_self_loops(edges, num_nodes=count_loops(pattern))
    return edges, torch.cat([kept, weights[num_edges:]])


def _read(
    edge_index: Edges, x_src: Tensor, name: str, of_dst: Tensor, axes: Sequence[str], loops: bool
) -> Pattern:
    checks.check_features("x_src", x_src, _AXES)
    checks.check_features(name, of_dst, axes)
    return read_edges(edge_index, x_src, of_dst, loops="replace" if loops else "keep")[0]


def attend(
    x_src: Tensor,
    key_src: Tensor | None,
    key_dst: Tensor,
    att: Tensor | None,
    pattern: Pattern,
    slope: float,
    dropout: float,
    *,
    edge_attr: Tensor | None = None,
    edge_proj: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    with_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Either score, with the options that the layers need; see `interface.Attention`.

    `edge_attr` and the returned weights have a row for each given edge, then for each added loop.
    """
    checks.check_features("x_src", x_src, _AXES, pattern.num_sources)
    checks.check_number("negative_slope", slope)
    _, heads, width = x_src.shape
    wide, targets = wide_dtype(x_src.dtype), pattern.num_targets

    def widened(name: str, tensor: Tensor | None, *shape: int | None) -> Tensor | None:
        if tensor is not None:
            checks.check_beside(name, tensor, x_src, shape)
        return None if tensor is None else cast(tensor, wide)

    if key_src is None:
        checks.check_beside("x_dst", key_dst, x_src, (targets, heads, width), (x_src.dtype,))
        if isinstance(att, Tensor) and att.dim() == 3 and att.size(0) == 1:
            att = att.squeeze(0)
        checks.check_beside("att", att, x_src, (heads, width))
        assert att is not None
        out_dtype = torch.promote_types(x_src.dtype, att.dtype)
        att, edge_width = cast(att, wide), heads * width
    else:
        checks.check_beside("score_src", key_src, x_src, (x_src.size(0), heads))
        checks.check_beside("score_dst", key_dst, x_src, (targets, heads))
        out_dtype = torch.promote_types(x_src.dtype, key_src.dtype)
        key_src, key_dst, edge_width = cast(key_src, wide), cast(key_dst, wide), heads
    if edge_proj is not None:
        checks.check_beside("edge_proj", edge_proj, x_src, (None, edge_width))
        edge_proj, edge_width = cast(edge_proj, wide), edge_proj.size(0)
    if edge_attr is not None:
        edge_attr = widened("edge_attr", edge_attr, _num_ids(pattern), edge_width)
    if addend is not None:
        checks.check_beside("addend", addend, x_src, (targets, heads, width))
    args = _Args(
        x_src=x_src,
        key_src=key_src,
        key_dst=key_dst.view_as(key_dst) if key_dst is x_src else key_dst,
        att=att,
        edge_attr=edge_attr,
        edge_proj=edge_proj,
        bias=widened("bias", bias, heads * width),
        addend=addend,
        seed=draw_seed(dropout, x_src.device),
        pattern=pattern,
        slope=float(slope),
        p=float(dropout),
        with_weights=with_weights,
        out_dtype=out_dtype,
        backend=backends.chosen(),
    )
    out, weights, *_ = _op(args)
    assert out is not None
    return out, weights.to(out_dtype) if weights is not None and with_weights else None


class _Args(NamedTuple):
    x_src: Tensor
    key_src: Tensor | None
    key_dst: Tensor
    att: Tensor | None
    edge_attr: Tensor | None
    edge_proj: Tensor | None
    bias: Tensor | None
    addend: Tensor | None
    seed: Tensor | None
    pattern: Pattern
    slope: float
    p: float
    with_weights: bool
    out_dtype: torch.dtype
    backend: str


def _num_ids(pattern: Pattern) -> int:
    return count_edges(pattern) + count_loops(pattern)


def _check(a: _Args) -> None:
    x = a.x_src
    checks.check_features("x_src", x, _AXES)
    check_pattern(a.pattern, x)
    (sources, heads, width), targets, wide = x.shape, a.pattern.num_targets, (wide_dtype(x.dtype),)
    if (a.att is None) == (a.key_src is None):
        raise ValueError("exactly one of att, for GATv2, and key_src, for GAT, must be given")
    if a.att is None:
        checks.check_beside("key_src", a.key_src, x, (sources, heads), wide)
        checks.check_beside("key_dst", a.key_dst, x, (targets, heads), wide)
    else:
        checks.check_beside("att", a.att, x, (heads, width), wide)
        checks.check_beside("key_dst", a.key_dst, x, (targets, heads, width), (x.dtype,))
    edge_width = heads if a.att is None else heads * width
    if a.edge_proj is not None:
        checks.check_beside("edge_proj", a.edge_proj, x, (None, edge_width), wide)
        edge_width = a.edge_proj.size(0)
        if a.att is None or a.edge_attr is None or not 0 < edge_width <= MAX_PROJECTED_EDGE_DIM:
            raise ValueError(
                f"edge_proj needs att, edge_attr and 1 to {MAX_PROJECTED_EDGE_DIM} rows, "
                f"got {edge_width} rows"
            )
    checks.check_optional("edge_attr", a.edge_attr, x, (_num_ids(a.pattern), edge_width), wide)
    checks.check_optional("bias", a.bias, x, (heads * width,), wide)
    checks.check_optional("addend", a.addend, x, (targets, heads, width))
    check_seed(a.p, a.seed, x)
    checks.check_out_dtype(a.out_dtype, x)


def _inputs(a: _Args) -> Attention:
    return Attention(*a[:6], a.slope, dropout_of(a.p, a.seed))


def _needs_ids(a: _Args) -> bool:
    return a.with_weights or a.seed is not None or a.edge_attr is not None


def _forward(backend: Backend, a: _Args) -> Tensors:
    csr = prepare_pattern(backend, a.pattern, False, _needs_ids(a))
    out, stats, weights = backend.attention(
        csr, _inputs(a), a.bias, a.addend, a.out_dtype, a.with_weights
    )
    return out, weights, stats


def _outputs(a: _Args) -> list[Output | None]:
    (_, heads, width), wide = a.x_src.shape, wide_dtype(a.x_src.dtype)
    return [
        Output((a.pattern.num_targets, heads, width), a.out_dtype),
        Output((_num_ids(a.pattern), heads), wide) if a.with_weights else None,
        Output((a.pattern.num_targets, heads, 2), wide),
    ]


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (stats,), (grad, grad_weights) = outputs, grads
    assert stats is not None
    if grad is None:
        grad = a.x_src.new_zeros(a.pattern.num_targets, *a.x_src.shape[1:])
    result: Grads = {"addend": None if a.addend is None else grad.to(a.addend.dtype)}
    if "bias" in needs:
        result["bias"] = grad.sum(0, dtype=stats.dtype).view(-1)
    pattern, with_ids = looked_up(a.pattern), _needs_ids(a)
    by_target = prepare_pattern(backend, pattern, False, with_ids)
    by_source = prepare_pattern(backend, pattern, True, with_ids)
    found = backend.attention_backward(
        by_target, by_source, _inputs(a), stats, grad, grad_weights if a.with_weights else None
    )
    return result | found._asdict()


_op = register(
    Op(
        "attention",
        _Args,
        check=_check,
        outputs=_outputs,
        forward=_forward,
        backward=_backward,
        differentiable=2,
        saved_outputs=[2],
        unsaved=lambda a, needs: ("bias", "addend"),
    )
)
