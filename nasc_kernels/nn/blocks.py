"""The two sides of the papers' layers: their widths, and blocks, whose targets come first."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import Linear

from nasc_kernels.graph.pattern import Edges, count_targets, smaller
from nasc_kernels.ops.skip import check_first_rows
from nasc_kernels.runtime import checks

LAZY = -1  # As in PyG, a width that the first call decides.

Widths = int | tuple[int, int]  # Of all nodes, or of the sources and the targets.


def pair_of(widths: Widths) -> tuple[int, int]:
    return (widths[0], widths[1]) if isinstance(widths, (tuple, list)) else (widths, widths)


def check_widths(name: str, widths: Widths) -> None:
    if isinstance(widths, (tuple, list)) and len(widths) != 2:
        raise ValueError(f"{name} must be a number or a (source, target) pair, got {widths}")
    for width in pair_of(widths):
        if width != LAZY:
            checks.check_width(name, width)


def widths_of(stated: Widths, x_src: Tensor, x_dst: Tensor | None) -> tuple[int, int]:
    """The stated widths, with those of the features in place of lazy ones."""
    found = x_src.size(-1), (x_src if x_dst is None else x_dst).size(-1)
    sources, targets = pair_of(stated)
    return int(found[0] if sources == LAZY else sources), int(
        found[1] if targets == LAZY else targets
    )


def materialise(lin: Linear | None, inputs: int, outputs: int | None = None) -> None:
    """Size a lazy linear layer without calling it. Only one without a bias takes `outputs`."""
    if lin is not None and is_lazy(lin.weight):
        lin.out_channels = outputs or lin.out_channels
        lin.initialize_parameters(lin, (torch.empty(0, inputs),))


def target_features(x_src: Tensor, x_dst: Tensor | None, edge_index: Edges, flip: bool) -> Tensor:
    """`x_dst`, or else the first sources, after the checks that `read_edges` makes of sizes."""
    dst_rows = None if x_dst is None else x_dst.size(-2)
    rows = count_targets(edge_index, x_src.size(-2), dst_rows, flip=flip)
    if x_dst is not None:
        return x_dst
    check_first_rows(rows, x_src.size(-2))
    is_whole = not torch.jit.is_tracing() and rows == x_src.size(-2)
    return x_src if is_whole else x_src[..., :rows, :]


def padded_to(x: Tensor, other: Tensor) -> Tensor:
    """`x` with at least as many rows as `other`, so that both ends fit in one square graph."""
    rows = other.size(-2)
    return torch.nn.functional.pad(x, (0, 0, 0, rows - smaller(rows, x.size(-2))))
