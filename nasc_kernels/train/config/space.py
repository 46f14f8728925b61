"""What `--search` may change, and the settings that it tries first."""

from __future__ import annotations

from typing import Any

Trial = dict[str, Any]  # Some settings, by name.

# Lists of numbers are in order, and the sampler takes neighbours in them to behave alike.
CHOICES: dict[str, tuple[Any, ...]] = {
    "hidden": (64, 128, 256, 512),
    "layers": (1, 2, 3, 4, 6, 8, 10),
    "dropout": (0.1, 0.3, 0.5, 0.6, 0.7, 0.85),
    "input_dropout": (0.0, 0.3, 0.5, 0.8),
    "lr": (0.001, 0.003, 0.005, 0.01, 0.02),
    "weight_decay": (0.0, 5e-5, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2),
    "features": ("given", "sum"),
    "norm": ("none", "batch"),
    "alpha": ("node", "channel", 0.2, 0.5),
    "graph_weight": (0.3, 0.5, 0.7, 0.8, 0.95),
    "global_dropout": (0.0, 0.2, 0.5, 0.7),
    "global_weight_decay": (5e-4, 1e-3, 1e-2),
    "global_residual": (0.0, 0.5),
    "global_norm": (False, True),
    "theta": (0.5, 1.0, 1.5),
}
RESIDUAL_SHARES = (0.1, 0.2, 0.5)  # FDGATII's and GCNII's choices of alpha.

# A layer costs the square of its width, so the sampler's wide trials get fewer layers.
MOST_LAYERS = {128: 6, 256: 3, 512: 2}
WIDEST_SGFORMER = 256  # Its attention costs as much as four more layers.

_COLUMNS = ("hidden", "layers", "dropout", "input_dropout", "lr", "weight_decay", "features")


def _start(*values: Any, **others: Any) -> Trial:
    return dict(zip(_COLUMNS, values, strict=True)) | others


STARTS: tuple[Trial, ...] = (
    _start(64, 2, 0.5, 0.5, 0.01, 5e-4, "sum"),  # The GCN paper's, but wider.
    _start(64, 4, 0.5, 0.0, 0.005, 1e-2, "given", graph_weight=0.7, global_weight_decay=1e-2),
    _start(64, 8, 0.85, 0.8, 0.01, 2e-2, "given"),  # Deep, with the transforms held back.
    _start(64, 2, 0.85, 0.0, 0.01, 5e-4, "sum", graph_weight=0.5),
    _start(64, 6, 0.3, 0.8, 0.01, 1e-2, "given"),
    _start(64, 4, 0.7, 0.0, 0.01, 5e-4, "given", norm="batch"),
    _start(256, 2, 0.7, 0.5, 0.003, 5e-3, "given"),
)
