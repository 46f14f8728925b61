"""Keeps a graph's preparation, which is made on whichever stream first needs it, safe on others."""

from __future__ import annotations

import weakref
from typing import Protocol

import torch
from torch import Tensor

from nasc_kernels.graph.store import Store
from nasc_kernels.runtime.compat import in_capture, stream_handle


class _Prepared(Protocol):
    _edges: Tensor
    _store: Store


def follow_last_use(graph: _Prepared) -> None:
    """Order this stream's use of a GPU graph after the last stream's, without a host wait."""
    store, handle = graph._store, stream_handle(graph._edges)
    if handle == store.stream_handle:
        return
    current, streams = torch.cuda.current_stream(graph._edges.device), store.streams
    if not streams:
        streams.append(current)
    elif in_capture(graph._edges):
        return
    else:
        if len(streams) == 1:
            weakref.finalize(graph, _before_reuse, streams).atexit = False
        current.wait_stream(streams[-1])
        streams[:] = [*(stream for stream in streams if stream != current), current]
    store.stream_handle = handle


def _before_reuse(streams: list[torch.cuda.Stream]) -> None:
    """Freed memory returns to the stream that allocated it, which must not overtake its readers."""
    for stream in streams[:-1]:
        stream.wait_stream(streams[-1])
