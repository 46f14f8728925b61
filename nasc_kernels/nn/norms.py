"""Normalisation modules: making them, and calling those that must know each node's graph."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn.resolver import normalization_resolver

# `to_hetero` gives a layer between two node types a (source, target) pair of each of these.
Batch = Tensor | tuple[Tensor | None, Tensor | None] | None
BatchSize = int | tuple[int | None, int | None] | None


def make_norm(
    norm: str | Module | None, channels: int, options: Mapping[str, object] | None
) -> Module | None:
    if options and not isinstance(norm, str):
        raise ValueError(f"norm_kwargs are for a norm that is given by name, got norm={norm!r}")
    return None if norm is None else normalization_resolver(norm, channels, **options or {})


def normalised(norm: Module | None, y: Tensor, batch: Batch, batch_size: BatchSize) -> Tensor:
    """`norm(y)`, within each graph of a batch if the norm can tell graphs apart."""
    if norm is None:
        return y
    batch = batch[1] if isinstance(batch, tuple) else batch
    if batch is None or "batch" not in (names := inspect.signature(norm.forward).parameters):
        return norm(y)
    batch = batch[: y.size(-2)]  # The targets of a block are its first sources.
    if "batch_size" not in names:
        return norm(y, batch=batch)
    size = batch_size[1] if isinstance(batch_size, tuple) else batch_size
    return norm(y, batch=batch, batch_size=size)


@torch.no_grad()
def mixes_nodes(norm: Module, like: Tensor, channels: int) -> bool:
    """Whether a node's result depends on the other nodes, found by trying it in its mode."""
    rows = torch.randn(8, channels, generator=torch.Generator().manual_seed(0)).to(like)
    others = torch.cat([rows[:4], 3 * rows[4:] + 1])
    return not torch.allclose(norm(rows)[:4], norm(others)[:4], equal_nan=True)
