"""Every cost that chooses a route: the calls that are faster on PyG's path for their size.

A `Graph`, a back end chosen by `use_backend`, and compiled code take the kernels at any size.
The CPU's costs are measured. The GPU's are estimates from counts of the host's work, not measured.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Sequential
from torch.nn.parameter import is_lazy
from torch_geometric import EdgeIndex
from torch_geometric.nn import MLP

from nasc_kernels import backends
from nasc_kernels.graph.lending import is_lent
from nasc_kernels.routing.reasons import Reason, Why
from nasc_kernels.runtime.compat import is_plainly_eager

# Sorting takes more launches than PyG's gather and scatter. Below this many edges times channels,
# launches are what a GPU waits for.
MIN_GPU_ELEMENTS = 1 << 24

# On a CPU a sum's kernel must repay the Python around it, and each row of its pattern, out of the
# edges times channels. With few edges a node, as in molecules, PyG loses less on each.
MIN_TWIN_ELEMENTS, MIN_SUM_ELEMENTS, MIN_SPARSE_SUM_ELEMENTS = 1 << 16, 1 << 17, 1 << 18
ELEMENTS_A_NODE, MAX_SPARSE_DEGREE = 8, 3.5

MIN_EDGES = 512  # With fewer, no width repays a layer without a twin.

# With fewer channels, the sorted edges take more memory than PyG's messages.
MIN_WIDTH = 4

# Around loops, norms and a softmax PyG does so much that it wins only on many rows of few values.
MIN_BARE_NODES, MAX_BARE_WIDTH, MAX_BARE_ELEMENTS_A_NODE = 1024, 7, 4

_DENSE = (Tensor, EdgeIndex)


def is_open_to_choice(edge_index: Any) -> bool:
    """Whether costs may choose this call's route."""
    return (
        not torch.compiler.is_compiling()  # Sizes may be symbols.
        and type(edge_index) in _DENSE
        and edge_index.layout == torch.strided
        and edge_index.dim() == 2
        and backends.chosen() == backends.AUTO
        and not is_lent(edge_index)
    )


def is_toy(edge_index: Any) -> bool:
    """A quick test for the smallest calls of a layer without a twin."""
    return (
        type(edge_index) is Tensor
        and is_plainly_eager(edge_index)
        and edge_index.dtype is torch.int64
        and edge_index.numel() < 2 * MIN_EDGES
        and backends.chosen() == backends.AUTO
        and not is_lent(edge_index)
    )


def weighted_sum_pays(nodes: int, edges: int, width: int, on_gpu: bool) -> bool:
    """Whether a kernel beats PyG's gather and scatter, for a layer without a twin."""
    if on_gpu:
        return edges * width >= MIN_GPU_ELEMENTS
    least = MIN_SPARSE_SUM_ELEMENTS if edges < MAX_SPARSE_DEGREE * nodes else MIN_SUM_ELEMENTS
    return width >= MIN_WIDTH and edges * width >= least + ELEMENTS_A_NODE * nodes


def twin_pays(nodes: int, edges: int, width: int, on_gpu: bool, is_plain_sum: bool) -> bool:
    """Whether a twin's kernel beats PyG, which for a plain sum only gathers and scatters."""
    elements = edges * width
    if on_gpu:  # A twin spends less of the host's time than another layer does.
        return not is_plain_sum or elements >= MIN_GPU_ELEMENTS // 2
    if is_plain_sum:
        return width >= MIN_WIDTH and elements >= MIN_TWIN_ELEMENTS + ELEMENTS_A_NODE * nodes
    is_bare = width <= MAX_BARE_WIDTH and elements <= MAX_BARE_ELEMENTS_A_NODE * nodes
    return nodes < MIN_BARE_NODES or not is_bare


def relations_pay(edges: int, relations: int, values: int, on_gpu: bool, by_masks: bool) -> bool:
    """Whether one pass over typed edges beats PyG, even if their pairs must first be found.

    PyG either masks the edges for each relation, or gives each its matrix. It gathers `values` an
    edge in both ways.
    """
    if on_gpu and by_masks:  # Each mask is a wait for the device.
        return relations >= 4 or 2 * edges * values >= MIN_GPU_ELEMENTS
    if on_gpu:  # Each relation takes three launches.
        return 2 * edges * values >= (4 + relations) * MIN_GPU_ELEMENTS
    if by_masks:  # The nanoseconds that are gained.
        return 240_000 * relations + edges * (8 * relations + 2 * values - 40) >= 900_000
    return 3 * edges * (values - 8) >= 700_000 + 30_000 * relations


def too_small_reason(
    edge_index: Any, x: Any, node_dim: int, is_weighted: bool, module: Module | None = None
) -> Reason | None:
    """Why a layer without a twin passes the messages of these features faster on PyG's path.

    The `module`'s weights may show that its messages are wider than the features.
    """
    x = x[0] if isinstance(x, (tuple, list)) and x else x
    if not (isinstance(x, Tensor) and is_open_to_choice(edge_index)):
        return None
    if not -x.dim() <= node_dim < x.dim() or not (x.is_cpu or x.is_cuda):
        return None
    nodes, edges = x.size(node_dim), edge_index.size(1)
    width = x.numel() // max(nodes, 1)
    if is_weighted:
        return None if weighted_sum_pays(nodes, edges, width, x.is_cuda) else Why.TOO_SMALL()
    if module is not None and width < MIN_PROGRAM_WIDTH and edges >= MIN_WATCHED_EDGES:
        width = max(width, widest_product(module, width))
    if edge_program_pays(nodes, edges, width, x.is_cuda):
        return None
    widest = 0 if module is None or edges < MIN_EDGES else widest_product(module, width)
    is_large = _are_matrices(widest, width) and edge_program_pays(nodes, edges, widest, x.is_cuda)
    return None if is_large else Why.TOO_SMALL()


