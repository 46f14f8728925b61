"""Keeps a graph's preparation, which is made on whichever stream first needs it, safe on others."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch

from nasc_kernels.runtime.compat import in_capture

if TYPE_CHECKING:
    from nasc_kernels.graph.graph import Graph


def follow_last_use(graph: Graph) -> None:
    """Order this stream's use of a GPU graph after the last stream's, without a host wait."""
    current = torch.cuda.current_stream(graph.device)
    streams = graph._store.streams
    if not streams:
        streams.append(current)
        weakref.finalize(graph, _before_reuse, streams).atexit = False
    elif streams[-1] != current and not in_capture(graph._edges):
        current.wait_stream(streams[-1])
        streams[:] = [*(stream for stream in streams if stream != current), current]


def _before_reuse(streams: list[torch.cuda.Stream]) -> None:
    """Freed memory returns to the stream that allocated it, which must not overtake its readers."""
    for stream in streams[:-1]:
        stream.wait_stream(streams[-1])
