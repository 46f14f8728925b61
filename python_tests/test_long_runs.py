import gc
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import nasc_kernels as nk
from nasc_kernels.graph import cache
from python_tests.support import LAYERS, Square, small_graph


def usage_before_and_after(steps):
    layers = [nk.nn.GATv2Conv(16, 8, 2, dropout=0.1), nk.nn.NASCConv(16), nk.nn.GCNConv(16, 16)]

    def train(count):
        for step in range(count):
            x, index = torch.randn(200 + step % 50, 16), torch.randint(200, (2, 3000))
            x = layers[0](x, index)
            x = layers[1](x, nk.Graph.from_edge_index(index, len(x)))
            layers[2](x, index, torch.rand(3000)).sum().backward()
        return psutil.Process().memory_info().rss, len(gc.get_objects()), len(cache._entries)

    gc.disable()  # Nothing may wait for the cycle collector, which does not see tensors' sizes.
    return train(100), train(steps)


@pytest.mark.parametrize("steps", [600, pytest.param(10_000, marks=pytest.mark.slow)])
def test_memory_is_flat_on_fresh_graphs(steps):
    # In a new process: in a heap that other tests have left on huge pages, a byte can cost 2 MiB.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        before, after = pool.submit(usage_before_and_after, steps).result()
    assert after[0] - before[0] < 4 * 2**20  # One step's preparation is about 0.25 MiB.
    assert after[1] - before[1] < 200 and after[2] == before[2]


@pytest.mark.parametrize("name", LAYERS)
def test_threads_share_a_layer_and_a_graph(name):
    layer, index = Square(name, 16), small_graph(300, 9000)
    inputs = [torch.randn(300, 16, requires_grad=True) for _ in range(4)]

    def step(x, edges):
        out = layer(x, edges)
        return out, *torch.autograd.grad(out.square().sum(), x)

    expected = [step(x, index) for x in inputs]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            for edges in (index.clone(), nk.Graph.from_edge_index(index, 300)):
                found = list(pool.map(step, inputs * 2, [edges] * 8))
                torch.testing.assert_close(found, expected * 2)
    finally:
        sys.setswitchinterval(interval)


class Smoothed(torch.utils.data.Dataset):
    def __init__(self):
        self.x = torch.randn(2000, 32)
        self.graph = nk.Graph.from_edge_index(torch.randint(2000, (2, 100_000)), 2000)

    def __len__(self):
        return 2

    def __getitem__(self, i):
        return nk.ops.spmm(self.x + i, self.graph, norm=("sym", "mean")[i]), self.graph


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.thorough)])
def test_data_loader_workers_compute_and_send_graphs(start):
    from python_tests.test_long_runs import Smoothed  # By the name that a new process imports.

    dataset, before = Smoothed(), torch.get_num_threads()
    torch.set_num_threads(2)  # The parent's thread pool is running when the worker starts.
    try:
        dataset[0]
        loader = DataLoader(
            dataset, None, num_workers=1, multiprocessing_context=start, timeout=300
        )
        for i, (out, graph) in enumerate(loader):
            assert torch.equal(out, dataset[i][0])
            assert torch.equal(graph.edge_index, dataset.graph.edge_index)
    finally:
        torch.set_num_threads(before)
