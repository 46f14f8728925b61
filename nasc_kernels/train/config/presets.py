"""The settings for each model and data set, and the papers' figures."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from nasc_kernels.train.config.searched import SEARCHED
from nasc_kernels.train.config.settings import Settings, flag_of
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
_GRAPHS: Preset = {**_LARGE, "layers": 6, "norm": "batch", "dropout": 0.1, "batch_size": 200}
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
    "flickr": {**_LARGE, "norm": "batch"},
    **dict.fromkeys(("reddit", "yelp", "ogbn-products", "ogbn-proteins", "amazon2m"), _SAMPLED),
    **dict.fromkeys(("peptides-func", "peptides-struct"), _GRAPHS),
}
_PARTITION_SIZE = 100_000  # nodes, where SGFormer+NASC takes the place of sampled blocks


def _figures(names: str, **rows: tuple[float, ...]) -> dict[tuple[str, str], float]:
    return {
        (row, name): figure
        for row, values in rows.items()
        for name, figure in zip(names.split(), values, strict=True)
    }


# By (row, data set). FDGATII's Table 2, then NASC's Tables 2, 1, 3, 5 and 6.
_PAPER = {
    **_figures(
        " ".join(_II_ROWS),
        fdgatii=(87.79, 75.64, 90.35, 65.18, 82.43, 80.54, 86.27),
        eq3=(88.49, 77.08, 89.57, 60.61, 74.86, 69.46, 74.12),
        eq10=(88.01, 77.13, 90.30, 62.48, 76.49, 77.84, 81.57),
    ),
    **_figures(
        "cora citeseer pubmed actor squirrel_filtered chameleon_filtered",
        none=(81.6, 71.6, 78.8, 30.1, 38.6, 41.3),
        nasc=(83.7, 72.4, 80.1, 36.2, 43.7, 46.8),
        sgformer=(85.1, 73.5, 80.9, 39.8, 43.9, 50.8),
    ),
    **_figures(
        "flickr ogbn-arxiv reddit yelp ogbn-products",
        none=(50.90, 71.74, 92.78, 40.08, 75.64),
        res=(53.40, 72.86, 96.20, 63.40, 79.30),
        nasc=(54.84, 73.24, 96.60, 64.38, 80.50),
    ),
    **_figures("ogbn-proteins amazon2m", none=(72.51, 83.90), nasc=(80.53, 89.18)),
    **_figures("ogbn-proteins amazon2m ogbn-arxiv", sgformer=(80.46, 89.15, 73.31)),
    **_figures("peptides-func peptides-struct ppi", nasc=(70.79, 0.2440, 99.39)),
    **_figures("ppi", res=(98.25,), dense=(99.44,)),
    **_figures("ogbn-arxiv", dense=(73.18,)),
}


def resolve(dataset: str | None, flags: dict[str, Any]) -> Settings:
    """The preset for a data set of the catalogue, or for none, with `flags` laid over it."""
    model = flags.get("model", Settings.model)
    for entry in fields(Settings):
        if entry.name in flags and model not in entry.metadata["models"]:
            users = " and ".join(entry.metadata["models"])
            raise InputError(f"{flag_of(entry.name)} is for {users}: leave it out for {model}")
    if "split" in flags and dataset not in PLANETOID:
        raise InputError("--split is for Cora, CiteSeer and PubMed: leave it out")
    preset = _preset(model, dataset, flags.get("skip", Settings.skip))
    if dataset is not None:
        preset["metric"] = CATALOGUE[dataset].metric
    if "fanout" in flags:
        preset["layers"] = len(flags["fanout"])
    return Settings(**{**preset, **flags})


def paper_figure(dataset: str | None, settings: Settings) -> float | None:
    """The published test score of this model on this data set, if split and metric are alike."""
    if dataset is None or settings.metric != CATALOGUE[dataset].metric:
        return None
    preset = _preset(settings.model, dataset, settings.skip)
    # The FDGATII paper's figures are for a stated depth and equation.
    fixed = {"fdgatii": ("layers", "variant"), "gcnii": ("layers",)}.get(settings.model, ())
    for name in ("split", *fixed):
        if getattr(settings, name) != preset.get(name, getattr(Settings, name)):
            return None
    with_nasc = settings.skip == "nasc"
    row = {
        "fdgatii": "fdgatii",
        "gcnii": settings.variant,
        "nasc": "dense" if with_nasc and settings.dense else settings.skip,
        "sgformer-nasc": "sgformer" if with_nasc else "",
    }[settings.model]
    return _PAPER.get((row, dataset))


def _preset(model: str, dataset: str | None, skip: str) -> Preset:
    general = _NASC.get(dataset or "", {})
    if model in ("nasc", "sgformer-nasc"):
        row = skip if model == "nasc" else "sgformer"
        preset = {**general, **SEARCHED.get((dataset or "", row), {})}
        if model == "sgformer-nasc" and general is _SAMPLED:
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
    elif not (model == "gcnii" and general is _SAMPLED):
        kept = ("batch_size", "epochs", "patience", "edges")
        preset |= {name: general[name] for name in kept if name in general}
    return preset
