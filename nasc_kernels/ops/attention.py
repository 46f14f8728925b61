"""Edge attention in one pass: score, softmax, dropout and weighted sum.

Backward recomputes the weights from the inputs and, per target and head, the softmax's maximum and
sum. Nothing of size edges × channels is stored, and the output is not saved.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import Attention, Backend, cast, wide_dtype
from nasc_kernels.graph import Graph
from nasc_kernels.graph.prepare import KEEP, REPLACE, Topology, edge_tensor, resolve
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.op import Grads, Op, Tensors
from nasc_kernels.runtime.registration import register
from nasc_kernels.runtime.seeds import draw_seed, dropout_of

MAX_PROJECTED_EDGE_DIM = 16

_AXES = ("nodes", "heads", "channels")


def gatv2_aggregate(
    x_src: Tensor,
    x_dst: Tensor,
    att: Tensor,
    edge_index: Tensor | Graph,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    self_loops: bool = True,
    bias: Tensor | None = None,
) -> Tensor:
    """GATv2's aggregation: `out[i] = Σ_j softmax_j(att · LeakyReLU(x_src[j] + x_dst[i])) x_src[j]`.

    Args:
        x_src: `[sources, heads, channels]`.
        x_dst: `[targets, heads, channels]`.
        att: `[heads, channels]`, or PyG's `[1, heads, channels]`.
        edge_index: A `[2, edges]` tensor or a `Graph`.
        negative_slope: LeakyReLU's slope.
        dropout: The rate at which attention weights are dropped; pass 0 in evaluation.
        self_loops: Whether to replace the graph's loops with one on each of the first
            min(sources, targets) nodes.
        bias: `[heads * channels]`, added to the result.

    Returns:
        `[targets, heads, channels]`, in the wider of the dtypes of `x_src` and `att`.
    """
    return attend(
        x_src, None, x_dst, att, edge_index, negative_slope, dropout, self_loops, bias=bias
    )[0]


def gat_aggregate(
    x_src: Tensor,
    score_src: Tensor,
    score_dst: Tensor,
    edge_index: Tensor | Graph,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    self_loops: bool = True,
    bias: Tensor | None = None,
) -> Tensor:
    """GAT's aggregation: `out[i] = Σ_j softmax_j(LeakyReLU(score_src[j] + score_dst[i])) x_src[j]`.

    `score_src` is `[sources, heads]` and `score_dst` is `[targets, heads]`. The rest is as in
    `gatv2_aggregate`.
    """
    return attend(
        x_src,
        score_src,
        score_dst,
        None,
        edge_index,
        negative_slope,
        dropout,
        self_loops,
        bias=bias,
    )[0]


def attend(
    x_src: Tensor,
    key_src: Tensor | None,
    key_dst: Tensor,
    att: Any,
    edge_index: Tensor | Graph,
    slope: float,
    dropout: float,
    self_loops: bool,
    *,
    flip: bool = False,
    edge_attr: Tensor | None = None,
    edge_proj: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    with_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Either score, with the options that the layers need; see `interface.Attention`.

    `edge_attr` and the returned weights have a row for each given edge, then for each added loop.
    """
    checks.check_features("x_src", x_src, _AXES)
    checks.check_number("negative_slope", slope)
    _, heads, width = x_src.shape
    wide = wide_dtype(x_src.dtype)

    def widened(name: str, tensor: Tensor | None, *shape: int | None) -> Tensor | None:
        if tensor is not None:
            checks.check_beside(name, tensor, x_src, shape)
        return None if tensor is None else cast(tensor, wide)

    if key_src is None:
        checks.check_beside("x_dst", key_dst, x_src, (None, heads, width), (x_src.dtype,))
        if isinstance(att, Tensor) and att.dim() == 3 and att.size(0) == 1:
            att = att.squeeze(0)
        checks.check_beside("att", att, x_src, (heads, width))
        out_dtype = torch.promote_types(x_src.dtype, att.dtype)
        att, edge_width = cast(att, wide), heads * width
    else:
        checks.check_beside("score_src", key_src, x_src, (x_src.size(0), heads))
        checks.check_beside("score_dst", key_dst, x_src, (None, heads))
        out_dtype = torch.promote_types(x_src.dtype, key_src.dtype)
        key_src, key_dst, edge_width = cast(key_src, wide), cast(key_dst, wide), heads
    sizes = x_src.size(0), key_dst.size(0)
    edges = resolve(edge_index, x_src, *sizes, flip)
    loops = REPLACE if self_loops else KEEP
    if edge_proj is not None:
        checks.check_beside("edge_proj", edge_proj, x_src, (None, edge_width))
        edge_proj, edge_width = cast(edge_proj, wide), edge_proj.size(0)
    if edge_attr is not None:
        edge_attr = widened("edge_attr", edge_attr, _num_ids(edges, loops, *sizes), edge_width)
    if addend is not None:
        checks.check_beside("addend", addend, x_src, (sizes[1], heads, width))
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
        edges=edges,
        num_sources=sizes[0],
        num_targets=sizes[1],
        flip=flip,
        loops=loops,
        slope=float(slope),
        p=float(dropout),
        with_weights=with_weights,
        out_dtype=out_dtype,
        backend=backends.chosen(),
    )
    out, weights, _ = _op(args)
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
    edges: Tensor | Graph
    num_sources: int
    num_targets: int
    flip: bool
    loops: str
    slope: float
    p: float
    with_weights: bool
    out_dtype: torch.dtype
    backend: str


