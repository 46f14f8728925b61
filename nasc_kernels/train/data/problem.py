"""Loaded graphs, checked and brought into the one form that training takes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.transforms import AddRandomWalkPE
from torch_geometric.utils import to_undirected

from nasc_kernels.graph import Graph
from nasc_kernels.models.features import Features, SparseFeatures
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.files import Contents
from nasc_kernels.train.data.splits import PARTS
from nasc_kernels.train.data.tasks import Task
from nasc_kernels.train.errors import InputError

_SPARSE_DENSITY = 0.1  # Features with a smaller share of non-zeros are stored sparse.


@dataclass(frozen=True)
class OneGraph:
    """A target for each node of one graph. `masks` has `[nodes, splits]` for each part."""

    task: Task
    x: Features
    graph: Graph
    y: Tensor
    masks: dict[str, Tensor]
    pooled = False

    @property
    def in_channels(self) -> int:
        return self.x.shape[1]

    @property
    def num_splits(self) -> int:
        return self.masks["train"].size(1)

    def __str__(self) -> str:
        return f"{self.graph.num_targets:,} nodes, {self.graph.num_edges:,} edges"


@dataclass(frozen=True)
class ManyGraphs:
    """Graphs for each part, with a target for each node or, if `pooled`, for each graph."""

    task: Task
    parts: dict[str, list[Data]]
    pooled: bool
    num_splits = 1

    @property
    def in_channels(self) -> int:
        return self.parts["train"][0].x.size(1)

    def __str__(self) -> str:
        count = sum(map(len, self.parts.values()))
        return f"{count:,} graphs, a target for each {'graph' if self.pooled else 'node'}"


Problem = OneGraph | ManyGraphs


def prepare(contents: Contents, settings: Settings) -> Problem:
    """Check what a loader gave, and apply the settings for edges, features and the metric."""
    if isinstance(contents, Data):
        return _one_graph(contents, settings)
    return _many_graphs(contents, settings)


def _one_graph(data: Data, settings: Settings) -> OneGraph:
    if settings.walk_steps:
        raise InputError("--walk-steps is for lists of small graphs: leave it out")
    x, graph = _structure(data, settings)
    y, size = _tensor(data, "y"), x.size(0)
    if y.dim() not in (1, 2) or y.size(0) != size or not y.numel():
        raise InputError(f"y must have one row for each of the {size} nodes, got {list(y.shape)}")
    y = y.reshape(size, -1)
    masks = {part: _mask(data, f"{part}_mask", size) for part in PARTS}
    counts = [mask.size(1) for mask in masks.values()]
    if set(counts) - {1, max(counts)}:
        raise InputError(f"the three masks must hold equally many splits, got {counts}")
    masks = {part: mask.expand(-1, max(counts)) for part, mask in masks.items()}
    train, val, test = masks.values()
    if (train & (val | test) | val & test).any():
        warnings.warn("some nodes are in two masks, which flatters the scores", stacklevel=2)
    task = Task.of(y[(train | val | test).any(1)], settings.metric)
    sparse = int(x.count_nonzero()) < _SPARSE_DENSITY * x.numel()
    return OneGraph(task, SparseFeatures(x) if sparse else x, graph, task.targets(y), masks)


def _many_graphs(contents: dict[str, list[Data]], settings: Settings) -> ManyGraphs:
    parts: dict[str, list[Data]] = {part: [] for part in PARTS}
    for part, stored in contents.items():
        for index, data in enumerate(stored):
            try:
                x, graph = _structure(data, settings)
                if settings.walk_steps:
                    x = torch.cat([x, _return_chances(graph, settings.walk_steps)], dim=1)
                parts[part].append(Data(x=x, edge_index=graph.edge_index, y=_tensor(data, "y")))
            except InputError as error:
                raise InputError(f"in {part} graph {index}, {error}") from None
    graphs = [graph for part in parts.values() for graph in part]
    pooled = any(graph.y.shape[:1] != graph.x.shape[:1] for graph in graphs)
    for graph in graphs:
        if graph.y.dim() > 2 or (pooled and graph.y.shape[:-1].numel() > 1) or not graph.y.numel():
            raise InputError(
                "y must have a row for each node in every graph, or one row in every graph; "
                f"got {list(graph.y.shape)} for a graph of {graph.num_nodes} nodes"
            )
        graph.y = graph.y.reshape(1 if pooled else graph.num_nodes, -1)
    for key in ("x", "y"):
        widths = sorted({graph[key].size(1) for graph in graphs})
        if len(widths) > 1:
            raise InputError(f"{key} must have the same columns in every graph, got {widths}")
    task = Task.of(torch.cat([graph.y for graph in graphs]), settings.metric)
    for graph in graphs:
        graph.y = task.targets(graph.y)
    return ManyGraphs(task, parts, pooled)


def _return_chances(graph: Graph, steps: int) -> Tensor:
    """For walks of 1 to `steps` random steps from each node, the chance of ending there."""
    data = Data(edge_index=graph.edge_index, num_nodes=graph.num_targets)
    return AddRandomWalkPE(steps)(data).random_walk_pe


def _tensor(data: Data, key: str) -> Tensor:
    if key not in data:
        raise InputError(
            f"the data has no {key}: add it. A graph needs x, edge_index and y, "
            "and a single graph also train_mask, val_mask and test_mask"
        )
    value = data[key]
    if not isinstance(value, Tensor) or value.is_complex():
        raise InputError(f"{key} must be a tensor of real numbers, got {type(value).__name__}")
    return value.detach().to_dense()


def _structure(data: Data, settings: Settings) -> tuple[Tensor, Graph]:
    x, edge_index = _tensor(data, "x").float(), _tensor(data, "edge_index")
    if x.dim() != 2 or not x.numel():
        raise InputError(f"x must have shape [nodes, features], got {list(x.shape)}")
    if not torch.stack(x.aminmax()).isfinite().all():
        node = int((~x.isfinite()).nonzero()[0, 0])
        raise InputError(f"x holds NaN or inf at node {node}: fill in the missing values")
    if settings.features == "sum":
        x = torch.nn.functional.normalize(x, p=1)
    if "edge_weight" in data:
        warnings.warn("the trainer does not use the data's edge_weight", stacklevel=2)
    if edge_index.dtype in (torch.uint8, torch.int8, torch.int16):
        edge_index = edge_index.int()
    try:
        graph = Graph(edge_index, x.size(0))
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"{error}: store edges as two rows of integers, numbering the rows of x from 0"
        ) from None
    if settings.edges == "flipped":
        graph = Graph(edge_index.flip(0), x.size(0))
    elif settings.edges == "undirected":
        graph = Graph(to_undirected(graph.edge_index, num_nodes=x.size(0)), x.size(0))
    return x, graph


def _mask(data: Data, key: str, size: int) -> Tensor:
    stored = _tensor(data, key)
    mask = stored[:, None] if stored.dim() == 1 else stored
    if stored.dim() == 2 and stored.size(0) != size:
        mask = stored.t()
    if mask.dim() != 2 or mask.size(0) != size or ((mask != 0) & (mask != 1)).any():
        raise InputError(
            f"{key} must hold True or False for each of the {size} nodes, as [nodes] or "
            f"[nodes, splits], not node ids; got {stored.dtype} of shape {list(stored.shape)}"
        )
    if not mask.numel() or not mask.any(0).all():
        raise InputError(f"{key} selects no node in a split: mark at least one in each")
    return mask.bool()
