"""The ops' sparse steps in operations that TorchScript's tracer and ONNX can follow.

Nothing here is prepared or branches on a size, so a traced program holds for any graph. It costs
what PyG costs.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from nasc_kernels.backends.interface import wide_dtype
from nasc_kernels.graph.matrix import Matrix
from nasc_kernels.graph.pattern import Pattern, count_loops, edge_tensor


def entries(
    pattern: Pattern, weight: Tensor | None = None, fill: float = 1.0
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each entry's source, target and weight, with the loops settled."""
    edges = edge_tensor(pattern.edges).long()
    sources, targets = edges[int(pattern.flip)], edges[int(not pattern.flip)]
    if pattern.loops == "keep":
        return sources, targets, weight
    nodes = torch.arange(count_loops(pattern), device=edges.device)
    kept = sources >= 0 if pattern.loops == "add" else sources != targets
    if weight is not None:
        of_loops = torch.full_like(nodes, fill, dtype=weight.dtype)
        if pattern.loops == "complete":
            of_loops = of_loops.index_put((sources[~kept],), weight[~kept])
        weight = torch.cat([weight[kept], of_loops])
    return torch.cat([sources[kept], nodes]), torch.cat([targets[kept], nodes]), weight


def multiply(matrix: Matrix, x: Tensor) -> Tensor:
    """`A x`, in the accumulation dtype."""
    pattern, wide, given = matrix.pattern, wide_dtype(x.dtype), matrix.edge_weight
    sources, targets, weight = entries(
        pattern, None if given is None else given.to(wide), matrix.fill
    )
    weight = torch.ones_like(sources, dtype=wide) if weight is None else weight
    if matrix.sym:
        degree = scatter(weight, targets, 0, pattern.num_targets)
        root = degree.masked_fill(degree == 0, 1).rsqrt().masked_fill(degree == 0, 0)
        lone = 0.0 if pattern.loops == "keep" else 1.0 if given is None else matrix.fill**-0.5
        of_source = torch.cat([root, root.new_full((pattern.num_sources,), lone)])
        weight = weight * root[targets] * of_source[sources]
    messages = x.to(wide).index_select(0, sources) * weight.unsqueeze(1)
    return scatter(messages, targets, 0, pattern.num_targets, "mean" if matrix.mean else "sum")
