"""`collect`: the arguments of a layer's steps as PyG fills them in, with nothing gathered yet."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.runtime.compat import COLLECTORS

MISSING = inspect.Parameter.empty
STEPS = ("message", "aggregate", "update", "edge_update")
SOURCE, TARGET = 0, 1


class Signatures(NamedTuple):
    """How PyG calls a class's steps.

    Attributes:
        parameters: For each step, the names that PyG fills in and their defaults.
        sources: For each step, the keywords that it reads at the sources, such as `x`.
        reason: Why the class's calls are left to PyG's own `propagate`.
    """

    parameters: dict[str, dict[str, Any]]
    sources: dict[str, list[str]]
    reason: Reason | None


@functools.cache
def signatures_of(cls: Any) -> Signatures:
    parameters, reason = {}, None
    for step in STEPS:
        bound = inspect.getattr_static(cls, step)
        bound = bound.__get__(cls, cls) if hasattr(bound, "__get__") else bound
        found = list(inspect.signature(bound).parameters.values())
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in found):
            reason = Why.VARIABLE_ARGUMENTS(step)
        found = found[1:] if step in ("aggregate", "update") else found
        parameters[step] = {
            p.name: p.default for p in found if (step, p.name) != ("aggregate", "aggr")
        }
    for name in COLLECTORS:
        if getattr(cls, name, None) is not getattr(MessagePassing, name, None):
            reason = Why.OVERRIDDEN(name)
    sources = {
        step: [name[:-2] for name in names if is_gathered(name) and name[-1] == "j"]
        for step, names in parameters.items()
    }
    return Signatures(parameters, sources, reason)


def is_gathered(name: str) -> bool:
    return name[-2:] in ("_i", "_j") and name not in MessagePassing.special_args


class Gather(NamedTuple):
    """An argument such as `x_j`: the rows of `tensor` along `axis` at one end of each edge."""

    tensor: Tensor
    side: int
    axis: int
    width: int


class Arguments(NamedTuple):
    """What one call of `propagate` or `edge_updater` hands to the layer's steps.

    Attributes:
        given: The arguments that are not gathered, by name. A default is left to the step.
        ends: Each edge's source and target.
        sizes: The numbers of sources and targets.
    """

    given: dict[str, Any]
    gathers: dict[str, Gather]
    ends: tuple[Tensor, Tensor]
    sizes: tuple[int, int]

    def real(self, name: str) -> Any:
        if name not in self.gathers:
            return self.given[name]
        tensor, side, axis, _ = self.gathers[name]
        return tensor.index_select(axis, self.ends[side])

    def for_step(
        self, plan: Signatures, step: str, without: Collection[str] = ()
    ) -> dict[str, Any]:
        names = [name for name in plan.parameters[step] if name not in without]
        return {n: self.real(n) for n in names if n in self.given or n in self.gathers}


def collect(
    conv: MessagePassing,
    plan: Signatures,
    steps: Sequence[str],
    edge_index: Tensor,
    size: Sequence[int | None] | None,
    kwargs: dict[str, Any],
) -> Arguments | Reason:
    """The arguments, or a reason to leave the call to PyG, which also reports its mistakes."""
    flip = conv.flow == "target_to_source"
    i, j = (0, 1) if flip else (1, 0)
    plain, ptr = edge_index, None
    if isinstance(edge_index, EdgeIndex):
        plain, size = edge_index.as_tensor(), (edge_index.num_rows, edge_index.num_cols)
        if edge_index.is_sorted_by_row if flip else edge_index.is_sorted_by_col:
            ptr = (edge_index.get_csr() if flip else edge_index.get_csc())[0][0]
    sizes: list[Any] = [None, None] if size is None else list(size)
    if len(sizes) != 2:
        return Why.UNFIT_ARGUMENT("size")
    given, gathers = {}, {}
    for step in steps:
        for name, default in plan.parameters[step].items():
            if name == "adj_t":
                return Why.ADJACENCY()
            if not is_gathered(name):
                if name in kwargs:
                    given[name] = kwargs[name]
                elif default is MISSING and name not in MessagePassing.special_args:
                    return Why.UNFIT_ARGUMENT(name)
                continue
            side, data = TARGET if name[-1] == "i" else SOURCE, kwargs.get(name[:-2], MISSING)
            counted = [((j, i)[side], data)]
            if isinstance(data, (tuple, list)) and len(data) == 2:
                if flip and data[0] is not data[1]:
                    return Why.REVERSED_PAIR()
                counted, data = [(0, data[0]), (1, data[1])], data[side]
            for row, tensor in counted:
                if tensor is None:
                    continue
                if (
                    not isinstance(tensor, Tensor)
                    or not -tensor.dim() <= conv.node_dim < tensor.dim()
                ):
                    return Why.UNFIT_ARGUMENT(name[:-2])
                if sizes[row] is None:
                    sizes[row] = tensor.size(conv.node_dim)
                elif sizes[row] != tensor.size(conv.node_dim):
                    return Why.UNFIT_ARGUMENT(name[:-2])
            if data is None:
                given[name] = None
            else:
                axis = conv.node_dim % data.dim()
                width = math.prod(data.shape[:axis]) * math.prod(data.shape[axis + 1 :])
                gathers[name] = Gather(data, side, axis, width)
    if not any(gather.side == SOURCE for gather in gathers.values()):
        return Why.NOTHING_GATHERED()
    sources, targets = sizes[j], sizes[j] if sizes[i] is None else sizes[i]
    if isinstance(targets, Tensor) or isinstance(sources, Tensor):
        return Why.UNFIT_ARGUMENT("size")
    if flip and sources != targets:
        return Why.REVERSED_BIPARTITE()
    ends = plain[j], plain[i]
    given.update(edge_index=edge_index, edge_index_j=ends[0], edge_index_i=ends[1], index=ends[1])
    given.update(size=sizes, size_j=sources, size_i=targets, dim_size=targets, ptr=ptr)
    return Arguments(given, gathers, ends, (sources, targets))
