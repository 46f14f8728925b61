"""What the papers' layers share for blocks, whose targets are the first of their sources."""

from __future__ import annotations

import torch
from torch import Tensor

from nasc_kernels.graph.pattern import Edges, count_targets, smaller
from nasc_kernels.ops.skip import check_first_rows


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
