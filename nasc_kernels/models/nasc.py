"""NASC (Sancak, Balın and Çatalyürek)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from nasc_kernels.graph import Graph
from nasc_kernels.models.backbones import BACKBONES, wrapped_layer
from nasc_kernels.models.features import Features
from nasc_kernels.models.parts import Step, make_head, own_copy
from nasc_kernels.models.stack import ByEdge, Context, Edges, Stack
from nasc_kernels.nn import NASCConv
from nasc_kernels.nn.skip_layer import Activation
from nasc_kernels.runtime.checks import check_choice, check_fractions


class NASC(Stack):
    """A linear layer with an activation, a stack of NASC layers, and a linear layer.

    Args:
        in_channels: The number of input features, or -1 to take it from the first call.
        hidden_channels: The width of every layer; with `dense`, what each layer adds to it.
        num_layers: The number of NASC layers.
        out_channels: The number of logits; None leaves the last linear layer out.
        backbone: "gcn" and "sage" give `NASCConv` layers. "gat", "gatv2", "gin" and "transformer"
            give PyG's layer of that name inside `WithNASC`.
        alpha, skip, dense, norm, dropout, act, norm_kwargs, act_kwargs, flow: As in `NASCConv`.
            Each layer gets its own copy of a module.
        input_dropout: Dropout on the features.
        normalize: As in `NASCConv`, for "gcn" and "sage".
        add_self_loops: For "gcn", "gat" and "gatv2". `to_hetero` needs it off.
        neighbors: As in `WithNASC`, for its backbones.
        heads, edge_dim: For "gat", "gatv2" and "transformer". The heads share the width.
            With `edge_dim=1` and no `edge_attr`, the edge weights are the edges' feature.
        head_layers: The number of linear layers after the stack.
        pool: "mean", "sum" or "max" reduces each graph to one row before those layers.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        *,
        alpha: str | float | None = "node",
        backbone: str = "gcn",
        skip: str = "nasc",
        dense: bool = False,
        norm: str | Module | None = None,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        normalize: bool = True,
        act: Activation = "relu",
        norm_kwargs: dict[str, Any] | None = None,
        act_kwargs: dict[str, Any] | None = None,
        flow: str = "source_to_target",
        add_self_loops: bool = True,
        neighbors: str = "mean",
        heads: int = 1,
        edge_dim: int | None = None,
        head_layers: int = 1,
        pool: str | None = None,
    ) -> None:
        super().__init__()
        check_choice("backbone", backbone, BACKBONES)
        check_fractions(input_dropout=input_dropout)
        is_own = backbone in BACKBONES[:2]
        if (is_own or backbone == "gin") and (heads != 1 or edge_dim is not None):
            raise ValueError(f"heads and edge_dim are for attention, not backbone={backbone!r}")
        if neighbors != "mean" if is_own else not normalize:
            option = "neighbors" if is_own else "normalize"
            raise ValueError(f"backbone={backbone!r} does not take {option}")
        self.edge_dim, growth = edge_dim, hidden_channels if dense and skip != "none" else 0

        def make_conv(index: int) -> Module:
            inputs = hidden_channels + index * growth
            mixing: dict[str, Any] = {"alpha": alpha, "skip": skip, "dense": dense}
            mixing |= {"norm": own_copy(norm), "norm_kwargs": norm_kwargs, "dropout": dropout}
            mixing |= {"act": own_copy(act), "act_kwargs": act_kwargs}
            mixing |= {"flow": flow, "add_self_loops": add_self_loops}
            if is_own:
                mixing |= {"backbone": backbone, "normalize": normalize}
                return NASCConv(inputs, hidden_channels, **mixing)
            mixing["neighbors"] = neighbors
            return wrapped_layer(backbone, inputs, hidden_channels, heads, edge_dim, **mixing)

        act_in, width = Step(act, act_kwargs), hidden_channels + num_layers * growth
        self._add_layers(in_channels, hidden_channels, num_layers, input_dropout, act_in, make_conv)
        self._add_head(make_head(width, out_channels, head_layers, act, act_kwargs), pool)

    def alphas(
        self,
        x: Features,
        edge_index: Edges | Sequence[Graph],
        edge_weight: ByEdge = None,
        edge_attr: ByEdge = None,
        batch: Tensor | None = None,
        batch_size: int | None = None,
    ) -> list[Tensor]:
        """Each layer's α, as its `return_alpha` gives it, for the arguments of `forward`."""
        contexts = self._contexts(edge_index, edge_weight, edge_attr, batch, batch_size)
        hidden, found = self.run_input(x), []
        for index, context in enumerate(contexts):
            hidden, alpha = self._call(index, hidden, context, return_alpha=True)
            found.append(alpha)
        return found

    def layer_with_alpha(
        self, index: int, x: Tensor, edges: Edges, weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The result of `run_layer`, and that layer's α."""
        return self._call(index, x, Context(edges, weight), return_alpha=True)

    def _layer(self, index: int, x: Tensor, x_0: Tensor | None, context: Context) -> Tensor:
        return self._call(index, x, context)

    def _call(self, index: int, x: Tensor, context: Context, **options: Any) -> Any:
        if self._takes_edge_attr():
            options["edge_attr"] = context.attr
            if context.attr is None and context.weight is not None and self.edge_dim == 1:
                options["edge_attr"] = context.weight[:, None].to(x.dtype)
        if context.batch is not None:
            options |= {"batch": context.batch, "batch_size": context.batch_size}
        return self.convs[index](x, context.edges, edge_weight=context.weight, **options)
