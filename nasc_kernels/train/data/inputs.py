"""What a model reads of one graph: its features, edges and weights, checked and prepared."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.transforms import AddRandomWalkPE

from nasc_kernels.graph import Graph
from nasc_kernels.models.features import Features, SparseFeatures
from nasc_kernels.train.data.options import DataSettings
from nasc_kernels.train.errors import InputError

_SPARSE_DENSITY = 0.1  # Features with a smaller share of non-zeros are stored sparse.


class Inputs(NamedTuple):
    x: Features
    graph: Graph
    weight: Tensor | None


def large_graph(data: Data, settings: DataSettings) -> Inputs:
    if settings.walk_steps:
        raise InputError("--walk-steps is for lists of small graphs: leave it out")
    x = _features(data, settings)
    stored = x.values() if x.is_sparse else x
    is_sparse = int(stored.count_nonzero()) < _SPARSE_DENSITY * x.size(0) * x.size(1)
    features = SparseFeatures(x) if is_sparse else x.to_dense()
    return Inputs(features, *oriented(data, x.size(0), settings))


def small_graph(data: Data, settings: DataSettings) -> Data:
    """One of a list of graphs, ready to be batched."""
    x = _features(data, settings).to_dense()
    graph, weight = oriented(data, x.size(0), settings)
    ready = Data(x=x, edge_index=graph.edge_index, edge_weight=weight)
    if settings.walk_steps:  # For walks of each length, the chance of ending at the start.
        bare = Data(edge_index=ready.edge_index, num_nodes=x.size(0))
        ready.x = torch.cat([x, AddRandomWalkPE(settings.walk_steps)(bare).random_walk_pe], dim=1)
    return ready


def tensor_of(data: Data, key: str) -> Tensor:
    if key not in data:
        raise InputError(
            f"the data has no {key}: add it. A graph needs x, edge_index and y, "
            "and either all or none of train_mask, val_mask and test_mask"
        )
    value = data[key].as_tensor() if isinstance(data[key], EdgeIndex) else data[key]
    if not isinstance(value, Tensor) or value.is_complex():
        raise InputError(f"{key} must be a tensor of real numbers, got {type(value).__name__}")
    if value.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch can do little with these.
        value = value.long()
    return value.detach().cpu() if key == "x" else value.detach().cpu().to_dense()


def oriented(data: Data, size: int, settings: DataSettings) -> tuple[Graph, Tensor | None]:
    """The edges as `--edges` says, and their weights."""
    edge_index = tensor_of(data, "edge_index")
    if edge_index.dtype in (torch.uint8, torch.int8, torch.int16):
        edge_index = edge_index.int()
    try:
        graph = Graph(edge_index, size)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"{error}: store edges as two rows of integers, numbering the rows of x from 0"
        ) from None
    weight = _weights(data, graph.num_edges) if settings.edge_weights else None
    if settings.edges == "given":
        return graph, weight
    del graph
    if settings.edges == "flipped":
        return Graph(edge_index.flip(0), size), weight
    edge_index, weight = undirected(edge_index, size, weight)
    return Graph(edge_index, size), weight


def undirected(edges: Tensor, size: int, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Each linked pair once in each direction, by source, with the mean of its weights.

    It takes a third of the memory of PyG's `to_undirected`.
    """
    ends = edges.numpy()
    keys = np.empty(ends.shape, np.int64)
    np.multiply(ends, np.int64(size), out=keys)
    keys += ends[::-1]
    flat = keys.ravel()
    if weight is not None:
        order = flat.argsort(kind="stable")
        weights = weight.numpy().take(order, mode="wrap") if order.size else weight.numpy()
        del order
    flat.sort()
    is_first = np.ones(flat.size, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_first[1:])
    flat = flat[is_first]
    del keys
    both = np.empty((2, flat.size), np.int32)
    np.divmod(flat, size, out=(both[0], both[1]), casting="unsafe")
    if weight is None or not flat.size:
        return torch.from_numpy(both), weight
    del flat
    starts = np.flatnonzero(is_first)
    counts = np.add.reduceat(np.ones_like(weights), starts)
    return torch.from_numpy(both), torch.from_numpy(np.add.reduceat(weights, starts) / counts)


def _features(data: Data, settings: DataSettings) -> Tensor:
    """Dense, or sparse and coalesced."""
    x = tensor_of(data, "x").float()
    if x.dim() != 2 or 0 in x.shape:
        raise InputError(f"x must have shape [nodes, features], got {list(x.shape)}")
    if x.layout == torch.strided:
        if not torch.stack(x.aminmax()).isfinite().all():
            raise _not_finite(int((~x.isfinite()).nonzero()[0, 0]))
        return torch.nn.functional.normalize(x, p=1) if settings.features == "sum" else x
    x = x.to_sparse_coo().coalesce()
    rows, values = x.indices()[0], x.values()
    if not values.isfinite().all():
        raise _not_finite(int(rows[~values.isfinite()][0]))
    if settings.features == "sum":
        sums = values.new_zeros(x.size(0)).index_add_(0, rows, values.abs())
        values = values / sums[rows].clamp(min=1e-12)
    options = {"is_coalesced": True, "check_invariants": True}
    return torch.sparse_coo_tensor(x.indices(), values, x.shape, **options)  # type: ignore[arg-type]


def _not_finite(node: int) -> InputError:
    return InputError(f"x holds NaN or inf at node {node}: fill in the missing values")


def _weights(data: Data, num_edges: int) -> Tensor | None:
    if "edge_weight" not in data:
        return None
    weight = tensor_of(data, "edge_weight").float()
    if weight.shape not in ((num_edges,), (num_edges, 1)) or not weight.isfinite().all():
        raise InputError(
            f"edge_weight must hold a finite number for each of the {num_edges} edges, got the "
            f"shape {list(weight.shape)}: mend it, or add --no-edge-weights"
        )
    if (weight < 0).any():
        warnings.warn("edge_weight is not used, since some of it is negative", stacklevel=2)
        return None
    return weight.flatten()
