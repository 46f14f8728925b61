"""Loaded graphs, checked and brought into the one form that training takes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch_geometric.data import Data

from nasc_kernels.graph import Graph
from nasc_kernels.models.features import Features
from nasc_kernels.train.data.files import Contents, graphs_in
from nasc_kernels.train.data.inputs import Inputs, large_graph, small_graph, tensor_of
from nasc_kernels.train.data.known import KnownLabels, Relation
from nasc_kernels.train.data.options import DataSettings
from nasc_kernels.train.data.splits import PARTS, random_parts
from nasc_kernels.train.data.tasks import Task
from nasc_kernels.train.errors import InputError


@dataclass(frozen=True)
class OneGraph:
    """A target for each node of one graph. `masks` has `[nodes, splits]` for each part."""

    task: Task
    x: Features
    graph: Graph
    y: Tensor
    masks: dict[str, Tensor]
    weight: Tensor | None = None
    known: KnownLabels | None = None  # These features follow those of `x`.
    is_table: bool = False
    pooled = False

    @property
    def in_channels(self) -> int:
        return self.x.shape[1] + (0 if self.known is None else self.known.width)

    @property
    def num_splits(self) -> int:
        return self.masks["train"].size(1)

    @property
    def is_weighted(self) -> bool:
        return self.weight is not None

    def targets(self, part: str, split: int) -> Tensor:
        return self.y[self.masks[part][:, split]]

    def parts_of(self, split: int) -> Tensor:
        """For each row of a prediction, its index in `PARTS`, or -1."""
        parts = torch.full(self.y.shape[:1], -1, dtype=torch.int8)
        for index, part in enumerate(PARTS):
            parts[self.masks[part][:, split]] = index
        return parts

    def __str__(self) -> str:
        return f"{self.graph.num_targets:,} nodes, {self.graph.num_edges:,} edges"


@dataclass(frozen=True)
class ManyGraphs:
    """Graphs for each part, with a target for each node or, if `pooled`, for each graph."""

    task: Task
    parts: dict[str, list[Data]]
    pooled: bool
    in_file_order: Tensor  # What `parts_of` gives.
    num_splits = 1

    @property
    def in_channels(self) -> int:
        return self.parts["train"][0].x.size(1)

    @property
    def is_weighted(self) -> bool:
        return "edge_weight" in self.parts["train"][0]

    def targets(self, part: str, split: int) -> Tensor:
        return torch.cat([graph.y for graph in self.parts[part]])

    def parts_of(self, split: int) -> Tensor:
        return self.in_file_order

    def __str__(self) -> str:
        count = sum(map(len, self.parts.values()))
        return f"{count:,} graphs, a target for each {'graph' if self.pooled else 'node'}"


Problem = OneGraph | ManyGraphs


def prepare(contents: Contents, settings: DataSettings, task: Task | None = None) -> Problem:
    """Check what a loader gave, apply the settings, and make a split if there is none.

    `task` is that of a model that exists already. Without it, the targets tell the task.
    """
    if isinstance(contents, Data):
        return _one_graph(contents, settings, task)
    return _many_graphs(contents, settings, task)


def known_labels(data: Data, inputs: Inputs, task: Task, y: Tensor) -> KnownLabels | None:
    """The labels `y` as features, if the data's model takes them."""
    if (kinds := getattr(data, "relations", None)) is None:
        return None
    codes = task.codes(task.targets(y.reshape(len(y), -1)))
    return KnownLabels(codes, Relation(inputs.graph, inputs.weight), kinds)


def small_graphs(contents: Contents, settings: DataSettings) -> list[Data]:
    """Every graph of a list, in the file's order and without its targets."""
    graphs = []
    for name, data in graphs_in(contents):
        try:
            graphs.append(small_graph(data, settings))
        except InputError as error:
            raise InputError(f"in {name}, {error}") from None
    _check_widths(graphs, "x")
    if any("edge_weight" in graph for graph in graphs):
        for graph in (graph for graph in graphs if "edge_weight" not in graph):
            graph.edge_weight = torch.ones(graph.num_edges)
    return graphs


def _one_graph(data: Data, settings: DataSettings, task: Task | None) -> OneGraph:
    x, graph, weight = inputs = large_graph(data, settings)
    y, size = tensor_of(data, "y"), x.shape[0]
    if y.dim() not in (1, 2) or y.size(0) != size or not y.numel():
        raise InputError(f"y must have one row for each of the {size} nodes, got {list(y.shape)}")
    y = y.reshape(size, -1)
    if any(f"{part}_mask" in data for part in PARTS):
        masks = _given_masks(data, size)
    else:
        parts = random_parts(y, _is_labelled(y, settings), settings.seed)
        masks = {part: (parts == index)[:, None] for index, part in enumerate(PARTS)}
    used = torch.stack([mask.any(1) for mask in masks.values()]).any(0)
    is_named, is_table = getattr(data, "class_names", None) is not None, "layout" in data
    train, *held = (y[mask[:, 0]] for mask in masks.values())
    if task is not None:
        task = task.settled(y[used])
    elif is_table:
        may_rank = settings.metric is None and all((part != part[0]).any() for part in held)
        task = Task.of(y[used], settings.metric or ("accuracy" if is_named else "mae"))
        task = replace(task, out_channels=len(data.class_names)) if is_named else task
        task = task.for_table(train, may_rank)
    else:
        task = Task.of(y[used], settings.metric or ("accuracy" if is_named else None))
        task = task.scaled_for(train)
    known = known_labels(data, inputs, task, y)
    return OneGraph(task, x, graph, task.targets(y), masks, weight, known, is_table)


