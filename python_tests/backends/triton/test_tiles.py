"""The shipped tile table, which the other parity tests enlarge in the interpreter."""

import pytest
import torch

from bench.gpu.kernels import cases
from bench.gpu.kernels.parity import assert_matches_reference, kernels
from bench.gpu.kernels.support import INTERPRETED
from nasc_kernels.backends.triton import tiles

CALLS = {
    "propagate": lambda graph: cases.propagate(graph, 300, tail=True),
    "propagate_mix": lambda graph: cases.propagate_mix(graph, 128),
    "edge_dot": lambda graph: cases.edge_dot(graph, 128),
    "epilogue": lambda graph: cases.epilogue(graph[0].num_rows, 128),
    "gate_backward": lambda graph: cases.gate_backward(graph[0].num_rows, 128),
    "gatv2": lambda graph: cases.attention(graph, 4, 32),
    "odd propagate": lambda graph: cases.propagate(graph, 7, tail=True),
    "odd gatv2": lambda graph: cases.attention(graph, 1, 47),
    "gat": lambda graph: cases.attention(graph, 8, 8, v2=False),
}


@pytest.mark.usefixtures("small_hubs")
@pytest.mark.parametrize("name", CALLS)
def test_parity(name):
    assert_matches_reference(CALLS[name](cases.hub_graph(9, 7, 24)))


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize("name", CALLS)
def test_parity_and_same_bits_on_a_graph_that_fills_a_gpu(name):
    call = CALLS[name](cases.hub_graph(40_000, 50_000, 200_000))
    first = assert_matches_reference(call)
    for _ in range(3):
        torch.testing.assert_close(call.on(kernels), first, rtol=0, atol=0)


@pytest.mark.parametrize("entry", tiles.changed()["tiles"])
def test_every_entry_fits_any_shape(entry):
    kernel, bits = entry.split("/")
    dtype = torch.float32 if bits == "32" else torch.float16
    for heads, channels in [(1, 1), (3, 47), (8, 8), (100, 1), (2, 716), (1, 5000)]:
        tile = tiles.tile_for(kernel, dtype, heads, channels, True)
        assert tile.block_channels >= channels and tile.blocks * tile.block_heads >= heads
        assert tiles.MAX_ITEMS % tile.items == 0 and tile.edges >= 1
        assert all(size.bit_count() == 1 for size in (tile.block_rows, tile.warps))


def test_a_table_is_put_back_after_an_error():
    before = tiles.tile_for("propagate", torch.float32, 1, 128, False)
    with pytest.raises(KeyError), tiles.use_table(tiles.changed(only="propagate/32", edges=64)):
        assert tiles.tile_for("propagate", torch.float32, 1, 128, False).edges == 64
        assert tiles.tile_for("propagate", torch.float16, 1, 128, False).edges != 64
        raise KeyError
    assert tiles.tile_for("propagate", torch.float32, 1, 128, False) == before
