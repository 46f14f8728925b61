"""The tile sizes that the sweep tries, and how it checks and times one table entry."""

import functools
import math
from collections.abc import Callable
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from bench.gpu.kernels import cases, filters, message_cases
from bench.gpu.kernels.dot_attention import dot_attention
from bench.gpu.kernels.outer import outer
from bench.gpu.kernels.parity import assert_matches_reference
from nasc_kernels.backends import triton as kernels
from nasc_kernels.backends.triton import tiles
from nasc_kernels.bench.cases.graphs import generate

Sizes = dict[str, int]

GRAPHS = ("arxiv-like", "tolokers-like")  # Short rows past the cache, and long rows within it.
_CHANNELS, _HEADS = 128, 4


def _attention(graph: Any, dtype: torch.dtype) -> cases.Call:
    return cases.attention(graph, _HEADS, _CHANNELS // _HEADS, dtype)


def _messages(graph: Any, dtype: torch.dtype) -> cases.Call:
    return cases.messages(graph, _HEADS, _CHANNELS // _HEADS, dtype)


def _dot_attention(graph: Any, dtype: torch.dtype) -> cases.Call:
    return dot_attention(graph, _HEADS, _CHANNELS // _HEADS, dtype, edge=16)


def _heavy_messages(graph: Any, dtype: torch.dtype) -> cases.Call:
    return message_cases.pair_and_softmax(graph, _CHANNELS, dtype)


def _outer(graph: Any, dtype: torch.dtype) -> cases.Call:
    return outer(graph, 64, 32, dtype)


def _filter(graph: Any, dtype: torch.dtype) -> cases.Call:
    return filters.filter_pass(graph, _CHANNELS, 21, dtype, (3, 1, 3))


def _on_edges(build: Callable[..., cases.Call]) -> Callable[..., cases.Call]:
    return lambda graph, dtype: build(graph, _CHANNELS, dtype)


def _on_rows(build: Callable[..., cases.Call]) -> Callable[..., cases.Call]:
    return lambda graph, dtype: build(graph[0].num_rows, _CHANNELS, dtype)


# For each kernel: a call that launches it, and the back-end functions of that call to time.
_WORK = {
    "propagate": (_on_edges(cases.propagate_mix), ["propagate_mix"]),
    "edge_dot": (_on_edges(cases.edge_dot), ["edge_dot"]),
    "attention": (_attention, ["attention"]),
    "attention_by_target": (_attention, ["attention_backward"]),
    "attention_by_source": (_attention, ["attention_backward"]),
    "dot_attention": (_dot_attention, ["dot_attention"]),
    "dot_attention_backward": (_dot_attention, ["dot_attention_backward"]),
    "messages": (_messages, ["messages"]),
    "messages_backward": (_messages, ["messages_backward"]),
    "heavy_messages": (_heavy_messages, ["messages"]),
    "heavy_messages_backward": (_heavy_messages, ["messages_backward"]),
    "outer_sum": (_outer, ["outer_sum"]),
    "matrix_product": (_outer, ["product_left", "product_right"]),
    "filter": (_filter, ["filter_pass"]),
    "filter_total": (_filter, ["filter_pass"]),
    "smooth": (lambda graph, dtype: filters.smooth(graph[0].num_ids, _CHANNELS), ["smooth"]),
    "merge": (_attention, ["attention", "attention_backward"]),
    "epilogue": (_on_rows(cases.epilogue), ["epilogue", "epilogue_backward"]),
    "gate": (_on_rows(cases.gate_backward), ["gate_backward"]),
}


def candidates(entry: str) -> list[Sizes]:
    """Sizes at which each thread loads whole 128-bit vectors, and few enough for its registers."""
    kernel, bits = entry.split("/")
    vector = 128 // int(bits)
    if kernel in ("epilogue", "gate", "smooth"):
        grid = list(product([1], [1, 2], [2, 4, 8]))
    elif _WORK[kernel][0] is _outer:  # The lanes hold a matrix, which is always fp32.
        vector, grid = 4, list(product([2, 4], [4, 8], [1, 2]))
    elif kernel == "merge":
        vector, grid = 4, list(product([4, 8, 16], [1], [1, 2]))  # Pieces are always fp32.
    else:
        grid = [sizes for sizes in product([2, 4, 8], [1, 2], [1, 2, 4]) if sizes[:2] != (8, 2)]
    return [
        {"edges": edges, "lanes": 32 * warps * vectors * vector, "warps": warps}
        for edges, vectors, warps in grid
    ]


def _call(entry: str, graph: Any) -> cases.Call:
    kernel, bits = entry.split("/")
    return _WORK[kernel][0](graph, torch.float32 if bits == "32" else torch.bfloat16)


def check(entry: str, sizes: Sizes) -> str | None:
    """Why a candidate's results are wrong, if they are. This also leaves it compiled on disk."""
    torch.manual_seed(0)
    # These take no unused ids.
    loops = not entry.startswith(
        ("messages", "dot_attention", "outer_sum", "matrix_product", "filter")
    )
    with tiles.use_table(tiles.changed(hub_limit=20, only=entry, **sizes)):
        try:
            assert_matches_reference(_call(entry, cases.hub_graph(edges=90, loops=loops)))
        except OutOfResources:
            return None  # Not wrong, and `seconds` finds it endlessly slow.
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return None


@functools.lru_cache(maxsize=len(GRAPHS))
def _graph(name: str, hub_limit: int) -> Any:
    """Its schedules are made for the table in use, which has this limit."""
    graph = generate(name)
    assert graph is not None
    sources, targets = graph.edge_index
    return cases.patterns(targets, sources, graph.num_nodes, graph.num_nodes)


@functools.lru_cache(maxsize=2 * len(GRAPHS))
def _steps(entry: str, graph: str, hub_limit: int) -> list[Callable[[], object]]:
    """The entry's own back-end calls, without what the parity case does around them."""
    made: dict[str, Callable[[], object]] = {}

    def note(name: str, *args: Any) -> object:
        made[name] = functools.partial(getattr(kernels, name), *args)
        return made[name]()

    recorder = SimpleNamespace(**{name: functools.partial(note, name) for name in kernels.__all__})
    _call(entry, _graph(graph, hub_limit)).on(recorder)
    return [made[name] for name in _WORK[entry.partition("/")[0]][1]]


def seconds(entry: str) -> float:
    """The entry's time on the table in use: the geometric mean over the graphs."""
    limit = tiles.changed()["hub_limit"]
    try:
        times = [
            sum(
                do_bench(step, warmup=2, rep=15, return_mode="median")
                for step in _steps(entry, g, limit)
            )
            for g in GRAPHS
        ]
    except OutOfResources:
        return math.inf
    return math.prod(times) ** (1 / len(times)) / 1000
