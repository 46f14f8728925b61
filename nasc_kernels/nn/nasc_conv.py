"""NASC: a graph convolution with a neighbour-aware skip connection."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.nn.resolver import activation_resolver, normalization_resolver
from torch_geometric.typing import OptTensor, SparseTensor
from torch_geometric.utils import to_edge_index

from nasc_kernels.graph import Graph
from nasc_kernels.graph.prepare import COMPLETE, KEEP
from nasc_kernels.nn.links import read_links
from nasc_kernels.nn.routing import (
    falls_back,
    for_pyg,
    is_adjacency,
    is_flipped,
    is_plain_linear,
    is_plain_relu,
    products_are_plain,
    project,
)
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.ops.nasc_layer import nasc_layer
from nasc_kernels.ops.nasc_propagate import propagate_with_skip, shares_of
from nasc_kernels.ops.skip import Shares, SkipArgs, skip_args, targets_of
from nasc_kernels.ops.spmm import propagate
from nasc_kernels.runtime import checks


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

    def forward(self, x: Any, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        reason = None if is_plain_linear(self.lin_gate) else "lin_gate is wrapped or has hooks"
        if falls_back(self, NASCConv, x, edge_index, reason):
            return self._unfused(x, edge_index, edge_weight)
        links = read_links(edge_index)
        edge_weight = links.values if edge_weight is None else edge_weight
        sources = x[0] if isinstance(x, (tuple, list)) else x
        checks.check_features("x", sources)
        checks.check_beside("x", sources, sources, (None, self.in_channels))
        norm = ("sym" if self.backbone == "gcn" else "mean") if self.normalize else None
        loops = COMPLETE if norm == "sym" else KEEP
        args = skip_args(x, links.edges, self._shares(), norm, loops, edge_weight, is_flipped(self))
        if args.sym and args.num_targets > args.num_sources:
            raise ValueError(
                f"backbone='gcn' takes the targets to be the first sources, but there are "
                f"{args.num_targets} targets and {args.num_sources} sources; use backbone='sage'"
            )

        relu = is_plain_relu(self.act)
        dropout = self.dropout if self.training else 0.0
        if (relu or self.act is None) and self._is_one_op():
            root_weight = None if self.lin_root is None else self.lin_root.weight
            return nasc_layer(args, self.lin.weight, root_weight, self.lin.bias, relu, dropout)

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
        alpha: Any = self.alpha if self.lin_gate is None else self.lin_gate.weight
        return shares_of(alpha)

    def _is_one_op(self) -> bool:
        """Whether nothing stands between, or listens to, the steps of the layer."""
        direct = self.norm is None and self.lin_skip is None and not self.dense
        return direct and products_are_plain(self.lin, self.lin_root)

    def _propagate_and_skip(self, args: SkipArgs) -> tuple[Tensor, Tensor | None]:
        if self.skip == "nasc":
            return propagate_with_skip(args)
        names = ("num_targets", "flip", "loops", "sym", "mean", "edge_weight")
        h = propagate(args.x, args.edges, **{name: getattr(args, name) for name in names})
        return h, targets_of(args) if self.skip == "res" else None

    def _transform(self, h: Tensor, x_dst: Any, with_act: bool) -> Tensor:
        y = project(self.lin, h)
        if self.lin_root is not None:
            y = y + project(self.lin_root, x_dst)
        if self.norm is not None:
            y = self.norm(y)
        return self.act(y) if with_act and self.act is not None else y

    def _unfused(self, x: Any, edge_index: Any, edge_weight: Tensor | None) -> Tensor:
        """The same function through PyG's message passing, for its hooks and explainers."""
        x_src, x_dst = x if isinstance(x, (tuple, list)) else (x, None)
        rows = x_src.size(-2)
        if is_adjacency(edge_index):
            rows = edge_index.size(0)
            edge_index, values = _as_edge_index(edge_index)
            edge_weight = values if edge_weight is None else edge_weight
        elif isinstance(edge_index, Graph):
            rows = read_links(edge_index, is_flipped(self)).num_targets
        x_dst = x_src[..., :rows, :] if x_dst is None else x_dst
        edge_index = for_pyg(edge_index)
        # Both ends are numbered in one square graph, whose first rows are the targets.
        size = max(x_src.size(-2), x_dst.size(-2))
        if self.backbone == "gcn" and self.normalize:
            edge_index, edge_weight = gcn_norm(
                edge_index, edge_weight, size, flow=self.flow, dtype=x_src.dtype
            )
        padded = torch.nn.functional.pad(x_src, (0, 0, 0, size - x_src.size(-2)))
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


def _as_edge_index(adj_t: Any) -> tuple[Tensor, Tensor | None]:
    edge_index, values = to_edge_index(adj_t)
    stored = not isinstance(adj_t, SparseTensor) or adj_t.has_value()
    return edge_index.flip(0), values if stored else None
