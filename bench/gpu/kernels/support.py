"""What the kernels' tests share with `python -m bench.gpu`, which must run without pytest."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nasc_kernels.backends.interface import Form, Sorting

INTERPRETED = os.environ.get("TRITON_INTERPRET", "0") not in ("", "0")
# Without a GPU, compiled kernels run on CPU tensors under a simulator.
TRITON_DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"


@contextmanager
def fresh_buffers_hold_nan() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def sorted_edges(
    backend: Any,
    row: Any,
    col: Any,
    rows: int,
    cols: int,
    drop_loops: bool = False,
    added_loops: int = 0,
    weighting: Any = None,
) -> Form:
    """A back end's `Form` of these edges, with ids."""
    survey = backend.survey(torch.stack([row, col]), (rows, cols))
    return backend.build(Sorting(survey, 0, rows, cols, drop_loops, added_loops, True), weighting)
