"""`read_edges`: the one function that knows the edge formats and the rules for their sizes."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import to_edge_index

from nasc_kernels.graph.cache import look_up
from nasc_kernels.graph.graph import Graph, as_sizes, check_edge_index
from nasc_kernels.runtime.checks import check_choice
from nasc_kernels.runtime.compat import in_transform, outside_modes, portable_reason
from nasc_kernels.runtime.registration import takes_registered_op

# What happens to self-loops. All but "keep" give each of the first min(S, T) nodes a new one:
# "add" beside existing loops, "replace" in their place, and "complete" also with their weight.
Loops = Literal["keep", "add", "replace", "complete"]

# A tensor may be an `EdgeIndex` or a sparse `adj_t`.
Edges: TypeAlias = Tensor | Graph | SparseTensor
Sizes = Sequence[int | None] | None  # PyG's `size`: the nodes that each row of the edges counts.


class Pattern(NamedTuple):
    """Who gathers from whom.

    Attributes:
        edges: A `Graph` in eager mode. In traced code a tensor, which the op looks up when it runs.
        flip: Whether messages go from row 1 of the edges to row 0.
    """

    edges: Tensor | Graph
    num_sources: int
    num_targets: int
    flip: bool
    loops: Loops


def read_edges(
    edge_index: Edges,
    x_src: Tensor,
    x_dst: Tensor | None = None,
    size: Sizes = None,
    flip: bool = False,
    loops: Loops = "keep",
    weight: Tensor | None = None,
) -> tuple[Pattern, Tensor | None]:
    """Check edges of any format against the features. Also give the weights for `make_matrix`.

    Those are `weight`, or without it the values that an `adj_t` stores. On a GPU, constant weights
    keep their preparation only if they pass through here, where one wait proves them and the edges.
    """
    sources = x_src.size(0)
    dst_rows = None if x_dst is None else x_dst.size(0)
    if type(edge_index) is Tensor and edge_index.layout == torch.strided and size is None:
        targets = sources if dst_rows is None else dst_rows  # The usual call, in few steps.
    else:
        if is_sparse := is_adjacency(edge_index):
            _check_adjacency(edge_index, flip)
        targets = count_targets(edge_index, sources, dst_rows, size, flip, loops != "keep")
        if is_sparse:
            edge_index, weight = _read_adjacency(edge_index, weight)
        edge_index = without_size(edge_index)
        if not isinstance(edge_index, Graph):
            check_edge_index(edge_index)
    if edge_index.device != x_src.device:
        raise ValueError(
            f"edge_index is on {edge_index.device} but the features are on {x_src.device}"
        )
    sizes = (targets, sources) if flip else (sources, targets)
    edges: Tensor | Graph
    if takes_registered_op(x_src):
        edges = edge_tensor(edge_index)
        check_edge_index(edges)
    elif isinstance(edge_index, Graph):
        edges = edge_index
    elif in_transform():
        with outside_modes():
            edges, _ = look_up(torch.func.debug_unwrap(edge_index), sizes)
    else:
        edges, weight = look_up(edge_index, sizes, weight)
    return Pattern(edges, sources, targets, flip, loops), weight


def count_targets(
    edge_index: Edges,
    num_sources: int,
    dst_rows: int | None = None,
    size: Sizes = None,
    flip: bool = False,
    adds_loops: bool = False,
) -> int:
    """The rows of the result. The first of these that is known decides, as in PyG:

    the targets' features, the edges' own size, `size` (which an `EdgeIndex` or `adj_t` overrules),
    and the sources' features. A `Graph` or `adj_t` must agree with the features.
    """
    own = own_size(edge_index)
    own_sources, own_targets = own[::-1] if flip else own
    if isinstance(edge_index, EdgeIndex):
        if dst_rows is not None or own_targets is None:
            return num_sources if dst_rows is None else dst_rows
        # Unless `size` says otherwise PyG gives each source a loop, and the EdgeIndex grows.
        return max(own_targets, num_sources) if adds_loops and size is None else own_targets
    if size is not None and not is_adjacency(edge_index):
        dst_rows = _agreed_targets(size, num_sources, dst_rows)
    if own_targets is None:
        return num_sources if dst_rows is None else dst_rows
    targets = own_targets if dst_rows is None else dst_rows
    if (own_sources, own_targets) != (num_sources, targets):
        rows = (targets, num_sources) if flip else (num_sources, targets)
        raise ValueError(
            f"edge_index is {'a Graph' if isinstance(edge_index, Graph) else 'an adj_t'} of "
            f"{own[0]} sources and {own[1]} targets, but the features have {rows[0]} and "
            f"{rows[1]} rows"
        )
    return targets


def own_size(edge_index: Edges) -> tuple[int | None, int | None]:
    """The numbers of sources and targets that the edges' format states."""
    if isinstance(edge_index, Graph):
        return edge_index.num_sources, edge_index.num_targets
    if isinstance(edge_index, EdgeIndex):
        return edge_index.sparse_size()
    if is_adjacency(edge_index):
        return edge_index.size(1), edge_index.size(0)
    return None, None


def without_size(edge_index: Edges) -> Edges:
    """An `EdgeIndex` as a plain tensor, once the sizes are settled."""
    return edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index


def for_one_set(edge_index: Edges, rows: int, flip: bool = False, loops: bool = False) -> Edges:
    """The edges of a call that has features only for its `rows` sources.

    An `EdgeIndex` may have guessed its size from the largest index, so one that would give another
    number of rows is refused.
    """
    if not isinstance(edge_index, EdgeIndex):
        return edge_index
    if (targets := count_targets(edge_index, rows, flip=flip, adds_loops=loops)) != rows:
        raise ValueError(
            f"edge_index is an EdgeIndex of {targets} targets, but x has {rows} rows: pass "
            f"edge_index.as_tensor() for a result of {rows} rows, or a Graph for {targets}"
        )
    return edge_index.as_tensor()


