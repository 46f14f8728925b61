"""The expressions that the attention kernels take: a softmax of scores, times a source's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from nasc_kernels.edges.expression import Expr, Index
from nasc_kernels.runtime.checks import FLOATS

Seen = Callable[[Expr], Expr]  # Gives the leaf that holds an expression's tensor, if there is one.


class Keyed(NamedTuple):
    """A gather, and what each edge adds to it."""

    rows: Expr
    term: Expr | None


@dataclass(eq=False)
class Score:
    """For each head, `query . key`, or with `att` GATv2's `att . leaky_relu(query + key)`.

    Attributes:
        scale: The numbers that multiply the sum.
        factors: The tensors that do, each with the product or quotient that it stands in.
        bias: What is added then, and the number that multiplies it.
    """

    query: Expr
    key: Keyed
    heads: int
    att: Tensor | None = None
    slope: float = 0.0
    scale: float = 1.0
    factors: list[tuple[Tensor, Expr]] = field(default_factory=list)
    bias: tuple[Expr, float] | None = None


class Attended(NamedTuple):
    """`softmax(scores) keep value`, where `score` says how a kernel makes the scores, if it can."""

    softmax: Expr
    score: Score | None
    keep: Expr | None
    value: Keyed


def attended(root: Expr, target: Index, seen: Seen) -> Attended | None:
    """The parts of a message that is weighted by a softmax over its target's edges."""
    message = bare(root, seen)
    for full, narrow in _either_way(message, "mul"):
        if not isinstance(narrow, Expr) or not _is_by_head(narrow, message) or message.axis:
            continue
        softmax, keep = bare(narrow, seen), None
        for weights, factor in _either_way(softmax, "mul"):
            is_softmax = bare(weights, seen).name == "softmax_by_node"
            if is_softmax and isinstance(factor, Expr) and not factor.requires_grad:
                softmax, keep = bare(weights, seen), factor
                break
        if softmax.name != "softmax_by_node" or not softmax.args[2].is_like(target):
            continue
        value = _keyed(full, seen, target)
        if value is not None and (keep is None or keep.width in (1, softmax.width)):
            score = score_of(softmax.args[0], seen, target)
            return Attended(softmax, score if score and _suits(score, value) else None, keep, value)
    return None


def score_of(scores: Expr, seen: Seen, target: Index) -> Score | None:
    """How a kernel would make these scores, for a softmax over the target's edges."""
    (x, scale, factors), bias = _unscaled(scores, seen), None
    for rest, other in _either_way(x, "add"):
        inner = _unscaled(rest, seen)
        is_fit = not factors and _summed(inner[0], seen, target) is not None
        if is_fit and isinstance(other, Expr) and other.width in (1, x.width):
            x, bias, scale, factors = inner[0], (other, scale), scale * inner[1], inner[2]
            break
    score = _summed(x, seen, target)
    if score is None or (score.att is not None and (bias or factors)):
        return None
    score.scale, score.factors, score.bias = score.scale * scale, factors, bias
    return score


def is_score(expr: Expr, seen: Seen) -> bool:
    """Whether it is a sum over each head's channels that an attention kernel could make."""
    return expr.name in ("sum", "einsum") and _summed(expr, seen, None) is not None


def bare(x: Expr, seen: Seen) -> Expr:
    """The expression without the steps that only reshape each row, or change its float type."""
    while (x := seen(x)).name in ("reshape", "round", "widen", "to") or _only_adds_axes(x):
        if x.dtype not in FLOATS or x.args[0].dtype not in FLOATS:
            break
        x = x.args[0]
    return x


def _suits(score: Score, value: Keyed) -> bool:
    """Whether one kernel takes both. GATv2's adds nothing to the values."""
    return score.key.rows.end is value.rows.end and (score.att is None or value.term is None)


def _only_adds_axes(x: Expr) -> bool:
    return x.name == "getitem" and x.width == x.args[0].width


def _either_way(x: Expr, name: str) -> Iterator[tuple[Expr, object]]:
    """Each way to see a plain sum or product as an operand of its own shape, and the other one."""
    if x.name == name and len(x.args) == 2 and not x.kwargs and x.dtype in FLOATS:
        for full, other in (x.args, x.args[::-1]):
            if isinstance(full, Expr) and full.shape == x.shape:
                yield full, other


def _full_pairs(x: Expr, name: str) -> Iterator[tuple[Expr, Expr]]:
    """Those ways in which the other operand has that shape too."""
    for full, other in _either_way(x, name):
        if isinstance(other, Expr) and other.shape == x.shape and other.dtype in FLOATS:
            yield full, other


