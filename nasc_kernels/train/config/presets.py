"""The settings for each model and data set."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from nasc_kernels.train.config.searched import searched
from nasc_kernels.train.config.settings import PLAIN, SGFORMERS, Settings, applies, flag_of
from nasc_kernels.train.data.datasets import CATALOGUE, PLANETOID
from nasc_kernels.train.errors import InputError

Preset = dict[str, Any]

# The FDGATII paper's protocol, and its settings for each data set.
_II_PROTOCOL: Preset = {"alpha": 0.1, "layers": 2, "epochs": 1500, "select": "loss"}
_II_COLUMNS = ("variant", "hidden", "layers", "alpha", "theta", "weight_decay")
_II_ROWS = {
    "cora": ("eq3", 64, 2, 0.2, 0.5, 1e-4),
    "citeseer": ("eq10", 128, 1, 0.5, 0.5, 5e-6),
    "pubmed": ("eq3", 64, 2, 0.1, 0.5, 5e-6),
    "chameleon": ("none", 64, 1, 0.2, 1.5, 5e-4),
    "cornell": ("eq10", 128, 1, 0.5, 1.0, 1e-3),
    "texas": ("eq10", 64, 2, 0.5, 1.5, 1e-4),
    "wisconsin": ("eq10", 128, 1, 0.5, 1.0, 5e-4),
}
_GCNII_LAYERS = dict(zip(_II_ROWS, (64, 64, 64, 8, 16, 32, 16), strict=True))

# The NASC paper gives settings for ogbn-arxiv and PPI, and the model of its Table 4 for
# ogbn-products. The other entries only keep a data set's size or task workable.
_LARGE: Preset = {"hidden": 256, "weight_decay": 0.0, "lr": 0.003}
_SAMPLED: Preset = {**_LARGE, "backbone": "sage", "batch_size": 4096, "epochs": 100, "patience": 20}
_PEPTIDES: Preset = {  # The tuned GCN of Tönshoff et al., on which the paper's Table 5 builds.
    **{"hidden": 235, "layers": 6, "norm": "batch", "dropout": 0.1, "act": "gelu"},
    **{"walk_steps": 20, "head_layers": 3, "batch_size": 200, "epochs": 250, "patience": 0},
    **{"optimizer": "adamw", "lr": 0.001, "weight_decay": 0.0},
    **{"schedule": "cosine", "warmup": 5, "clip": 1.0},
}
_BINARY: Preset = {"norm": "batch", "dropout": 0.2, "weight_decay": 0.0, "backbone": "sage"}
_NASC: dict[str, Preset] = {
    "generated": {"epochs": 100, "patience": 30},
    "pubmed": {"alpha": None, "features": "sum", "runs": 5},
    "photo": {"alpha": None},
    "computers": {"alpha": None},
    "tolokers": _BINARY,
    "minesweeper": _BINARY,
    "deezer": {"edges": "undirected"},
    "ogbn-arxiv": {
        "layers": 6,
        "hidden": 716,
        "norm": "batch",
        "dropout": 0.48,
        "lr": 0.00136,
        "weight_decay": 0.0,
        "edges": "undirected",
        "epochs": 1000,
    },
    "ppi": {
        "layers": 6,
        "hidden": 2048,
        "dense": True,
        "backbone": "sage",
        "dropout": 0.4,
        "weight_decay": 0.0,
        "batch_size": 1,
        "epochs": 1000,
    },
    "pokec": {**_SAMPLED, "edges": "undirected"},
    "flickr": {**_LARGE, "norm": "batch"},
    **dict.fromkeys(("reddit", "yelp", "ogbn-products", "ogbn-proteins", "amazon2m"), _SAMPLED),
    **dict.fromkeys(("peptides-func", "peptides-struct"), _PEPTIDES),
}
_PARTITION_SIZE = 100_000  # nodes, where SGFormer+NASC takes the place of sampled blocks


# The global branch as the SGFormer paper runs it on graphs of medium size.
_MEDIUM_SGFORMER: Preset = {
    **dict.fromkeys(("global_norm", "global_act", "global_values"), False),
    **{"global_scaling": "matrix", "global_residual": 0.0, "global_weight_decay": 1e-3},
}
_SEARCH_PROTOCOL: Preset = {"edges": "undirected", "epochs": 300, "patience": 100}


def resolve(dataset: str | None, flags: dict[str, Any]) -> Settings:
    """The preset for a data set of the catalogue, or for none, with `flags` laid over it."""
    model = flags.get("model", Settings.model)
    for entry in fields(Settings):
        if entry.name in flags and model not in entry.metadata["models"]:
            users = " and ".join(entry.metadata["models"])
            raise InputError(f"{flag_of(entry.name)} is for {users}: leave it out for {model}")
    if "split" in flags and dataset not in PLANETOID:
        raise InputError("--split is for Cora, CiteSeer and PubMed: leave it out")
    skip, split = flags.get("skip", Settings.skip), flags.get("split", Settings.split)
    preset = preset_for(model, dataset, skip, split)
    if dataset is not None:
        preset["metric"] = CATALOGUE[dataset].metric
    if "fanout" in flags:
        preset["layers"] = len(flags["fanout"])
    return Settings(**{**preset, **flags})


def before_search(model: str) -> Preset:
    """What the searched presets have in common, and where their search began."""
    preset = _SEARCH_PROTOCOL | (_MEDIUM_SGFORMER if model in SGFORMERS else {})
    return preset | ({"layers": 2, "head_layers": 0} if model in PLAIN else {})


def preset_for(model: str, dataset: str | None, skip: str, split: str) -> Preset:
    general = _NASC.get(dataset or "", {})
    is_sampled = general.get("batch_size") == _SAMPLED["batch_size"]
    if not applies("theta", model):
        row = skip if model == "nasc" and skip != "nasc" else model
        row = "gcn" if row in ("sage", "none") else row  # These two had no search of their own.
        if (found := searched(dataset, split, row)) is not None:
            return before_search(model) | found | ({"runs": 5} if dataset in PLANETOID else {})
        preset = {name: value for name, value in general.items() if applies(name, model)}
        if model in PLAIN:
            preset = {"layers": 2, "head_layers": 0} | preset
        if model in SGFORMERS and is_sampled:
            preset["batch_size"] = _PARTITION_SIZE
        return preset
    preset = dict(_II_PROTOCOL)
    if dataset in _II_ROWS:
        preset |= zip(_II_COLUMNS, _II_ROWS[dataset], strict=True)
        # On the directed web graphs a page gathers from the pages that it links to.
        preset |= {"split": "geom-gcn"} if dataset in PLANETOID else {"edges": "flipped"}
        preset["features"] = "sum"
        if model == "gcnii":
            preset |= {"variant": "eq3", "hidden": 64, "layers": _GCNII_LAYERS[dataset]}
    elif not (model == "gcnii" and is_sampled):
        kept = ("batch_size", "epochs", "patience", "edges")
        preset |= {name: general[name] for name in kept if name in general}
    return preset
