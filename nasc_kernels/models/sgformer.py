"""SGFormer (Wu et al.): linear attention over all nodes, beside a local graph model."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn.inits import reset

from nasc_kernels.models.features import Features, input_layer
from nasc_kernels.models.parts import Pool, Step, make_head
from nasc_kernels.models.plain import GCN
from nasc_kernels.models.stack import Edges, Stack
from nasc_kernels.nn.linear import project
from nasc_kernels.nn.skip_layer import Activation
from nasc_kernels.ops.products import linear
from nasc_kernels.runtime.checks import check_choice, check_fractions, check_positive


class GlobalAttention(Module):
    """`(n v + q kᵀ v) / (n + q kᵀ 1)` over n nodes, averaged over the heads.

    With `values` and the scaling "row" it is PyG's `SGFormerAttention`, and has its `state_dict`.
    """

    def __init__(self, channels: int, heads: int, values: bool, scaling: str) -> None:
        super().__init__()
        self.heads, self.scaling = heads, scaling
        self.q = torch.nn.Linear(channels, heads * channels, bias=False)
        self.k = torch.nn.Linear(channels, heads * channels, bias=False)
        self.v = torch.nn.Linear(channels, heads * channels, bias=False) if values else None

    def forward(self, x: Tensor) -> Tensor:
        count, axes = x.size(0), (2,) if self.scaling == "row" else (0, 1, 2)
        sides = []
        for lin in (self.q, self.k):
            side = project(lin, x).unflatten(1, (self.heads, -1))
            if self.scaling == "row":
                side = side.masked_fill(side == 0, 1e-6)  # As PyG does, for rows of zeros.
            sides.append(
                side / torch.linalg.vector_norm(side, dim=axes, keepdim=True).clamp(min=1e-12)
            )
        values = [x] * self.heads if self.v is None else project(self.v, x).chunk(self.heads, 1)
        results = [
            (linear(q, v.T @ k) + count * v) / (q @ k.sum(0) + count).unsqueeze(1)
            for q, k, v in zip(sides[0].unbind(1), sides[1].unbind(1), values, strict=True)
        ]
        return results[0] if self.heads == 1 else torch.stack(results).mean(0)


class SGFormer(Module):
    """`linear((1 - θ) global(x) + θ local(x, edges))`, where the local branch is a `GCN`.

    Args:
        in_channels: The number of input features, or -1 to take it from the first call.
        hidden_channels: The width of both branches.
        num_layers: The number of graph layers in the local branch.
        out_channels: The number of logits; None leaves the last linear layer out.
        graph_weight: θ, the local branch's share.
        global_layers: The number of attention layers.
        heads: Their heads, which are averaged. It must divide `hidden_channels`.
        global_dropout: Dropout after each step of the global branch.
        input_dropout: Dropout on the features, in both branches.
        global_norm: Whether a layer norm follows each step of the global branch.
        global_act: Whether the activation follows each attention layer.
        global_values: Whether attention projects its values.
        global_scaling: Queries and keys are divided by the norm of each "row", or of the "matrix".
        global_residual: The share of an attention layer's input in its output.
        act, act_kwargs, head_layers, pool: As in `NASC`.
        **local: Further keywords of the local branch.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        graph_weight: float = 0.8,
        global_layers: int = 1,
        heads: int = 1,
        global_dropout: float = 0.0,
        input_dropout: float = 0.0,
        global_norm: bool = True,
        global_act: bool = True,
        global_values: bool = True,
        global_scaling: str = "row",
        global_residual: float = 0.5,
        act: Activation = "relu",
        act_kwargs: dict[str, Any] | None = None,
        head_layers: int = 1,
        pool: str | None = None,
        **local: Any,
    ) -> None:
        super().__init__()
        width = hidden_channels
        local |= {"input_dropout": input_dropout, "act": act, "act_kwargs": act_kwargs}
        self.local = self._make_local(in_channels, width, num_layers, local)
        check_fractions(
            graph_weight=graph_weight,
            global_dropout=global_dropout,
            global_residual=global_residual,
        )
        check_positive(global_layers=global_layers, heads=heads)
        check_choice("global_scaling", global_scaling, ("row", "matrix"))
        if width % heads:
            raise ValueError(f"heads must divide hidden_channels, got {heads} and {width}")
        self.graph_weight, self.global_residual = graph_weight, global_residual
        self.global_dropout = global_dropout
        self.lin_in = input_layer(in_channels, width, input_dropout)
        self.attentions = torch.nn.ModuleList(
            GlobalAttention(width, heads, global_values, global_scaling)
            for _ in range(global_layers)
        )
        self.norms = torch.nn.ModuleList(
            torch.nn.LayerNorm(width) if global_norm else torch.nn.Identity()
            for _ in range(global_layers + 1)
        )
        acts = [act, *[act if global_act else None] * global_layers]
        self.steps = torch.nn.ModuleList(Step(each, act_kwargs, global_dropout) for each in acts)
        self.pool = None if pool is None else Pool(pool)
        self.lin_out = make_head(width, out_channels, head_layers, act, act_kwargs)

    def _make_local(self, inputs: int, width: int, layers: int, options: dict[str, Any]) -> Stack:
        return GCN(inputs, width, layers, **options)

    def reset_parameters(self) -> None:
        for child in self.children():
            reset(child)

    def global_parameters(self) -> list[torch.nn.Parameter]:
        """The global branch's parameters, to which SGFormer gives a weight decay of their own."""
        parts = (self.lin_in, self.attentions, self.norms, self.steps)
        return [parameter for part in parts for parameter in part.parameters()]

    def forward(
        self,
        x: Features,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Compute `[nodes, out_channels]` logits, or with `pool` a row for each graph.

        Args:
            x: `[nodes, in_channels]`: dense, torch-sparse or `SparseFeatures`.
            edge_index: The graph.
            edge_weight: `[edges]`.
            edge_attr: For a local branch that has an `edge_dim`.
            batch: Each node's graph, ascending, to keep attention and norms within the graphs.
            batch_size: The number of those graphs.
        """
        hidden = self.embed(x, edge_index, edge_weight, edge_attr, batch, batch_size)
        return self.lin_out(hidden if self.pool is None else self.pool(hidden, batch, batch_size))

    def embed(
        self,
        x: Features,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """Each node's embedding: the sum of the two branches. See `forward`."""
        if isinstance(edge_index, (tuple, list)):
            raise TypeError("edge_index must be one graph: global attention cannot run on blocks")
        _check_order(edge_attr, batch, batch_size)
        z = self.steps[0](self.norms[0](self.lin_in(x)))
        for index, attention in enumerate(self.attentions, 1):
            attended = _attend(attention, z, batch)
            if self.global_residual:
                attended = torch.lerp(attended, z.to(attended.dtype), self.global_residual)
            z = self.steps[index](self.norms[index](attended))
        local = self.local(x, edge_index, edge_weight, edge_attr, batch, batch_size)
        return torch.add((1 - self.graph_weight) * z, local, alpha=self.graph_weight)


def _check_order(edge_attr: object, batch: object, batch_size: object) -> None:
    """Arguments in the wrong places could otherwise be taken, or ignored, without a word."""
    if isinstance(edge_attr, Tensor) and edge_attr.dim() == 1 and not edge_attr.is_floating_point():
        found = "edge_attr is a vector of integers"
    elif isinstance(batch, Integral):
        found = f"batch is the number {batch}"
    elif isinstance(batch_size, Tensor) and batch_size.dim() > 0:
        found = f"batch_size is a tensor of shape {list(batch_size.shape)}"
    else:
        return
    raise TypeError(
        f"{found}; after edge_weight come edge_attr, batch and batch_size, in that order"
    )


def _attend(attention: Module, z: Tensor, batch: Tensor | None) -> Tensor:
    if batch is None:
        return attention(z)
    if batch.shape != z.shape[:1] or (batch.diff() < 0).any():
        raise ValueError(
            f"batch must be ascending and of shape [{z.size(0)}], as PyG's loaders give"
        )
    sizes = batch.unique_consecutive(return_counts=True)[1].tolist()
    return torch.cat([attention(part) for part in z.split(sizes)])
