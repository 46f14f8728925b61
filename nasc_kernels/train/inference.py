"""Exact inference on a graph too large for the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nasc_kernels.backends.interface import ALL
from nasc_kernels.models import GCNII, NASC
from nasc_kernels.models.features import Features
from nasc_kernels.models.stack import Context, Stack
from nasc_kernels.nn.norms import mixes_nodes
from nasc_kernels.runtime.checks import check_positive
from nasc_kernels.train.loop.ranks import Ranks
from nasc_kernels.train.sampler import NeighborSampler


def infer_layerwise(
    model: Stack, x: Features, sampler: NeighborSampler, batch_size: int = 4096
) -> Tensor:
    """Compute every node's logits with all of its neighbours, one layer and one batch at a time.

    The result is that of `model.eval()` on the whole graph. Hidden features stay on `x`'s device,
    and only a batch with its neighbours goes to the model's.

    Args:
        model: It is left in the mode that it was in.
        x: All nodes' features.
        sampler: It supplies the edges. The GCN backbone needs one made with `gcn_norm=True`.
        batch_size: The number of targets a batch.
    """
    return infer_together(model, x, sampler, batch_size, Ranks(torch.device("cpu")))


@torch.no_grad()
def infer_together(
    model: Stack, x: Features, sampler: NeighborSampler, batch_size: int, ranks: Ranks
) -> Tensor:
    """`infer_layerwise`, where each process computes its share of every layer's rows."""
    if not isinstance(model, Stack) or isinstance(model, GCNII):
        raise TypeError(
            f"model must be a NASC, FDGATII, GCN or GraphSAGE, got {type(model).__name__}"
        )
    check_positive(batch_size=batch_size)
    if x.shape[0] != sampler.num_nodes:
        raise ValueError(f"x has {x.shape[0]} rows but the graph has {sampler.num_nodes} nodes")
    _check_blocks_suffice(model, sampler)
    modes = {module: module.training for module in model.modules()}
    try:
        _check_norms(model.eval())
        return _infer(model, x, sampler, batch_size, ranks)
    finally:
        for module, training in modes.items():
            module.training = training


def _check_blocks_suffice(model: Stack, sampler: NeighborSampler) -> None:
    conv: Any = model.convs[0] if isinstance(model, NASC) else model
    is_gcn = getattr(conv, "backbone", None) == "gcn"
    if is_gcn != sampler.gcn_norm or (is_gcn and conv.normalize):
        raise ValueError(
            "a block lacks the whole graph's degrees, so the GCN backbone, and only it, takes "
            "NASC(normalize=False) and NeighborSampler(gcn_norm=True)"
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


def _infer(model: Stack, x: Features, sampler: NeighborSampler, size: int, ranks: Ranks) -> Tensor:
    device = next(model.parameters()).device

    def over_all_nodes(compute: Callable[[Tensor], Tensor]) -> Tensor:
        out, share = None, ranks.share(x.shape[0])
        own = torch.arange(share.start, share.stop, device=x.device)
        for index, nodes in enumerate(own.split(size)):  # An empty share still shows the width.
            rows = compute(nodes)
            if out is None:
                out = rows.new_empty(x.shape[0], rows.size(1), device=x.device)
            out[share][index * size : (index + 1) * size] = rows
        assert out is not None
        ranks.complete(out)
        return out

    def layer(nodes: Tensor) -> Tensor:
        sources, (graph,), (weight,) = sampler.sample(nodes, [ALL]).to(device)
        inputs = hidden.index_select(0, sources.to(x.device)).to(device)
        initial = None if x_0 is None else x_0[nodes].to(device)
        out = model._layer(depth, inputs, initial, Context(graph, weight))
        return model.lin_out(out) if depth == len(model.convs) - 1 else out

    hidden = over_all_nodes(lambda nodes: model._embed(x[nodes].to(device)))
    x_0 = hidden if model._keeps_initial else None
    for depth in range(len(model.convs)):  # noqa: B007 (`layer` reads it.)
        hidden = over_all_nodes(layer)
    return hidden
