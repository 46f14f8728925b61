"""The papers' test scores, and the settings beside which each may be shown."""

from __future__ import annotations

from nasc_kernels.train.config.presets import preset_for
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.datasets import CATALOGUE, PLANETOID


def _figures(names: str, rows: dict[str, tuple[float, ...]]) -> dict[tuple[str, str], float]:
    return {
        (row, name): figure
        for row, values in rows.items()
        for name, figure in zip(names.split(), values, strict=True)
    }


# By (row, data set). FDGATII's Table 2, then NASC's Tables 2, 1, 3, 5 and 6.
_PAPER = {
    **_figures(
        "cora citeseer pubmed chameleon cornell texas wisconsin",
        {
            "fdgatii": (87.79, 75.64, 90.35, 65.18, 82.43, 80.54, 86.27),
            "gcnii eq3": (88.49, 77.08, 89.57, 60.61, 74.86, 69.46, 74.12),
            "gcnii eq10": (88.01, 77.13, 90.30, 62.48, 76.49, 77.84, 81.57),
        },
    ),
    **_figures(
        "cora citeseer pubmed actor squirrel_filtered chameleon_filtered",
        {
            "gcn": (81.6, 71.6, 78.8, 30.1, 38.6, 41.3),
            "sgformer": (84.5, 72.6, 80.3, 37.9, 41.8, 44.9),
            "nasc gcn nasc": (83.7, 72.4, 80.1, 36.2, 43.7, 46.8),
            "sgformer-nasc gcn nasc": (85.1, 73.5, 80.9, 39.8, 43.9, 50.8),
        },
    ),
    **_figures(
        "flickr ogbn-arxiv reddit yelp ogbn-products",
        {
            "gcn": (50.90, 71.74, 92.78, 40.08, 75.64),
            "sage": (53.72, 71.49, 96.50, 63.03, 78.70),
            "nasc gcn res": (53.40, 72.86, 96.20, 63.40, 79.30),
            "nasc gcn nasc": (54.84, 73.24, 96.60, 64.38, 80.50),
        },
    ),
    **_figures(
        "ogbn-proteins amazon2m pokec ogbn-arxiv",
        {
            "gcn": (72.51, 83.90, 62.31, 71.74),
            "sgformer": (79.53, 89.09, 73.76, 72.63),
            "nasc gcn nasc": (80.53, 89.18, 75.02, 73.24),
            "sgformer-nasc gcn nasc": (80.46, 89.15, 74.74, 73.31),
        },
    ),
    **_figures("peptides-func peptides-struct", {"nasc gcn nasc": (70.79, 0.2440)}),
    **_figures("ogbn-arxiv", {"nasc gcn nasc dense": (73.18,)}),
    **_figures(
        "ppi",
        {
            "sage": (61.20,),
            "nasc sage res": (98.25,),
            "nasc sage nasc": (99.39,),
            "nasc sage nasc dense": (99.44,),
        },
    ),
}


def paper_figure(dataset: str | None, settings: Settings) -> float | None:
    """The published test score, if the paper ran this model, backbone, split and metric."""
    if dataset is None or settings.metric != CATALOGUE[dataset].metric:
        return None
    model, is_ii = settings.model, settings.model in ("fdgatii", "gcnii")
    if dataset in PLANETOID and settings.split != ("geom-gcn" if is_ii else "sgformer"):
        return None
    preset = preset_for(model, dataset, settings.skip, settings.split)
    # The FDGATII paper's figures are for a stated depth and equation.
    for name in {"fdgatii": ("layers", "variant"), "gcnii": ("layers",)}.get(model, ()):
        if getattr(settings, name) != preset.get(name, getattr(Settings, name)):
            return None
    row = [model, settings.variant] if model == "gcnii" else [model]
    if model.endswith("nasc"):
        row += [settings.backbone, settings.skip, *["dense"] * settings.dense]
    return _PAPER.get((" ".join(row), dataset))
