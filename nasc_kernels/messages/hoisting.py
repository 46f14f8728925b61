"""Rules that move work from the edges to the nodes.

Each takes the call's scope, the function and its arguments, with a `Node` for each stand-in. It
gives the result's `Node`, or None if it does not apply. Only functions that treat each row alone
and draw no random numbers come here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as apply_linear

from nasc_kernels.backends.interface import cast, wide_dtype
from nasc_kernels.messages.forms import SOURCE, TARGET, Form, as_rows, edge_term, from_rows, of_side
from nasc_kernels.messages.operations import Function, mapped
from nasc_kernels.messages.stand_in import Joined, Node, Scope
from nasc_kernels.ops.attention import MAX_PROJECTED_EDGE_DIM
from nasc_kernels.runtime.checks import FLOATS

_OF_A_SUM = "a linear map of both ends' sum or difference stays on the edges, to keep its precision"


def side_of(node: object) -> int | None:
    return node.form.side if isinstance(node, Node) and isinstance(node.form, Form) else None


def pointwise(scope: Scope, function: Function, *args: Any, **kwargs: Any) -> Node | None:
    """A function of one end's rows, and of tensors that are the same for every edge."""
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Node | Tensor)]
    first = next(each for each in operands if isinstance(each, Node))
    back = first.axis - len(first.shape)  # Broadcasting counts from the right.
    for each in operands:
        if isinstance(each, Node) and each.axis - len(each.shape) != back:
            return None
        if isinstance(each, Tensor) and each.dim() >= -back and each.size(back) != 1:
            return None
    return _hoisted(scope, function, args, kwargs, back)


def converted(
    scope: Scope, function: Function, node: Any, *args: Any, **kwargs: Any
) -> Node | None:
    """`detach` or a change of dtype. The real result may share its memory with the operand."""
    if kwargs or not all(isinstance(each, torch.dtype) for each in args):
        return None
    return _replayed(_hoisted(scope, function, (node, *args), {}, node.axis))


def along(scope: Scope, function: Function, node: Any, *args: Any, **kwargs: Any) -> Node | None:
    """A function along one dimension after the edges', such as a sum over channels."""
    is_positional = args and function is not torch.nn.functional.normalize
    if not is_after_edges(node, args[0] if is_positional else kwargs.get("dim")):
        return None
    return _hoisted(scope, function, (node, *args), kwargs, node.axis)


def layer_norm(
    scope: Scope, function: Function, node: Any, *args: Any, **kwargs: Any
) -> Node | None:
    if not args or isinstance(args[0], int) or not is_after_edges(node, -len(args[0])):
        return None
    if any(isinstance(each, Node) for each in (*args, *kwargs.values())):
        return None
    return _hoisted(scope, function, (node, *args), kwargs, node.axis)


def sliced(scope: Scope, function: Function, node: Any, index: Any) -> Node | None:
    """Plain indexing that keeps all the edges where they are."""
    if not isinstance(node, Node) or not isinstance(index, tuple) or not index:
        return None
    first, *rest = index
    if not all(each is None or type(each) in (int, slice) for each in rest):
        return None
    if first is ...:
        keeps_edges = len(node.shape) - sum(each is not None for each in rest) > node.axis
    else:
        keeps_edges = type(first) is slice and first == slice(None) and node.axis == 0
    if not keeps_edges:
        return None
    return _replayed(_hoisted(scope, function, (node, index), {}, node.axis))


def joined(
    scope: Scope, function: Function, items: Any, dim: Any = 0, **kwargs: Any
) -> Node | None:
    """`cat` of matrices, which waits for a linear map to take it apart."""
    first = next(each for each in items if isinstance(each, Node))
    if kwargs or not is_after_edges(first, dim):
        return None
    ends = {(side_of(each), getattr(each, "axis", None)) for each in items}
    if len(ends) == 1 and side_of(first) is not None:
        return _hoisted(scope, function, (items, dim), {}, first.axis)
    dtype = first.dtype
    for each in items:
        if len(each.shape) != 2 or each.shape[0] != first.shape[0] or getattr(each, "axis", 0):
            return None
        dtype = torch.promote_types(dtype, each.dtype)
    parts = [
        Form(edge=_computed(scope, each)) if side_of(each) is None else each.form for each in items
    ]
    widths = [each.shape[1] for each in items]
    return Node(Joined(parts, widths), (first.shape[0], sum(widths)), 0, dtype)


def matmul(
    scope: Scope, function: Function, x: Any, matrix: Any = None, **kwargs: Any
) -> Node | None:
    if kwargs or not isinstance(matrix, Tensor) or matrix.dim() != 2:
        return None
    if function in (torch.mm, Tensor.mm) and len(x.shape) != 2:
        return None
    return linear(scope, apply_linear, x, matrix.T)


def linear(scope: Scope, function: Function, x: Any, weight: Any, bias: Any = None) -> Node | None:
    """A linear map of one end's rows is done on the nodes, and one of a `cat` part by part.

    It never moves across a sum: `pos_j - pos_i` is exact for neighbours, and the difference of
    their maps is not.
    """
    if not isinstance(weight, Tensor) or weight.shape[1:] != x.shape[-1:] or not weight.numel():
        return None
    if bias is not None and not (isinstance(bias, Tensor) and bias.shape == weight.shape[:1]):
        return None
    if isinstance(x, Node) and isinstance(x.form, Form) and side_of(x) is None:
        x = _computed(scope, x)
    if not isinstance(x, Node):
        return _of_edge_features(scope, x, weight, bias)
    pattern, edges = scope.pattern, x.shape[x.axis]
    if not is_after_edges(x, -1) or 2 * edges < max(pattern.num_sources, pattern.num_targets):
        return None
    if isinstance(x.form, Joined):
        return _of_parts(scope, x, weight, bias)
    return _hoisted(scope, function, (x, weight, bias), {}, x.axis)


