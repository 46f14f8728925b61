"""The ways in which data reaches a model: whole, as sampled blocks, as partitions, as graphs."""

from __future__ import annotations

import copy
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Batch, Data
from torch_geometric.nn import global_mean_pool

from nasc_kernels.graph import Graph
from nasc_kernels.models import FDGATII, NASC
from nasc_kernels.train.config.settings import DEFAULT_FANOUT, Settings
from nasc_kernels.train.data.problem import ManyGraphs, OneGraph, Problem
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.inference import infer_layerwise
from nasc_kernels.train.sampler import NeighborSampler

Predictions = tuple[Tensor, Tensor]  # Logits and their targets, on one device.


class Feed(Protocol):
    """An epoch deals out `items(split)` in batches, and each goes through `forward`."""

    gcn_norm: bool  # Whether the feed brings the GCN matrix, so that layers must not normalise.

    def items(self, split: int) -> Tensor: ...

    def forward(self, model: Module, items: Tensor, split: int) -> Predictions: ...

    def predict(self, model: Module, part: str, split: int) -> Predictions:
        """Exact predictions for "val" or "test"."""


def make_feed(
    problem: Problem, settings: Settings, device: torch.device, data_on_device: bool = False
) -> Feed:
    """Choose the feed. Mini-batches are drawn in host memory unless `data_on_device`."""
    if isinstance(problem, ManyGraphs):
        if settings.fanout is not None:
            raise InputError("--fanout samples within one graph: leave it out for lists of graphs")
        return GraphBatches(problem, settings, device)
    if not settings.batch_size:
        return WholeGraph(problem, device)
    if settings.model == "gcnii":
        raise InputError("gcnii trains on the whole graph: leave out --batch-size")
    kind = Partitions if settings.model == "sgformer-nasc" else SampledBlocks
    return kind(problem, settings, device, device if data_on_device else torch.device("cpu"))


class _Nodes:
    """One graph's features and targets, kept on the device `home`."""

    gcn_norm = False

    def __init__(self, problem: OneGraph, home: torch.device) -> None:
        self.x, self.y = problem.x.to(home), problem.y.to(home)
        self.masks = {part: mask.to(home) for part, mask in problem.masks.items()}

    def items(self, split: int) -> Tensor:
        return self._nodes_of("train", split)

    def predict(self, model: Module, part: str, split: int) -> Predictions:
        nodes = self._nodes_of(part, split)
        return self._all_logits(model)[nodes], self.y[nodes]

    def _nodes_of(self, part: str, split: int) -> Tensor:
        return self.masks[part][:, split].nonzero()[:, 0]

    def _all_logits(self, model: Module) -> Tensor:
        raise NotImplementedError


class WholeGraph(_Nodes):
    def __init__(self, problem: OneGraph, device: torch.device) -> None:
        super().__init__(problem, device)
        self.graph = problem.graph.to(device)

    def forward(self, model: Module, items: Tensor, split: int) -> Predictions:
        return self._all_logits(model).index_select(0, items), self.y[items]

    def _all_logits(self, model: Module) -> Tensor:
        return model(self.x, self.graph)


class SampledBlocks(_Nodes):
    def __init__(
        self, problem: OneGraph, settings: Settings, device: torch.device, home: torch.device
    ) -> None:
        super().__init__(problem, home)
        self.gcn_norm = settings.model == "nasc" and settings.backbone == "gcn"
        self.sampler = NeighborSampler(problem.graph.to(home), gcn_norm=self.gcn_norm)
        self.fanout = settings.fanout or (DEFAULT_FANOUT,) * settings.layers
        self.batch_size, self.device = settings.batch_size, device

    def forward(self, model: Module, items: Tensor, split: int) -> Predictions:
        nodes, graphs, weights = self.sampler.sample(items, self.fanout).to(self.device)
        return model(self.x[nodes].to(self.device), graphs, weights), self.y[items].to(self.device)

    def _all_logits(self, model: Module) -> Tensor:
        assert isinstance(model, NASC | FDGATII)
        return infer_layerwise(model, self.x, self.sampler, self.batch_size)


class Partitions(_Nodes):
    """Random sets of nodes with the edges among them. Unlabelled nodes take part too."""

    def __init__(
        self, problem: OneGraph, settings: Settings, device: torch.device, home: torch.device
    ) -> None:
        super().__init__(problem, home)
        self.graph, self.device = problem.graph.to(home), device
        self.sampler = NeighborSampler(self.graph)

    def items(self, split: int) -> Tensor:
        return torch.arange(self.sampler.num_nodes, device=self.y.device)

    def forward(self, model: Module, items: Tensor, split: int) -> Predictions:
        logits = model(self.x[items].to(self.device), self.sampler.subgraph(items).to(self.device))
        labelled = self.masks["train"][items, split]
        return logits[labelled.to(self.device)], self.y[items[labelled]].to(self.device)

    def _all_logits(self, model: Module) -> Tensor:
        # Attention is over all nodes, so the model goes to the graph, which may not fit the GPU.
        if self.device != self.y.device:
            model = copy.deepcopy(model).to(self.y.device)
        return model(self.x, self.graph)


class GraphBatches:
    gcn_norm = False

    def __init__(self, problem: ManyGraphs, settings: Settings, device: torch.device) -> None:
        self.problem, self.settings, self.device = problem, settings, device

    def items(self, split: int) -> Tensor:
        return torch.arange(len(self.problem.parts["train"]))

    def forward(self, model: Module, items: Tensor, split: int) -> Predictions:
        return self._run(model, [self.problem.parts["train"][item] for item in items.tolist()])

    def predict(self, model: Module, part: str, split: int) -> Predictions:
        graphs = self.problem.parts[part]
        size = self.settings.batch_size or len(graphs)
        batches = [self._run(model, graphs[at : at + size]) for at in range(0, len(graphs), size)]
        logits, targets = zip(*batches, strict=True)
        return torch.cat(logits), torch.cat(targets)

    def _run(self, model: Module, graphs: list[Data]) -> Predictions:
        batch = Batch.from_data_list(graphs).to(self.device)
        within = {"batch": batch.batch} if self.settings.model == "sgformer-nasc" else {}
        logits = model(batch.x, Graph(batch.edge_index, batch.num_nodes), **within)
        if self.problem.pooled:  # The mean commutes with the models' last, linear layer.
            logits = global_mean_pool(logits, batch.batch, len(graphs))
        return logits, batch.y
