"""From a sum of messages that a softmax weights to the call of an attention kernel."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from nasc_kernels.backends.interface import cast, wide_dtype
from nasc_kernels.edges.expression import NARROW, Expr, Held, Index, ordered
from nasc_kernels.edges.lowering import from_rows
from nasc_kernels.edges.reductions import averaged
from nasc_kernels.edges.rewrites import clean_source
from nasc_kernels.edges.scores import Attended, Keyed, Score, Seen, attended, score_of
from nasc_kernels.edges.site import Site
from nasc_kernels.edges.softmax_sums import softmax_reduced
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.ops.aggregate import reduce_rows
from nasc_kernels.ops.attention import attend
from nasc_kernels.ops.dot_attention import EdgeTerm, dot_attention
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.runtime.nested import mapped, tensors_in


def attention_sum(root: Expr, index: Index, how: Reduce, site: Site) -> Tensor | None:
    """The softmax and the sum in one pass, with the scores too if a kernel can make them."""
    if root.name == "softly_weighted":
        messages, _, _, temperature, is_semi_grad = root.args
        return softmax_reduced(messages, temperature, is_semi_grad, index, site)
    found = attended(root, index, site.seen) if how in ("sum", "mean") else None
    if found is None or (site.recompute and not all(map(_is_at_hand, _terms(found)))):
        return None
    pattern = site.patterns(found.value.rows.end, index)
    if pattern is None or (found.score and found.score.query.args[1].count != index.count):
        return None
    if found.score is not None and found.score.att is not None:
        out = _by_gatv2(found, found.score, pattern, site)
    else:
        out = _by_dot(found, pattern, site)
    site.spared(root.width)
    out = from_rows(cast(out, root.dtype).flatten(1), root.shape, 0)
    return out if how == "sum" else averaged(out, 0, index.tensor)


def needed(root: Expr, index: Index, seen: Seen) -> Collection[Expr] | None:
    """The steps that are still to be computed, if an attention kernel takes the sum."""
    if root.name == "softly_weighted":
        return set(ordered(root.args[0].operands))
    if (found := attended(root, index, seen)) is None:
        return None
    read = [x.args[0] if _is_linear(x) else x for x in _terms(found)]
    if found.score is None:
        read.append(found.softmax.args[0])
    elif found.score.bias is not None:
        read.append(found.score.bias[0])
    return set(ordered([*read, *filter(None, [found.keep])]))


def attention_weights(softmax: Expr, site: Site) -> Tensor | None:
    """The softmax itself, if its scores are GATv2's."""
    scores, _, index, _ = softmax.args
    score = score_of(scores, site.seen, index)
    if score is None or score.att is None or score.query.args[1].count != index.count:
        return None
    if site.recompute and score.key.term is not None and not _is_at_hand(score.key.term):
        return None
    if (pattern := site.patterns(score.key.rows.end, score.query.args[1])) is None:
        return None
    site.spared(score.query.width)
    weights = _gatv2(score, pattern, site, with_weights=True)[1]
    assert weights is not None
    return cast(weights, softmax.dtype).view(softmax.shape)


def _by_dot(found: Attended, pattern: Pattern, site: Site) -> Tensor:
    score, heads = found.score, found.softmax.width
    terms = {x: _term(x, heads, site) for x in _terms(found)}

    def operands(keyed: Keyed) -> tuple[Tensor, EdgeTerm | None]:
        if keyed.term is None:
            return _nodes(keyed.rows, heads), None
        term, offset = terms[keyed.term]
        if offset is None:
            return _nodes(keyed.rows, heads), term
        rows = keyed.rows.args[0].tensor
        return (rows.flatten(1) + offset).view(len(rows), heads, -1), term

    value, value_term = operands(found.value)
    if score is None:
        query, key = (value.new_zeros(n, heads, 1) for n in (pattern.num_targets, len(value)))
        scale, key_term, bias = 1.0, None, _by_head(found.softmax.args[0], heads, site)
    else:
        (key, key_term), scale, bias = operands(score.key), score.scale, None
        query = _query(score, is_multiplied=bool(key_term and key_term.weight is not None))
        if score.bias is not None:
            bias, factor = _by_head(score.bias[0], heads, site), score.bias[1]
            bias = bias if factor == 1 else cast(bias, wide_dtype(bias.dtype)) * factor
    keep = None if found.keep is None else _by_head(found.keep, heads, site)
    query, key, value, key_term, value_term, bias, keep = _doubled(
        *_alike(query, key, value), key_term, value_term, bias, keep
    )
    return dot_attention(
        query, key, value, pattern, scale,
        key_term=key_term, value_term=value_term, bias=bias, keep=keep,
    )  # fmt: skip


