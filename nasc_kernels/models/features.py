"""Mostly-zero node features, and the input layer that skips their zeros."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedParameter, is_lazy

from nasc_kernels.backends.reference.ragged import spans
from nasc_kernels.graph import Graph
from nasc_kernels.graph.graph import moved
from nasc_kernels.graph.matrix import make_matrix
from nasc_kernels.graph.pattern import read_edges
from nasc_kernels.ops.epilogue import epilogue
from nasc_kernels.ops.products import linear
from nasc_kernels.ops.spmm import propagate
from nasc_kernels.runtime.checks import check_positive

_DROPOUT_WIDTH = 64  # The dropout kernel takes a matrix, so values are folded into rows this long.


class SparseFeatures:
    """The non-zeros of a feature matrix, prepared once. Every model takes one in place of `x`.

    The input dropout and the first product then cost by the non-zero, which is about a hundredth
    of the matrix for bag-of-words features.

    Args:
        x: `[nodes, features]`, dense or in one of torch's sparse layouts.
    """

    def __init__(self, x: Tensor) -> None:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"x must be a floating-point tensor, got {kind}")
        if x.dim() != 2:
            raise ValueError(f"x must have shape [nodes, features], got {list(x.shape)}")
        entries = x.to_sparse_coo().coalesce()
        row, col = entries.indices()
        rowptr = torch.searchsorted(row, torch.arange(x.size(0) + 1, device=x.device))
        self._fill(rowptr, col.int(), entries.values().clone(), x.size(1))

    def _fill(self, rowptr: Tensor, col: Tensor, values: Tensor, width: int) -> SparseFeatures:
        self._rowptr, self._col, self._values = rowptr, col, values
        self._pattern = Graph.from_csr(rowptr, col, width)  # Features are sources, nodes targets.
        return self

    def _like(self, rowptr: Tensor, col: Tensor, values: Tensor) -> SparseFeatures:
        return object.__new__(SparseFeatures)._fill(rowptr, col, values, self.shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return self._pattern.num_targets, self._pattern.num_sources

    @property
    def device(self) -> torch.device:
        return self._values.device

    def to(self, device: torch.device | str) -> SparseFeatures:
        """Return these features on `device`: themselves if they are there already."""
        return self._moved(lambda tensor: tensor.to(device))

    def _moved(self, move: Callable[[Tensor], Tensor]) -> SparseFeatures:
        values = move(self._values)
        if values is self._values:
            return self
        other = object.__new__(SparseFeatures)
        other._rowptr, other._col, other._values = move(self._rowptr), move(self._col), values
        other._pattern = moved(self._pattern, move)
        return other

    def __getitem__(self, nodes: Tensor) -> SparseFeatures:
        """The rows that an index tensor or a mask picks."""
        starts = self._rowptr[:-1][nodes]
        rowptr, entries = spans(starts, self._rowptr[1:][nodes] - starts)
        return self._like(rowptr, self._col[entries], self._values[entries])

    def with_columns(self, columns: Tensor) -> SparseFeatures:
        """These features, followed by the dense `[nodes, count]` ones."""
        (size, width), count = self.shape, columns.size(1)
        rowptr = self._rowptr + count * torch.arange(size + 1, device=self.device)
        places = rowptr[1:, None] + torch.arange(-count, 0, device=self.device)
        is_old = torch.ones(len(self._col) + size * count, dtype=torch.bool, device=self.device)
        is_old[places] = False
        col, values = self._col.new_empty(len(is_old)), self._values.new_empty(len(is_old))
        col[is_old], col[places] = self._col, torch.arange(width, width + count).to(col)
        values[is_old], values[places] = self._values, columns.to(values)
        return object.__new__(SparseFeatures)._fill(rowptr, col, values, width + count)

    def __repr__(self) -> str:
        return f"SparseFeatures(shape={self.shape}, non_zeros={self._values.numel()})"

    def _affine(self, weight: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
        values = self._values
        if dropout > 0:
            padded = torch.nn.functional.pad(values, (0, -values.numel() % _DROPOUT_WIDTH))
            dropped = epilogue(padded.view(-1, _DROPOUT_WIDTH), dropout=dropout)
            values = dropped.flatten()[: values.numel()]
        matrix = make_matrix(read_edges(self._pattern, weight)[0], weight, values)
        return propagate(weight, matrix, bias=bias)


Features = Tensor | SparseFeatures


class InputLayer(torch.nn.Module):
    """`dropout(x) weight + bias` for dense or sparse features.

    `weight` is `[in_channels, out_channels]`, so that a non-zero reads one contiguous row of it.
    """

    def __init__(self, in_channels: int, out_channels: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.weight: Tensor = torch.nn.Parameter(torch.empty(in_channels, out_channels))
        self.bias: Tensor | None = torch.nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight.size(0))  # As torch.nn.Linear.
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Features) -> Tensor:
        if len(x.shape) != 2 or x.shape[1] != self.weight.size(0):
            raise ValueError(
                f"x must have shape [nodes, {self.weight.size(0)}], got {list(x.shape)}"
            )
        dropout = self.dropout if self.training else 0.0
        if isinstance(x, Tensor) and x.layout != torch.strided:
            x = SparseFeatures(x)
        if isinstance(x, SparseFeatures):
            return x._affine(self.weight, self.bias, dropout)
        if dropout > 0:
            x = epilogue(x, dropout=dropout)
        return linear(x, self.weight.T, self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.size(0)}, {self.weight.size(1)}, dropout={self.dropout}"


class _LazyInputLayer(LazyModuleMixin, InputLayer):
    """It becomes an `InputLayer` in its first call."""

    cls_to_become = InputLayer

    def __init__(self, out_channels: int, dropout: float) -> None:
        super().__init__(1, out_channels, dropout)
        self.out_channels, self.weight = out_channels, UninitializedParameter()

    def initialize_parameters(self, x: Features) -> None:
        if isinstance(self.weight, UninitializedParameter):
            self.weight.materialize((x.shape[-1], self.out_channels))
            self.reset_parameters()

    def reset_parameters(self) -> None:
        if not is_lazy(self.weight):
            super().reset_parameters()

    def extra_repr(self) -> str:
        return f"-1, {self.out_channels}, dropout={self.dropout}"


def input_layer(in_channels: int, out_channels: int, dropout: float) -> InputLayer:
    """With `in_channels=-1`, the first call decides that width."""
    if in_channels == -1:
        return _LazyInputLayer(out_channels, dropout)
    check_positive(in_channels=in_channels)
    return InputLayer(in_channels, out_channels, dropout)
