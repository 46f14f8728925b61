"""What the models without global attention share: an input layer, graph layers and a head."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn.inits import reset

from nasc_kernels.graph import Graph
from nasc_kernels.models.features import Features, input_layer
from nasc_kernels.models.parts import Pool, Step, make_head
from nasc_kernels.nn.skip_layer import Activation
from nasc_kernels.runtime.checks import check_positive

Edges = Tensor | Graph
ByEdge = Tensor | Sequence[Tensor | None] | None  # One tensor for all layers, or one a block.


class Context(NamedTuple):
    """What a graph layer takes besides the nodes' features."""

    edges: Edges
    weight: Tensor | None = None
    attr: Tensor | None = None
    batch: Tensor | None = None
    batch_size: int | None = None


class Stack(Module):
    """A model in stages, so that inference can run one layer at a time over all nodes."""

    keeps_initial = False  # Whether the layers read the input layer's output, x_0.
    _head_convs = 0  # How many of the last graph layers come after the embeddings.

    hidden_channels: int
    lin_in: Module
    act_in: Module
    convs: torch.nn.ModuleList
    pool: Module | None
    lin_out: Module

    def _add_layers(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        input_dropout: float,
        act_in: Step,
        make_conv: Callable[[int], Module],
    ) -> None:
        """`make_conv` takes a layer's index."""
        check_positive(hidden_channels=hidden_channels, num_layers=num_layers)
        self.hidden_channels = hidden_channels
        self.lin_in, self.act_in = input_layer(in_channels, hidden_channels, input_dropout), act_in
        self.convs = torch.nn.ModuleList(map(make_conv, range(num_layers)))

    def _add_head(self, head: Module, pool: str | None) -> None:
        self.pool, self.lin_out = None if pool is None else Pool(pool), head

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "act_in"):  # A pickle of format version 1.
            self._add_version_1_steps()
            self.act_in.train(self.training)

    def _add_version_1_steps(self) -> None:
        self.act_in, self.pool = Step("relu"), None

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def forward(
        self,
        x: Features,
        edge_index: Edges | Sequence[Graph],
        edge_weight: ByEdge = None,
        edge_attr: ByEdge = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Compute logits.

        Args:
            x: `[nodes, in_channels]`: dense, torch-sparse or `SparseFeatures`.
            edge_index: One graph for all layers, or a list of blocks, one a layer. A block is a
                `Graph` whose targets are the first of its sources, and are the next one's sources.
            edge_weight: `[edges]`, or for blocks a list of such.
            edge_attr: `[edges, edge_dim]` or a list of such, for a model that has an `edge_dim`.
            batch: Each node's graph in a batch of graphs, for norms and pooling.
            batch_size: The number of those graphs, which saves a wait for the device.

        Returns:
            `[nodes, out_channels]`; for blocks, a row for each target of the last one; with
            `pool`, a row for each graph.
        """
        hidden = self._through(
            x, self._contexts(edge_index, edge_weight, edge_attr, batch, batch_size)
        )
        return self.lin_out(hidden if self.pool is None else self.pool(hidden, batch, batch_size))

    def embed(
        self,
        x: Features,
        edge_index: Edges | Sequence[Graph],
        edge_weight: ByEdge = None,
        edge_attr: ByEdge = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Each node's embedding: what the layers that give the logits read. See `forward`."""
        contexts = self._contexts(edge_index, edge_weight, edge_attr, batch, batch_size)
        return self._through(x, contexts[: len(contexts) - self._head_convs])

    @property
    def embedding_layer(self) -> int:
        """The index of the graph layer whose result `embed` gives."""
        return len(self.convs) - 1 - self._head_convs

    def run_input(self, x: Features) -> Tensor:
        """The first stage, which treats each node alone. Its result is x_0."""
        return self.act_in(self.lin_in(x))

    def run_layer(
        self, index: int, x: Tensor, x_0: Tensor | None, edges: Edges, weight: Tensor | None
    ) -> Tensor:
        """One graph layer. `x_0` has the targets' rows, if the model `keeps_initial`."""
        return self._layer(index, x, x_0, Context(edges, weight))

    def without_normalizing(self) -> Stack:
        """A copy of a model of GCN layers that takes the edge weights for the normalised matrix."""
        model: Any = copy.deepcopy(self)
        for conv in model.convs:
            conv.normalize = False
        return model

    def _through(self, x: Features, contexts: Sequence[Context]) -> Tensor:
        hidden = self.run_input(x)
        x_0 = hidden if self.keeps_initial else None
        for index, context in enumerate(contexts):
            hidden = self._layer(index, hidden, x_0, context)
        return hidden

    def _contexts(
        self,
        edges: Edges | Sequence[Graph],
        weight: ByEdge,
        attr: ByEdge,
        batch: Tensor | None,
        batch_size: int | None,
    ) -> list[Context]:
        if isinstance(attr, (Tensor, tuple, list)) and not self._takes_edge_attr():
            raise ValueError(f"this {type(self).__name__} has no edge_dim, so takes no edge_attr")
        graphs = self._by_layer("edge_index", edges)
        weights, attrs = self._by_layer("edge_weight", weight), self._by_layer("edge_attr", attr)
        return [
            Context(graphs[i], weights[i], attrs[i], batch, batch_size) for i in range(len(graphs))
        ]

    def _by_layer(self, name: str, value: Any) -> Sequence[Any]:
        if not isinstance(value, (tuple, list)):
            return [value] * len(self.convs)
        if len(value) != len(self.convs):
            raise ValueError(
                f"{name} lists {len(value)} blocks, but the model has {len(self.convs)} layers"
            )
        return value

    def _takes_edge_attr(self) -> bool:
        return getattr(self, "edge_dim", None) is not None

    def _layer(self, index: int, x: Tensor, x_0: Tensor | None, context: Context) -> Tensor:
        raise NotImplementedError


class InitialResidualStack(Stack):
    """Dropout, linear, act (giving x_0); per layer dropout, the layer, act; dropout, linear."""

    keeps_initial = True

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None,
        dropout: float,
        make_conv: Callable[[int], Module],
        act: Activation,
        act_kwargs: dict[str, Any] | None,
    ) -> None:
        super().__init__()
        act_in = Step(act, act_kwargs)
        self._add_layers(in_channels, hidden_channels, num_layers, dropout, act_in, make_conv)
        self._add_steps(dropout, act, act_kwargs)
        self._add_head(make_head(hidden_channels, out_channels, 1, act, act_kwargs), None)

    def _add_steps(self, dropout: float, act: Activation, options: dict[str, Any] | None) -> None:
        """Each dropout but the first runs in the kernel of the activation before it."""
        later = [Step(act, options, dropout) for _ in self.convs]
        self.steps = torch.nn.ModuleList([Step(None, None, dropout), *later])

    def _add_version_1_steps(self) -> None:
        super()._add_version_1_steps()
        self._add_steps(vars(self.lin_in)["dropout"], "relu", None)
        self.steps.train(self.training)

    def _layer(self, index: int, x: Tensor, x_0: Tensor | None, context: Context) -> Tensor:
        x = self.steps[0](x) if index == 0 else x
        return self.steps[index + 1](self._convolve(self.convs[index], x, x_0, context))

    def _convolve(self, conv: Module, x: Tensor, x_0: Tensor | None, context: Context) -> Tensor:
        return conv(x, x_0, context.edges, context.weight)
