"""A trained model with its preparation."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.files import Contents, as_contents, load_file
from nasc_kernels.train.data.inputs import Inputs, large_graph
from nasc_kernels.train.data.preparation import Preparation
from nasc_kernels.train.data.problem import known_labels, prepare, small_graphs
from nasc_kernels.train.data.splits import PARTS
from nasc_kernels.train.data.tables.graph import ByFile, Tables, load_for_prediction
from nasc_kernels.train.data.tables.labels import is_labelled
from nasc_kernels.train.data.tables.links import Ends
from nasc_kernels.train.data.tasks import CLASSES, LABELS, Task
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.inference import Outputs, Wanted
from nasc_kernels.train.loop import checkpoint
from nasc_kernels.train.predict.passes import on_graph, on_small_graphs, with_known_labels
from nasc_kernels.train.predict.predictions import Predictions

PathLike = str | os.PathLike[str]


def load_predictor(path: PathLike, device: torch.device | str = "cpu") -> Predictor:
    """Open a checkpoint of `nasc-train` to predict with it on `device`."""
    return Predictor(checkpoint.load(Path(path).expanduser()), device)


class Predictor:
    """Prepares data as it was prepared for training, and runs `model` on it."""

    def __init__(self, stored: checkpoint.Stored, device: torch.device | str = "cpu") -> None:
        self.model = checkpoint.model_of(stored).to(device)
        self._settings, self._arguments = Settings(**stored["settings"]), stored["arguments"]
        self._kept = Preparation.from_dict(stored["preparation"])
        self._result = stored["runs"][-1] if stored["runs"] else {}
        if not stored["runs"]:
            warnings.warn("the model's training is unfinished: add --resume to it", stacklevel=3)

    def predict(
        self,
        nodes: PathLike | None = None,
        links: PathLike | None = None,
        *,
        data: PathLike | Data | Sequence[Data] | dict[str, Any] | None = None,
        embeddings: bool = False,
        alpha: bool = False,
        batch_size: int | None = None,
        id: str | None = None,
        source: str | None = None,
        target: str | None = None,
        link_weight: str | None = None,
        separator: ByFile = None,
        encoding: ByFile = None,
        decimal: ByFile = None,
        missing: Sequence[str] | None = None,
        dates: ByFile = None,
        sheet: ByFile = None,
        unknown_links: str | None = None,
    ) -> Predictions:
        """Predict for every node, or for every graph of a list.

        Args:
            nodes, links: Tables with the columns of the training tables. Such labels as the nodes
                have help to predict their neighbours.
            data: In their place, for a model that was not trained on tables: what `--data` takes,
                as a path or in memory.
            embeddings, alpha: Also give these.
            batch_size: The nodes at a time in layer-wise inference, or the graphs of a list. 0 runs
                all at once. By default only a large graph is run layer-wise.
            id, source, target, link_weight: Columns that have other names than in training.
            separator, encoding, decimal, dates, sheet: As the flags of `nasc-train`, whose values
                hold by default. `{"links": "utf-8"}` is for one file.
            missing, unknown_links: As those flags too.

        Raises:
            ValueError: In one line, for data that does not fit the model.
        """
        settings, kept, layout = self._settings, self._kept, self._kept.layout
        has_alpha = settings.model.endswith("nasc") and settings.skip == "nasc"
        if alpha and (not has_alpha or settings.alpha is None):
            raise InputError(f"this {settings.model} model has no α of NASC's: leave out --alpha")
        contents: Contents
        if layout is None:
            if data is None or nodes is not None or links is not None:
                raise InputError("the model was not trained on tables: give --data, and no tables")
            is_path = isinstance(data, str | os.PathLike)
            contents = load_file(_path(data)) if is_path else as_contents(data, "data")
        elif nodes is None or links is None or data is not None:
            raise InputError("the model was trained on tables: give --nodes and --links")
        else:
            ends = Ends(source, target, link_weight)
            written = {"separator": separator, "encoding": encoding, "decimal": decimal}
            written |= {"dates": dates, "sheet": sheet}
            tables = Tables(_path(nodes), _path(links), id, ends, unknown_links, missing, written)
            contents = load_for_prediction(tables, layout, settings, kept.class_names)
        kept = kept if kept.task.kind else self._from_labels(contents)
        is_same = kept.has_inputs_of(contents) and _has_labels_of(contents, kept)
        outputs, keys = self._run(contents, kept, is_same, Wanted(embeddings, alpha), batch_size)
        found = _predictions(outputs, keys, kept, is_same, self._result.get("leaning", 0.0))
        if layout is None or not isinstance(contents, Data):
            return found
        known = contents.y.numpy()
        if kept.class_names is not None:
            known = np.array([*kept.class_names, None], object)[known]
        return replace(found, known=known)

    def _from_labels(self, contents: Contents) -> Preparation:
        try:
            problem = prepare(contents, self._settings, self._kept.task)
        except InputError as error:
            raise InputError(
                f"a checkpoint of format version 1 takes its task from the data's labels: {error}"
            ) from None
        return replace(self._kept, task=problem.task, pooled=problem.pooled)

    def _run(
        self,
        contents: Contents,
        kept: Preparation,
        is_training_data: bool,
        wanted: Wanted,
        batch_size: int | None,
    ) -> tuple[Outputs, dict[str, np.ndarray]]:
        """The model's outputs, and the columns that say what each row is of."""
        settings = replace(self._settings, edge_weights=kept.is_weighted)

        def run(inputs: Inputs) -> Outputs:
            self._check(inputs.x.shape[1], kept.is_weighted and inputs.weight is None)
            return on_graph(self.model, inputs, settings, wanted, batch_size)

        if isinstance(contents, Data) and not (kept.pooled or settings.walk_steps):
            inputs = large_graph(contents, settings)
            if kept.layout is None:
                return run(inputs), {"node": np.arange(inputs.x.shape[0])}
            y, shown = contents.y, is_labelled(contents.y) & ~contents.holds_out
            if is_training_data and kept.labels is not None and kept.parts is not None:
                y, shown = kept.labels, kept.parts == 0
            keys = {kept.layout.id: contents.ids}
            if (known := known_labels(contents, inputs, kept.task, y)) is None:
                return run(inputs), keys
            if not shown.any():
                self._check_does_without(kept.layout.label, kept.task)
            return with_known_labels(run, inputs, known, shown), keys
        graphs = small_graphs(contents, settings)
        self._check(graphs[0].x.size(1), kept.is_weighted and "edge_weight" not in graphs[0])
        size = settings.batch_size if batch_size is None else batch_size
        outputs = on_small_graphs(self.model, graphs, kept.pooled, wanted, size)
        if kept.pooled:
            return outputs, {"graph": np.arange(len(graphs))}
        nodes = [np.arange(graph.num_nodes) for graph in graphs]
        graph_of = np.arange(len(graphs)).repeat(list(map(len, nodes)))
        return outputs, {"graph": graph_of, "node": np.concatenate(nodes)}

    def _check_does_without(self, label: str, task: Task) -> None:
        """Stop if most of what the model gains over a constant guess rests on known labels."""
        if not self._result:
            return
        best, blind, least = (self._result[f"val{k}"] for k in ("", "_without_labels", "_constant"))
        kept = (blind - least) / (best - least) if task.is_better(best, least) else 1.0
        text = (
            f"no node has a label in a column {label!r}, and without its neighbours' labels the "
            f"model's validation {task.metric} is {task.shown(blind)}, not {task.shown(best)}: "
            "fill in the labels that are known, or train with --no-neighbor-labels"
        )
        if kept < 0.25:
            raise InputError(text)
        if kept < 0.95:
            warnings.warn(text, stacklevel=4)

    def _check(self, features: int, lacks_weights: bool) -> None:
        if features != (trained := self._arguments["in_channels"]):
            raise InputError(f"the data has {features} features, and the model takes {trained}")
        if lacks_weights:
            raise InputError("the model was trained with edge weights: add edge_weight to the data")