def _of_parts(scope: Scope, x: Node, weight: Tensor, bias: Tensor | None) -> Node | None:
    """One product adds up all its terms in at least fp32, so the parts' shares keep that dtype."""
    assert isinstance(x.form, Joined)
    dtype = apply_linear(weight.new_empty(0, x.shape[1], dtype=x.dtype), weight, bias).dtype
    wide, parts = wide_dtype(dtype), x.form.parts
    features = [cast(part.edge, wide) for part in parts if part.edge is not None]
    rank = sum(each.size(1) for each in features)
    if rank > MAX_PROJECTED_EDGE_DIM and dtype != wide:
        return None  # The product on the edges would lose the speed of half precision.
    shares: list[Tensor | None] = [None, None]
    maps, bias = [], None if bias is None else cast(bias, wide)
    with torch.autocast(scope.device.type, enabled=False):
        for part, columns in zip(parts, cast(weight, wide).split(x.form.widths, 1), strict=True):
            if (side := part.side) is None:
                maps.append(columns.T)
                continue
            term = apply_linear(cast(_cleaned(scope, part.tensors[0], side), wide), columns, bias)
            shares[side], bias = term if (known := shares[side]) is None else known + term, None
    if bias is not None:
        shares[SOURCE] = bias.expand(scope.pattern.num_sources, -1)
    form = Form(shares[SOURCE], shares[TARGET])
    if rank:  # `cat` copies, as it does in PyG, whose callers may then change the features.
        form = form._replace(edge=torch.cat(features, 1), proj=torch.cat(maps))
    if rank > MAX_PROJECTED_EDGE_DIM:
        form = form._replace(edge=edge_term(form), proj=None, shares_edge=True)
    return Node(form, (x.shape[0], weight.size(0)), 0, dtype, is_hoisted=True)


def is_after_edges(node: object, dim: object) -> bool:
    if not isinstance(node, Node) or type(dim) is not int:
        return False
    return node.axis < (dim + len(node.shape) if dim < 0 else dim) < len(node.shape)


def _of_edge_features(scope: Scope, x: Tensor, weight: Tensor, bias: Tensor | None) -> Node | None:
    """A few features of each edge that are about to be widened, which the kernels do in passing."""
    edges, (width, rank) = scope.ends[0].size(0), weight.shape
    if x.shape != (edges, rank) or rank > MAX_PROJECTED_EDGE_DIM or width <= rank:
        return None
    dtypes = {x.dtype, weight.dtype, x.dtype if bias is None else bias.dtype}
    if scope.state.autocast or len(dtypes) > 1 or x.dtype not in FLOATS:
        return None
    proj = weight.T
    if bias is not None:
        x, proj = torch.cat([x, x.new_ones(edges, 1)], 1), torch.cat([proj, bias[None]])
    return Node(Form(edge=x, proj=proj), (edges, width), 0, x.dtype)


def _hoisted(scope: Scope, function: Function, args: Any, kwargs: Any, axis: int) -> Node | None:
    nodes: list[Node] = []
    mapped((args, kwargs), Node, nodes.append)
    side = side_of(nodes[0])
    if side is None or any(side_of(node) != side for node in nodes):
        return None

    def on_nodes(node: Node) -> Tensor:
        assert isinstance(node.form, Form)
        rows = cast(_cleaned(scope, node.form.tensors[0], side), node.dtype)
        return from_rows(rows, node.shape, node.axis)

    args, kwargs = mapped((args, kwargs), Node, on_nodes)
    out = function(*args, **kwargs)
    if out.dtype not in FLOATS or not out.numel():
        return None
    axis %= out.dim()
    rows = as_rows(out, axis)
    scope.cleaned[id(rows), side] = rows, rows
    shape = (*out.shape[:axis], scope.ends[0].size(0), *out.shape[axis + 1 :])
    return Node(of_side(rows, side), shape, axis, out.dtype, is_hoisted=True)


def _computed(scope: Scope, operand: Node | Tensor) -> Tensor:
    """The real tensor. The gathers in a plain sum stay deferred for their other uses."""
    if isinstance(operand, Node) and isinstance(operand.form, Form):
        operand.is_hoisted |= operand.form.is_sum and operand.form.edge is None
    return scope.real(operand, _OF_A_SUM)


def _replayed(node: Node | None) -> Node | None:
    if node is not None:
        node.is_hoisted = False
    return node


def _cleaned(scope: Scope, rows: Tensor, side: int) -> Tensor:
    """A used row in place of each unused one, whose inf would turn a gradient of 0 into NaN."""
    if not scope.state.has_grad:
        return rows
    key = id(rows), side
    if key not in scope.cleaned:
        index = scope.ends[side].long()
        used = torch.zeros(rows.size(0), 1, dtype=torch.bool, device=rows.device)
        filler = rows.detach().index_select(0, index[:1])
        scope.cleaned[key] = rows, torch.where(used.index_fill_(0, index, True), rows, filler)
    return scope.cleaned[key][1]
