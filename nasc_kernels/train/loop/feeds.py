"""The ways in which data reaches a model: whole, as sampled blocks, as partitions, as graphs."""

from __future__ import annotations

import copy
import itertools
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Batch as DataBatch
from torch_geometric.data import Data
from torch_geometric.nn import global_mean_pool

from nasc_kernels.graph import Graph
from nasc_kernels.graph.graph import moved
from nasc_kernels.models.features import Features
from nasc_kernels.models.stack import Stack
from nasc_kernels.train.config.settings import DEFAULT_FANOUT, SGFORMERS, Settings
from nasc_kernels.train.data.known import beside, hidden_for_an_epoch
from nasc_kernels.train.data.problem import ManyGraphs, OneGraph, Problem
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.inference import infer_together
from nasc_kernels.train.loop.prefetch import Carrier
from nasc_kernels.train.ranks import Ranks
from nasc_kernels.train.sampler import NeighborSampler

Predictions = tuple[Tensor, Tensor]  # Logits and their targets, on one device.


class Batch(NamedTuple):
    """What one step needs, on the model's device."""

    inputs: tuple[Any, ...]  # The model's arguments.
    y: Tensor
    rows: Tensor | None = None  # Those of the logits that `y` is for, if not all.
    graph_of: Tensor | None = None  # In a batch of graphs, each node's.


class Feed(Protocol):
    """An epoch deals out `items(split)` in batches. Each is loaded, then goes through `forward`."""

    gcn_norm: bool  # Whether the feed brings the GCN matrix, so that layers must not normalise.
    loads_on_host: bool  # Whether `load` works on the CPU, and so can run beside a GPU.

    def items(self, split: int) -> Tensor: ...

    def begin_epoch(self, items: Tensor, split: int, generator: torch.Generator) -> Tensor:
        """Those of `items` that this epoch learns from."""

    def load(self, items: Tensor, split: int, carry: Carrier) -> Batch:
        """It may draw from torch's generator for the data's device, and from no other."""

    def forward(self, model: Module, batch: Batch) -> Predictions: ...

    def predict(
        self, model: Module, part: str, split: int, ranks: Ranks, shows_labels: bool = True
    ) -> Predictions:
        """Exact predictions for "val" or "test". The processes share the work where they can."""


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
    kind = Partitions if settings.model in SGFORMERS else SampledBlocks
    return kind(problem, settings, device, device if data_on_device else torch.device("cpu"))


class _Nodes:
    """One graph's features, weights and targets, kept on the device `home`."""

    gcn_norm = False

    def __init__(self, problem: OneGraph, home: torch.device) -> None:
        self.x, self.y = problem.x.to(home), problem.y.to(home)
        self.weight = None if problem.weight is None else problem.weight.to(home)
        self.masks = {part: mask.to(home) for part, mask in problem.masks.items()}
        self.loads_on_host = home.type == "cpu"
        self._own, self._known = self.x, problem.known and problem.known.to(home)
        self._scored = self.masks["train"]  # The nodes whose loss counts in this epoch.
        if self._known is not None:  # Tables have one split.
            self._all_shown = self._known.features(self._scored[:, 0])

    def items(self, split: int) -> Tensor:
        return self._nodes_of("train", split)

    def begin_epoch(self, items: Tensor, split: int, generator: torch.Generator) -> Tensor:
        if self._known is None:
            return items
        hidden = hidden_for_an_epoch(self._nodes_of("train", split), generator)
        shown = self.masks["train"].index_fill(0, hidden, False)
        self._scored = self.masks["train"] & ~shown
        self.x = beside(self._own, self._known.features(shown[:, split]))
        return hidden

    def forward(self, model: Module, batch: Batch) -> Predictions:
        logits = model(*batch.inputs)
        return logits if batch.rows is None else logits.index_select(0, batch.rows), batch.y

    def predict(
        self, model: Module, part: str, split: int, ranks: Ranks, shows_labels: bool = True
    ) -> Predictions:
        if self._known is not None:
            self.x = beside(self._own, self._all_shown * shows_labels)
        nodes = self._nodes_of(part, split)
        return self._all_logits(model, ranks)[nodes], self.y[nodes]

    def _features(self, nodes: Tensor, carry: Carrier) -> Features:
        return (
            carry.rows(self.x, nodes) if isinstance(self.x, Tensor) else self.x[nodes]._moved(carry)
        )

    def _nodes_of(self, part: str, split: int) -> Tensor:
        return self.masks[part][:, split].nonzero()[:, 0]

    def _all_logits(self, model: Module, ranks: Ranks) -> Tensor:
        raise NotImplementedError


class WholeGraph(_Nodes):
    def __init__(self, problem: OneGraph, device: torch.device) -> None:
        super().__init__(problem, device)
        self.graph = problem.graph.to(device)

    def load(self, items: Tensor, split: int, carry: Carrier) -> Batch:
        return Batch((self.x, self.graph, self.weight), self.y[items], items)

    def _all_logits(self, model: Module, ranks: Ranks) -> Tensor:
        return model(self.x, self.graph, self.weight)


