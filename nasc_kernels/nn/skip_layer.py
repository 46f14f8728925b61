"""What `NASCConv` and `WithNASC` share: the options and weights of the skip term, and its sum."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.nn.parameter import is_lazy
from torch_geometric import EdgeIndex
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.nn.inits import reset
from torch_geometric.nn.resolver import activation_resolver
from torch_geometric.typing import OptTensor

from nasc_kernels.graph.pattern import Edges, for_one_set, without_size
from nasc_kernels.nn.blocks import LAZY, Widths, check_widths, materialise, pair_of
from nasc_kernels.nn.linear import is_plain_linear, is_plain_relu, project
from nasc_kernels.nn.norms import Batch, BatchSize, make_norm, normalised
from nasc_kernels.nn.twin import is_flipped, sides
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.ops.nasc_propagate import shares_of
from nasc_kernels.ops.skip import Shares
from nasc_kernels.ops.skip_mix import mix
from nasc_kernels.routing.twins import NodeFeatures
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.compat import part
from nasc_kernels.runtime.replay import as_in_forward

Activation = str | Callable[[Tensor], Tensor] | None


class SkipLayer(MessagePassing):
    """`dropout(act(norm(y))) + α x + (1 − α) h`, for a subclass that computes y and h."""

    def __init__(
        self,
        in_channels: Widths,
        out_channels: int | None,
        alpha: str | float | None,
        skip: str,
        dense: bool,
        dropout: float,
        aggr: str,
        flow: str,
    ) -> None:
        check_widths("in_channels", in_channels)
        out_channels = pair_of(in_channels)[1] if out_channels is None else out_channels
        if out_channels == LAZY:
            raise ValueError("out_channels must be a width, even where in_channels is lazy; got -1")
        checks.check_width("out_channels", out_channels)
        checks.check_choice("skip", skip, ("nasc", "res", "none"))
        checks.check_fraction("dropout", dropout)
        if isinstance(alpha, str):
            checks.check_choice("alpha", alpha, ("node", "channel"))
        elif alpha is not None:
            checks.check_fraction("alpha", alpha)
        super().__init__(aggr=aggr, flow=flow)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.alpha, self.skip, self.dense, self.dropout = alpha, skip, dense, dropout

    def _add_modules(
        self,
        h_channels: int,
        norm: str | Module | None,
        norm_kwargs: Mapping[str, object] | None,
        act: Activation,
        act_kwargs: Mapping[str, object] | None,
    ) -> None:
        """Call this after the subclass has made its own weights, whose seeds come first."""

        def linear(wanted: bool, inputs: int, outputs: int) -> Linear | None:
            return Linear(inputs, max(outputs, 1), bias=False) if wanted else None

        width, is_nasc = pair_of(self.in_channels)[1], self.skip == "nasc"
        gated = is_nasc and isinstance(self.alpha, str)
        projected = self.skip != "none" and not self.dense and width != self.out_channels
        self.lin_gate = linear(gated, max(2 * width, LAZY), 1 if self.alpha == "node" else width)
        self.lin_skip = linear(projected, width, self.out_channels)
        matched = is_nasc and (h_channels != width or width == LAZY)
        self.lin_match = linear(matched, LAZY if width == LAZY else h_channels, width)
        self.norm = make_norm(norm, self.out_channels, norm_kwargs)
        self.act = None if act is None else activation_resolver(act, **act_kwargs or {})
        if self._is_lazy():
            self.register_load_state_dict_pre_hook(_size_from_state)

    def reset_parameters(self) -> None:
        for module in self.children():
            reset(module)

    def message(self, x_j: Tensor, edge_weight: OptTensor) -> Tensor:
        return x_j if edge_weight is None else edge_weight.view(-1, 1).to(x_j.dtype) * x_j

    def _plain_edges(self, edge_index: Edges, x: NodeFeatures) -> Edges:
        """An `EdgeIndex` as a tensor. Its size must fit, unless the targets have features."""
        if not isinstance(edge_index, EdgeIndex):
            return edge_index
        x_src, x_dst = (x, None) if isinstance(x, Tensor) else sides(x)
        if x_dst is not None or x_src.dim() < 2:
            return without_size(edge_index)
        return for_one_set(edge_index, x_src.size(-2), is_flipped(self), self.add_self_loops)

    def _is_lazy(self) -> bool:
        return LAZY in pair_of(self.in_channels)

    def _set_widths(self, sources: int, targets: int, h_channels: int) -> None:
        """Size the lazy weights, and drop the projections that these widths do not need."""
        self.in_channels = sources if sources == targets else (sources, targets)
        if targets == self.out_channels:
            self.lin_skip = None
        if h_channels == targets:
            self.lin_match = None
        materialise(self.lin_gate, 2 * targets, 1 if self.alpha == "node" else targets)
        materialise(self.lin_skip, targets)
        materialise(self.lin_match, h_channels, targets)

    def _stored_widths(self, width_of: Callable[[str], int | None]) -> tuple[int, int, int] | None:
        """The arguments of `_set_widths`, given the number of columns of each stored weight."""
        raise NotImplementedError

    def _stored_target_width(self, width_of: Callable[[str], int | None]) -> int | None:
        if gate := width_of("lin_gate"):
            return gate // 2
        is_added = self.skip != "none" and not self.dense
        return (width_of("lin_skip") or self.out_channels) if is_added else None

    def _shares(self) -> Shares:
        if self.skip != "nasc":
            return float(self.skip == "res"), 0.0
        gate = part(self, "lin_gate")
        return shares_of(cast("float | None", self.alpha) if gate is None else part(gate, "weight"))

    def _has_plain_gate(self) -> bool:
        return as_in_forward("plain gate", self, is_plain_linear(self.lin_gate))

    def _check_has_alpha(self) -> None:
        if self.skip != "nasc" or self.alpha is None:
            raise ValueError(
                f"return_alpha needs a layer that has an α, but this one has "
                f"alpha={self.alpha!r} and skip={self.skip!r}"
            )

    def _activated(
        self, y: Tensor, batch: Batch, batch_size: BatchSize, addend: Tensor | None = None
    ) -> Tensor:
        """`dropout(act(norm(y))) + addend`."""
        y, relu = self._before_dropout(y, batch, batch_size)
        return epilogue(y, relu=relu, dropout=self._rate(), addend=addend)

    def _before_dropout(
        self, y: Tensor, batch: Batch, batch_size: BatchSize
    ) -> tuple[Tensor, bool]:
        """`y` after the steps that no kernel does, and whether a ReLU is left for one."""
        y = normalised(self.norm, y, batch, batch_size)
        relu = as_in_forward("relu", self, is_plain_relu(self.act))
        return y if relu or self.act is None else self.act(y), relu

    def _rate(self) -> float:
        return self.dropout if self.training else 0.0

    def _joined(self, y: Tensor, skip: Tensor | None, batch: Batch, size: BatchSize) -> Tensor:
        """The result on the kernels, given the finished skip term."""
        if self.dense and skip is not None:
            return torch.cat([self._activated(y, batch, size), skip], dim=1)
        if self.lin_skip is not None and skip is not None:
            skip = project(self.lin_skip, skip)
        return self._activated(y, batch, size, skip)

    def _mixed(self, y: Tensor, x: Tensor, h: Tensor, batch: Batch, size: BatchSize) -> Tensor:
        """The result of a NASC skip on the kernels, given x and h apart."""
        if self.dense or self.lin_skip is not None or not self._has_plain_gate():
            return self._joined(y, self._skip_term(x, h)[0], batch, size)
        h = h if self.lin_match is None else project(self.lin_match, h)
        y, relu = self._before_dropout(y, batch, size)
        return mix(y, x, h.to(x.dtype), self._shares(), relu=relu, dropout=self._rate())

    def _skip_term(self, x: Tensor, h: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The skip term and α, in torch's own operations."""
        if self.skip != "nasc":
            return x if self.skip == "res" else None, None
        h = h if self.lin_match is None else self.lin_match(h)
        if self.alpha is None:
            return x + h, None
        if self.lin_gate is None:
            alpha = torch.full_like(x[..., :1], cast(float, self.alpha))
        else:
            alpha = self.lin_gate(torch.cat([x, h], dim=-1)).sigmoid()
        return alpha * x + (1 - alpha) * h, alpha

    def _plainly(
        self, y: Tensor, x: Tensor, h: Tensor, batch: Batch, size: BatchSize
    ) -> tuple[Tensor, Tensor | None]:
        """The result and α in torch's own operations, which take any shape and mode."""
        y = normalised(self.norm, y, batch, size)
        y = functional.dropout(y if self.act is None else self.act(y), self.dropout, self.training)
        skip, alpha = self._skip_term(x, h)
        if skip is None:
            return y, alpha
        if self.dense:
            return torch.cat([y, skip], dim=-1), alpha
        return y + (skip if self.lin_skip is None else self.lin_skip(skip)), alpha


def _size_from_state(layer: SkipLayer, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    def width_of(name: str) -> int | None:
        weight = state.get(f"{prefix}{name}.weight")
        return None if weight is None or is_lazy(weight) else weight.size(1)

    own = [value for key, value in state.items() if key.startswith(prefix)]
    if not (layer._is_lazy() and own) or any(map(is_lazy, own)):
        return
    if widths := layer._stored_widths(width_of):
        layer._set_widths(*widths)
    elif width_of("lin_match") is None:
        layer.lin_match = None