def _is_labelled(y: Tensor, settings: DataSettings) -> Tensor:
    """A row without a label has NaN, or -1 where the others are classes."""
    is_known = ~y.isnan().any(1)
    known = y[is_known]
    is_whole = not y.is_floating_point() or bool((known == known.round()).all())
    if settings.metric == "mae" or not is_whole or (known < -1).any():
        return is_known
    return is_known & (y >= 0).all(1)


def _many_graphs(contents: Contents, settings: DataSettings, task: Task | None) -> ManyGraphs:
    graphs = small_graphs(contents, settings)
    for graph, (name, data) in zip(graphs, graphs_in(contents), strict=True):
        try:
            graph.y = tensor_of(data, "y")
        except InputError as error:
            raise InputError(f"in {name}, {error}") from None
    pooled = any(graph.y.shape[:1] != graph.x.shape[:1] for graph in graphs)
    for graph in graphs:
        if graph.y.dim() > 2 or (pooled and graph.y.shape[:-1].numel() > 1) or not graph.y.numel():
            raise InputError(
                "y must have a row for each node in every graph, or one row in every graph; "
                f"got {list(graph.y.shape)} for a graph of {graph.num_nodes} nodes"
            )
        graph.y = graph.y.reshape(1 if pooled else graph.num_nodes, -1)
    _check_widths(graphs, "y")
    y, rows = torch.cat([g.y for g in graphs]), torch.tensor([g.y.size(0) for g in graphs])
    if isinstance(contents, dict):
        part_of = torch.tensor([at for at, part in enumerate(PARTS) for _ in contents[part]])
    else:
        strata = y if pooled else torch.zeros(len(graphs), 2)
        part_of = random_parts(strata, _is_labelled(strata, settings), settings.seed)
    by_row = part_of.repeat_interleave(rows).to(torch.int8)
    if task is None:
        task = Task.of(y[by_row >= 0], settings.metric).scaled_for(y[by_row == 0])
    task = task.settled(y[by_row >= 0])
    parts: dict[str, list[Data]] = {part: [] for part in PARTS}
    for graph, index in zip(graphs, part_of.tolist(), strict=True):
        if index >= 0:
            graph.y = task.targets(graph.y)
            parts[PARTS[index]].append(graph)
    return ManyGraphs(task, parts, pooled, by_row)


def _check_widths(graphs: list[Data], key: str) -> None:
    widths = sorted({graph[key].size(1) for graph in graphs})
    if len(widths) > 1:
        raise InputError(f"{key} must have the same columns in every graph, got {widths}")


def _given_masks(data: Data, size: int) -> dict[str, Tensor]:
    masks = {part: _mask(data, f"{part}_mask", size) for part in PARTS}
    counts = [mask.size(1) for mask in masks.values()]
    if set(counts) - {1, max(counts)}:
        raise InputError(f"the three masks must hold equally many splits, got {counts}")
    masks = {part: mask.expand(-1, max(counts)) for part, mask in masks.items()}
    train, val, test = masks.values()
    if (train & (val | test) | val & test).any():
        warnings.warn("some nodes are in two masks, which flatters the scores", stacklevel=2)
    return masks


def _mask(data: Data, key: str, size: int) -> Tensor:
    """`[nodes, splits]`, from booleans or from lists of node numbers."""
    stored = tensor_of(data, key)
    mask = stored[:, None] if stored.dim() == 1 else stored
    if stored.dim() == 2 and stored.size(0) != size:
        mask = stored.t()
    if mask.dim() != 2 or mask.size(0) != size or ((mask != 0) & (mask != 1)).any():
        if (listed := _from_lists(stored, size)) is None:
            raise InputError(
                f"{key} must hold True or False for each of the {size} nodes, or list different "
                f"node numbers below {size}; got {stored.dtype} of shape {list(stored.shape)}"
            )
        mask = listed
    if not mask.numel() or not mask.any(0).all():
        raise InputError(f"{key} selects no node in a split: mark at least one in each")
    return mask.bool()


def _from_lists(stored: Tensor, size: int) -> Tensor | None:
    """The mask of one list of node numbers, or of a row of them for each split."""
    lists = stored.reshape(1, -1) if stored.dim() < 2 or stored.size(1) == 1 else stored
    if stored.dtype == torch.bool or lists.dim() != 2:
        return None
    if not ((lists >= 0) & (lists < size) & (lists % 1 == 0)).all():
        return None
    mask = torch.zeros(len(lists), size, dtype=torch.bool).scatter_(1, lists.long(), True)
    return mask.t() if int(mask.sum()) == lists.numel() else None
