"""`Program`: rewrites expressions, and runs each on a kernel, in blocks or on all edges at once."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from nasc_kernels.backends.interface import ACTIVATIONS
from nasc_kernels.edges import attention, lowering, matching, matrices, scores, statistics
from nasc_kernels.edges.account import Account
from nasc_kernels.edges.contractions import sides_of
from nasc_kernels.edges.expression import MIXING, NARROW, Expr, Held, Index, ordered, rows
from nasc_kernels.edges.filters import Filters
from nasc_kernels.edges.recomputed import Recomputed, Sink
from nasc_kernels.edges.reductions import averaged, linear_after_sum, reduce_real
from nasc_kernels.edges.rewrites import simplified
from nasc_kernels.edges.rowwise import is_view
from nasc_kernels.edges.schedule import whole
from nasc_kernels.edges.site import Lowering, Patterns, Site
from nasc_kernels.edges.variance import variance_on_kernels
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.routing.costs import blocks_pay
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.runtime.records import Way, record_fused

# Tried in this order, before the messages' kernel.
_LOWERINGS: list[Lowering] = [
    attention.attention_sum,
    matrices.summed_first,
]

# Torch keeps nothing for the gradients of these.
_FREE = frozenset(
    [
        "gather",
        "rows",
        "add",
        "sub",
        "neg",
        "reshape",
        "getitem",
        "expand",
        "cat",
        "stack",
        "to",
        "round",
        "detach",
    ]
)
_SPARE_FROM_MULTIPLICATIONS = 4 * NARROW  # For a value, to write it out in case it is wanted again.
_WORDS = {"linear": "a linear map on the edges", "matmul": "a matrix for each edge"}


class Program:
    """The expressions of one forward pass, with what has been worked out about them.

    Args:
        recompute: Whether to keep nothing of size edges × channels, at any cost in time.
    """

    def __init__(self, patterns: Patterns, recompute: bool) -> None:
        self.recompute, self.account, self._patterns = recompute, Account(), patterns
        # The leaves that hold computed expressions. Backward never saves a spare one.
        self._known: WeakKeyDictionary[Expr, Expr] = WeakKeyDictionary()
        self._spare: WeakKeyDictionary[Expr, Expr] = WeakKeyDictionary()
        self._rewritten: WeakKeyDictionary[Expr, tuple[list[Expr], Expr | None]]
        self._rewritten = WeakKeyDictionary()
        # The steps that a kernel has rounded in its own way, by its target; and torch's.
        self._on_kernels: WeakKeyDictionary[Expr, Index] = WeakKeyDictionary()
        self._by_torch: WeakSet[Expr] = WeakSet()
        self._filters = Filters()
        self.blocks = Recomputed(self._known, borrows=recompute)

    def rewritten(self, root: Expr) -> Expr:
        new: dict[Expr, Expr] = {}
        for expr in ordered([root], self._known):
            if expr.call is None or expr in self._known:
                new[expr] = self._seen(expr)
                continue
            operands = [new[operand] for operand in expr.operands]
            known, result = self._rewritten.get(expr, (None, None))
            if known != operands:
                note = self.account.rewrites.setdefault
                result = simplified(expr.with_operands(new), note, self.recompute)
                self._rewritten[expr] = operands, None if result is expr else result
            new[expr] = result or expr
        return new[root]

    def remember(self, expr: Expr, held: Held) -> None:
        """Later work reads this tensor instead of computing the expression again."""
        leaf, rewritten = rows(held, expr.axis), self._rewritten.get(expr, (None, None))[1]
        for each in (expr, rewritten or expr):
            self._known[each] = leaf
            self._spare.pop(each, None)

    def forget(self, is_stale: Callable[[Held], bool]) -> None:
        """Some tensors are about to change. Whatever was made of them may be a view."""
        self._rewritten.clear()
        self._spare.clear()
        self._filters.digits.clear()
        for expr in [expr for expr, leaf in self._known.items() if is_stale(leaf.args[0])]:
            del self._known[expr]

    def is_score(self, expr: Expr) -> bool:
        """Whether an attention kernel could make it, should a softmax follow."""
        return scores.is_score(self.rewritten(expr), self._seen)

    def needed(self, expr: Expr, index: Index) -> Collection[Expr] | None:
        """The rewritten steps that are left, if an attention kernel takes the sum by the index."""
        return attention.needed(self.rewritten(expr), index, self._seen)

    def skipped(self, expr: Expr) -> Collection[Expr]:
        """The rewritten steps that a kernel does without."""
        if not any(sides_of(step, self._seen) for step in ordered([expr], self._known)):
            return ()  # A rewrite would be made in vain if one of its operands is then computed.
        return matrices.skipped(ordered([self.rewritten(expr)], self._known), self._site(False))

    def is_dear(self, expr: Expr, is_root: bool = False) -> bool:
        """Whether it is better made once and kept than made again for each use."""
        order = ordered([self.rewritten(expr)], self._known)
        if expr.width <= NARROW and not self.recompute and any(map(self._is_made_first, order)):
            return True
        work = self._work(order)
        if work >= _SPARE_FROM_MULTIPLICATIONS if self.recompute else work > NARROW:
            return True
        has_wide = any(self._seen(x).name == "rows" and x.width > NARROW for x in expr.operands)
        return (
            has_wide
            and not (is_root or self.recompute)
            and expr.name in ("add", "sub", *ACTIVATIONS)
        )

    def rows(self, expr: Expr, why: Reason | None, reused: Sequence[Expr] = ()) -> Tensor:
        """The tensor itself, in memory of its own. `reused` are steps that may be wanted again."""
        root = self.rewritten(expr)
        if why is not None and why.kind is not Why.KEPT:
            self.account.stopped(root.width, why)
        self._share(root)
        out = self._rows(root, reused)
        owner = self._seen(root)
        while is_view(owner):
            owner = self._seen(owner.operands[0])
        return out.clone() if owner.name == "rows" else out

    def reduce_filtered(
        self, expr: Expr, index: Index, how: Reduce, is_last_use: bool
    ) -> Tensor | None:
        """For a sum of filtered rows, which needs no filter that the user may still hold."""
        return self._filtered(self.rewritten(expr), index, how, self._site(is_last_use))

    def reduce_on_kernel(
        self, expr: Expr, index: Index, how: Reduce, is_last_use: bool
    ) -> Tensor | None:
        return self._on_kernel(self.rewritten(expr), index, how, is_last_use)

    def reduce(
        self, expr: Expr, index: Index, how: Reduce, is_last_use: bool, reused: Sequence[Expr] = ()
    ) -> Tensor:
        """Each node's sum, mean, maximum or minimum, where `reduce_on_kernel` gave None."""
        root = self.rewritten(expr)
        if is_last_use and not reused and self._seen(root) is root:

            def of_hidden(hidden: Expr) -> Tensor:
                out = self._on_kernel(hidden, index, how, True)
                return self._reduce(hidden, index, how, ()) if out is None else out

            if (out := linear_after_sum(root, index, how, of_hidden)) is not None:
                self.account.rewrites[linear_after_sum.__name__] = None
                return out
        return self._reduce(root, index, how, reused)

    def variance(self, expr: Expr, index: Index) -> Tensor | None:
        """Each node's variance, if the kernels take it."""
        return variance_on_kernels(self.rewritten(expr), index, self._site(False))

    def moments(self, expr: Expr) -> Tensor:
        """Each column's mean and variance over the edges, in blocks."""
        root = self.rewritten(expr)
        self._prepare(root)

        def totals(terms: Sequence[Expr]) -> Sequence[Tensor]:
            return self._in_blocks([(term, "whole") for term in terms], ())

        return statistics.moments(root, self.blocks.sample(root), totals)

    def _seen(self, expr: Expr) -> Expr:
        return self._known.get(expr, expr)

    def _rows(self, root: Expr, reused: Sequence[Expr]) -> Tensor:
        if (ends := matching.dot_operands(root, self._seen)) is not None:
            assert ends[0].end is not None and ends[1].end is not None
            pattern = self._patterns(ends[0].end, ends[1].end)
            if pattern is not None:
                self._spared(Way.KERNEL, ends[0].width)
                return self._twice(lowering.dotted(root, *ends, pattern), (root, "rows"))
        if root.name == "softmax_by_node" and root not in self._known:
            weights = attention.attention_weights(root, self._site(False))
            if weights is not None:
                return weights
        if (products := matrices.by_edge(self._seen(root), self._site(False))) is not None:
            return products
        if root.name in MIXING and root not in self._known:
            for operand in root.operands:
                self._computed(operand)
            return self._whole(root)
        self._prepare(root, is_made_now=True)
        if self._takes_blocks(root):
            return self._in_blocks([(root, "rows")], reused)[0]
        return self._whole(root)

    def _reduce(self, root: Expr, index: Index, how: Reduce, reused: Sequence[Expr]) -> Tensor:
        self._prepare(root)
        if not self._takes_blocks(root, saves=how in ("max", "min")):
            return reduce_real(self._whole(root), root.axis, index.tensor, index.count, how)
        if how in ("max", "min"):
            self._spared(Way.BLOCKS, root.width)
            return self.blocks.extreme(root, index, how)
        out = self._in_blocks([(root, index)], reused)[0]
        return out if how == "sum" else averaged(out, root.axis, index.tensor)

    def _takes_blocks(self, root: Expr, saves: bool = False) -> bool:
        if self.recompute:
            order = ordered([root], at_hand := ChainMap(self._known, self._spare))
            saves = saves or any(x.name not in _FREE and x not in at_hand for x in order)
            return saves and max(x.width for x in order) > 1
        if matrices.are_cheap(ordered([root], self._known), self._site(False)):
            return True
        has_products = any(
            _multiplications(x) for x in ordered([root], self._known) if x not in self._known
        )
        return blocks_pay(has_products, root.requires_grad, root.device.type != "cpu")

    def _whole(self, root: Expr) -> Tensor:
        at_hand = ChainMap(self._known, self._spare)
        steps = [x for x in ordered([root], at_hand) if x not in at_hand and x.name != "rows"]
        self._by_torch.update(steps)
        if steps and root.width > 1:
            self.account.ways[Way.WHOLE] = None
        if dear := [x for x in steps if x.name not in _FREE]:
            last = max(dear[::-1], key=lambda x: _multiplications(x) > 0)
            words = _WORDS.get(last.name, f"{last.name} in this place")
            self.account.stopped(max(x.width for x in steps), Why.NO_KERNEL(words))
        elif steps:
            self.account.stopped(root.width, Why.KEPT())
        return whole([root], at_hand)[0]

    def _in_blocks(self, sinks: Sequence[Sink], reused: Sequence[Expr]) -> Sequence[Tensor]:
        roots = [root for root, _ in sinks]
        order = ordered(roots, self._known)
        spares = [x for x in map(self.rewritten, reused) if x in order and x not in self._spare]
        self._by_torch.update(order)
        self._spared(Way.BLOCKS, max(x.width for x in order))
        outputs = self.blocks.run([*sinks, *((spare, "rows") for spare in spares)])
        for spare, tensor in zip(spares, outputs[len(sinks) :], strict=True):
            self._spare[spare] = rows(Held(tensor, is_private=True), spare.axis)
        return outputs[: len(sinks)]

    def _spared(self, way: Way, width: int) -> None:
        self.account.spared(way, width)
        if way is Way.BLOCKS:
            record_fused()

    def _site(self, is_last_use: bool) -> Site:
        spared = partial(self._spared, Way.KERNEL)
        return Site(self._seen, self._computed, self._patterns, spared, self.recompute, is_last_use)

    def _filtered(self, root: Expr, index: Index, how: Reduce, site: Site) -> Tensor | None:
        if root in self._by_torch:
            return None
        return self._filters.lowered(root, index, how, site, partial(self._spared, Way.BLOCKS))

    def _on_kernel(self, root: Expr, index: Index, how: Reduce, is_last_use: bool) -> Tensor | None:
        site, found = self._site(is_last_use), scores.attended(root, index, self._seen)
        if root.name not in MIXING and not (found and found.score and how in ("sum", "mean")):
            self._share(root)
        for lowered in (*_LOWERINGS, self._filtered):
            if (out := lowered(root, index, how, site)) is not None:
                return out
        match = matching.matched(root, index, self._seen, may_fold=how in ("sum", "mean"))
        if match is None or any(step in self._by_torch for step in match.rounded):
            return None
        if self.recompute and (match.wide_term or (match.rounded and not is_last_use)):
            return None
        if (pattern := self._patterns(match.source, index)) is None:
            return None
        if (inputs := lowering.operands_of(match, pattern, self._computed)) is None:
            return None
        self._on_kernels.update(dict.fromkeys(match.rounded, index))
        self._spared(Way.KERNEL, root.width * match.fold)
        out = lowering.reduced(match, inputs, pattern, how)
        return self._twice(out, (root, index), how == "mean") if how in ("sum", "mean") else out

    def _twice(self, out: Tensor, sink: Sink, is_mean: bool = False) -> Tensor:
        """A kernel's second derivative keeps edges × channels, so blocks stand ready for it."""
        if not (self.recompute and out.requires_grad):
            return out
        (again,), (root, index) = self.blocks.run([sink], is_known=True), sink
        if is_mean and isinstance(index, Index):
            again = averaged(again, root.axis, index.tensor)
        return _ByOrder.apply(out, again)

    def _computed(self, expr: Expr) -> Expr:
        if self._seen(expr).name != "rows":
            self._known[expr] = rows(Held(self._rows(expr, ()), is_private=True), expr.axis)
        return self._seen(expr)

    def _work(self, order: Sequence[Expr]) -> float:
        """The multiplications for each value of the last of these steps."""
        return sum(_multiplications(x) for x in order if x not in self._known) / order[-1].width

    def _share(self, root: Expr) -> None:
        """Compute the products that both a score and the rest need, since scores are made apart."""
        order = [] if self.recompute else ordered([root], self._known)[:-1]
        apart = [x for x in order if x.name in MIXING or scores.is_score(x, self._seen)]
        if not (apart := [x for x in apart if x not in self._known]):
            return
        inside = set(ordered(apart, self._known)) - set(apart)
        for x in ordered([root], {*self._known, *apart})[::-1]:
            is_open = x in inside and x in ordered([root], {*self._known, *apart})
            if is_open and self._work(ordered([x], self._known)) > NARROW:
                self._computed(x)

    def _is_made_first(self, expr: Expr) -> bool:
        is_special = expr.name in MIXING or scores.is_score(expr, self._seen)
        is_special = is_special or bool(matrices.on_the_nodes(expr, self._site(False)))
        return is_special and expr not in self._known

    def _prepare(self, root: Expr, is_made_now: bool = False) -> None:
        """Compute the steps that blocks cannot make, and the scores that a kernel makes faster."""
        order = ordered([root], self._known)
        for expr in order[-2::-1] if is_made_now else order[::-1]:
            if self._is_made_first(expr) and expr in ordered([root], self._known):
                self._computed(expr)
        self._round_as_kernels(root)

    def _round_as_kernels(self, root: Expr) -> None:
        """A variance, or a value less its maximum, needs each route to round the value alike."""
        found = {}
        for expr in (
            ordered([root], self._known) if self._on_kernels or self._filters.digits else ()
        ):
            if expr not in self._known and expr in self._filters.digits:
                with torch.no_grad():
                    found[expr] = self._filters.digits[expr]()
            if expr in self._known or (index := self._on_kernels.get(expr)) is None:
                continue
            match = matching.matched(expr, index, self._seen, may_fold=True)
            pattern = match and self._patterns(match.source, index)
            inputs = match and pattern and lowering.operands_of(match, pattern, self._computed)
            if match and inputs:
                with torch.no_grad():
                    found[expr] = lowering.by_edge(match, inputs)
        for expr, digits in found.items():
            value = self._whole(expr)
            value.data.copy_(digits)
            self._known[expr] = rows(Held(value, is_private=True), expr.axis)


class _ByOrder(torch.autograd.Function):
    """The first tensor. Its gradient goes to the second, if that is differentiated again."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return first.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return (None, grad) if torch.is_grad_enabled() else (grad, None)


def _multiplications(expr: Expr) -> int:
    """Those of a matrix product, for one edge."""
    if expr.name in ("linear", "matmul"):
        return expr.width * int(expr.args[0].shape[-1])
    return max(x.width for x in expr.operands) * (NARROW + 1) if expr.name == "einsum" else 0