class SampledBlocks(_Nodes):
    def __init__(
        self, problem: OneGraph, settings: Settings, device: torch.device, home: torch.device
    ) -> None:
        super().__init__(problem, home)
        if settings.neighbors == "sym":
            raise InputError("a block lacks the degrees for --neighbors sym: use mean or own")
        self.gcn_norm = "gcn" in (settings.model, settings.model == "nasc" and settings.backbone)
        self.sampler = NeighborSampler(
            problem.graph.to(home), gcn_norm=self.gcn_norm, edge_weight=self.weight
        )
        self.fanout = settings.fanout or (DEFAULT_FANOUT,) * settings.layers
        self.batch_size = settings.batch_size

    def load(self, items: Tensor, split: int, carry: Carrier) -> Batch:
        nodes, graphs, weights = self.sampler.sample(items, self.fanout)
        graphs = [moved(graph, carry) for graph in graphs]
        weights = [None if weight is None else carry(weight) for weight in weights]
        return Batch((self._features(nodes, carry), graphs, weights), carry.rows(self.y, items))

    def _all_logits(self, model: Module, ranks: Ranks) -> Tensor:
        assert isinstance(model, Stack)
        return infer_together(model, self.x, self.sampler, self.batch_size, ranks).logits


class Partitions(_Nodes):
    """Random sets of nodes with the edges among them. Unlabelled nodes take part too."""

    def __init__(
        self, problem: OneGraph, settings: Settings, device: torch.device, home: torch.device
    ) -> None:
        super().__init__(problem, home)
        self.graph, self.device = problem.graph.to(home), device
        self.sampler = NeighborSampler(self.graph, edge_weight=self.weight)

    def items(self, split: int) -> Tensor:
        return torch.arange(self.sampler.num_nodes, device=self.y.device)

    def begin_epoch(self, items: Tensor, split: int, generator: torch.Generator) -> Tensor:
        super().begin_epoch(items, split, generator)
        return items

    def load(self, items: Tensor, split: int, carry: Carrier) -> Batch:
        graph, weight = self.sampler.weighted_subgraph(items)
        weight = None if weight is None else carry(weight)
        inputs = self._features(items, carry), moved(graph, carry), weight
        labelled = self._scored[items, split].nonzero()[:, 0]
        return Batch(inputs, carry.rows(self.y, items[labelled]), carry(labelled))

    def _all_logits(self, model: Module, ranks: Ranks) -> Tensor:
        # Attention is over all nodes, so the model goes to the graph, which may not fit the GPU.
        if self.device != self.y.device:
            model = copy.deepcopy(model).to(self.y.device)
        return model(self.x, self.graph, self.weight)


class GraphBatches:
    gcn_norm, loads_on_host = False, True

    def __init__(self, problem: ManyGraphs, settings: Settings, device: torch.device) -> None:
        self.problem, self.settings, self.device = problem, settings, device

    def items(self, split: int) -> Tensor:
        return torch.arange(len(self.problem.parts["train"]))

    def begin_epoch(self, items: Tensor, split: int, generator: torch.Generator) -> Tensor:
        return items

    def load(self, items: Tensor, split: int, carry: Carrier) -> Batch:
        return _joined([self.problem.parts["train"][item] for item in items.tolist()], carry)

    def forward(self, model: Module, batch: Batch) -> Predictions:
        if self.problem.pooled and self.settings.head_layers > 1:  # The model pools.
            return model(*batch.inputs, batch=batch.graph_of, batch_size=batch.y.size(0)), batch.y
        logits = model(*batch.inputs, batch=batch.graph_of)
        if self.problem.pooled:
            logits = global_mean_pool(logits, batch.graph_of, batch.y.size(0))
        return logits, batch.y

    def predict(
        self, model: Module, part: str, split: int, ranks: Ranks, shows_labels: bool = True
    ) -> Predictions:
        graphs, own = self.problem.parts[part], []
        size = self.settings.batch_size or len(graphs)
        starts = range(0, len(graphs), size)
        for start in starts[ranks.share(len(starts))]:
            batch = _joined(graphs[start : start + size], Carrier(self.device))
            own.append([result.cpu() for result in self.forward(model, batch)])
        logits, targets = zip(*itertools.chain(*ranks.gather(own)), strict=True)
        return torch.cat(logits), torch.cat(targets)


def _joined(graphs: list[Data], carry: Carrier) -> Batch:
    data = DataBatch.from_data_list(graphs)
    weight = None if data.edge_weight is None else carry(data.edge_weight)
    inputs = carry(data.x), moved(Graph(data.edge_index, data.num_nodes), carry), weight
    return Batch(inputs, carry(data.y), graph_of=carry(data.batch))
