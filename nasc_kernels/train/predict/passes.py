"""Running a trained model: on a whole graph, layer by layer, or on a list of graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data
from torch_geometric.nn import global_mean_pool

from nasc_kernels.graph import Graph
from nasc_kernels.models import GCNII, SGFormer
from nasc_kernels.models.stack import Stack
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.inputs import Inputs
from nasc_kernels.train.data.known import KnownLabels, beside
from nasc_kernels.train.errors import InputError
from nasc_kernels.train.inference import Outputs, Wanted, infer_together, is_gcn
from nasc_kernels.train.ranks import Ranks
from nasc_kernels.train.sampler import NeighborSampler

LARGE = 2**25  # nodes × width, from which a graph is run layer-wise
_NODES_A_BATCH, _FOLDS = 2**16, 5


@torch.no_grad()
def on_graph(
    model: Any, inputs: Inputs, settings: Settings, wanted: Wanted, batch_size: int | None
) -> Outputs:
    (x, graph, weight), device = inputs, next(model.parameters()).device
    is_local = isinstance(model, Stack) and not isinstance(model, GCNII)
    may_split = is_local and settings.neighbors != "sym"
    if batch_size and not may_split:
        raise InputError(f"this {settings.model} model needs the whole graph: omit --batch-size")
    if batch_size is None and may_split and x.shape[0] * settings.hidden >= LARGE:
        batch_size = _NODES_A_BATCH
    if batch_size:
        sampler = NeighborSampler(graph, gcn_norm=is_gcn(model), edge_weight=weight)
        return infer_together(model, x, sampler, batch_size, Ranks(device), wanted)
    weight = None if weight is None else weight.to(device)
    return _at_once(model, (x.to(device), graph.to(device), weight), wanted)


def with_known_labels(
    run: Callable[[Inputs], Outputs], inputs: Inputs, known: KnownLabels, shown: Tensor
) -> Outputs:
    """Nodes without a label see all that are `shown`. The others see four fifths, not their own."""

    def seeing(labels: Tensor) -> Outputs:
        return run(inputs._replace(x=beside(inputs.x, known.features(labels))))

    outputs, nodes = seeing(shown), shown.nonzero()[:, 0]
    order = torch.randperm(len(nodes), generator=torch.Generator().manual_seed(0))
    for fold in filter(len, nodes[order].tensor_split(_FOLDS)):
        others = seeing(shown.index_fill(0, fold, False))
        for rows, new in zip(outputs.tensors(), others.tensors(), strict=True):
            rows[fold] = new[fold]
    return outputs


@torch.no_grad()
def on_small_graphs(
    model: Any, graphs: list[Data], pooled: bool, wanted: Wanted, batch_size: int
) -> Outputs:
    device, size, found = next(model.parameters()).device, batch_size or len(graphs), []
    for start in range(0, len(graphs), size):
        data = Batch.from_data_list(graphs[start : start + size]).to(device)
        inputs = data.x, Graph(data.edge_index, data.num_nodes), data.edge_weight
        logits, embeddings, alphas = _at_once(model, inputs, wanted, batch=data.batch)
        rows = [logits, *alphas] if embeddings is None else [logits, *alphas, embeddings]
        if pooled:
            first = int(model.pool is not None)  # Such a model has pooled its logits.
            rows[first:] = [global_mean_pool(each, data.batch.cpu()) for each in rows[first:]]
        found.append(rows)
    logits, *rest = map(torch.cat, zip(*found, strict=True))
    return Outputs(logits, rest.pop() if wanted.embeddings else None, rest)


def _at_once(model: Any, inputs: tuple[Any, ...], wanted: Wanted, **batch: Tensor) -> Outputs:
    local: Any = model.local if isinstance(model, SGFormer) else model
    return Outputs(
        model(*inputs, **batch).cpu(),
        model.embed(*inputs, **batch).cpu() if wanted.embeddings else None,
        [a.mean(1, keepdim=True).cpu() for a in local.alphas(*inputs, **batch)]
        if wanted.alphas
        else [],
    )
