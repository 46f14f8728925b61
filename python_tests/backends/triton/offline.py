"""Compiles what the launchers would launch, for a GPU that need not be there.

    python -m python_tests.backends.triton.offline TARGET:SUITE...

prints a JSON record for each kernel. The interpreter and the compiler cannot share a process.
"""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from bench.gpu.kernels import cases, filters, message_cases
from bench.gpu.kernels.dot_attention import dot_attention
from bench.gpu.kernels.outer import outer
from nasc_kernels.backends import reference
from nasc_kernels.backends import triton as kernels
from nasc_kernels.backends.interface import Neighbours, Schedule, Sorting, Weighting
from nasc_kernels.backends.triton import padding, readiness, small, tiles

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def benchmark_shapes(graph, dtype):
    yield cases.propagate(graph, 128, dtype, tail=True)
    yield cases.propagate_mix(graph, 128, dtype)
    yield cases.edge_dot(graph, 128, dtype)
    yield cases.epilogue(64, 128, dtype)
    yield cases.gate_backward(64, 128, dtype)
    yield cases.attention(graph, 4, 32, dtype)


def fp32(graph):
    return benchmark_shapes(graph, torch.float32)


def bf16(graph):
    return benchmark_shapes(graph, torch.bfloat16)


def message_forms(graph):
    yield cases.messages(graph, 4, 32)
    yield cases.messages(graph, 1, 47, torch.bfloat16, 1, "tanh", "dst", 3)
    yield cases.messages_by_slope(graph, 1, 128)
    yield dot_attention(graph, 4, 32, edge=16, extras=True)
    yield message_cases.pair_and_softmax(graph, 128)
    yield outer(graph, 128, 32)
    yield filters.filter_pass(graph, 64, 21, heads=(3, 1, 3))
    yield filters.smooth(64, 128)


def edge_options(graph):
    yield cases.attention(graph, 2, 4, torch.float16, edge=2, p=0.5, extras=True)


def other_options(graph):
    """With the suites above, these take every compile-time branch."""
    yield cases.propagate_mix(graph, 47, torch.float16, gated=False)
    yield cases.epilogue(64, 47, torch.float16, relu=False, p=0, skip="channel")
    yield cases.gate_backward(64, 47, torch.float16, "channel", with_grad_h=False)
    yield cases.attention(graph, 8, 8, v2=False, edge="full", p=0.5, extras=True)


def preparation(graph):
    """A kernel that is only compiled leaves its results unwritten, so these make up their own."""
    edges = torch.tensor([[0, 2, 1] * 9, [1, 2, 0] * 9])
    found = reference.survey(edges, None)._replace(longest=(9, 9))
    weighting = Weighting(torch.float32, torch.ones(30), sym=True, mean=True)
    whole = Neighbours(torch.tensor([0, 1]), torch.zeros(1, dtype=torch.int32), False)
    tile = tiles.tile_for("propagate", torch.float32, 1, 7, False)._replace(stored=8)
    yield cases.Call(lambda backend: backend.survey(edges, (3, 3)), ())
    for side in (found, found._replace(longest=(1, 1))):
        sorting = Sorting(side, 0, 3, 3, True, 3, True)
        for places in (0, small.MAX_PLACES):
            with mock.patch.object(small, "MAX_PLACES", places):
                yield cases.Call(lambda backend, each: backend.build(each, weighting), (sorting,))
    unweighted = Weighting(torch.float32, None, True, True, target_rowptr=whole.rowptr)
    yield cases.Call(lambda backend: backend.build(sorting, unweighted), ())
    yield cases.Call(lambda backend: padding.padded(torch.ones(3, 7), tile), ())
    pairs = [(edges, edges.int()), (edges[0], edges[0]), (torch.ones(3).bfloat16(),) * 2]
    yield cases.Call(lambda backend: backend.same_contents(pairs), ())
    yield cases.Call(lambda backend: readiness.launch_trial(), ())
    yield cases.Call(_sample, (whole,))
    yield cases.Call(_sample, (whole._replace(with_entries=True),))


def _sample(backend, whole):
    with mock.patch.object(torch.Tensor, "tolist", lambda _: [0, 1, 0, 1, 1, 1]):
        backend.sample(whole, torch.zeros(1, dtype=torch.long), [1], None)


def odd_widths(graph):
    for from_entries in (2**13, 0):
        with mock.patch.multiple(padding, _FROM_ENTRIES=from_entries, _FROM_DEGREE=0):
            for dtype in (torch.float32, torch.bfloat16):
                for heads, width in ((1, 3), (1, 7), (8, 7), (1, 47), (3, 47)):
                    yield cases.propagate_mix(graph, heads * width, dtype)
                    yield cases.attention(graph, heads, width, dtype)
                    yield cases.attention(graph, heads, width, dtype, v2=False, p=0.5)


