"""The baselines as usually built: GCN (Kipf and Welling) and GraphSAGE (Hamilton et al.)."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch_geometric.nn.inits import glorot

from nasc_kernels.models.features import input_layer
from nasc_kernels.models.parts import Step, make_head, own_copy
from nasc_kernels.models.stack import Context, Edges, Stack
from nasc_kernels.nn.linear import project
from nasc_kernels.nn.neighbours import Neighbours, matrix_of
from nasc_kernels.nn.norms import make_norm
from nasc_kernels.nn.skip_layer import Activation
from nasc_kernels.ops.skip import check_first_rows
from nasc_kernels.ops.spmm import propagate
from nasc_kernels.runtime.checks import check_fractions, check_positive


class _Layer(Module):
    """`Â x W + b`, with a root also `+ x W_root`. The first layer's products are `lin_in`'s."""

    def __init__(
        self, in_channels: int | None, out_channels: int, kind: Neighbours, root: bool
    ) -> None:
        super().__init__()
        self.kind, self.root = kind, root
        width = out_channels * (1 + root)
        self.lin = None if in_channels is None else torch.nn.Linear(in_channels, width, bias=False)
        self.bias = torch.nn.Parameter(torch.empty(out_channels))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.bias)
        if self.lin is not None:
            glorot(self.lin.weight)

    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None) -> Tensor:
        x, own = x if self.lin is None else project(self.lin, x), None
        if self.root:
            x, own = x.chunk(2, dim=1)
        matrix = matrix_of(self.kind, x, None, edge_index, edge_weight)
        if own is not None:
            check_first_rows(matrix.pattern.num_targets, x.size(0))
            own = own[: matrix.pattern.num_targets]
        return propagate(x, matrix, bias=self.bias, addend=own)


class _Plain(Stack):
    backbone: str

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        norm: str | Module | None = None,
        dropout: float = 0.5,
        input_dropout: float = 0.0,
        act: Activation = "relu",
        head_layers: int = 0,
        pool: str | None = None,
        normalize: bool = True,
        norm_kwargs: dict[str, Any] | None = None,
        act_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_positive(hidden_channels=hidden_channels, num_layers=num_layers)
        check_fractions(dropout=dropout, input_dropout=input_dropout)
        widths, root = [hidden_channels] * num_layers, self.backbone == "sage"
        if not head_layers and out_channels is not None:
            check_positive(out_channels=out_channels)
            widths[-1], self._head_convs = out_channels, int(num_layers > 1)
        self.hidden_channels, self.normalize = hidden_channels, normalize
        kind = Neighbours(
            ("mean" if root else "sym") if normalize else None, normalize and not root, False
        )
        self.lin_in = input_layer(in_channels, widths[0] * (1 + root), input_dropout)
        self.lin_in.bias, self.act_in = None, torch.nn.Identity()
        inputs = [None, *widths[:-1]]
        self.convs = torch.nn.ModuleList(
            _Layer(*sizes, kind, root) for sizes in zip(inputs, widths, strict=True)
        )
        self.steps = torch.nn.ModuleList(
            Step(act, act_kwargs, dropout, make_norm(own_copy(norm), hidden_channels, norm_kwargs))
            for _ in range(num_layers - (not head_layers))
        )
        head: Module = torch.nn.Identity()
        if head_layers:
            head = make_head(hidden_channels, out_channels, head_layers, act, act_kwargs)
        self._add_head(head, pool)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if not is_lazy(weight := self.lin_in.get_parameter("weight")):
            glorot(weight)

    def without_normalizing(self) -> Stack:
        model: Any = copy.deepcopy(self)
        model.normalize = False
        for conv in model.convs:
            conv.kind = Neighbours(None, False, False)
        return model

    def _layer(self, index: int, x: Tensor, x_0: Tensor | None, context: Context) -> Tensor:
        x = self.convs[index](x, context.edges, context.weight)
        is_last = index == len(self.steps)
        return x if is_last else self.steps[index](x, context.batch, context.batch_size)


class GCN(_Plain):
    """Layers of `Â x W + b` with Glorot weights, from the features straight to the logits.

    Args:
        in_channels: The number of input features, or -1 to take it from the first call.
        hidden_channels: The width between the layers.
        num_layers: The number of graph layers.
        out_channels: The number of logits; by default `hidden_channels`.
        norm, act, dropout: The steps between two layers, in this order.
        input_dropout: Dropout on the features.
        head_layers: The number of linear layers after the graph layers.
        pool, normalize, norm_kwargs, act_kwargs: As in `NASC`.
    """

    backbone = "gcn"


class GraphSAGE(_Plain):
    """Layers of `mean_j(x_j) W + x_i W_root + b`, with the arguments of `GCN`."""

    backbone = "sage"