def _path(path: Any) -> Path:
    return Path(path).expanduser()


def _has_labels_of(contents: Contents, kept: Preparation) -> bool:
    """Whether the labels that the model may read are those of its training, or are left out."""
    if kept.labels is None or kept.parts is None or not isinstance(contents, Data):
        return True
    now, before = (y[kept.parts <= 0].to(kept.labels.dtype) for y in (contents.y, kept.labels))
    return not is_labelled(now).any() or torch.allclose(now, before, 0, 0, equal_nan=True)


def _predictions(
    outputs: Outputs,
    keys: dict[str, np.ndarray],
    kept: Preparation,
    is_training_data: bool,
    leaning: float,
) -> Predictions:
    logits, task = outputs.logits, kept.task
    if not logits.isfinite().all():
        raise InputError("the model's results are not finite: some features are far too large")
    labels: Tensor | np.ndarray = logits.squeeze(1)
    chances = classes = split = score = None
    if task.kind == CLASSES:
        classes = np.arange(task.out_channels)
        if kept.class_names is not None:
            classes = np.array(kept.class_names[: task.out_channels], object)
        labels, chances = classes[task.decide(logits, leaning).numpy()], logits.softmax(1).numpy()
    elif task.kind == LABELS:
        labels, chances = (logits > 0).long(), logits.sigmoid().numpy()
    if is_training_data and kept.parts is not None and kept.test_targets is not None:
        split = np.array([*PARTS, None], object)[kept.parts.numpy()]
        score = task.score(logits[kept.parts == PARTS.index("test")], kept.test_targets)
    return Predictions(
        keys,
        "y" if kept.layout is None else kept.layout.label,
        np.asarray(labels),
        classes,
        chances,
        None if outputs.embeddings is None else outputs.embeddings.numpy(),
        torch.cat(outputs.alphas, dim=1).numpy() if outputs.alphas else None,
        split,
        task.metric,
        score,
    )
