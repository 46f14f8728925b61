"""Checkpoints of earlier format versions, each brought to the form of the next."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from nasc_kernels.train.data.tables.features import Column
from nasc_kernels.train.data.tables.layout import Layout
from nasc_kernels.train.data.tables.links import Ends
from nasc_kernels.train.data.tables.sources import Dialect, Habits
from nasc_kernels.train.data.tasks import Task

Stored = dict[str, Any]

_MISSING_IN_VERSION_2 = ["n/a", "na", "#n/a", "nan", "null", "none", "?", "-", "."]


def from_version_1(stored: Stored) -> Stored:
    """Version 1 used no edge weights, and kept neither curves nor anything about the data."""
    progress, settings = stored["progress"], stored["settings"] | {"edge_weights": False}
    if progress is not None:
        progress |= {"run": len(stored["runs"]), "best_weights": stored["state_dict"], "curves": []}
    task = Task("", stored["arguments"]["out_channels"], settings["metric"] or "")
    preparation = {"digest": "", "input_digest": "", "task": asdict(task), "pooled": False}
    preparation |= {"is_weighted": False, "class_names": None, "layout": None}
    curves: list[list[float]] = [[] for _ in stored["runs"]]
    return stored | {"settings": settings, "curves": curves, "preparation": preparation}


def from_version_2(stored: Stored) -> Stored:
    """Version 2 had no baselines, and less to say of tables."""
    preparation = {key: value for key, value in stored["preparation"].items() if key != "literal"}
    if preparation["layout"] is not None:
        preparation["layout"] = _layout(preparation["layout"]).as_dict()
    return stored | {"preparation": preparation, "baselines": None}


def _layout(old: Stored) -> Layout:
    """It read either the nodes' columns or their structure, and had one decimal mark for all."""
    columns = [Column(*each) for each in old["columns"]]
    columns = [each._replace(kind="text") if each.categories else each for each in columns]
    missing = _MISSING_IN_VERSION_2 if old["missing"] is None else old["missing"]
    ways = {each.name: old["decimal"] for each in columns if each.kind == "number"}
    habits = Habits(Dialect(decimal=old["decimal"], missing=missing), None, ways)
    is_structural = old["is_structural"]
    return Layout(
        id=old["id"],
        label=old["label"],
        split=None,
        ends=Ends(*old["ends"]),
        mean_weight=old["mean_weight"],
        columns=[] if is_structural else columns,
        link_columns=[],
        structure="positions" if is_structural else "none",
        scales=[(each.mean, max(each.spread, 1e-3)) for each in columns if is_structural],
        neighbor_labels=False,
        unknown_links="stop",
        habits={"nodes": habits, "links": habits},
    )
