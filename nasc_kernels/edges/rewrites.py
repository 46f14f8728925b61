"""The table of rewrites: small functions from an expression to an equal one that costs less.

A rewrite sees an expression whose operands have been rewritten, and gives None unless it is both
exact and worth making. Exact means as near to fp64 as the expression that was written. So nothing
moves across a sum or difference of gathered rows: `pos_j - pos_i` is exact for neighbours, and the
difference of their linear maps is not.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nasc_kernels.backends.interface import cast, wide_dtype
from nasc_kernels.edges.expression import NARROW, Expr, Held, Index, applied, gather
from nasc_kernels.edges.rowwise import is_view
from nasc_kernels.edges.schedule import product, wide_product
from nasc_kernels.edges.terms import only_adds_dims
from nasc_kernels.routing.costs import joint_table_pays, pays_on_nodes, products_by_type_pay
from nasc_kernels.runtime.compat import in_capture
from nasc_kernels.runtime.nested import mapped, tensors_in

Rewrite = Callable[[Expr], Expr | None]
Note = Callable[[str], None]

_TABLE: dict[str | None, list[Rewrite]] = defaultdict(list)
_cleaned: WeakKeyDictionary[Held, dict[Index, Tensor]] = WeakKeyDictionary()


def rewrite(name: str | None = None) -> Callable[[Rewrite], Rewrite]:
    """Enter a function in the table, for the calls of this name or for all."""

    def entered(function: Rewrite) -> Rewrite:
        _TABLE[name].append(function)
        return function

    return entered


def simplified(expr: Expr, note: Note = lambda name: None, recompute: bool = False) -> Expr:
    """The result of the first rewrite that applies, whose name goes to `note`."""
    for function in (*_TABLE[None], *_TABLE[expr.name]):
        if recompute and function is product_by_type:  # It may keep a row for nearly each edge.
            continue
        if (result := function(expr)) is not None:
            note(function.__name__)
            return result
    return expr


@rewrite()
def on_the_nodes(expr: Expr) -> Expr | None:
    """f(x[index]) is f(x)[index], row for row. It pays where there are more edges than nodes."""
    index = expr.end
    if index is None or expr.call is None or any(x.name != "gather" for x in expr.operands):
        return None
    if not (is_view(expr) or pays_on_nodes(index.count, expr.edges)):
        return None
    is_plain = is_view(expr) or not torch.is_grad_enabled()
    args, kwargs = mapped((expr.args, expr.kwargs), Expr, _source if is_plain else clean_source)
    out = (product if expr.call is torch.nn.functional.linear else expr.call)(*args, **kwargs)
    held = Held(out, is_private=not is_view(expr) or expr.operands[0].args[0].is_private)
    if not is_plain:
        _cleaned[held] = {index: out}
    return gather(held, expr.axis, index)


@rewrite("linear")
def linear_of_cat(expr: Expr) -> Expr | None:
    """A linear map of parts side by side is the sum of the parts' maps, some made on the nodes.

    One product adds up its terms in at least fp32, so the parts' shares have that dtype. In half
    precision that would slow down a wide part that stays on the edges.
    """
    joined, weight, bias = expr.args
    if joined.name != "cat" or joined.args[1] % len(joined.shape) != len(joined.shape) - 1:
        return None
    wide, parts = wide_dtype(expr.dtype), joined.operands
    places: dict[Index | None, list[int]] = {}
    for place, part in enumerate(parts):
        is_moved = part.name == "gather" and pays_on_nodes(part.args[1].count, expr.edges)
        places.setdefault(part.end if is_moved else None, []).append(place)
    rest = places.pop(None, [])
    if not places or (expr.dtype != wide and sum(parts[at].width for at in rest) > NARROW):
        return None
    columns, terms = weight.split([part.shape[-1] for part in parts], 1), []
    for index, own in places.items():
        assert index is not None
        source = _side_by_side([cast(clean_source(parts[at]), wide) for at in own])
        share = wide_product(source, _side_by_side([columns[at] for at in own]), bias)
        terms.append(gather(Held(share, is_private=True), expr.axis, index))
        bias = None
    if rest:
        # This copies, as the written `cat` does, whose caller may then change the parts.
        features = _copy_of([parts[at] for at in rest])
        if features.dtype != joined.dtype:
            features = applied("to", Tensor.to, features, joined.dtype)
        matrix = _side_by_side([columns[at] for at in rest]).contiguous()
        call = product if expr.dtype == wide else wide_product
        terms.append(applied("linear", call, features, matrix, None))
    total = terms[0]
    for term in terms[1:]:
        total = applied("add", torch.add, total, term)
    return total if expr.dtype == wide else applied("round", Tensor.to, total, expr.dtype)


@rewrite("getitem")
def slice_of_cat(expr: Expr) -> Expr | None:
    """A slice that leaves the joined dimension whole is the parts' slices, joined."""
    joined, entries = expr.args
    if joined.name != "cat" or joined.args[1] % len(joined.shape) != len(joined.shape) - 1:
        return None
    if entries[-1] != slice(None):
        return None
    parts = [applied("getitem", Tensor.__getitem__, part, entries) for part in joined.operands]
    return applied("cat", torch.cat, [simplified(part) for part in parts], -1)