def widths(graph):
    for width in (1, 7, 47, 100, 716, 2048):
        yield cases.propagate(graph, width, weighted=False)
        yield cases.propagate_mix(graph, width)
        yield cases.edge_dot(graph, width)
        yield cases.epilogue(64, width)
        yield cases.gate_backward(64, width)
        yield cases.attention(graph, 1, width)
    yield cases.attention(graph, 8, 8, p=0.5)
    for heads, channels in ((8, 8), (1, 16), (1, 40), (1, 64), (4, 64)):
        yield cases.attention(graph, heads, channels)
    yield cases.attention(graph, 4, 32, extras=True)
    yield cases.attention(graph, 4, 32, torch.bfloat16, torch.float32)
    yield cases.attention(graph, 4, 32, v2=False)
    yield cases.attention(graph, 4, 32, torch.bfloat16, torch.float32, p=0.5, extras=True)
    yield cases.attention(graph, 4, 32, edge="full")
    yield cases.attention(graph, 4, 32, edge=16)
    yield cases.messages(graph, 1, 128, act="relu", edge=17)
    yield from message_cases.layers(graph, 128)
    yield filters.filter_pass(graph, 128, 65, each=True)
    yield filters.filter_pass(graph, 128, 0, torch.bfloat16, each=True)
    yield filters.smooth(64, 47, "silu")
    for width, heads in ((47, 3), (128, 4), (128, 9), (716, 3)):
        yield filters.filter_pass(graph, width, 21, heads=(heads,) * 3)


def dot_widths(graph):
    yield dot_attention(graph, 4, 32)
    yield dot_attention(graph, 16, 32, edge=11)
    yield dot_attention(graph, 8, 16, torch.bfloat16, edge=128, extras=True)
    yield dot_attention(graph, 8, 4, edge="full")
    yield dot_attention(graph, 3, 47, torch.float16, edge=600, value=(7, "full"))


SUITES = {
    suite.__name__: suite
    for suite in (
        fp32,
        bf16,
        message_forms,
        edge_options,
        preparation,
        other_options,
        odd_widths,
        widths,
        dot_widths,
    )
}


def entry_kernels():
    """The names of the jitted functions that no other one calls."""
    modules = pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
    members = [m for module in modules for m in vars(importlib.import_module(module.name)).values()]
    jitted = {m.__name__: m.src for m in members if isinstance(m, JITFunction)}
    calls = {name: sum(f"{name}(" in src for src in jitted.values()) for name in jitted}
    return sorted(name for name, count in calls.items() if count == 1)


def compile_launches(target, calls, run=JITFunction.run):
    """Each distinct kernel that the calls launch, compiled and never run."""
    compiled = {}

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = (kernel, kwargs.get("MERGE", False))

    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target.arch,  # Compiled kernels are cached by device.
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    JITFunction.run = compile_only
    for call in calls:
        call.on(kernels)
    return compiled.values()


def describe(kernel, merge):
    """Registers, bytes spilled, and the bits that each load of a whole block of features moves."""
    record = {"name": kernel.name, "merge": merge}
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        wide_loads = len(re.findall(r"ld\.global\S*\.(v4\.b32|v2\.b64)", kernel.asm["ptx"]))
    else:
        code = kernel.asm["amdgcn"]
        registers = re.search(r"\.vgpr_count:\s+(\d+)", code)[1]
        spilled = re.search(r"\.private_segment_fixed_size:\s+(\d+)", code)[1]
        wide_loads = len(re.findall(r"(global|buffer)_load_dwordx4", code))
    record |= {"registers": int(registers), "spilled": int(spilled), "wide_loads": wide_loads}
    return record | {"feature_load_bits": _feature_load_bits(kernel.asm["ttgir"])}


def _feature_load_bits(ttgir):
    """Adjacent bits a thread, for each float load that runs along the channels."""
    adjacent = dict(re.findall(r"(#\w+) = #ttg.blocked<{sizePerThread = \[[\d, ]*?(\d+)\]", ttgir))
    pattern = r"(?:tt\.load|buffer_load) .* tensor<\d+x(\d+)x(?:!tt.ptr<)?b?f(\d+)>?, (#\w+)>"
    loads = re.findall(pattern, ttgir)
    return [int(bits) * int(adjacent[layout]) for size, bits, layout in loads if int(size) > 1]


def _graph():
    """Patterns with hubs. Their schedules are never read, since no kernel runs."""
    with mock.patch.object(cases, "kernels", reference):
        patterns = cases.hub_graph()
    table = torch.empty(tiles.MAX_ITEMS, 4, dtype=torch.int64)
    return [replace(each, schedule=Schedule(table, table, 20, 2, 8)) for each in patterns]


def main(jobs):
    records = {}
    for job in jobs:
        target, suite = job.split(":")
        tiles._LANE_FACTOR = TARGETS[target].warp_size // 32
        with tiles.use_table(tiles.changed(hub_limit=6)):
            compiled = compile_launches(TARGETS[target], SUITES[suite](_graph()))
        records[job] = [describe(*kernel) for kernel in compiled]
    print(json.dumps({"entries": entry_kernels(), "kernels": records}))


if __name__ == "__main__":
    main(sys.argv[1:])