def _is_by_head(weight: Expr, message: Expr) -> bool:
    """Whether each of the weight's values holds for one equal piece of a row."""
    dims = max((d + 1 for d, size in enumerate(weight.shape) if size != 1), default=1)
    is_aligned = len(weight.shape) == len(message.shape) and weight.width < message.width
    return is_aligned and weight.shape[:dims] == message.shape[:dims]


def _unscaled(x: Expr, seen: Seen) -> tuple[Expr, float, list[tuple[Tensor, Expr]]]:
    """The expression without its factors that all edges share."""
    scale, factors = 1.0, []
    while (x := bare(x, seen)).name in ("mul", "div") and len(x.operands) == 1 and not x.axis:
        rest, factor = next(_either_way(x, x.name), (None, None))
        if rest is None or (x.name == "div" and rest is not x.args[0]):
            break
        if isinstance(factor, Tensor) and factor.dtype in FLOATS:
            factors.append((factor, x))
        elif isinstance(factor, (int, float)) and 1e-9 < abs(factor) < 1e9:
            scale = scale * factor if x.name == "mul" else scale / factor
        else:
            break
        x = rest
    return x, scale, factors


def _summed(x: Expr, seen: Seen, target: Index | None) -> Score | None:
    """Without a target, either end may be that."""
    if x.axis or x.dtype not in FLOATS:
        return None
    if x.name == "einsum":
        given, _, result = x.args[0].replace(" ", "").partition("->")
        is_dot = given == f"{result}{given[-1]},{result}{given[-1]}" and len(x.operands) == 2
        is_dot = is_dot and x.args[1].shape == x.args[2].shape
        return _dot(x.args[1], x.args[2], x.width, seen, target) if is_dot else None
    if x.name != "sum" or "dtype" in x.kwargs:
        return None
    dim, products = x.args[1] if len(x.args) > 1 else x.kwargs.get("dim"), x.args[0]
    if type(dim) is not int or dim % len(products.shape) != len(products.shape) - 1:
        return None
    inner, scale, factors = _unscaled(products, seen)
    if len(factors) == 1 and factors[0][1].name == "mul":
        att, step = factors[0]
        att = att.to(x.device).expand(1, *step.shape[1:]).reshape(x.width, -1)
        score = _gatv2(inner, att, seen, target)
    else:
        pair = None if factors else next(_full_pairs(inner, "mul"), None)
        score = pair and _dot(*pair, x.width, seen, target)
    if score is not None:
        score.scale = scale
    return score


def _dot(a: Expr, b: Expr, heads: int, seen: Seen, target: Index | None) -> Score | None:
    for query, other in ((bare(a, seen), b), (bare(b, seen), a)):
        if _is_of(query, target) and (key := _keyed(other, seen, query.args[1])) is not None:
            return Score(query, key, heads)
    return None


def _gatv2(act: Expr, att: Tensor, seen: Seen, target: Index | None) -> Score | None:
    if act.name not in ("leaky_relu", "relu") or len(act.args) != 1:
        return None
    slope = 0.0 if act.name == "relu" else float(act.kwargs.get("negative_slope", 0.01))
    for ends, term in _with_term(act.args[0], seen):
        for a, b in _full_pairs(ends, "add"):
            query, key = bare(a, seen), bare(b, seen)
            if _is_of(query, target) and _is_other(key, query.args[1]):
                return Score(query, Keyed(key, term), len(att), att, slope)
    return None


def _keyed(x: Expr, seen: Seen, target: Index) -> Keyed | None:
    found = [Keyed(*way) for way in _with_term(x, seen) if _is_other(way[0], target)]
    # A row that an edge's type chooses is a gather too, from fewer rows.
    return max(found, key=lambda each: each.rows.args[1].count, default=None)


def _with_term(x: Expr, seen: Seen) -> Iterator[tuple[Expr, Expr | None]]:
    """The expression alone, and each way to see it as something plus a term."""
    yield (x := bare(x, seen)), None
    for rest, term in _full_pairs(x, "add"):
        yield bare(rest, seen), bare(term, seen)


def _is_of(x: Expr, target: Index | None) -> bool:
    is_gather = x.name == "gather" and not x.axis and x.dtype in FLOATS
    return is_gather and (target is None or x.args[1].is_like(target))


def _is_other(x: Expr, target: Index) -> bool:
    return _is_of(x, None) and not x.args[1].is_like(target)