def for_pyg(edge_index: Edges, sized: bool = False) -> Edges:
    """The edges in a form that PyG takes. With `sized`, a bipartite `Graph` keeps its sizes."""
    if not isinstance(edge_index, Graph):
        # By int32, torch's scatter fails at some widths.
        is_narrow = isinstance(edge_index, Tensor) and edge_index.dtype == torch.int32
        return edge_index.long() if is_narrow and not is_adjacency(edge_index) else edge_index
    if sized and edge_index.num_sources != edge_index.num_targets:
        return EdgeIndex(edge_index.edge_index, sparse_size=own_size(edge_index))
    return edge_index.edge_index


def as_edge_index(edge_index: Edges) -> tuple[Tensor, Tensor | None]:
    """Each format as a plain `[2, E]` tensor, and the values that `adj_t` stores."""
    if not is_adjacency(edge_index):
        return typing.cast(Tensor, for_pyg(without_size(edge_index))), None
    indices, values = to_edge_index(edge_index)
    stored = not isinstance(edge_index, SparseTensor) or edge_index.has_value()
    return indices.flip(0), values if stored else None


def is_adjacency(edge_index: Edges) -> bool:
    """Whether the edges come as a sparse `adj_t`."""
    if isinstance(edge_index, Tensor):
        return edge_index.layout != torch.strided
    return isinstance(edge_index, SparseTensor)


def adjacency_reason(adj_t: Edges, flip: bool) -> str | None:
    """Why the kernels cannot take this `adj_t`, if they cannot."""
    if flip:
        return "adj_t with flow='target_to_source'"
    if isinstance(adj_t, Tensor) and adj_t.layout != torch.sparse_csr:
        return f"adj_t has the layout {adj_t.layout}"
    if adj_t.dim() != 2:  # type: ignore[union-attr]
        return "adj_t has vector values or a batch dimension"
    return None


def with_loops(pattern: Pattern, loops: Loops) -> Pattern:
    return Pattern(pattern.edges, pattern.num_sources, pattern.num_targets, pattern.flip, loops)


def edge_tensor(edges: Tensor | Graph) -> Tensor:
    """The `[2, E]` tensor behind a pattern's edges. Do not write to it."""
    return edges._edges if isinstance(edges, Graph) else edges


def count_edges(pattern: Pattern) -> int:
    return edge_tensor(pattern.edges).size(1)


def count_loops(pattern: Pattern) -> int:
    """The number of loops that are added."""
    return 0 if pattern.loops == "keep" else smaller(pattern.num_sources, pattern.num_targets)


def smaller(a: int, b: int) -> int:
    """`min` of two sizes that stays symbolic for a compiler, and for a tracer's tensors."""
    if type(a) is int and type(b) is int and not torch.compiler.is_compiling():
        return min(a, b)
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return typing.cast(int, torch.minimum(torch.as_tensor(a), torch.as_tensor(b)))
    return torch.sym_min(a, b)


def check_pattern(pattern: Pattern, x_src: Tensor) -> None:
    """For a registered op, whose caller may state any sizes. The look-up checks the indices."""
    edges = edge_tensor(pattern.edges)
    check_edge_index(edges)
    check_choice("loops", pattern.loops, typing.get_args(Loops))
    as_sizes("num_targets", pattern.num_targets)
    if edges.device != x_src.device:
        raise ValueError(f"edges is on {edges.device} but the features are on {x_src.device}")
    if pattern.num_sources != x_src.size(0):
        raise ValueError(
            f"num_sources is {pattern.num_sources} but the features have {x_src.size(0)} rows; "
            "if this program was traced on a graph of another size, trace it again"
        )


def _agreed_targets(size: Sequence[int | None], sources: int, targets: int | None) -> int | None:
    for side, (rows, stated) in enumerate(zip((sources, targets), size, strict=True)):
        if rows is not None and stated is not None and rows != stated:
            raise ValueError(f"size[{side}] is {stated} but the features have {rows} rows")
    if targets is not None or size[1] is None:
        return targets
    is_symbolic = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return size[1] if is_symbolic else as_sizes("size[1]", size[1])[1]


def _check_adjacency(adj_t: Edges, flip: bool) -> None:
    if reason := adjacency_reason(adj_t, flip):
        raise TypeError(f"edge_index must be dense or a CSR matrix by target, but {reason}")


def _read_adjacency(
    adj_t: SparseTensor, weight: Tensor | None
) -> tuple[Tensor | Graph, Tensor | None]:
    if portable_reason():
        edges, values = as_edge_index(adj_t)
        return edges, _as_weight(values) if weight is None else weight
    if isinstance(adj_t, SparseTensor):
        rowptr, col, values = adj_t.csr()
        owner = col
    else:
        owner, rowptr, col = adj_t, adj_t.crow_indices(), adj_t.col_indices()
        values = adj_t.values()
    weight = _as_weight(values) if weight is None else weight
    sizes = adj_t.size(1), rowptr.numel() - 1
    if in_transform():
        return look_up(col, sizes, None, rowptr, owner)[0], weight
    return look_up(col, sizes, weight, rowptr, owner)


def _as_weight(values: Tensor | None) -> Tensor | None:
    return values if values is None or values.is_floating_point() else values.float()
