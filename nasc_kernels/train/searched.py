"""Presets chosen on validation data. bench/accuracy/search.py writes this file."""

from typing import Any

_COMMON = {"edges": "undirected", "patience": 50, "runs": 5}
_COLUMNS = (
    "layers",
    "weight_decay",
    "dropout",
    "input_dropout",
    "features",
    "alpha",
    "graph_weight",
)
_ROWS = {
    ("cora", "none"): (2, 0.005, 0.5, 0.6, "given", "node", 0.8),
    ("cora", "res"): (2, 0.0005, 0.5, 0.5, "sum", "node", 0.8),
    ("cora", "nasc"): (4, 0.01, 0.5, 0.7, "given", "node", 0.8),
    ("cora", "sgformer"): (4, 0.01, 0.5, 0.7, "given", "node", 0.8),
    ("citeseer", "none"): (2, 0.005, 0.5, 0.6, "given", "node", 0.8),
    ("citeseer", "res"): (3, 0.005, 0.6, 0.0, "given", "node", 0.8),
    ("citeseer", "nasc"): (2, 0.005, 0.5, 0.6, "given", "node", 0.8),
    ("citeseer", "sgformer"): (2, 0.03, 0.5, 0.5, "given", "node", 0.8),
    ("actor", "none"): (2, 0.0005, 0.5, 0.5, "sum", "node", 0.8),
    ("actor", "res"): (2, 0.005, 0.5, 0.6, "given", "node", 0.8),
    ("actor", "nasc"): (2, 0.005, 0.5, 0.6, "given", "node", 0.8),
    ("actor", "sgformer"): (2, 0.005, 0.5, 0.6, "given", "node", 0.5),
    ("squirrel_filtered", "none"): (3, 0.001, 0.6, 0.5, "sum", "node", 0.8),
    ("squirrel_filtered", "res"): (4, 0.01, 0.5, 0.7, "given", "node", 0.8),
    ("squirrel_filtered", "nasc"): (4, 0.01, 0.5, 0.7, "given", "node", 0.8),
    ("squirrel_filtered", "sgformer"): (4, 0.01, 0.5, 0.7, "given", "node", 0.8),
    ("chameleon_filtered", "none"): (2, 0.005, 0.5, 0.6, "given", "node", 0.8),
    ("chameleon_filtered", "res"): (4, 0.01, 0.5, 0.7, "given", "node", 0.8),
    ("chameleon_filtered", "nasc"): (4, 0.01, 0.5, 0.7, "given", "node", 0.8),
    ("chameleon_filtered", "sgformer"): (4, 0.01, 0.5, 0.7, "given", "node", 0.8),
}

SEARCHED: dict[tuple[str, str], dict[str, Any]] = {
    key: _COMMON | dict(zip(_COLUMNS, row, strict=True)) for key, row in _ROWS.items()
}
