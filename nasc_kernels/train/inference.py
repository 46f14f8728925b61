"""Exact inference on a graph too large for the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from nasc_kernels.backends.interface import ALL
from nasc_kernels.models import GCNII, NASC
from nasc_kernels.models.features import Features
from nasc_kernels.models.stack import Stack
from nasc_kernels.nn.norms import mixes_nodes
from nasc_kernels.runtime.checks import check_positive
from nasc_kernels.train.ranks import Ranks
from nasc_kernels.train.sampler import NeighborSampler


class Wanted(NamedTuple):
    """What to compute beside the logits."""

    embeddings: bool = False
    alphas: bool = False


class Outputs(NamedTuple):
    logits: Tensor
    embeddings: Tensor | None
    alphas: list[Tensor]  # `[nodes, 1]` for each layer: the mean over the channels.

    def tensors(self) -> list[Tensor]:
        return [each for each in (self.logits, self.embeddings, *self.alphas) if each is not None]


_LOGITS_ONLY = Wanted()


def infer_layerwise(
    model: Stack, x: Features, sampler: NeighborSampler, batch_size: int = 4096
) -> Tensor:
    """Compute every node's logits with all of its neighbours, one layer and one batch at a time.

    The result is that of `model.eval()` on the whole graph. Hidden features stay on `x`'s device,
    and only a batch with its neighbours goes to the model's.

    Args:
        model: It is left in the mode that it was in.
        x: All nodes' features.
        sampler: It supplies the edges and their weights. One made with `gcn_norm=True` is for
            the GCN backbone only, and spares it a sort of the edges on each call.
        batch_size: The number of targets a batch.
    """
    return infer_together(model, x, sampler, batch_size, Ranks(torch.device("cpu"))).logits


@torch.no_grad()
def infer_together(
    model: Stack,
    x: Features,
    sampler: NeighborSampler,
    batch_size: int,
    ranks: Ranks,
    wanted: Wanted = _LOGITS_ONLY,
) -> Outputs:
    """`infer_layerwise`, where each process computes its share of every layer's rows."""
    if not isinstance(model, Stack) or isinstance(model, GCNII):
        raise TypeError(
            f"model must be a NASC, FDGATII, GCN or GraphSAGE, got {type(model).__name__}"
        )
    check_positive(batch_size=batch_size)
    if x.shape[0] != sampler.num_nodes:
        raise ValueError(f"x has {x.shape[0]} rows but the graph has {sampler.num_nodes} nodes")
    _check_blocks_suffice(model, sampler)
    if is_gcn(model) and _normalizes(model):
        model, sampler = model.without_normalizing(), sampler._with_gcn_norm()
    modes = {module: module.training for module in model.modules()}
    try:
        _check_norms(model.eval())
        return _infer(model, x, sampler, batch_size, ranks, wanted)
    finally:
        for module, training in modes.items():
            module.training = training


def is_gcn(model: Stack) -> bool:
    return getattr(_first_layer(model), "backbone", None) == "gcn"


def _first_layer(model: Stack) -> Any:
    """What holds the options of the model's layers."""
    return model.convs[0] if isinstance(model, NASC) else model


def _normalizes(model: Stack) -> bool:
    return bool(_first_layer(model).normalize)


def _check_blocks_suffice(model: Stack, sampler: NeighborSampler) -> None:
    conv = _first_layer(model)
    if not is_gcn(model):
        fits = not sampler.gcn_norm
    elif _normalizes(model):
        fits = getattr(conv, "add_self_loops", True)
    else:
        fits = sampler.gcn_norm or sampler._values is not None
    if not fits:
        raise ValueError(
            "NeighborSampler(gcn_norm=True) gives the GCN matrix with its self-loops, so it fits "
            "only the GCN backbone with those loops, and NASC(normalize=False) needs it"
        )
    if getattr(conv, "neighbors", None) == "sym":
        raise ValueError("a block lacks the whole graph's degrees, which neighbors='sym' needs")
    if model.pool is not None or any(
        getattr(c, "flow", "") == "target_to_source" for c in model.convs
    ):
        raise ValueError("layer-wise inference takes no model that pools or reverses its edges")


def _check_norms(model: Stack) -> None:
    like = next(model.parameters())
    for layer in model.modules():
        norm, width = getattr(layer, "norm", None), getattr(layer, "out_channels", None)
        if isinstance(norm, Module) and mixes_nodes(norm, like, width or model.hidden_channels):
            raise ValueError(
                f"{type(norm).__name__} takes statistics over all nodes, so layer-wise inference "
                "would differ: run the whole graph, or use a norm such as batch_norm"
            )


def _infer(
    model: Stack, x: Features, sampler: NeighborSampler, size: int, ranks: Ranks, wanted: Wanted
) -> Outputs:
    device, last = next(model.parameters()).device, len(model.convs) - 1

    def over_all_nodes(compute: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        outs, share = list[Tensor](), ranks.share(x.shape[0])
        own = torch.arange(share.start, share.stop, device=x.device)
        for index, nodes in enumerate(own.split(size)):  # An empty share still shows the widths.
            parts = compute(nodes)
            outs = outs or [p.new_empty(x.shape[0], p.size(1), device=x.device) for p in parts]
            for out, rows in zip(outs, parts, strict=True):
                out[share][index * size : (index + 1) * size] = rows
        for out in outs:
            ranks.complete(out)
        return outs

    def layer(nodes: Tensor) -> list[Tensor]:
        """The layer's result, then its α if that is wanted, then the embeddings if those are."""
        sources, (graph,), (weight,) = sampler.sample(nodes, [ALL]).to(device)
        inputs = hidden.index_select(0, sources.to(x.device)).to(device)
        initial, extras = None if x_0 is None else x_0[nodes].to(device), []
        if wanted.alphas and isinstance(model, NASC):
            out, alpha = model.layer_with_alpha(depth, inputs, graph, weight)
            extras.append(alpha.mean(1, keepdim=True))
        else:
            out = model.run_layer(depth, inputs, initial, graph, weight)
        extras += [out] if depth == embedding_depth else []
        return [model.lin_out(out) if depth == last else out, *extras]

    embedding_depth = model.embedding_layer if wanted.embeddings else None
    (hidden,) = over_all_nodes(lambda nodes: [model.run_input(x[nodes].to(device))])
    x_0, embeddings, alphas = hidden if model.keeps_initial else None, None, []
    for depth in range(last + 1):
        hidden, *extras = over_all_nodes(layer)
        embeddings = extras.pop() if depth == embedding_depth else embeddings
        alphas += extras
    return Outputs(hidden, embeddings, alphas)
