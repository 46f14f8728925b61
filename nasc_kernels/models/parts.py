"""The steps between a model's graph layers and after them. `to_hetero` calls each as it is."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn.inits import reset
from torch_geometric.nn.resolver import activation_resolver
from torch_geometric.utils import scatter

from nasc_kernels.nn.linear import is_plain_relu
from nasc_kernels.nn.norms import normalised
from nasc_kernels.nn.skip_layer import Activation
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.runtime.checks import check_choice, check_positive

Option = TypeVar("Option")


def own_copy(option: Option) -> Option:
    """A norm or activation for one layer: a module is copied, so that layers share no weights."""
    return copy.deepcopy(option) if isinstance(option, Module) else option


class Step(Module):
    """`dropout(act(norm(x)))`. A ReLU runs in the dropout's kernel."""

    def __init__(
        self,
        act: Activation,
        act_kwargs: dict[str, Any] | None = None,
        dropout: float = 0.0,
        norm: Module | None = None,
    ) -> None:
        super().__init__()
        self.norm, self.dropout = norm, dropout
        self.act = None if act is None else activation_resolver(own_copy(act), **act_kwargs or {})

    def reset_parameters(self) -> None:
        for module in self.children():
            reset(module)

    def forward(
        self, x: Tensor, batch: Tensor | None = None, batch_size: int | None = None
    ) -> Tensor:
        x, relu = normalised(self.norm, x, batch, batch_size), is_plain_relu(self.act)
        x = x if relu or self.act is None else self.act(x)
        return epilogue(x, relu=relu, dropout=self.dropout if self.training else 0.0)

    def extra_repr(self) -> str:
        return f"dropout={self.dropout}"


class Pool(Module):
    """One row for each graph of a batch."""

    def __init__(self, reduce: str) -> None:
        super().__init__()
        check_choice("pool", reduce, ("mean", "sum", "max"))
        self.reduce = reduce

    def forward(self, x: Tensor, batch: Tensor | None, batch_size: int | None) -> Tensor:
        batch = x.new_zeros(x.size(0), dtype=torch.long) if batch is None else batch
        return scatter(x, batch, 0, batch_size, self.reduce)


def make_head(
    width: int,
    out_channels: int | None,
    layers: int,
    act: Activation,
    act_kwargs: dict[str, Any] | None,
) -> Module:
    """`layers` linear layers with activations between them, or nothing without `out_channels`."""
    check_positive(head_layers=layers)
    if out_channels is None:
        return torch.nn.Identity()
    check_positive(out_channels=out_channels)
    hidden: list[Module] = []
    for _ in range(layers - 1):
        hidden += [torch.nn.Linear(width, width), Step(act, act_kwargs)]
    last = torch.nn.Linear(width, out_channels)
    return torch.nn.Sequential(*hidden, last) if hidden else last
