"""NASC: a graph convolution with a neighbour-aware skip connection."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch_geometric.nn import Linear

from nasc_kernels.graph.matrix import Matrix
from nasc_kernels.graph.pattern import Edges
from nasc_kernels.nn.blocks import Widths, materialise, pair_of, target_features, widths_of
from nasc_kernels.nn.linear import is_plain_linear, is_plain_relu, products_are_plain, project
from nasc_kernels.nn.neighbours import Neighbours, aggregate_in_pyg, checked_sides, matrix_of
from nasc_kernels.nn.norms import Batch, BatchSize
from nasc_kernels.nn.skip_layer import Activation, SkipLayer
from nasc_kernels.nn.twin import is_flipped, sides, through_pyg
from nasc_kernels.ops.nasc_layer import nasc_layer
from nasc_kernels.ops.nasc_propagate import propagate_with_skip
from nasc_kernels.ops.skip import skip_args, targets_of
from nasc_kernels.ops.spmm import kept_for_weights, propagate
from nasc_kernels.routing.decision import Route
from nasc_kernels.routing.reasons import Why
from nasc_kernels.routing.twins import NodeFeatures, decide
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.compat import part
from nasc_kernels.runtime.replay import as_in_forward


class NASCConv(SkipLayer):
    """The layer of Sancak, Balın and Çatalyürek's neighbour-aware skip connections.

    ::

        h   = Â x
        y   = dropout(act(norm(lin(h) [+ lin_root(x)])))
        α   = sigmoid(lin_gate([x, h]))
        out = y + α x + (1 − α) h

    Args:
        in_channels: The width of `x`; -1 to take it from the first call; or a (source, target)
            pair. Where the two sides differ, h reaches the skip term through `lin_match`.
        out_channels: The width of `y`; by default the targets'. Where the two differ and `dense`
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
        add_self_loops: Whether the "gcn" backbone adds loops. Turn it off between two node types:
            given a pair, each edge is then divided by the roots of its two ends' degrees.
        flow: "target_to_source" reverses the edges, as in PyG.
        norm_kwargs, act_kwargs: Further arguments for a `norm` or `act` that is given by name.

    Shapes:
        `x` is `[nodes, in_channels]` or a (source, target) pair. With one tensor and a `Graph` or
        `adj_t` of fewer targets than sources, the targets are the first rows. The result is
        `[targets, out_channels]`, and `in_channels` wider if `dense` has a skip term to append.
    """

    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    def __init__(
        self,
        in_channels: Widths,
        out_channels: int | None = None,
        *,
        alpha: str | float | None = "node",
        backbone: str = "gcn",
        skip: str = "nasc",
        dense: bool = False,
        act: Activation = "relu",
        norm: str | torch.nn.Module | None = None,
        dropout: float = 0.0,
        normalize: bool = True,
        add_self_loops: bool = True,
        flow: str = "source_to_target",
        norm_kwargs: Mapping[str, object] | None = None,
        act_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        checks.check_choice("backbone", backbone, ("gcn", "sage"))
        aggr = "mean" if backbone == "sage" and normalize else "sum"
        super().__init__(in_channels, out_channels, alpha, skip, dense, dropout, aggr, flow)
        self.backbone, self.normalize, self._wants_loops = backbone, normalize, add_self_loops
        sources, targets = pair_of(in_channels)
        self.lin = Linear(sources, self.out_channels)
        has_root = backbone == "sage"
        self.lin_root = Linear(targets, self.out_channels, bias=False) if has_root else None
        self._add_modules(sources, norm, norm_kwargs, act, act_kwargs)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if "_wants_loops" not in state:  # A pickle of format version 1.
            self._wants_loops, self.lin_match = True, None

    @property
    def add_self_loops(self) -> bool:
        """Whether loops are added. PyG reads this to refuse loops between two node types."""
        return self._wants_loops and self.backbone == "gcn" and self.normalize

    @add_self_loops.setter
    def add_self_loops(self, wanted: bool) -> None:
        self._wants_loops = wanted

    def forward(
        self,
        x: NodeFeatures,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        batch: Batch = None,
        batch_size: BatchSize = None,
        return_alpha: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        """Run the layer.

        Args:
            batch, batch_size: Each node's graph and the number of graphs, for the norm.
            return_alpha: Return `(out, α)`, where α is `[targets, 1]`, or with "channel" has the
                targets' width.
        """
        edge_index = self._plain_edges(edge_index, x)
        if return_alpha:
            self._check_has_alpha()
        if self._is_lazy():
            sources, targets = widths_of(self.in_channels, *sides(x))
            self._set_widths(sources, targets, sources)
        reason = None if is_plain_linear(part(self, "lin_gate")) else Why.WRAPPED_GATE()
        decision = decide(self, NASCConv, x, edge_index, reason, reports=False)
        if decision.route is not Route.TWIN:
            x_src, x_dst = (x, None) if isinstance(x, Tensor) else sides(x)
            given = self._neighbours(), x_src, x_dst, edge_index, edge_weight
            h = through_pyg(decision, aggregate_in_pyg, self, *given)
            assert h is not None
            x_dst = target_features(x_src, x_dst, edge_index, is_flipped(self))
            out, alpha = self._plainly(self._linear(h, x_dst), x_dst, h, batch, batch_size)
            return (out, alpha) if return_alpha else out
        x_src, x_dst = checked_sides(x, self.in_channels)
        matrix = matrix_of(self._neighbours(), x_src, x_dst, edge_index, edge_weight)
        x_src = kept_for_weights(x_src, matrix)
        if not return_alpha and not isinstance(self.in_channels, (tuple, list)):
            return self._fused(x_src, x_dst, matrix, batch, batch_size)
        h = propagate(x_src, matrix)
        x_dst = target_features(x_src, x_dst, edge_index, is_flipped(self))
        skip, alpha = self._skip_term(x_dst, h)
        out = self._joined(self._linear(h, x_dst), skip, batch, batch_size)
        return (out, alpha) if return_alpha else out

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_channels}, {self.out_channels}, "
            f"alpha={self.alpha!r}, backbone={self.backbone!r}, skip={self.skip!r})"
        )

    def _neighbours(self) -> Neighbours:
        norm = None if not self.normalize else "sym" if self.backbone == "gcn" else "mean"
        return Neighbours(norm, self.add_self_loops, is_flipped(self))

    def _fused(
        self, x_src: Tensor, x_dst: Tensor | None, matrix: Matrix, batch: Batch, size: BatchSize
    ) -> Tensor:
        """Both sides have one width, so the gate runs in the propagation's kernel."""
        args = skip_args(x_src, x_dst, matrix, self._shares())
        relu, is_one_op = as_in_forward("steps", self, self._steps(x_src))
        if is_one_op:
            lin, lin_root = part(self, "lin"), part(self, "lin_root")
            root = None if lin_root is None else part(lin_root, "weight")
            weight, bias = part(lin, "weight"), part(lin, "bias")
            return nasc_layer(
                args, weight, root_weight=root, bias=bias, relu=relu, dropout=self._rate()
            )
        skip: Tensor | None
        if self.skip == "nasc":
            h, skip = propagate_with_skip(args)
        else:
            h, skip = propagate(x_src, matrix), targets_of(args) if self.skip == "res" else None
        y = self._linear(h, None if self.lin_root is None else targets_of(args))
        return self._joined(y, skip, batch, size)

    def _steps(self, x: Tensor) -> tuple[bool, bool]:
        """Whether the activation is a plain ReLU, and whether nothing stands between the steps."""
        act = part(self, "act")
        relu = is_plain_relu(act)
        direct = self.norm is None and self.lin_skip is None and not self.dense
        direct = direct and (relu or act is None)
        return relu, direct and products_are_plain(x, part(self, "lin"), part(self, "lin_root"))

    def _linear(self, h: Tensor, x_dst: Tensor | None) -> Tensor:
        y = project(self.lin, h)
        return y if self.lin_root is None or x_dst is None else y + project(self.lin_root, x_dst)

    def _set_widths(self, sources: int, targets: int, h_channels: int) -> None:
        materialise(self.lin, sources)
        materialise(self.lin_root, targets)
        super()._set_widths(sources, targets, h_channels)

    def _stored_widths(self, width_of: Callable[[str], int | None]) -> tuple[int, int, int] | None:
        sources = width_of("lin")
        targets = width_of("lin_root") or self._stored_target_width(width_of)
        return (sources, targets, sources) if sources and targets else None