def likely_width(module: Module, width: int) -> int:
    """The width of the messages that a layer makes of features of `width`, as its weights suggest.

    A lone map to a few times that width is mostly split, as into query, key and value, or is the
    inside of a network on the nodes.
    """
    *_, second, widest = 0, 0, *sorted(_product_widths(module))
    is_lone = width >= MIN_WATCHED_WEIGHT and widest <= 4 * width
    return max(width, second if is_lone else widest_product(module, width))


def widest_product(module: Module, width: int) -> int:
    """The most values that one of the module's linear maps gives for a row.

    Matrices for features of `width` do not count if an activation follows, as no kernel takes them.
    """
    widest = max(_product_widths(module), default=0)
    if width < MIN_PROGRAM_WIDTH or not _are_matrices(widest, width):
        return widest
    return width if any(_activates(each, widest) for each in module.modules()) else widest


def _product_widths(module: Module) -> list[int]:
    return [len(p) for p in module.parameters() if not is_lazy(p) and p.dim() == 2]


def _are_matrices(values: int, width: int) -> bool:
    return 0 < MIN_PROGRAM_WIDTH * width <= values and not values % width


def _activates(network: Module, values: int) -> bool:
    """Whether something follows the network's last linear map, which gives so many values."""
    if isinstance(network, MLP):
        return not network.plain_last and network.out_channels == values
    if not isinstance(network, Sequential) or len(network) < 2:
        return False
    return values in (getattr(network[-2], name, 0) for name in ("out_features", "out_channels"))


# Recording and rewriting a layer's calls takes one to three milliseconds, which this many edges
# times channels repay. Sorting a new graph takes as long as PyG's whole call on fewer channels.
MIN_PROGRAM_ELEMENTS, MIN_PROGRAM_WIDTH = 1 << 20, 8
MIN_SPARSE_ELEMENTS = 1 << 21  # The same under `MAX_SPARSE_DEGREE`.

# With fewer edges a node, the copies of the nodes' rows would outweigh the edges'.
MIN_PROGRAM_DEGREE = 2

# A module's calls are watched from this many edges, and for their products from this many rows.
MIN_WATCHED_EDGES, MIN_WATCHED_ROWS = 2048, 4096
MIN_WATCHED_WEIGHT = 32  # A product with fewer rows or columns of weights stays with torch.

# The values in a block's widest tensor. They fit a CPU's cache, and keep a GPU's launches few.
CPU_BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS = 1 << 18, 1 << 24


def edge_program_pays(nodes: int, edges: int, width: int, on_gpu: bool) -> bool:
    """Whether to defer a gather of `width` values an edge, rather than leave it to torch."""
    least = MIN_SPARSE_ELEMENTS if edges < MAX_SPARSE_DEGREE * nodes else MIN_PROGRAM_ELEMENTS
    is_large = edges * width >= (MIN_GPU_ELEMENTS if on_gpu else least)
    return is_large and width >= MIN_PROGRAM_WIDTH and edges >= MIN_PROGRAM_DEGREE * nodes


def pays_on_nodes(nodes: int, edges: int) -> bool:
    """Whether to move work from the edges to the nodes, which also copies the nodes' rows."""
    return 2 * edges >= 3 * nodes


def joint_table_pays(rows: int, edges: int) -> bool:
    """Whether to add up two tables in every combination, as for a bond's few categories."""
    return rows <= min(edges // 16, 512)


def matrices_pay(
    nodes: int, edges: int, hidden: int, kept: int, other: int, is_shared: bool
) -> bool:
    """Whether `hidden × kept` values a node take less time than `kept × other` an edge.

    The unit is one multiplication in a large product. Matrices that are shared are made anyway.
    """
    as_written = edges * other * (28 + (0 if is_shared else hidden))
    moved = hidden * (nodes * (other + 16) + 2 * edges) + 32 * edges
    return moved <= as_written


def matrix_blocks_pay(values: int, device: torch.device) -> bool:
    """Whether the edges' matrices are so far beyond the cache that cheap ones gain by blocks."""
    return device.type == "cpu" and values >= 1 << 24


def products_by_type_pay(types: int, edges: int, width: int, device: torch.device) -> bool:
    """Whether a sort, and a product for each type, beat a matrix of `width` values an edge."""
    return width >= 32 and edges * width >= types * (1 << 13 if device.type == "cpu" else 1 << 22)


def blocks_pay(has_products: bool, needs_grad: bool, on_gpu: bool) -> bool:
    """Whether blocks cost no time. In training they make each product four times for three."""
    return has_products and not needs_grad and not on_gpu


# A kernel makes a filter twice as often as torch does, which keeps it. Up to this many basis
# functions, that costs less than writing and reading the filter.
MAX_FILTER_BASIS = 64


def edges_in_a_filter_block(nodes: int, width: int, device: torch.device) -> int:
    """A power of two. It must repay sorting the block, and adding up whole tensors of nodes."""
    return max(2 * edges_in_a_block(width, device), 1 << (2 * nodes).bit_length())


def edges_in_a_block(width: int, device: torch.device) -> int:
    """A power of two."""
    elements = CPU_BLOCK_ELEMENTS if device.type == "cpu" else GPU_BLOCK_ELEMENTS
    return 1 << max(elements // width, 64).bit_length() - 1
