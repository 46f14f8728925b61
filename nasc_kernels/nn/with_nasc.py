"""NASC's skip connection around any PyG layer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch_geometric.nn import MessagePassing

from nasc_kernels.capture.forward import stock_class
from nasc_kernels.graph.lending import as_tensors
from nasc_kernels.graph.pattern import Edges, as_edge_index, is_adjacency
from nasc_kernels.nn.blocks import LAZY, Widths, pair_of, target_features, widths_of
from nasc_kernels.nn.neighbours import Neighbours, aggregate_in_pyg, checked_sides, matrix_of
from nasc_kernels.nn.norms import Batch, BatchSize
from nasc_kernels.nn.same_aggregate import begins_with, takes_one_set
from nasc_kernels.nn.skip_layer import Activation, SkipLayer
from nasc_kernels.nn.twin import is_flipped, sides, through_pyg
from nasc_kernels.ops.nasc_propagate import propagate_with_skip
from nasc_kernels.ops.skip import skip_args
from nasc_kernels.ops.spmm import kept_for_weights, propagate
from nasc_kernels.routing.decision import Route
from nasc_kernels.routing.sharing import listening, offering
from nasc_kernels.routing.twins import NodeFeatures, decide
from nasc_kernels.runtime import checks
from nasc_kernels.runtime.compat import in_transform, portable_reason
from nasc_kernels.runtime.replay import as_in_forward


class WithNASC(SkipLayer):
    """`y + α x + (1 − α) h`, where `y = dropout(act(norm(conv(x, ...))))`.

    Args:
        conv: Any layer that takes `x` first and has an argument `edge_index`. It runs as it is
            given, so use one of `nasc_kernels.nn`, or `fuse` the model, to put it on the kernels.
        channels: The width of `x`, -1 to take it from the first call, or a (source, target) pair.
        alpha: As in `NASCConv`.
        neighbors: What h is. "mean" is the mean of the neighbours' `x`, and "sym" is GCN's sum
            with self-loops. "own" is what `conv.propagate` returns, with any heads joined as in
            `conv`'s result. An h of another width than the targets' passes through `lin_match`.
        out_channels: The width of `conv`'s result; by default the targets'.
        skip, dense, act, norm, dropout, norm_kwargs, act_kwargs: As in `NASCConv`.

    Shapes:
        As in `NASCConv`. Given a block with one tensor, `conv` gets a (source, target) pair.
    """

    # propagate_type: (x: Tensor, edge_weight: OptTensor)

    def __init__(
        self,
        conv: Module,
        channels: Widths,
        alpha: str | float | None = "node",
        neighbors: str = "mean",
        *,
        out_channels: int | None = None,
        skip: str = "nasc",
        dense: bool = False,
        act: Activation = "relu",
        norm: str | Module | None = None,
        dropout: float = 0.0,
        norm_kwargs: Mapping[str, object] | None = None,
        act_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(conv, Module):
            raise TypeError(f"conv must be a layer, got {conv!r}")
        checks.check_choice("neighbors", neighbors, ("mean", "sym", "own"))
        if neighbors == "own" and not isinstance(conv, MessagePassing):
            raise TypeError(
                f"neighbors='own' needs a MessagePassing layer, got {type(conv).__name__}"
            )
        aggr, flow = (
            "sum" if neighbors == "sym" else "mean",
            getattr(conv, "flow", "source_to_target"),
        )
        super().__init__(channels, out_channels, alpha, skip, dense, dropout, aggr, flow)
        self.conv, self.neighbors = conv, neighbors
        self._names = tuple(inspect.signature(conv.forward).parameters)[1:]
        sources, targets = pair_of(channels)
        is_unknown = neighbors == "own" and not sources == targets == self.out_channels
        self._add_modules(LAZY if is_unknown else sources, norm, norm_kwargs, act, act_kwargs)

    @property
    def add_self_loops(self) -> bool:
        """Whether loops are added. PyG reads this to refuse loops between two node types."""
        return self.neighbors == "sym" or getattr(self.conv, "add_self_loops", False)

    def forward(
        self,
        x: NodeFeatures,
        *args: object,
        batch: Batch = None,
        batch_size: BatchSize = None,
        return_alpha: bool = False,
        **kwargs: object,
    ) -> Tensor | tuple[object, ...]:
        """Run the layer. The arguments that are not named here are `conv`'s.

        `edge_weight` weighs h, even if `conv` does not take it. Whatever `conv` returns beside
        its result, such as attention weights, follows the result.

        Args:
            batch, batch_size: For the norm, and for `conv` if it takes them.
            return_alpha: Also return α, last, as `NASCConv` does.
        """
        if return_alpha:
            self._check_has_alpha()
        edge_index, weight, is_bare = self._edges(args, kwargs)
        edge_index = self._plain_edges(edge_index, x)
        if "edge_weight" not in self._names:
            kwargs.pop("edge_weight", None)
        for name, value in (("batch", batch), ("batch_size", batch_size)):
            if name in self._names and value is not None:
                kwargs[name] = value
        x_src, given_dst = (x, None) if isinstance(x, Tensor) else sides(x)
        x_dst = target_features(x_src, given_dst, edge_index, is_flipped(self))
        h = skip = None
        plainly = portable_reason() is not None or in_transform() or x_src.dim() != 2
        if self.skip == "nasc" and self.neighbors != "own":
            sources, targets = widths_of(self.in_channels, x_src, x_dst)
            if self._is_lazy():
                self._set_widths(sources, targets, sources)
            h, skip = self._aggregate(x_src, given_dst, edge_index, weight, not return_alpha)
        offered = None
        if h is not None and is_bare and not is_adjacency(edge_index):
            is_same = begins_with(self.conv, self.neighbors, weight is not None)
            offered = h if as_in_forward("offer", self, is_same) else None
        x = x if x_dst is x_src else (x_src, x_dst)
        is_cut = x_dst is not x_src and self.neighbors == "sym" and takes_one_set(self.conv)
        if offered is not None:  # The layer has no use for the edges, and would normalise them.
            x = x_dst if is_cut else x
            args, kwargs = (x_src.new_empty(2, 0, dtype=torch.int64),), {}
        elif is_cut:  # As in h, the targets are the first sources.
            edges, stored = as_edge_index(edge_index)
            x, args, kwargs = x_src, (edges, stored if weight is None else weight), {}
        y, extras, own = self._run_conv(x, args, kwargs, offered)
        y = y[..., : x_dst.size(-2), :] if is_cut else y
        h = h if own is None else own
        self._check_shapes(y, x_src, x_dst, h)

        alpha = None
        if plainly:
            out, alpha = self._plainly(y, x_dst, x_dst if h is None else h, batch, batch_size)
        elif skip is None and h is not None and not return_alpha:
            out = self._mixed(y, x_dst, h, batch, batch_size)
        else:
            if skip is None:
                skip, alpha = self._skip_term(x_dst, x_dst if h is None else h)
            out = self._joined(y, skip, batch, batch_size)
        extras = [*extras, alpha] if return_alpha else extras
        return (out, *extras) if extras else out

    def __repr__(self) -> str:
        options = f"alpha={self.alpha!r}, neighbors={self.neighbors!r}"
        return f"{type(self).__name__}({self.conv!r}, {self.in_channels}, {options})"

    def _edges(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Edges, Tensor | None, bool]:
        """The call's edges, their weights, and whether it has no other arguments."""
        names = self._names if "edge_index" in self._names else ("edge_index",)
        # Not by `zip`, on which the compiler of torch 2.7 fails.
        given = {**{names[i]: value for i, value in enumerate(args[: len(names)])}, **kwargs}
        if "edge_index" not in given:
            raise TypeError("WithNASC needs the argument edge_index")
        others = [key for key, value in given.items() if value is not None]
        is_bare = len(args) <= len(names) and all(
            key in ("edge_index", "edge_weight") for key in others
        )
        return given["edge_index"], given.get("edge_weight"), is_bare

    def _aggregate(
        self,
        x_src: Tensor,
        x_dst: Tensor | None,
        edges: Edges,
        weight: Tensor | None,
        may_mix: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """h, and the skip term if that can come from the same kernel."""
        kind = Neighbours(self.neighbors, self.neighbors == "sym", is_flipped(self))
        decision = decide(self, WithNASC, (x_src, x_dst), edges, reports=False)
        if decision.route is not Route.TWIN:
            h = through_pyg(decision, aggregate_in_pyg, self, kind, x_src, x_dst, edges, weight)
            assert h is not None
            return h, None
        x_src, x_dst = checked_sides((x_src, x_dst), self.in_channels)
        matrix = matrix_of(kind, x_src, x_dst, edges, weight)
        x_src = kept_for_weights(x_src, matrix)
        if may_mix and self.lin_match is None and self._has_plain_gate():
            return propagate_with_skip(skip_args(x_src, x_dst, matrix, self._shares()))
        return propagate(x_src, matrix), None

    def _run_conv(
        self,
        x: NodeFeatures,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        offered: Tensor | None,
    ) -> tuple[Tensor, list[object], Tensor | None]:
        """`conv`'s result, whatever it returns besides, and its own aggregate if that is h."""
        conv, found = self.conv, None
        if not (type(conv).__module__.startswith("nasc_kernels.") or stock_class(type(conv))):
            args, kwargs = as_tensors(args, kwargs)
        if self.skip == "nasc" and self.neighbors == "own":
            with listening(conv) as found:
                result = conv(x, *args, **kwargs)
        elif offered is not None:
            with offering(conv, offered):
                result = conv(x, *args, **kwargs)
        else:
            result = conv(x, *args, **kwargs)
        y, *extras = result if isinstance(result, tuple) else (result,)
        if found is None:
            return y, extras, None
        if len(found) != 1 or not isinstance(h := found[0], Tensor):
            raise ValueError(
                f"neighbors='own' needs a layer that propagates one tensor once, but "
                f"{type(conv).__name__} propagated {len(found)} times: use 'mean' or 'sym'"
            )
        if h.dim() == y.dim() + 1:
            h = h.flatten(-2) if getattr(conv, "concat", True) else h.mean(-2)
        return y, extras, h

    def _check_shapes(self, y: Tensor, x_src: Tensor, x_dst: Tensor, h: Tensor | None) -> None:
        """Only now are the widths known of a lazy layer with its own aggregate."""
        sources, targets = widths_of(self.in_channels, x_src, x_dst)
        if self._is_lazy():
            self._set_widths(sources, targets, targets if h is None else int(h.size(-1)))
        if torch.jit.is_tracing():
            return
        if x_dst.size(-1) != targets:
            raise ValueError(f"x must have {targets} channels, got the shape {list(x_dst.shape)}")
        if y.shape != (*x_dst.shape[:-1], self.out_channels):
            raise ValueError(
                f"conv returned the shape {list(y.shape)} for {x_dst.size(-2)} targets, but "
                f"out_channels is {self.out_channels}"
            )
        if h is not None and self.lin_match is None and h.shape != x_dst.shape:
            raise ValueError(
                f"conv's own aggregate has the shape {list(h.shape)} but x has "
                f"{list(x_dst.shape)}: use neighbors='mean' or 'sym'"
            )

    def _is_lazy(self) -> bool:
        match = getattr(self, "lin_match", None)
        return super()._is_lazy() or (match is not None and is_lazy(match.weight))

    def _stored_widths(self, width_of: Callable[[str], int | None]) -> tuple[int, int, int] | None:
        sources, targets = pair_of(self.in_channels)
        if targets == LAZY and (targets := self._stored_target_width(width_of) or LAZY) == LAZY:
            return None
        h_channels = width_of("lin_match") or targets
        return h_channels if sources == LAZY else sources, targets, h_channels