def _by_gatv2(found: Attended, score: Score, pattern: Pattern, site: Site) -> Tensor:
    """The kernel sums the rows that it scores. Any others are summed by its weights."""
    value = found.value.rows
    is_own = value.args[0].tensor is score.key.rows.args[0].tensor and found.keep is None
    out, weights = _gatv2(score, pattern, site, with_weights=not is_own)
    if weights is None:
        return out
    if found.keep is not None:
        weights = weights * _by_head(found.keep, score.heads, site)
    rows, weights = _doubled(_nodes(value, score.heads).flatten(1), weights)
    return reduce_rows(rows, weights, pattern, "sum")


def _gatv2(
    score: Score, pattern: Pattern, site: Site, with_weights: bool
) -> tuple[Tensor, Tensor | None]:
    assert score.att is not None
    source, target = _alike(*(_nodes(x, score.heads) for x in (score.key.rows, score.query)))
    edge = projection = None
    if (term := score.key.term) is not None and _is_linear(term) and term.args[0].width < NARROW:
        (edge, weight), offset = _term(term, score.heads, site)
        assert weight is not None
        projection = weight.T
        if offset is not None:
            edge = torch.cat([edge, edge.new_ones(len(edge), 1)], 1)
            projection = torch.cat([projection, offset[None]])
    elif term is not None:
        edge = _saved(site.held(term)).flatten(1)
    att = score.att if score.scale == 1 else score.att * score.scale
    source, target, att, edge, projection = _doubled(source, target, att, edge, projection)
    return attend(
        source, None, target, att, pattern, score.slope, 0.0,
        edge_attr=edge, edge_proj=projection, with_weights=with_weights,
    )  # fmt: skip


def _query(score: Score, is_multiplied: bool) -> Tensor:
    """The targets' rows, times the tensors that scale the scores."""
    if not (is_multiplied or score.factors):
        return _nodes(score.query, score.heads)
    query = clean_source(score.query)
    query = query.reshape(len(query), score.heads, -1)
    for factor, step in score.factors:
        by_head = factor.to(query.device).expand(1, *step.shape[1:]).reshape(-1, 1)
        query = cast(query, wide_dtype(query.dtype))
        query = query * by_head if step.name == "mul" else query / by_head
    return query


def _term(term: Expr, heads: int, site: Site) -> tuple[EdgeTerm, Tensor | None]:
    """The term as the kernels take it, and its linear map's bias."""
    if not _is_linear(term):
        return EdgeTerm(_saved(site.held(term)).reshape(term.edges, heads, -1), None), None
    features, weight, bias = term.args
    held = site.held(features)
    is_saved_by_torch = weight.requires_grad and features.dtype == term.dtype
    return EdgeTerm(held.tensor if is_saved_by_torch else _saved(held), weight), bias


def _terms(found: Attended) -> list[Expr]:
    both = found.score.key.term if found.score else None, found.value.term
    return [x for x in dict.fromkeys(both) if x is not None]


def _is_linear(term: Expr) -> bool:
    return term.name == "linear" and len(term.shape) == 2


def _is_at_hand(term: Expr) -> bool:
    """Whether reading it keeps no new tensor of size edges × channels."""
    if _is_linear(term):
        return term.args[0].name == "rows" or term.args[0].width <= NARROW
    return term.width <= NARROW


def _saved(held: Held) -> Tensor:
    return held.private() if torch.is_grad_enabled() else held.tensor


def _nodes(gather: Expr, heads: int) -> Tensor:
    rows = _saved(gather.args[0])
    return rows.reshape(len(rows), heads, -1)


def _by_head(x: Expr, heads: int, site: Site) -> Tensor:
    values = _saved(site.held(x)).reshape(x.edges, -1).expand(-1, heads)
    return values if values.is_floating_point() else values.float()


def _doubled(*operands: Any) -> tuple[Any, ...]:
    """The kernels take fp64 only beside fp64. A tensor that is given twice stays one."""
    tensors = {id(tensor): tensor for tensor in tensors_in(operands)}
    if len({tensor.dtype == torch.float64 for tensor in tensors.values()}) == 1:
        return operands
    doubles = {key: tensor.double() for key, tensor in tensors.items()}
    return tuple(mapped(operands, Tensor, lambda tensor: doubles[id(tensor)]))


def _alike(*tensors: Tensor) -> list[Tensor]:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return list(tensors)
    wide = torch.float64 if torch.float64 in dtypes else torch.float32
    return [cast(tensor, wide) for tensor in tensors]
