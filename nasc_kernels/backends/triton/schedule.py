"""The work schedule of a pattern: its rows as items of bounded length, longest first.

A row longer than the hub limit is cut into even pieces. Each piece leaves its result in a slot of
a scratch buffer, and a second launch merges a hub's slots in order. Counting hubs would make the
host wait for the device, so all sizes are upper bounds and the tables end in padding.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from nasc_kernels.backends import reference
from nasc_kernels.backends.interface import Csr, Form, Schedule, Sorting, Weighting
from nasc_kernels.backends.triton import tiles

# Pieces grow past the hub limit rather than outnumber this by more than the hubs, which bounds the
# scratch memory. So many pieces keep any GPU busy.
_MAX_CUTS = 2**16


def build(sorting: Sorting, weighting: Weighting | None) -> Form:
    csr, values = reference.build(sorting, weighting)
    return Form(csr if csr.schedule else replace(csr, schedule=schedule_for(csr)), values)


def schedule_for(csr: Csr) -> Schedule:
    limit = max(tiles.hub_limit(), tiles.ceil_div(csr.col.numel(), _MAX_CUTS))
    return csr.schedule or _build(csr, limit)


def _build(csr: Csr, limit: int) -> Schedule:
    rows, entries = csr.num_rows, csr.col.numel()
    if rows == 0:
        nothing = csr.rowptr.new_empty((0, 4))
        return Schedule(nothing, nothing, 0, 0, 0)
    max_cuts, max_hubs = entries // limit, min(rows, entries // (limit + 1))
    degree, order = csr.rowptr.diff().sort(descending=True, stable=True)
    pieces = ((degree + (limit - 1)) // limit).clamp_(min=1)
    ends = pieces.cumsum(0)
    by_rank = torch.stack([ends - pieces, pieces, order, csr.rowptr[order], degree])

    # Hubs come first, so a piece's own position serves as its slot.
    item = _whole_tiles(rows + max_cuts, order.device)
    rank = torch.searchsorted(ends, item, right=True)
    first, count, row, begin, size = by_rank[:, rank.clamp(max=rows - 1)]
    piece = item - first
    start, stop = size * piece // count, size * (piece + 1) // count
    items = _table(rank < rows, begin + start, stop - start, row, torch.where(count > 1, item, -1))

    rank = _whole_tiles(max_hubs, order.device)
    first, count, row = by_rank[:3, rank.clamp(max=rows - 1)]
    hubs = _table((rank < rows) & (count > 1), first, count, row, torch.full_like(row, -1))
    return Schedule(items, hubs, rows + max_cuts, max_hubs, max_cuts + max_hubs)


def _whole_tiles(count: int, device: torch.device) -> Tensor:
    return torch.arange(tiles.ceil_div(count, tiles.MAX_ITEMS) * tiles.MAX_ITEMS, device=device)


def _table(is_real: Tensor, *fields: Tensor) -> Tensor:
    return torch.where(is_real[:, None], torch.stack(fields, dim=1), -1)
