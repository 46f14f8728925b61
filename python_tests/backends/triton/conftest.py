from importlib.util import find_spec

import numpy as np
import pytest
import torch

from bench.gpu.kernels.support import INTERPRETED

collect_ignore_glob = [] if find_spec("triton") else ["*"]


@pytest.fixture
def small_hubs():
    """Cut every row of more than six edges, which is no multiple of a tile's step."""
    from nasc_kernels.backends.triton import tiles

    with tiles.use_table(tiles.changed(hub_limit=6)):
        yield


@pytest.fixture
def few_programs(small_hubs):
    """In the interpreter, whose time goes by the program, also make the tiles wide and short."""
    from nasc_kernels.backends.triton import tiles

    sizes = {"lanes": 4096, "edges": 2} if INTERPRETED else {}
    with tiles.use_table(tiles.changed(**sizes)):
        yield


@pytest.fixture
def always_padded(monkeypatch):
    for bound in ("_FROM_ENTRIES", "_FROM_DEGREE"):
        monkeypatch.setattr(f"nasc_kernels.backends.triton.padding.{bound}", 0)


@pytest.fixture(autouse=True)
def _bounds_checked(monkeypatch):
    """In the interpreter, fail on any unmasked address outside the kernel's own tensors."""
    if not INTERPRETED:
        yield
        return
    from triton.runtime import interpreter

    spans = []

    def run(self, *args, original=interpreter.GridExecutor.__call__, **kwargs):
        spans[:] = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in args if torch.is_tensor(t)]
        return original(self, *args, **kwargs)

    def checked(original, mask_position):
        def access(self, ptrs, *args, **kwargs):
            used = ptrs.data[
                np.broadcast_to(args[mask_position].data, ptrs.data.shape).astype(bool)
            ]
            if used.size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high < end for start, end in spans), "out of bounds"
            return original(self, ptrs, *args, **kwargs)

        return access

    builder = interpreter.InterpreterBuilder
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run)
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))
    with np.errstate(all="ignore"):  # NumPy warns of the infinities that a GPU makes silently.
        yield