def _num_ids(edges: Tensor | Graph, loops: str, num_sources: int, num_targets: int) -> int:
    num_edges = edge_tensor(edges).size(1)
    return num_edges if loops == KEEP else num_edges + torch.sym_min(num_sources, num_targets)


def _inputs(a: _Args) -> Attention:
    return Attention(*a[:6], a.slope, dropout_of(a.p, a.seed))


def _needs_ids(a: _Args) -> bool:
    return a.with_weights or a.seed is not None or a.edge_attr is not None


def _forward(backend: Backend, a: _Args) -> Tensors:
    csr = Topology(backend, a).csr(False, _needs_ids(a))
    out, stats, weights = backend.attention(
        csr, _inputs(a), a.bias, a.addend, a.out_dtype, a.with_weights
    )
    return out, weights, stats


def _fake(a: _Args) -> Tensors:
    _, heads, width = a.x_src.shape
    wide, num_ids = (
        wide_dtype(a.x_src.dtype),
        _num_ids(a.edges, a.loops, a.num_sources, a.num_targets),
    )
    return (
        a.x_src.new_empty(a.num_targets, heads, width, dtype=a.out_dtype),
        a.x_src.new_empty(num_ids, heads, dtype=wide) if a.with_weights else None,
        a.x_src.new_empty(a.num_targets, heads, 2, dtype=wide),
    )


def _backward(
    backend: Backend, a: _Args, outputs: Tensors, grads: Tensors, needs: Collection[str]
) -> Grads:
    (stats,), (grad, grad_weights) = outputs, grads
    assert stats is not None
    if grad is None:
        grad = a.x_src.new_zeros(a.num_targets, *a.x_src.shape[1:])
    result: Grads = {"addend": None if a.addend is None else grad.to(a.addend.dtype)}
    if "bias" in needs:
        result["bias"] = grad.sum(0, dtype=stats.dtype).view(-1)
    topology = Topology(backend, a)
    by_target, by_source = (topology.csr(side, _needs_ids(a)) for side in (False, True))
    found = backend.attention_backward(
        by_target, by_source, _inputs(a), stats, grad, grad_weights if a.with_weights else None
    )
    return result | found._asdict()


_op = register(
    Op(
        "attention",
        _Args,
        forward=_forward,
        fake=_fake,
        backward=_backward,
        differentiable=2,
        saved_outputs=[2],
        unsaved=lambda a: ("bias", "addend"),
    )
)
