"""The lowering of continuous filters: sums of `x[j] filter[e] weight[e]`, as in force fields.

Each term of the messages is one sum. Factors that come from the source meet on the nodes, and the
filter takes one of three ways:

- A linear map of a few basis functions is made inside the kernel, and never on the edges.
- A network of two layers is made by torch's products, and little of it is kept.
- Any other is read whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from nasc_kernels import backends
from nasc_kernels.backends.interface import ACTIVATIONS, cast, wide_dtype
from nasc_kernels.backends.interface.filters import (
    SMOOTH_ACTIVATIONS,
    SOFTPLUS_IS_LINEAR_FROM,
    Smooth,
)
from nasc_kernels.edges.blocks import Output, Place, Plan, in_blocks
from nasc_kernels.edges.expression import Expr, Held, Index, ordered
from nasc_kernels.edges.reductions import averaged
from nasc_kernels.edges.rowwise import is_view
from nasc_kernels.edges.site import Site
from nasc_kernels.edges.terms import Factor, Seen, Term, Terms, long_dims, only_adds_dims, terms_of
from nasc_kernels.graph import Graph
from nasc_kernels.graph.pattern import Pattern, edge_tensor
from nasc_kernels.ops.filter_network import Network, Setting, network_sum
from nasc_kernels.ops.filtered import filtered_heads, record_call, room_for_sums
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.routing.costs import MAX_FILTER_BASIS, edges_in_a_filter_block
from nasc_kernels.runtime.checks import FLOATS
from nasc_kernels.runtime.compat import in_autocast, in_capture
from nasc_kernels.runtime.nested import mapped
from nasc_kernels.runtime.registration import takes_registered_op

_MAX_OCTAVES = 64  # Half of fp32's range. The rest is for the gradients and the sums.
_DEFAULTS = {"beta": 1, "threshold": SOFTPLUS_IS_LINEAR_FROM, "inplace": False}


class _Operands(NamedTuple):
    """One term's tensors, which backward may read. `layers` are matrices and their biases."""

    rows: list[Tensor]  # [sources, 1 or heads, channels]
    weights: list[Tensor]  # [edges, 1 or heads]
    scale: float
    basis: Tensor
    layers: Sequence[Tensor | None]
    function: Smooth | None


