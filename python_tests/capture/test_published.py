"""The published edge networks give stock's results in every setting that people train them in."""

import copy
import gc
import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import nasc_kernels as nk
from nasc_kernels.bench.cases.published import CASES, build
from nasc_kernels.capture.scope import Scope
from nasc_kernels.edges.expression import NARROW
from nasc_kernels.runtime.measure import memory_use
from nasc_kernels.runtime.records import Way
from python_tests import precision
from python_tests.support import (
    assert_accurate,
    device_of,
    has_gained,
    largest,
    leaves_of,
    needs_triton,
    using,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("small_blocks")

REPEATED = ("mesh-recompute", "equivariant-recompute", "edgeconv-recompute")
NAMES = [name for name in CASES if name not in REPEATED]
FORCES = ["schnet-recompute", "painn-recompute"]
SAMPLE = ["mesh-256", "mesh-selected", "equivariant", "gated", "pointnet-recompute", *FORCES]
every_case = pytest.mark.parametrize("name", NAMES)
some_cases = pytest.mark.parametrize("name", SAMPLE)
both_modes = pytest.mark.parametrize("recompute", [False, True], ids=["default", "recompute"])


def fused_copy(problem, recompute, dtype=torch.float64, device="cpu"):
    own = problem.to(device, dtype)
    nk.fuse(own.module, include=own.include, recompute=recompute)
    return own


def pair(name, recompute):
    stock = build(name, small=True).to("cpu", torch.float64)
    return fused_copy(stock, recompute), stock


def step(problem, call=None):
    return with_gradients(problem.forward(call), problem.leaves())


def assert_agree(run, fused, stock, recompute):
    with nk.record_calls() as record:
        found = run(fused)
    assert has_gained(record)
    assert not recompute or any(Way.BLOCKS in each.ways for each in record.programs)
    expected = run(stock)
    noise = 1e-13 * max(map(largest, expected))  # A bias before a batch norm has no other gradient.
    for mine, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0, atol=1e-9 * largest(theirs) + noise)
    for mine, theirs in zip(fused.module.buffers(), stock.module.buffers(), strict=True):
        torch.testing.assert_close(mine, theirs)
    return record


@every_case
@both_modes
def test_a_training_step(name, recompute):
    record = assert_agree(step, *pair(name, recompute), recompute)
    assert not (recompute and record.fallbacks) or name == "pna"


@every_case
@both_modes
def test_second_derivatives(name, recompute):
    def run(problem):
        loss = sum(out.sin().sum() for out in problem.forward())
        grads = torch.autograd.grad(loss, problem.leaves(), create_graph=True)
        return with_gradients(grads, problem.leaves())

    assert_agree(run, *pair(name, recompute), recompute)


@pytest.mark.sampled
@every_case
@both_modes
@pytest.mark.parametrize(
    ("autocast", "offset"), [(torch.bfloat16, 0), (torch.float16, 3), (None, 1000)]
)
def test_the_precision_rule(name, recompute, autocast, offset):
    stock = build(name, small=True)
    module = stock.module if stock.pos is None else Forces(stock.module)
    fused = nk.fuse(copy.deepcopy(module), include=stock.include, recompute=recompute)
    with torch.no_grad():
        for tensor in leaves_of(stock.inputs):
            tensor += offset
    inputs = stock.inputs[stock.pos is not None :]
    with nk.record_calls() as record, mock.patch.object(precision, "running", using):
        assert precision.assert_as_precise("cpu", fused, module, *inputs, autocast=autocast)
    assert has_gained(record) if recompute else record.programs  # Half precision stops a rewrite.


class Forces(torch.nn.Module):
    def __init__(self, energy):
        super().__init__()
        self.energy = energy

    def forward(self, pos, edge_index):
        energy = self.energy(torch.arange(len(pos)) % 8, pos, edge_index)
        return energy, torch.autograd.grad(energy.sum(), pos, create_graph=True)[0]


@pytest.mark.parametrize("name", FORCES)
@pytest.mark.parametrize("is_checkpointed", [False, True])
@both_modes
def test_forces_inside_an_included_model(name, is_checkpointed, recompute):
    stock, calls = build(name, small=True).to("cpu", torch.float64), []
    stock = replace(stock, module=Forces(stock.module), inputs=stock.inputs[1:], pos=None)
    stock = replace(stock, include=(Forces,))

    def run(problem):
        def counted(*inputs):
            calls.append(problem is stock)
            return problem.module(*inputs)

        again = partial(checkpoint, counted, use_reentrant=False)
        return step(problem, again if is_checkpointed else counted)

    assert_agree(run, fused_copy(stock, recompute), stock, recompute)
    assert calls.count(False) == calls.count(True)


