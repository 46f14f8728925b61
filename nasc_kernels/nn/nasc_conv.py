"""NASC: a graph convolution with a neighbour-aware skip connection."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.resolver import activation_resolver, normalization_resolver
from torch_geometric.typing import OptTensor

from nasc_kernels.graph.matrix import make_matrix
from nasc_kernels.graph.pattern import (
    Edges,
    Loops,
    as_edge_index,
    read_edges,
    without_size,
)
from nasc_kernels.nn.blocks import padded_to, target_features
from nasc_kernels.nn.linear import (
    is_plain_linear,
    is_plain_relu,
    products_are_plain,
    project,
)
from nasc_kernels.nn.routing import (
    NodeFeatures,
    falls_back,
    is_flipped,
    sides,
)
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.ops.nasc_layer import nasc_layer
from nasc_kernels.ops.nasc_propagate import propagate_with_skip, shares_of
from nasc_kernels.ops.skip import Shares, SkipArgs, skip_args, split_sides, targets_of
from nasc_kernels.ops.spmm import propagate
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.replay import as_in_forward


class NASCConv(MessagePassing):
    """The layer of Sancak, Balın and Çatalyürek's neighbour-aware skip connections.

    ::

        h   = Â x
        y   = dropout(act(norm(lin(h) [+ lin_root(x)])))
        α   = sigmoid(lin_gate([x, h]))
        out = y + α x + (1 − α) h

    Args:
        in_channels: The width of `x`.
        out_channels: The width of `y`; by default `in_channels`. Where the two differ and `dense`
            is off, the skip term passes through the bias-free `lin_skip`.
        alpha: "node" learns one α a node and "channel" one a node and channel. A number is a
            fixed α, and None gives the unweighted `y + x + h`.
        backbone: "gcn" makes Â symmetric-normalised with self-loops. "sage" makes it the mean
            over neighbours and adds `lin_root`.
        skip: "nasc", or one of the baselines "res" (`y + x`) and "none" (`y`).
        dense: Concatenate `y` and the skip term instead of adding them (NASC⊕).
        act: An activation's name or a callable, or None.
        norm: A normalisation's name, such as "batch_norm", or a module, or None.
        dropout: The rate of dropout on `y`.
        normalize: If off, `edge_weight` is Â as it stands and no loops are added.

    Shapes:
        `x` is `[nodes, in_channels]` or a (source, target) pair. With one tensor and a `Graph` or
        `adj_t` of fewer targets than sources, the targets are the first rows. The result is
        `[targets, out_channels]`, and `in_channels` wider if `dense` has a skip term to append.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        *,
        alpha: str | float | None = "node",
        backbone: str = "gcn",
        skip: str = "nasc",
        dense: bool = False,
        act: str | Callable[[Tensor], Tensor] | None = "relu",
        norm: str | torch.nn.Module | None = None,
        dropout: float = 0.0,
        normalize: bool = True,
    ) -> None:
        out_channels = in_channels if out_channels is None else out_channels
        checks.check_width("in_channels", in_channels)
        checks.check_width("out_channels", out_channels)
        checks.check_choice("backbone", backbone, ("gcn", "sage"))
        checks.check_choice("skip", skip, ("nasc", "res", "none"))
        checks.check_fraction("dropout", dropout)
        if isinstance(alpha, str):
            checks.check_choice("alpha", alpha, ("node", "channel"))
        elif alpha is not None:
            checks.check_fraction("alpha", alpha)
        super().__init__(aggr="mean" if backbone == "sage" and normalize else "sum")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.alpha, self.backbone, self.skip, self.dense = alpha, backbone, skip, dense
        self.dropout, self.normalize = dropout, normalize

        def linear(wanted: bool, inputs: int, outputs: int) -> Linear | None:
            return Linear(inputs, outputs, bias=False) if wanted else None

        gated = skip == "nasc" and isinstance(alpha, str)
        projected = skip != "none" and not dense and in_channels != out_channels
        self.lin = Linear(in_channels, out_channels)
        self.lin_root = linear(backbone == "sage", in_channels, out_channels)
        self.lin_gate = linear(gated, 2 * in_channels, 1 if alpha == "node" else in_channels)
        self.lin_skip = linear(projected, in_channels, out_channels)
        self.norm = None if norm is None else normalization_resolver(norm, out_channels)
        self.act = None if act is None else activation_resolver(act)

    def reset_parameters(self) -> None:
        for module in self.children():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()

    def forward(
        self, x: NodeFeatures, edge_index: Edges, edge_weight: Tensor | None = None
    ) -> Tensor:
        edge_index = without_size(edge_index)
        plain_gate = as_in_forward("plain gate", self, is_plain_linear(self.lin_gate))
        reason = None if plain_gate else "lin_gate is wrapped or has hooks"
        if (stock := falls_back(self, NASCConv, x, edge_index, reason)) is not None:
            return NASCConv._unfused(stock, x, edge_index, edge_weight)
        x_src, x_dst = split_sides(x)
        checks.check_beside("x", x_src, x_src, (None, self.in_channels))
        sym = self.normalize and self.backbone == "gcn"
        loops: Loops = "complete" if sym else "keep"
        pattern, stored = read_edges(edge_index, x_src, x_dst, None, is_flipped(self), loops)
        self._check_sides(pattern.num_sources, pattern.num_targets)
        weight = stored if edge_weight is None else edge_weight
        matrix = make_matrix(pattern, x_src, weight, sym=sym, mean=self.normalize and not sym)
        args = skip_args(x_src, x_dst, matrix, self._shares())

        relu, is_one_op = as_in_forward("steps", self, self._steps(x_src))
        dropout = self.dropout if self.training else 0.0
        if is_one_op:
            lin, root = self.lin, None if self.lin_root is None else self.lin_root.weight
            return nasc_layer(
                args, lin.weight, root_weight=root, bias=lin.bias, relu=relu, dropout=dropout
            )

        h, skip = self._propagate_and_skip(args)
        y = self._transform(h, None if self.lin_root is None else targets_of(args), not relu)
        if self.dense and skip is not None:
            return torch.cat([epilogue(y, relu=relu, dropout=dropout), skip], dim=1)
        skip = skip if self.lin_skip is None else self.lin_skip(skip)
        return epilogue(y, relu=relu, dropout=dropout, addend=skip)

    def message(self, x_j: Tensor, edge_weight: OptTensor) -> Tensor:
        return x_j if edge_weight is None else edge_weight.view(-1, 1).to(x_j.dtype) * x_j

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.out_channels}, "
            f"alpha={self.alpha!r}, backbone={self.backbone!r}, skip={self.skip!r})"
        )

    def _shares(self) -> Shares:
        if self.skip != "nasc":
            return float(self.skip == "res"), 0.0
        return shares_of(
            cast("float | None", self.alpha) if self.lin_gate is None else self.lin_gate.weight
        )

    def _check_sides(self, num_sources: int, num_targets: int) -> None:
        if self.normalize and self.backbone == "gcn" and num_targets > num_sources:
            raise ValueError(
                f"backbone='gcn' takes the targets to be the first sources, but there are "
                f"{num_targets} targets and {num_sources} sources; use backbone='sage'"
            )

    def _steps(self, x: Tensor) -> tuple[bool, bool]:
        """Whether the activation is a plain ReLU, and whether nothing stands between the steps."""
        relu = is_plain_relu(self.act)
        direct = self.norm is None and self.lin_skip is None and not self.dense
        direct = direct and (relu or self.act is None)
        return relu, direct and products_are_plain(x, self.lin, self.lin_root)

    def _propagate_and_skip(self, args: SkipArgs) -> tuple[Tensor, Tensor | None]:
        if self.skip == "nasc":
            return propagate_with_skip(args)
        h = propagate(args.x, args.matrix)
        return h, targets_of(args) if self.skip == "res" else None

    def _transform(self, h: Tensor, x_dst: Tensor | None, with_act: bool) -> Tensor:
        y = project(self.lin, h)
        if self.lin_root is not None and x_dst is not None:
            y = y + project(self.lin_root, x_dst)
        if self.norm is not None:
            y = self.norm(y)
        return self.act(y) if with_act and self.act is not None else y

    def _unfused(self, x: NodeFeatures, edge_index: Edges, edge_weight: Tensor | None) -> Tensor:
        """The same function through PyG's message passing, for its hooks and explainers."""
        x_src, x_dst = (x, None) if isinstance(x, Tensor) else sides(x)
        if x_src.dim() < 2 or not x_src.is_floating_point():
            checks.check_features("x", x_src)
        x_dst = target_features(x_src, x_dst, edge_index, is_flipped(self))
        self._check_sides(x_src.size(-2), x_dst.size(-2))
        edge_index, stored = as_edge_index(edge_index)
        edge_weight, padded = (
            stored if edge_weight is None else edge_weight,
            padded_to(x_src, x_dst),
        )
        if self.backbone == "gcn" and self.normalize:
            edge_index, edge_weight = gcn_norm(
                edge_index, edge_weight, padded.size(-2), flow=self.flow, dtype=x_src.dtype
            )
        # propagate_type: (x: Tensor, edge_weight: OptTensor)
        h = self.propagate(edge_index, x=padded, edge_weight=edge_weight)[..., : x_dst.size(-2), :]

        y = torch.nn.functional.dropout(
            self._transform(h, x_dst, True), self.dropout, self.training
        )
        if self.skip == "none":
            return y
        if self.lin_gate is None:
            x_share, h_share = self._shares()
        else:
            x_share = self.lin_gate(torch.cat([x_dst, h], dim=-1)).sigmoid()
            h_share = 1 - x_share
        skip = x_share * x_dst + h_share * h
        if self.dense:
            return torch.cat([y, skip], dim=-1)
        return y + (skip if self.lin_skip is None else self.lin_skip(skip))
