"""What only a GPU can show: host waits, CUDA graphs, streams and a second device."""

import copy

import pytest
import torch

import nasc_kernels as nk

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NODES, WIDTH = 3000, 32


class Model(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.convs = torch.nn.ModuleList(
            [
                nk.nn.GCNConv(WIDTH, WIDTH),
                nk.nn.GATv2Conv(WIDTH, WIDTH // 4, heads=4, dropout=dropout),
                nk.nn.NASCConv(WIDTH, alpha="node", dropout=dropout),
            ]
        )

    def forward(self, x, graph):
        for conv in self.convs:
            x = conv(x, graph)
        return x


def inputs(device="cuda"):
    """The same on every call. Node 0 is a hub in both directions."""
    generator = torch.Generator().manual_seed(0)
    edge_index = torch.randint(NODES, (2, 20_000), generator=generator)
    edge_index[0, :2000] = edge_index[1, -2000:] = 0
    x = torch.randn(NODES, WIDTH, generator=generator)
    return x.to(device), nk.Graph.from_edge_index(edge_index.to(device), NODES)


def step(model, x, graph):
    with nk.record_calls() as record:
        out = model(x, graph)
    assert record.fused == len(model.convs) and not record.fallbacks
    return out.detach(), *torch.autograd.grad(out.square().mean(), list(model.parameters()))


def test_a_prepared_graph_never_makes_the_host_wait():
    model = Model(dropout=0.5).cuda()
    step(model, *inputs())  # Compiles the kernels.
    x, graph = inputs()  # Its patterns and schedules are still to be built.
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(model, x, graph)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


def captured(action):
    """A CUDA graph of `action`, which has run once for real, and the tensors it returns."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        action()
    torch.cuda.current_stream().wait_stream(stream)
    recording = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording, stream=stream):
        return recording, action()


def test_a_captured_training_step_follows_the_eager_one():
    x, graph = inputs()

    def train(model):
        _, *grads = step(model, x, graph)
        with torch.no_grad():
            for parameter, grad in zip(model.parameters(), grads, strict=True):
                parameter -= 0.1 * grad

    eager = Model().cuda()
    replayed = copy.deepcopy(eager)
    recording, _ = captured(lambda: train(replayed))
    for _ in range(3):
        recording.replay()
    for _ in range(4):
        train(eager)
    torch.testing.assert_close(replayed.state_dict(), eager.state_dict())


def test_each_replay_draws_new_dropout():
    model, (x, graph) = Model(dropout=0.5).cuda(), inputs()
    recording, (out, *_) = captured(lambda: step(model, x, graph))
    recording.replay()
    first = out.clone()
    recording.replay()
    assert out.isfinite().all() and not torch.equal(out, first)


def test_kernels_wait_their_turn_on_a_side_stream():
    model, (x, graph) = Model().cuda(), inputs()
    expected, late = step(model, x, graph), torch.full_like(x, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # A kernel on any other stream would read the NaNs.
        results = step(model, late.copy_(x), graph)
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected)


def test_a_stream_waits_for_a_preparation_that_another_has_only_queued():
    model = Model().cuda()
    expected, (x, graph) = step(model, *inputs()), inputs()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        step(model, x, graph)
    torch.testing.assert_close(step(model, x, graph), expected)


def test_a_replay_outlives_later_forms_and_a_capture_leaves_no_empty_one():
    model, (x, graph) = Model(dropout=0.5).cuda().eval(), inputs()
    recording, (out, *_) = captured(lambda: step(model, x, graph))
    expected = step(model, x, graph)[0]
    step(model.train(), x, graph)  # Dropout needs the edges' ids, so it sorts again.
    _, unprepared = inputs()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        step(model.eval(), x, unprepared)
    recording.replay()
    torch.testing.assert_close((out, step(model, x, unprepared)[0]), (expected, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_the_second_gpu():
    model = Model()
    expected = step(model.to("cuda:0"), *inputs("cuda:0"))
    results = step(model.to("cuda:1"), *inputs("cuda:1"))
    assert torch.cuda.current_device() == 0 and results[0].device.index == 1
    torch.testing.assert_close(results, expected, check_device=False)
