"""The order that CUDA streams are given, with stand-ins that write down every wait."""

import threading
from contextlib import contextmanager

import pytest
import torch

import nasc_kernels as nk
from nasc_kernels.train import load_dataset
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.problem import prepare
from nasc_kernels.train.loop import prefetch
from nasc_kernels.train.loop.feeds import make_feed
from nasc_kernels.train.ranks import Ranks
from python_tests.support import small_graph

CPU = torch.device("cpu")


@pytest.fixture
def log(monkeypatch):
    entries, active = [], threading.local()

    class Stream:
        def __init__(self, device=None, name="side"):
            self.name, self.device = name, device

        def wait_stream(self, other):
            entries.append(f"{self.name} waits for {other.name}")

        def record_event(self):
            return Stream(name=f"an event on {self.name}")

        wait_event = wait_stream

    @contextmanager
    def use(stream):
        active.stream = stream
        yield
        del active.stream

    def pin(tensor):
        entries.append(f"pinned on {torch.cuda.current_stream().name}")
        return tensor

    main, empty = Stream(name="main"), torch.empty
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", use)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(active, "device", device))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(active, "device", 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: getattr(active, "stream", main))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", bool)
    monkeypatch.setattr(
        torch, "empty", lambda *args, pin_memory=False, **rest: empty(*args, **rest)
    )
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, s: entries.append(f"used on {s.name}")
    )
    return entries


def test_a_graphs_use_on_a_stream_follows_its_last_use_on_another(log, monkeypatch):
    x, graph = torch.randn(12, 3), nk.Graph(small_graph(), 12)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    for _ in range(2):
        nk.ops.spmm(x, graph)
    assert log == []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            nk.ops.spmm(x, graph)
    assert log == ["side waits for main"]
    del graph  # Its memory goes back to the first stream, which must not overtake the second.
    assert log[1:] == ["main waits for side"]


def test_batches_are_made_ahead_in_order_and_handed_over(log):
    made, is_ahead = [], threading.Event()

    def load(job, carry):
        made.append(threading.current_thread())
        if job == prefetch.DEPTH:
            is_ahead.set()
        return carry.rows(torch.arange(10), torch.tensor([job]))

    batches = prefetch.load_ahead(load, range(6), CPU)
    assert next(batches) == (0, 0) and is_ahead.wait(60)
    assert len(made) == prefetch.DEPTH + 1 and threading.current_thread() not in made
    assert [entry for entry in log if "pinned" not in entry] == [
        "main waits for an event on side",
        "used on main",
    ]
    assert list(batches) == [(job, job) for job in range(1, 6)] and log.count("pinned on side") == 6


def test_the_loaders_thread_works_on_its_ranks_gpu(log):
    second = torch.device("cuda", 1)
    batches = prefetch.load_ahead(lambda job, carry: torch.cuda.current_device(), [0, 1], second)
    assert list(batches) == [(0, second), (1, second)]


def test_a_loaders_error_reaches_the_trainer_and_ends_its_thread(log):
    with pytest.raises(ZeroDivisionError):
        list(prefetch.load_ahead(lambda job, carry: 1 / job, [1, 0, 2, 3, 4, 5], CPU))
    assert not any("nasc-loader" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize("model", ["nasc", "sgformer-nasc"])
def test_loading_ahead_gives_the_same_batches_under_one_seed(log, model):
    settings = Settings(
        model=model, batch_size=200, layers=2, fanout=(3, 3) if model == "nasc" else None
    )
    feed = make_feed(prepare(load_dataset("generated"), settings), settings, CPU)
    jobs = [items for items, _ in Ranks(CPU).deal(feed.items(0), 200, torch.Generator())]

    def contents(batch):
        x, graphs, *weights = batch.inputs
        graphs = graphs if isinstance(graphs, list) else [graphs]
        return [x, [graph.edge_index for graph in graphs], weights, batch.y, batch.rows]

    torch.manual_seed(1)
    expected = [contents(feed.load(job, 0, prefetch.Carrier(CPU))) for job in jobs]
    torch.manual_seed(1)
    ahead = prefetch.load_ahead(lambda job, carry: feed.load(job, 0, carry), jobs, CPU)
    torch.testing.assert_close([contents(batch) for _, batch in ahead], expected, rtol=0, atol=0)
    assert len(jobs) > 2 and "pinned on side" in log