@rewrite("getitem")
def columns_of_product(expr: Expr) -> Expr | None:
    """Some columns of a product or a linear map need only those columns of its factors."""
    x, (*others, columns) = expr.args
    if type(columns) is not slice or any(each != slice(None) for each in others):
        return None
    if x.name == "linear":
        features, weight, bias = x.args
        return applied(
            "linear", x.call, features, weight[columns], None if bias is None else bias[columns]
        )
    if x.axis == len(x.shape) - 1:
        return None

    def of(factor: Expr) -> Expr:
        entries = (*[slice(None)] * (len(factor.shape) - 1), columns)
        is_broadcast = factor.shape[-1] != x.shape[-1]
        return (
            factor
            if is_broadcast
            else simplified(applied("getitem", Tensor.__getitem__, factor, entries))
        )

    if is_view(x) and only_adds_dims(x) and x.args[0].shape[-1] == x.shape[-1] > 1:
        args = of(x.args[0]), (-1, *expr.shape[1:])
        return simplified(replace(expr, name="reshape", call=Tensor.reshape, args=args))
    if x.name not in ("mul", "div") or x.kwargs or tensors_in(x.args):
        return None
    assert x.call is not None
    return applied(x.name, x.call, *mapped(x.args, Expr, of))


@rewrite("getitem")
def one_of_copies(expr: Expr) -> Expr | None:
    """Picking one of several copies needs none of the others."""
    copies, entries = expr.args
    if copies.name != "expand" or None in entries:
        return None
    (x,), picked = copies.operands, list(entries)
    for dim, entry in enumerate(entries):
        if x.shape[dim] != copies.shape[dim]:
            if type(entry) is not int:
                return None
            picked[dim] = 0
    return applied("getitem", Tensor.__getitem__, x, tuple(picked))


@rewrite("add")
def sum_of_tables(expr: Expr) -> Expr | None:
    """`a[i] + b[k]` is one row of the table of all such sums. It pays if that table is small."""
    if expr.kwargs or expr.axis or [x.name for x in expr.operands] != ["gather", "gather"]:
        return None
    (a, first), (b, second) = (x.args for x in expr.operands)
    count = first.count * second.count
    if (
        first is second
        or not joint_table_pays(count, expr.edges)
        or a.tensor.dim() != b.tensor.dim()
    ):
        return None
    table = (a.tensor.unsqueeze(1) + b.tensor).flatten(0, 1)
    index = Index(first.tensor.long() * second.count + second.tensor, count)
    return gather(Held(table, is_private=True), 0, index)