class Filters:
    """The lowering, and what it has to remember during one forward pass.

    Attributes:
        digits: For each value that was summed, what gives its rows as the kernels rounded them.
    """

    def __init__(self) -> None:
        self.digits: WeakKeyDictionary[Expr, Callable[[], Tensor]] = WeakKeyDictionary()
        # The hidden layers that a sum has made for itself. One that is wanted again is shared.
        self._made: WeakSet[Expr] = WeakSet()
        self._refused: WeakSet[Expr] = WeakSet()  # For their values.

    def lowered(
        self, root: Expr, target: Index, how: Reduce, site: Site, in_blocks: Callable[[int], None]
    ) -> Tensor | None:
        """As a `Lowering`. `in_blocks` is the site's `spared`, for what has also run in blocks."""
        if how not in ("sum", "mean") or root.dtype not in FLOATS or root in self._refused:
            return None
        if (found := terms_of(root, site.seen)) is None or not self._takes(root, found, site):
            return None
        terms, channel = found
        ends = {factor.expr.args[1] for term in terms for factor in term.gathers}
        if len(ends) > 1 or (source := ends.pop()) is target:
            return None
        if (pattern := site.patterns(source, target)) is None:
            return None
        given = [self._operands(term, channel, wide_dtype(root.dtype), site) for term in terms]
        is_moderate = _is_bare(terms) or all(map(_is_moderate, given))
        sums = [_summed(each, pattern, site.recompute) for each in given if is_moderate]
        if not sums or _cancels(sums, out := reduce(torch.add, sums)):
            self._refused.add(root)
            return None
        site.spared(root.width)
        if site.recompute and any(each.function for each in given):
            in_blocks(root.width)
        is_exact = _is_bare(terms) and not given[0].layers and root.dtype == out.dtype
        if not (site.is_last_use or is_exact):
            value = root
            while only_adds_dims(value):
                value = value.args[0]
            at = long_dims(value)[long_dims(root).index(channel)]
            self.digits[value] = partial(_by_edge, given, pattern, site.recompute, value.shape, at)
        out = _shaped(out, root.resized(target.count), channel)
        return cast(out if how == "sum" else averaged(out, 0, target.tensor), root.dtype)

    def _takes(self, root: Expr, found: Terms, site: Site) -> bool:
        """Whether each filter has a way. With `recompute`, none may keep half a filter or more."""
        terms, channels = found.terms, root.shape[found.channel]
        filters, like = [term.filters[0].expr for term in terms], terms[0].gathers[0].expr.args[0]
        if any(x.dtype not in FLOATS for x in filters):
            return False
        if in_capture(like.tensor) or takes_registered_op(like.tensor):
            return False
        if site.recompute:
            return all(_is_map(x) and self._keeps_little(x, channels, site) for x in filters)
        is_one_row = len(terms) == len(terms[0].gathers) == 1 and root.width == channels
        if is_one_row and filters[0].name in ACTIVATIONS:
            return False  # The messages' kernel makes it in passing.
        return all(_is_map(x) or not _has_gathers(x) for x in filters)

    def _keeps_little(self, linear: Expr, channels: int, site: Site) -> bool:
        if (layers := _layers_of(linear, site.seen)) is None:
            return bool(linear.args[0].width <= min(MAX_FILTER_BASIS, channels // 2))
        basis = site.seen(layers[0].args[0])
        return basis.name == "rows" or 2 * basis.width <= channels

    def _operands(self, term: Term, channel: int, wide: torch.dtype, site: Site) -> _Operands:
        rows = [cast(_by_head(factor, channel), wide) for factor in term.gathers]
        weights = [cast(_matrix_of(factor.expr, False, site), wide) for factor in term.weights]
        operands, (x, _, is_saved) = partial(_Operands, rows, weights, term.scale), term.filters[0]
        if _is_map(x):
            hidden, weight, bias = x.args
            is_again = (hidden := site.seen(hidden)) in self._made
            self._made.add(hidden)
            layers = _layers_of(x, site.seen) if x.dtype == wide else None
            if layers is not None and (site.recompute or (x.requires_grad and not is_again)):
                basis, *first = layers[0].args
                basis = _matrix_of(basis, first[0].requires_grad, site)
                return operands(basis, (*first, weight, bias), layers[1])
            if hidden.width <= MAX_FILTER_BASIS:
                basis = _matrix_of(hidden, bias is not None or weight.requires_grad, site)
                last = [t if t is None else cast(t, wide) for t in (weight, bias)]
                return operands(cast(basis, wide), last, None)
            if is_again:
                site.computed(hidden)
        whole = _matrix_of(x, is_saved, site)
        return operands(cast(whole, wide) if wide == torch.float64 else whole, (), None)


def has_filtered_parts(x: Expr) -> bool:
    """Whether slices of these rows' last dimension are likely to come to `filtered`."""
    found = terms_of(x, lambda expr: expr) if x.name != "gather" else None
    if found is None or len(found.terms) > 1 or found.channel != len(x.shape) - 1:
        return False
    return found.terms[0].filters[0].expr.name in ("linear", "rows")


def _is_bare(terms: list[Term]) -> bool:
    """Whether the messages are a row times a filter, which no order of factors can change."""
    (gathers, _, weights, scale), *others = terms
    return len(gathers) == 1 and scale == 1 and not (weights or others)


def _is_map(x: Expr) -> bool:
    """Whether it is a linear map of each edge's whole row, and not of each piece of that."""
    return x.name == "linear" and x.width == x.shape[-1]


def _has_gathers(x: Expr) -> bool:
    return any(each.name == "gather" for each in ordered([x]))


def _layers_of(x: Expr, seen: Seen) -> tuple[Expr, Smooth] | None:
    """The first layer and the activation, if this linear map ends a network in a wide dtype."""
    hidden, shift = seen(x.args[0]), 0.0
    if hidden.name in ("add", "sub") and len(hidden.args) == 2 and not hidden.kwargs:
        if type(hidden.args[1]) not in (int, float):
            return None
        shift = hidden.args[1] if hidden.name == "add" else -hidden.args[1]
        hidden = seen(hidden.args[0])
    if hidden.name not in SMOOTH_ACTIVATIONS or not hidden.args:
        return None
    options = dict(zip(_DEFAULTS, hidden.args[1:], strict=False)) | dict(hidden.kwargs)
    first = seen(hidden.args[0])
    if first.name != "linear" or any(_DEFAULTS.get(k) != v for k, v in options.items()):
        return None
    dtypes = {each.dtype for each in (*first.args, *x.args, first, x) if each is not None}
    is_wide = dtypes == {wide_dtype(x.dtype)} and not in_autocast(x.args[1])
    return (first, Smooth(hidden.name, shift)) if is_wide else None


def _by_head(gather: Factor, channel: int) -> Tensor:
    held: Held = gather.expr.args[0]
    rows = held.private() if torch.is_grad_enabled() else held.tensor
    rows = rows.reshape(len(rows), *(size for size in rows.shape[1:] if size != 1))
    if len(gather.dims) == 1:
        return rows.unsqueeze(1)
    return rows if gather.dims[1] == channel else rows.mT


def _matrix_of(x: Expr, is_saved: bool, site: Site) -> Tensor:
    """The rows, copied if a user could change them and torch would not have minded."""
    owner = _owner(x, site.seen)
    is_users = owner.name == "rows" and not owner.args[0].is_private
    rows = _tensor_of(x, site).reshape(x.edges, -1)
    if is_users and not is_saved and torch.is_grad_enabled():
        return rows.clone(memory_format=torch.contiguous_format)
    return rows.contiguous()


def _tensor_of(x: Expr, site: Site) -> Tensor:
    """The program is not asked for a view, which it would remember as memory of its own."""
    if not is_view(x := site.seen(x)):
        return site.held(x).tensor
    assert x.call is not None
    args, kwargs = mapped((x.args, x.kwargs), Expr, lambda operand: _tensor_of(operand, site))
    return x.call(*args, **kwargs)


def _summed(given: _Operands, pattern: Pattern, recompute: bool) -> Tensor:
    """`[targets, 1 or heads, channels]`."""
    src, basis, weights, matrix = reduce(torch.mul, given.rows), given.basis, given.weights, None
    if given.layers and given.function is None:
        linear, bias = given.layers
        assert linear is not None
        matrix = linear.T if bias is None else torch.cat([linear.T, bias[None]])
        basis = basis if bias is None else torch.cat([basis, basis.new_ones(len(basis), 1)], 1)
        single = [] if recompute else [each for each in weights if each.size(1) == 1]
        if single:  # One operand fewer spares a third of a second derivative's passes.
            basis = basis * reduce(torch.mul, single)
            weights = [each for each in weights if each.size(1) > 1]
    weight = reduce(torch.mul, weights) if weights else None
    if weight is not None and weight.size(1) < src.size(1):
        weight = weight.expand(-1, src.size(1))
    if given.function is None:
        out = filtered_heads(src.contiguous(), basis, pattern, matrix, weight)
    else:
        record_call(src)
        run = _in_blocks if recompute else network_sum
        setting = Setting(pattern, given.function, backends.chosen())
        out = run(src.contiguous(), weight, Network._make([basis, *given.layers]), setting)
    return out if given.scale == 1 else out * given.scale


def _in_blocks(src: Tensor, weight: Tensor | None, net: Network, setting: Setting) -> Tensor:
    """`network_sum` on each block of the edges as a graph of its own, and again in backward."""
    tensors, by_edge = (src, weight, *net), (False, True, True, False, False, False, False)
    places = [at for at, tensor in enumerate(tensors) if tensor is not None]
    reads = [Place("rows", 1), *(Place("rows" if by_edge[at] else "whole") for at in places)]
    sums, pattern = room_for_sums(src, weight, setting.pattern), setting.pattern
    nodes, width = max(pattern.num_sources, pattern.num_targets), max(net.second.shape)
    size = edges_in_a_filter_block(nodes, width, src.device)
    output = Output(Place("whole"), sums.shape, sums.dtype)
    plan = Plan(partial(_block, setting, places), reads, [output], len(net.basis), size, None)
    inputs = [edge_tensor(pattern.edges), *(tensor for tensor in tensors if tensor is not None)]
    return in_blocks(plan, [], inputs)[0]


def _block(setting: Setting, places: list[int], ends: Tensor, *given: Tensor) -> list[Tensor]:
    # A leaf's gradient always counts as awaited, and a view's only if it is.
    found = {at: tensor.view_as(tensor) for at, tensor in zip(places, given, strict=True)}
    pattern = setting.pattern
    sizes = pattern.num_sources, pattern.num_targets
    pattern = pattern._replace(edges=Graph(ends, sizes[::-1] if pattern.flip else sizes))
    net = Network._make(map(found.get, range(2, 2 + len(Network._fields))))
    return [network_sum(found[0], found.get(1), net, setting._replace(pattern=pattern))]


def _shaped(sums: Tensor, shape: Sequence[int], channel: int) -> Tensor:
    sums = sums.expand(-1, math.prod(shape[1:]) // shape[channel], -1)
    return (sums if math.prod(shape[channel + 1 :]) == 1 else sums.mT).contiguous().view(shape)


def _by_edge(
    given: list[_Operands], pattern: Pattern, recompute: bool, shape: Sequence[int], channel: int
) -> Tensor:
    """The messages, as the sums of a graph in which each edge has a target of its own."""
    sources, edges = edge_tensor(pattern.edges)[int(pattern.flip)], shape[0]
    ends = torch.stack([sources, torch.arange(edges, dtype=sources.dtype, device=sources.device)])
    sizes = pattern.num_sources, edges
    apart = Pattern(Graph(ends, sizes), *sizes, False, "keep")
    sums = [_summed(each, apart, recompute) for each in given]
    return _shaped(reduce(torch.add, sums), shape, channel)


def _owner(x: Expr, seen: Seen) -> Expr:
    while is_view(x := seen(x)):
        x = x.operands[0]
    return x


def _largest(tensors: Sequence[Tensor]) -> list[float]:
    """Each tensor's largest magnitude, or NaN, in one wait for a device."""
    with torch.no_grad():
        bounds = torch.stack([bound.double() for t in tensors for bound in t.aminmax()])
        found: list[float] = bounds.abs().view(-1, 2).amax(1).tolist()
    return found


def _is_moderate(given: _Operands) -> bool:
    """Whether the factors are finite, and stay within fp32's range in any order."""
    layers = [each for each in given.layers if each is not None]
    sizes = [*_largest([*given.rows, given.basis, *layers, *given.weights]), abs(given.scale)]
    return sum(abs(math.log2(size)) for size in sizes if size) <= _MAX_OCTAVES


def _cancels(sums: list[Tensor], total: Tensor) -> bool:
    """Whether the terms must meet on each edge, as written, since their sums' errors would show."""
    if len(sums) == 1:
        return False
    *parts, whole = _largest([*sums, total])
    return not max(parts) <= 2 * whole
