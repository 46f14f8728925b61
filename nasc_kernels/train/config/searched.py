"""Presets chosen on validation data. bench/accuracy/search.py writes this file."""

from typing import Any

_COMMON = {"edges": "undirected", "patience": 0, "runs": 5}
_COLUMNS = (
    "input_dropout",
    "weight_decay",
    "features",
    "layers",
    "dropout",
    "norm",
    "lr",
    "alpha",
    "graph_weight",
    "global_dropout",
    "select",
)
_ROWS = {
    ("cora", "none"):
        (0.8, 0.005, "given", 2, 0.6, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("cora", "res"):
        (0.8, 0.0005, "sum", 6, 0.6, "none", 0.01, "node", 0.8, 0.2, "metric"),
    ("cora", "nasc"):
        (0.8, 0.02, "given", 8, 0.85, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("cora", "sgformer"):
        (0.8, 0.02, "given", 8, 0.85, "none", 0.01, "node", 0.95, 0.2, "metric"),
    ("citeseer", "none"):
        (0.8, 0.005, "given", 3, 0.6, "none", 0.01, "node", 0.8, 0.2, "metric"),
    ("citeseer", "res"):
        (0.0, 0.015, "given", 3, 0.6, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("citeseer", "nasc"):
        (0.0, 0.015, "given", 3, 0.6, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("citeseer", "sgformer"):
        (0.0, 0.015, "given", 3, 0.6, "none", 0.01, "node", 0.95, 0.2, "metric"),
    ("actor", "none"):
        (0.5, 0.0005, "sum", 2, 0.5, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("actor", "res"):
        (0.0, 0.0005, "sum", 3, 0.85, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("actor", "nasc"):
        (0.5, 0.005, "given", 3, 0.6, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("actor", "sgformer"):
        (0.5, 0.005, "given", 3, 0.6, "none", 0.01, "node", 0.95, 0.2, "loss"),
    ("squirrel_filtered", "none"):
        (0.5, 0.0005, "sum", 3, 0.6, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("squirrel_filtered", "res"):
        (0.8, 0.015, "given", 6, 0.6, "none", 0.01, "node", 0.8, 0.2, "metric"),
    ("squirrel_filtered", "nasc"):
        (0.8, 0.015, "given", 6, 0.3, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("squirrel_filtered", "sgformer"):
        (0.8, 0.015, "given", 6, 0.3, "none", 0.01, "node", 0.95, 0.2, "loss"),
    ("chameleon_filtered", "none"):
        (0.8, 0.005, "given", 2, 0.3, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("chameleon_filtered", "res"):
        (0.8, 0.015, "given", 2, 0.3, "none", 0.01, "node", 0.8, 0.2, "metric"),
    ("chameleon_filtered", "nasc"):
        (0.8, 0.015, "given", 6, 0.6, "none", 0.01, "node", 0.8, 0.2, "loss"),
    ("chameleon_filtered", "sgformer"):
        (0.8, 0.015, "given", 6, 0.6, "none", 0.01, "node", 0.95, 0.7, "loss"),
}  # fmt: skip

SEARCHED: dict[tuple[str, str], dict[str, Any]] = {
    key: _COMMON | dict(zip(_COLUMNS, row, strict=True)) for key, row in _ROWS.items()
}
