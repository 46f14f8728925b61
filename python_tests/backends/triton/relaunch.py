"""Checks that a kept kernel is the one that Triton's JIT would choose, on a driver that only logs.

    python -m python_tests.backends.triton.relaunch

The interpreter and the compiler cannot share a process.
"""

from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from nasc_kernels.backends.triton import compat


@triton.jit
def _kernel(x_ptr, y_ptr, count, scale, NAME: tl.constexpr, RUN: tl.constexpr):
    pass


class Driver:
    def __init__(self, target):
        self.target, self.device, self.stream, self.launches, self.utils = target, 0, 0, [], self

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return f"{self.target.backend}:{self.device}"

    def get_current_stream(self, device):
        return self.stream

    def get_device_properties(self, device):
        return {"max_shared_mem": 2**16}

    def load_binary(self, name, binary, shared, device):
        return name, object(), 32, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        # All but the metadata for hooks and the hooks themselves.
        return lambda *args: self.launches.append([*args[:6], *map(id, args[9:])])


def variants():
    x = torch.zeros(64)
    plain = {"x": x, "y": x, "count": 5, "scale": 0.5, "name": "a"}
    changes = {
        "x": [x[1:], x[4:], x.half(), torch.nn.Parameter(x)],
        "y": [None, x[2:]],
        "count": [1, 0, 7, 32, True, 2**31 - 1, 2**31, 2**31 + 1, -(2**31), -(2**31) - 1, 2**63],
        "scale": [1.0, 1],
        "name": ["b", 2, 3],
    }
    changed = [plain | {key: value} for key, values in changes.items() for value in values]
    return [tuple(each.values()) for each in (plain, *changed)]


def main():
    triton.runtime.driver.set_active(driver := Driver(GPUTarget("cuda", 90, 32)))
    launcher, real, asked = compat.Launcher(_kernel), JITFunction.run, []
    JITFunction.run = lambda *args, **named: asked.append(1) or real(*args, **named)

    def asks_the_jit(args):
        asked.clear()
        launcher(3, 2, args, (64,), lambda run: {"num_warps": 2, "enable_fp_fusion": True})
        has_asked = bool(asked)
        _kernel[3, 2](*args, 64, num_warps=2, enable_fp_fusion=True)
        assert driver.launches.pop() == driver.launches.pop(), args
        return has_asked

    plain, *others = variants()
    for args in (plain, *others):
        asks_the_jit(args)
    driver.stream = 7
    assert [asks_the_jit(args) for args in (plain, *others)] == [not compat.IS_KNOWN] * (
        1 + len(others)
    )
    driver.device = 1
    assert asks_the_jit(plain) and asks_the_jit(plain) != compat.IS_KNOWN
    with mock.patch.object(
        triton.knobs.runtime, "launch_exit_hook", SimpleNamespace(calls=[print])
    ):
        assert asks_the_jit(plain)
    driver.target = GPUTarget("hip", "gfx942", 64)
    assert asks_the_jit(plain) and asks_the_jit(plain)
    print("every launch agrees")


if __name__ == "__main__":
    main()
