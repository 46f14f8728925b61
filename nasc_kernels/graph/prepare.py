"""Inside an op: from a `Pattern` to the sorted forms that kernels read, built once and kept."""

from __future__ import annotations

from nasc_kernels import backends
from nasc_kernels.backends.interface import Backend, Csr, Form, Sorting, Weighting
from nasc_kernels.backends.reference.csr import unsorted, with_values
from nasc_kernels.graph.cache import look_up, note_growth
from nasc_kernels.graph.graph import Graph, owner_of
from nasc_kernels.graph.pattern import Loops, Pattern, count_loops, edge_tensor
from nasc_kernels.graph.streams import follow_last_use
from nasc_kernels.runtime.compat import in_capture, outside_modes, portable_reason


def stays_unsorted(backend: Backend, pattern: Pattern) -> bool:
    """Whether the reference is being traced, so that the program must hold for any edges."""
    return not (backend.HAS_KERNELS or isinstance(pattern.edges, Graph)) and bool(portable_reason())


def graph_of(pattern: Pattern) -> Graph:
    """The pattern's graph, ready for use on the current stream."""
    graph = pattern.edges
    if not isinstance(graph, Graph):
        sizes = (pattern.num_sources, pattern.num_targets)
        sizes = sizes[::-1] if pattern.flip else sizes
        owner = owner_of(graph)
        if owner is None or owner._sizes != sizes:
            owner, _ = look_up(graph, sizes)
        graph = owner
    if graph._edges.is_cuda:
        follow_last_use(graph)
    return graph


def looked_up(pattern: Pattern) -> Pattern:
    """The pattern with a `Graph` for its edges, for an op that prepares it more than once."""
    if isinstance(pattern.edges, Graph) or portable_reason():
        return pattern
    return pattern._replace(edges=graph_of(pattern))


def prepare_pattern(backend: Backend, pattern: Pattern, by_source: bool, with_ids: bool) -> Csr:
    """The pattern with a row for each target, or for each source."""
    if stays_unsorted(backend, pattern):
        return _unsorted(pattern, by_source)
    graph = graph_of(pattern)
    key = (backend, by_source, with_ids, pattern.flip, pattern.loops)
    form = graph._store.forms.get(key)
    if form is None:
        with outside_modes():
            form = build_form(backend, Pattern(graph, *pattern[1:]), by_source, with_ids, None)
        if may_store(graph):
            graph._store.forms[key] = form
    return form.csr


def build_form(
    backend: Backend, pattern: Pattern, by_source: bool, with_ids: bool, weighting: Weighting | None
) -> Form:
    """Ask the back end, which sorts only if it must. The pattern is kept, the values not."""
    if stays_unsorted(backend, pattern):
        return with_values(_unsorted(pattern, by_source), weighting)
    graph, side = graph_of(pattern), int(by_source == pattern.flip)
    survey, patterns = graph._survey, graph._store.patterns
    drop_loops = pattern.loops in ("replace", "complete") and survey.num_loops > 0
    key = (side, drop_loops, count_loops(pattern))
    known, sizes = patterns.get(key), (graph._sizes[side], graph._sizes[1 - side])
    form = backend.build(Sorting(survey, side, *sizes, *key[1:], with_ids, known), weighting)
    if form.csr is not known and may_store(graph):
        patterns[key] = form.csr
        note_growth(form.csr.col.nbytes + form.csr.rowptr.nbytes)
    return form


def _unsorted(pattern: Pattern, by_source: bool) -> Csr:
    edges, side = edge_tensor(pattern.edges), int(by_source == pattern.flip)
    sizes = (pattern.num_targets, pattern.num_sources)
    num_rows, num_cols = sizes[::-1] if by_source else sizes
    loops = pattern.loops in ("replace", "complete"), count_loops(pattern)
    return unsorted(edges[side], edges[1 - side], num_rows, num_cols, *loops)


def sort_by_target(graph: Graph, loops: Loops) -> Csr:
    """A pattern for the caller to keep, as a sampler does. The graph does not keep it too."""
    added = 0 if loops == "keep" else min(graph._sizes)
    drop_loops = loops in ("replace", "complete")
    sorting = Sorting(graph._survey, 1, graph.num_targets, graph.num_sources, drop_loops, added)
    return backends.for_indices(graph._edges).build(sorting, None).csr


def may_store(graph: Graph) -> bool:
    """What is made while a CUDA graph is captured holds nothing until that graph is replayed."""
    return not in_capture(graph._edges)