@rewrite("einsum")
@rewrite("matmul")
def product_by_type(expr: Expr) -> Expr | None:
    """`x[j] @ W[type]` is made once for each pair of a node and a type that an edge has.

    That takes one product for each type, and spares the copy of a matrix for each edge.
    """
    if expr.kwargs or expr.axis or [(x.name, x.axis) for x in expr.operands] != [("gather", 0)] * 2:
        return None
    vectors, matrices = sorted(expr.operands, key=lambda x: x.width)
    (held, nodes), (weights, types) = vectors.args, matrices.args
    if vectors.width == matrices.width or types.count >= nodes.count or in_capture(nodes.tensor):
        return None
    if not products_by_type_pay(types.count, expr.edges, matrices.width, expr.device):
        return None
    if (multiply := _by_one_matrix(expr, vectors is expr.operands[0])) is None:
        return None
    pairs, places = (types.tensor.long() * nodes.count + nodes.tensor).unique(return_inverse=True)
    sizes = (pairs // nodes.count).bincount(minlength=types.count).tolist()
    runs = held.tensor.index_select(0, pairs % nodes.count).split(sizes)
    table = torch.cat(list(map(multiply, runs, weights.private().unbind())))
    return gather(Held(table, is_private=True), 0, Index(places, len(pairs)))


def _by_one_matrix(expr: Expr, is_first: bool) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The product for edges that share their matrix. The vectors may be its first operand."""
    if expr.name == "matmul":
        if any(len(x.shape) != 3 for x in expr.operands):
            return None
        return torch.matmul if is_first else lambda x, w: (x.mT @ w.T).mT
    given, _, result = expr.args[0].replace(" ", "").partition("->")
    if len(expr.args) != 3:
        return None
    of_vectors, of_matrices = given.split(",")[:: 1 if is_first else -1]
    return partial(torch.einsum, f"{of_vectors},{of_matrices[1:]}->{result}")


@rewrite("stack")
def stack_of_sums(expr: Expr) -> Expr | None:
    """Sums that are stacked are the sum of their stacked terms. It pays where those are gathers."""
    parts, dim = expr.args
    if parts[0].name == "gather" or not _stacks_on_nodes(parts):
        return None
    if parts[0].name == "round":
        inner = simplified(applied("stack", torch.stack, [part.args[0] for part in parts], dim))
        return applied("round", Tensor.to, inner, expr.dtype)
    terms = zip(*(part.args for part in parts), strict=True)
    stacks = (simplified(applied("stack", torch.stack, list(each), dim)) for each in terms)
    return applied("add", torch.add, *stacks)


def _stacks_on_nodes(parts: list[Expr]) -> bool:
    """Whether they are one end's rows, or alike in being sums that start with such rows."""
    first = parts[0]
    if any((x.name, x.dtype, x.end) != (first.name, first.dtype, first.end) for x in parts):
        return False
    if first.name == "gather":
        return pays_on_nodes(first.args[1].count, first.edges)
    if first.name not in ("add", "round") or any(x.kwargs for x in parts):
        return False
    kinds = {tuple((term.shape, term.dtype) for term in x.operands) for x in parts}
    shapes = [term.shape for term in first.operands]
    is_alike = len(kinds) == 1 and shapes == [first.shape] * (1 + (first.name == "add"))
    return is_alike and _stacks_on_nodes([x.args[0] for x in parts])


def _source(gathered: Expr) -> Tensor:
    held: Held = gathered.args[0]
    return held.tensor


def clean_source(gathered: Expr) -> Tensor:
    """A copy with a used row in place of each unused one, whose inf would make a gradient NaN."""
    (held, index), axis = gathered.args, gathered.axis
    source: Tensor = held.tensor
    if not torch.is_grad_enabled():
        return source
    known = _cleaned.setdefault(held, {})
    if index not in known:
        ends = index.tensor.long()
        used = ends.new_zeros(index.count, dtype=torch.bool).index_fill_(0, ends, True)
        if source.is_cpu and used.all():
            known[index] = held.private()
        else:
            used = used.view(-1, *[1] * (source.dim() - axis - 1))
            known[index] = torch.where(used, source, source.detach().index_select(axis, ends[:1]))
    return known[index]


def _side_by_side(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _copy_of(parts: list[Expr]) -> Expr:
    if len(parts) > 1:
        return applied("cat", torch.cat, parts, -1)
    owner = parts[0]
    while is_view(owner):
        owner = owner.operands[0]
    is_users = owner.name == "rows" and not owner.args[0].is_private and torch.is_grad_enabled()
    return applied("reshape", torch.clone, parts[0]) if is_users else parts[0]