class Checkpointed(torch.nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, *inputs):
        return checkpoint(self.inner, *inputs, use_reentrant=self.reentrant)


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["mesh-256", "mesh-selected", "equivariant", "gated", "pna"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_included", [False, True])
@both_modes
def test_checkpointing(name, reentrant, is_included, recompute):
    stock = build(name, small=True).to("cpu", torch.float64)
    include = stock.include + (Checkpointed,) * is_included
    stock = replace(stock, module=Checkpointed(stock.module, reentrant), include=include)

    def run(problem):
        outputs = problem.forward()
        sum(out.sin().sum() for out in outputs).backward()
        return [*outputs, *(leaf.grad for leaf in problem.leaves())]

    assert_agree(run, fused_copy(stock, recompute), stock, recompute=False)


@pytest.mark.sampled
@every_case
@both_modes
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(name, recompute, mode):
    def run(problem):
        with mode():
            outputs = leaves_of(problem.module.eval()(*problem.to("cpu", torch.float64).inputs))
        assert all(type(out) is torch.Tensor and not out.requires_grad for out in outputs)
        return outputs

    assert_agree(run, *pair(name, recompute), recompute=False)


@pytest.mark.sampled
@some_cases
@both_modes
@pytest.mark.parametrize("frozen", ["parameters", "inputs", "every other"])
def test_frozen_tensors(name, recompute, frozen):
    def run(problem):
        leaves, count = problem.leaves(), len(list(problem.module.parameters()))
        chosen = {"parameters": leaves[-count:], "inputs": leaves[:-count]}.get(frozen, leaves[::2])
        for leaf in chosen:
            leaf.requires_grad_(False)
        return with_gradients(problem.forward(), problem.leaves() or [problem.inputs[problem.pos]])

    assert_agree(run, *pair(name, recompute), recompute)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    store = distributed.FileStore(str(tmp_path_factory.mktemp("ranks") / "store"), 1)
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.sampled
@some_cases
@both_modes
@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "find_unused_parameters"])
def test_distributed_data_parallel(one_rank, name, recompute, option):
    def run(problem):
        wrapped = DistributedDataParallel(problem.module, **{option: True})
        for _ in range(2):  # The second step fails if a parameter's hook did not fire in the first.
            sum(out.sin().sum() for out in problem.forward(wrapped)).backward()
        return [leaf.grad for leaf in problem.leaves()]

    assert_agree(run, *pair(name, recompute), recompute)


@pytest.mark.sampled(at_most=3)
@every_case
def test_recompute_keeps_nothing_of_edges_times_channels(name):
    """Each edge is given four times, so whatever is kept for the edges grows and nothing else."""
    problem = fused_copy(build(name, small=True), True, torch.float32)
    edges = problem.num_edges

    def kept(times):
        def repeated(value):
            if isinstance(value, tuple) or edges not in value.shape:
                return value
            many = torch.cat([value.detach()] * times, value.shape.index(edges))
            return many.requires_grad_(value.requires_grad)

        own = replace(problem, inputs=tuple(map(repeated, problem.inputs)))
        outputs = own.forward()
        return memory_use(own.forward, "cpu").kept - sum(out.nbytes for out in outputs)

    def kept_by_stock(times):
        nk.unfuse(problem.module)
        return kept(times)

    floats = (kept(4) - kept(2)) / (2 * edges * 4)
    if name in FORCES:  # The radial basis and its derivatives are computed outside the layers.
        stocks = (kept_by_stock(4) - kept_by_stock(2)) / (2 * edges * 4)
        assert floats < 0.4 * stocks
    else:
        # One stores its gate. The other's variance needs its messages, for the precision rule.
        stored = {"gated": 24, "pna": 5 * 20}.get(name, 0)
        assert floats - stored <= NARROW


@pytest.mark.sampled
@every_case
@both_modes
@pytest.mark.parametrize("runs_backward", [False, True])
def test_memory_is_freed_without_the_collector(name, recompute, runs_backward):
    problem, scopes = fused_copy(build(name, small=True), recompute, torch.float32), []
    start = Scope.__init__

    def run():
        step(problem) if runs_backward else problem.forward()

    def noted(scope, *args, **kwargs):
        scopes.append(weakref.ref(scope))
        start(scope, *args, **kwargs)

    run()
    gc.disable()
    try:
        with mock.patch.object(Scope, "__init__", noted), mock.patch("gc.collect"):
            left = memory_use(run, "cpu").kept
        assert scopes and not any(ref() for ref in scopes)
    finally:
        gc.enable()
    assert left < 4 * 20 * problem.num_edges / 4


@needs_triton
def test_on_triton():
    stock = build("edgeconv", small=True)
    stock = replace(stock, inputs=(stock.inputs[0], stock.inputs[1][:, ::8]))
    with using("triton") as record:
        found = step(fused_copy(stock, False, torch.float32, device_of("triton")))
    assert Way.KERNEL in record.programs[0].ways
    assert_accurate(found, step(stock.to("cpu", torch.float64)), step(stock))
