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
from nasc_kernels.train.data.identity import INPUTS, digest
from nasc_kernels.train.data.inputs import large_graph
from nasc_kernels.train.data.preparation import Preparation
from nasc_kernels.train.data.problem import prepare, small_graphs
from nasc_kernels.train.data.splits import PARTS
from nasc_kernels.train.data.tables.graph import Tables, load_for_prediction
from nasc_kernels.train.data.tables.links import Ends
from nasc_kernels.train.data.tables.reading import Dialect
from nasc_kernels.train.data.tasks import CLASSES, LABELS
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.inference import Outputs, Wanted
from nasc_kernels.train.loop import checkpoint
from nasc_kernels.train.predict.passes import on_graph, on_small_graphs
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
        self._kept = stored["preparation"] and Preparation.from_dict(stored["preparation"])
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
        separator: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        missing: Sequence[str] | None = None,
    ) -> Predictions:
        """Predict for every node, or for every graph of a list. Labels are not needed.

        Args:
            nodes, links: Tables with the columns of the training tables.
            data: In their place, for a model that was not trained on tables: what `--data` takes,
                as a path or in memory.
            embeddings, alpha: Also give these.
            batch_size: The nodes at a time in layer-wise inference, or the graphs of a list. 0 runs
                all at once. By default only a large graph is run layer-wise.
            id, source, target, link_weight: Columns that have other names than in training.
            separator, encoding, decimal, missing: As the flags of `nasc-train`.

        Raises:
            ValueError: In one line, for data that does not fit the model.
        """
        settings, layout = self._settings, None if self._kept is None else self._kept.layout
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
            ends, dialect = (
                Ends(source, target, link_weight),
                Dialect(separator, encoding, decimal, missing),
            )
            tables = Tables(_path(nodes), _path(links), id, ends, dialect)
            contents = load_for_prediction(tables, layout, settings)
        kept = self._kept or self._from_labels(contents)
        outputs, keys = self._run(contents, kept, Wanted(embeddings, alpha), batch_size)
        return _predictions(outputs, keys, kept, digest(contents, INPUTS) == kept.input_digest)

    def _from_labels(self, contents: Contents) -> Preparation:
        try:
            problem = prepare(contents, self._settings, literal=True)
        except InputError as error:
            raise InputError(
                f"a checkpoint of format version 1 takes its task from the data's labels: {error}"
            ) from None
        return replace(Preparation.of(contents, problem, True), input_digest="")

    def _run(
        self, contents: Contents, kept: Preparation, wanted: Wanted, batch_size: int | None
    ) -> tuple[Outputs, dict[str, np.ndarray]]:
        """The model's outputs, and the columns that say what each row is of."""
        settings = replace(self._settings, edge_weights=kept.is_weighted)
        if isinstance(contents, Data) and not (kept.pooled or settings.walk_steps):
            inputs = large_graph(contents, settings)
            self._check(inputs.x.shape[1], kept.is_weighted and inputs.weight is None)
            keys = {"node": np.arange(inputs.x.shape[0])}
            if kept.layout is not None:
                keys = {kept.layout.id: contents.ids}
            return on_graph(self.model, inputs, settings, wanted, batch_size), keys
        graphs = small_graphs(contents, settings)
        self._check(graphs[0].x.size(1), kept.is_weighted and "edge_weight" not in graphs[0])
        size = settings.batch_size if batch_size is None else batch_size
        outputs = on_small_graphs(self.model, graphs, kept.pooled, wanted, size)
        if kept.pooled:
            return outputs, {"graph": np.arange(len(graphs))}
        nodes = [np.arange(graph.num_nodes) for graph in graphs]
        graph_of = np.arange(len(graphs)).repeat(list(map(len, nodes)))
        return outputs, {"graph": graph_of, "node": np.concatenate(nodes)}

    def _check(self, features: int, lacks_weights: bool) -> None:
        if features != (trained := self._arguments["in_channels"]):
            raise InputError(f"the data has {features} features, and the model takes {trained}")
        if lacks_weights:
            raise InputError("the model was trained with edge weights: add edge_weight to the data")


def _path(path: Any) -> Path:
    return Path(path).expanduser()


def _predictions(
    outputs: Outputs, keys: dict[str, np.ndarray], kept: Preparation, is_training_data: bool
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
        labels, chances = classes[logits.argmax(1).numpy()], logits.softmax(1).numpy()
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
