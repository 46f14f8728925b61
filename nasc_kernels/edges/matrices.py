"""A matrix for each edge, `x @ (W h + b)`, without the matrices: `W` is applied once a node.

The product is linear in `x`, `h` and `W`. A sum by target first adds up `h ⊗ x`. Any other use
first multiplies each source's `x` by `W`, which leaves each edge a product of `h` with that.
"""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.backends.interface import MAX_NODES, cast, wide_dtype
from nasc_kernels.edges.contractions import Contraction, Factors, contraction_of, sides_of, unscaled
from nasc_kernels.edges.expression import NARROW, Expr, Index
from nasc_kernels.edges.reductions import averaged
from nasc_kernels.edges.rewrites import clean_source
from nasc_kernels.edges.schedule import wide_product
from nasc_kernels.edges.site import Site
from nasc_kernels.graph import Graph
from nasc_kernels.graph.pattern import Pattern
from nasc_kernels.ops.aggregate import reduce_rows
from nasc_kernels.ops.messages import Reduce
from nasc_kernels.ops.outer import mapped_outer_sum, outer_sum, times_matrix
from nasc_kernels.routing.costs import matrices_pay, matrix_blocks_pay
from nasc_kernels.runtime.compat import in_autocast

_CHEAP = frozenset(
    ["reshape", "getitem", "add", "mul", "relu", "leaky_relu", "matmul", "einsum", "sum"]
)


def summed_first(root: Expr, index: Index, how: Reduce, site: Site) -> Tensor | None:
    """Rows that are wanted again are left to `by_edge`, so that each use sees one rounding."""
    if how not in ("sum", "mean") or site.recompute or not site.is_last_use:
        return None
    product, factors, _ = unscaled(root, site.seen)
    if (found := contraction_of(product, site.seen)) is None:
        return None
    if not _pays(found, index.count, found.inputs, room=1 + root.requires_grad):
        return None
    vector, factors, wide = found.vector, found.factors + factors, wide_dtype(root.dtype)
    of_sources = vector.name == "gather" and vector.end is not index and not factors
    if (pattern := _pattern(site, vector.end if of_sources else None, index)) is None:
        return None
    x = (vector.args[0] if of_sources else site.held(vector)).private()
    x = _scaled(cast(x.reshape(len(x), -1), wide), factors, site)
    weight, bias = found.parameters()
    weight = cast(weight, wide).flatten(0, 1)
    out = mapped_outer_sum(_hidden(found, wide, site), x, weight, pattern, of_sources)
    if bias is not None and of_sources:
        out = out + wide_product(reduce_rows(x, None, pattern, "sum"), bias.T)
    elif bias is not None:
        out = out + wide_product(outer_sum(x.new_ones(len(x), 1), x, pattern, False)[:, 0], bias.T)
    site.spared(found.linear.width)
    out = out if how == "sum" else averaged(out, 0, index.tensor)
    return cast(out, root.dtype).view(root.resized(index.count))


def by_edge(root: Expr, site: Site) -> Tensor | None:
    """The rows of a product whose vector is gathered."""
    if (found := on_the_nodes(root, site)) is None:
        return None
    end, wide = found.vector.args[1], wide_dtype(root.dtype)
    if (pattern := _pattern(site, None, end)) is None:
        return None
    x = cast(clean_source(found.vector).reshape(end.count, -1), wide)
    weight, bias = found.parameters()
    matrices = wide_product(x, weight.mT.flatten(0, 1)).unflatten(1, (len(weight), -1))
    out = times_matrix(_hidden(found, wide, site), matrices, pattern)
    if bias is not None:
        out = out + wide_product(x, bias.T).index_select(0, end.tensor)
    site.spared(found.linear.width)
    return cast(_scaled(out, found.factors, site), root.dtype).view(root.shape)


def on_the_nodes(expr: Expr, site: Site, is_shared: bool = False) -> Contraction | None:
    """The product, if `by_edge` takes it. Other products may read matrices that are shared."""
    found = None if site.recompute else contraction_of(expr, site.seen)
    if found is None or found.vector.name != "gather":
        return None
    return (
        found
        if _pays(found, found.vector.args[1].count, found.outputs, is_shared=is_shared)
        else None
    )


def skipped(order: list[Expr], site: Site) -> set[Expr]:
    """The steps of matrices that are not worth computing, even if the user still holds them."""
    products = (on_the_nodes(site.seen(expr), site, is_shared=True) for expr in order)
    return {step for found in products if found is not None for step in found.skipped}


def are_cheap(order: list[Expr], site: Site) -> bool:
    """Whether these steps have matrices that are made again as fast as they are stored and read."""
    products = (sides_of(site.seen(expr), site.seen) for expr in order)
    if not (width := max((found[1].width for found in products if found), default=0)):
        return False
    steps = [step for step in map(site.seen, order) if step.width > NARROW and step.call]
    is_made = any(step.name == "linear" and step.width == width for step in steps)
    is_cheap = is_made and all(
        step.args[0].width <= NARROW if step.name == "linear" else step.name in _CHEAP
        for step in steps
    )
    return is_cheap and matrix_blocks_pay(order[-1].edges * width, order[-1].device)


def _pays(
    found: Contraction, nodes: int, kept: int, room: int = 1, is_shared: bool = False
) -> bool:
    """The nodes' tensor may be `room` times the matrices, which backward holds twice."""
    edges, sizes = found.linear.edges, (found.hidden.width, kept, found.linear.width // kept)
    fits = nodes * sizes[0] <= room * edges * sizes[2] and edges <= MAX_NODES
    return fits and matrices_pay(nodes, edges, *sizes, is_shared)


def _pattern(site: Site, source: Index | None, target: Index) -> Pattern | None:
    """None also under a dispatch mode, which would not see the kernels."""
    pattern = site.patterns(source, target)
    return pattern if pattern is not None and isinstance(pattern.edges, Graph) else None


def _hidden(found: Contraction, wide: torch.dtype, site: Site) -> Tensor:
    """It is copied unless torch's own product would save this very tensor."""
    held = site.held(found.hidden)
    is_saved = found.linear.args[1].requires_grad and not in_autocast(held.tensor)
    hidden = held.tensor if is_saved or not torch.is_grad_enabled() else held.private()
    return cast(hidden, wide) if wide == torch.float64 else hidden


def _scaled(rows: Tensor, factors: Factors, site: Site) -> Tensor:
    for factor, step in factors:
        if isinstance(factor, Expr):
            factor = cast(site.held(factor).private(), rows.dtype).reshape(-1, 1)
        elif isinstance(factor, Tensor):
            factor = cast(factor, rows.dtype).reshape(())
        rows = rows * factor if step.name == "mul" else rows / factor
    return rows
