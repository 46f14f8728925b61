"""The calls that start an edge value by gathering rows, and that end one by adding them up."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.capture.calls import name_of
from nasc_kernels.capture.memory import is_plain
from nasc_kernels.capture.scope import Scope
from nasc_kernels.capture.stand_in import StandIn
from nasc_kernels.edges.blocks import spread
from nasc_kernels.edges.expression import Expr, Index, gather
from nasc_kernels.edges.rowwise import Function, named
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.routing.costs import edge_program_pays
from nasc_kernels.routing.decision import kernels_reason
from nasc_kernels.routing.reasons import Why
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import in_capture, own_index_select

GATHERS = frozenset([*named("index_select __getitem__"), own_index_select()])
SCATTERS = frozenset(
    named("index_add index_add_ scatter_add scatter_add_ scatter_reduce scatter_reduce_")
)

_REDUCTIONS: dict[object, Reduce] = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


def is_worth(scope: Scope, nodes: int, edges: int, width: int, like: Tensor) -> bool:
    """Whether to defer a tensor of this size. If not, the scope's account says why."""
    is_selection = edges < nodes and scope.program.account.obstacle is None
    if width < scope.least_width or like.is_meta or is_selection:
        reason = Why.FEW_COLUMNS()
    elif not (scope.is_forced or edge_program_pays(nodes, edges, width, like.is_cuda)):
        reason = Why.TOO_SMALL()
    elif scope.program.recompute or (reason := kernels_reason(like)) is None:  # type: ignore[assignment]
        return True
    if (account := scope.program.account).obstacle is not None:  # It expects a gather.
        account.stopped(0 if reason.kind is not Why.FEW_COLUMNS else -1, reason)
    return False


def deferred_gather(scope: Scope, source: Tensor, axis: int, index: Index) -> StandIn:
    scope.counts.add(len(index.tensor))
    scope.ends.has_kernels = scope.ends.has_kernels and not backends.missing_kernels(source)
    made = scope.defer(gather(scope.watch.hold(source), axis, index))
    account = scope.program.account
    account.gathered = max(account.gathered, made.step.expr.width)
    return made


def gathered(scope: Scope, function: Function, args: Any, kwargs: dict[str, Any]) -> StandIn | None:
    """`index_select`, or `x[index]` with nothing else but whole slices."""
    source = args[0]
    if function is Tensor.__getitem__:
        entries = list(args[1]) if type(args[1]) is tuple else [args[1]]
        places = [at for at, each in enumerate(entries) if isinstance(each, Tensor)]
        rest = [each for each in entries if not isinstance(each, Tensor)]
        is_whole = all(
            each is ... or (type(each) is slice and each == slice(None)) for each in rest
        )
        if len(places) != 1 or not is_whole or len(entries) - (... in rest) > source.dim():
            return None
        vector, is_from_right = entries[places[0]], any(e is ... for e in entries[: places[0]])
        axis = places[0] - len(entries) if is_from_right else places[0]
    else:
        given = dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs
        if given.keys() != {"dim", "index"}:
            return None
        axis, vector = given["dim"], given["index"]
    if not is_plain(source) or source.dtype not in FLOATS or not source.numel():
        return None
    if type(axis) is not int or not -source.dim() <= axis < source.dim():
        return None
    vector = plain_index(vector)
    if vector is None or vector.dim() != 1 or vector.device != source.device:
        return None
    nodes = source.size(axis)
    if not is_worth(scope, nodes, len(vector), source.numel() // nodes, source):
        return None
    index = scope.ends.index(vector, nodes)
    return None if index is None else deferred_gather(scope, source, axis % source.dim(), index)


def embedded(scope: Scope, args: Any, kwargs: dict[str, Any]) -> StandIn | None:
    """`F.embedding` by a vector with an index for each edge, if it is only a gather.

    `max_norm` writes to the table, and the other options change its gradient. On a GPU torch sums
    that of a 16-bit table in fp32, which it does not do for a gather's.
    """
    (vector, table), padding = args[:2], kwargs.get("padding_idx")
    if len(args) > 2 or kwargs.get("max_norm") is not None:
        return None
    if kwargs.get("sparse") or kwargs.get("scale_grad_by_freq"):
        return None
    if not is_plain(table) or table.dim() != 2 or table.dtype not in (torch.float32, torch.float64):
        return None
    if not isinstance(vector, Tensor) or vector.dim() != 1 or len(vector) not in scope.counts:
        return None
    if padding is not None:
        if not -len(table) <= padding < len(table):
            return None
        is_padding = torch.arange(len(table), device=table.device) == padding % len(table)
        table = torch.where(is_padding[:, None], table.detach(), table)
    return gathered(scope, torch.index_select, (table, 0, vector), {})


class Scatter(NamedTuple):
    """`out` takes in the `rows` by `vector`, along their axis. `has_self` counts its own values."""

    out: Tensor
    vector: Tensor
    rows: StandIn
    how: Reduce
    has_self: bool


def read_scatter(function: Function, args: Any, kwargs: dict[str, Any]) -> Scatter | None:
    """`index_add`, and `scatter_add` or `scatter_reduce` by an index that is one vector."""
    is_by_vector = name_of(function).startswith("index")
    keywords = ("input", "dim", "index", "source" if is_by_vector else "src", "reduce")
    given = dict(zip(keywords, args, strict=False)) | kwargs
    out, dim, vector, rows = (given.pop(key, None) for key in keywords[:4])
    how, has_self = _REDUCTIONS.get(given.pop("reduce", "sum")), given.pop("include_self", True)
    if given or how is None or not (isinstance(rows, StandIn) and isinstance(out, Tensor)):
        return None
    expr, axis = rows.step.expr, rows.step.expr.axis
    if dim not in (axis, axis - len(expr.shape)) or out.dim() != rows.dim():
        return None
    if out.shape != expr.resized(out.size(axis)) or expr.dtype not in FLOATS:
        return None
    if (out.dtype, out.device) != (expr.dtype, expr.device):
        return None
    if (vector := plain_index(vector)) is not None and not is_by_vector:
        vector = _one_vector(vector, expr)
    if vector is None or vector.shape != (expr.edges,) or vector.device != out.device:
        return None
    return Scatter(out, vector, rows, how, has_self)


def scattered(scope: Scope, function: Function, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of such a call on a real tensor."""
    if (call := read_scatter(function, args, kwargs)) is None or not is_plain(call.out):
        return None
    out, vector, rows, how, has_self = call
    if how != "sum" and has_self:
        return None
    if not has_self and (out.requires_grad or in_capture(out) or out.any()):
        return None
    if (index := scope.ends.index(vector, out.size(rows.step.expr.axis))) is None:
        return None
    result, is_in_place = scope.reduce([rows], index, how), name_of(function).endswith("_")
    return scope.call(Tensor.add_, (out, result), {}) if is_in_place else out + result


def _one_vector(index: Tensor, rows: Expr) -> Tensor | None:
    """The vector that has been expanded or repeated to the shape of the rows, if there is one."""
    if index.shape != rows.shape:
        return None
    vector = index.as_strided((rows.edges,), (index.stride(rows.axis),))
    if not any(
        index.stride(d) for d, size in enumerate(index.shape) if d != rows.axis and size > 1
    ):
        return vector
    is_repeated = not in_capture(index) and index.equal(spread(vector, rows, rows.axis))
    return vector.clone() if is_repeated else None


def plain_index(index: Any) -> Tensor | None:
    """PyG's `Index` wraps a plain tensor."""
    index = index.as_tensor() if hasattr(index, "as_tensor") else index
    return index if isinstance(index, Tensor) and is_plain(index) else None
