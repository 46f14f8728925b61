"""The ways to propagate without this library, each prepared as well as a careful user would."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, degree, remove_self_loops

from nasc_kernels.bench.harness.timing import Unavailable

Product = Callable[[Tensor], Tensor]


def normalised(edge_index: Tensor, num_targets: int, norm: str) -> tuple[Tensor, Tensor]:
    """The edges and fp32 weights of GCN's matrix ("sym"), or of the neighbours' "mean" or "sum"."""
    if norm == "sum":
        return edge_index, torch.ones(edge_index.size(1), device=edge_index.device)
    if norm == "sym":
        return gcn_norm(edge_index, None, num_targets, dtype=torch.float32)
    return edge_index, degree(edge_index[1], num_targets).reciprocal()[edge_index[1]]


def with_loops(edge_index: Tensor, num_nodes: int) -> Tensor:
    """The edges that attention layers work on: each node has exactly one loop."""
    return add_self_loops(remove_self_loops(edge_index)[0], num_nodes=num_nodes)[0]


def csr_product(
    edge_index: Tensor, weight: Tensor, num_sources: int, num_targets: int, by_target: bool = False
) -> Product:
    """`x -> A x` by torch's CSR product, with the transpose kept for backward.

    Left alone, autograd would transpose the matrix again in every backward pass. `by_target`
    says that the edges are sorted by target already.
    """
    sources, targets = edge_index
    matrix = _csr(targets, sources, weight, (num_targets, num_sources), by_target)
    transpose = functools.cache(lambda: _csr(sources, targets, weight, (num_sources, num_targets)))
    return lambda x: _CsrProduct.apply(x, matrix, transpose)


def csr_maximum(edge_index: Tensor, num_nodes: int, dtype: torch.dtype) -> Product:
    """The largest of each target's sources, by torch's CSR product."""
    if not edge_index.is_cpu:
        raise Unavailable("torch's CSR maximum runs only on a CPU")
    ones = torch.ones(edge_index.size(1), dtype=dtype)
    matrix = _csr(edge_index[1], edge_index[0], ones, (num_nodes, num_nodes))
    return lambda x: torch.sparse.mm(matrix, x, "amax")


def dgl_graph(edge_index: Tensor, num_nodes: int) -> tuple[Any, Any]:
    """DGL's operators, and these edges as its graph. DGL keeps the CSR forms that it builds."""
    os.environ.setdefault("DGLBACKEND", "pytorch")
    try:
        import dgl
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed") from None
    return dgl.ops, dgl.graph(tuple(edge_index.int()), num_nodes=num_nodes)


def dgl_product(edge_index: Tensor, num_nodes: int, norm: str, dtype: torch.dtype) -> Product:
    """`x -> A x` as DGL's own layers compute it: an unweighted sum between row scalings."""
    edge_index = normalised(edge_index, num_nodes, norm)[0]
    ops, graph = dgl_graph(edge_index, num_nodes)
    if norm == "sum":
        return lambda x: ops.copy_u_sum(graph, x)
    counts = degree(edge_index[1], num_nodes).clamp_(min=1).unsqueeze(1)
    scale = (counts.rsqrt() if norm == "sym" else counts.reciprocal()).to(dtype)
    if norm == "sym":
        return lambda x: ops.copy_u_sum(graph, x * scale) * scale
    return lambda x: ops.copy_u_sum(graph, x) * scale


class _CsrProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, transpose: Callable[[], Tensor]) -> Tensor:
        ctx.transpose = transpose
        return _multiply(matrix, x)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(ctx.transpose(), grad_out.contiguous()), None, None


def _multiply(matrix: Tensor, x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype != torch.float32:
        return torch.sparse.mm(matrix, x, "sum")  # MKL's product has no half precision.
    out = x.new_empty(matrix.size(0), x.size(1))
    return torch.addmm(out, matrix, x, beta=0, out=out)  # `matrix @ x` would fill and copy too.


def _csr(
    row: Tensor, col: Tensor, weight: Tensor, size: tuple[int, int], by_row: bool = False
) -> Tensor:
    if not by_row:
        row, order = row.sort(stable=True)
        col, weight = col[order], weight[order]
    rowptr = torch.searchsorted(row, torch.arange(size[0] + 1, device=row.device))
    dtype = torch.int32 if len(col) < 2**31 else torch.int64
    return torch.sparse_csr_tensor(
        rowptr.to(dtype), col.to(dtype), weight, size, check_invariants=False
    )
