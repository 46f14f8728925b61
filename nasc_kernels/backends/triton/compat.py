"""All that the package knows of Triton's insides: how to launch a compiled kernel again.

At each launch Triton's JIT binds the arguments, specialises them and hashes the result, which takes
several times as long as the launch. A `Launcher` asks it once for each signature and keeps the
answer. Its signatures tell apart at least what the JIT does. That is known only of some releases
and of NVIDIA's target, so everything else goes through the JIT, as do launches that a hook watches.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import triton
from torch import Tensor
from triton.runtime import JITFunction, driver

_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
IS_KNOWN = (3, 4) <= _RELEASE <= (3, 9)

_UNSPECIALISED = {type(None), float, bool}  # Of these arguments, only the type counts.
_knobs = triton.knobs.runtime


class Launcher:
    """Launches one kernel on the current device and stream."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._keeps = IS_KNOWN and isinstance(kernel, JITFunction)  # The interpreter's is not.
        parameters = inspect.signature(kernel.fn).parameters.values()
        self._names = [each.name for each in parameters]
        constants = [i for i, each in enumerate(parameters) if "constexpr" in str(each.annotation)]
        self._constants = itemgetter(*constants)
        self._compiled: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(
        self,
        programs: int,
        blocks: int,
        args: tuple[Any, ...],
        constants: tuple[Any, ...],
        options: Callable[[Any], dict[str, Any]],
    ) -> None:
        """`constants` follow `args`. The compiler's `options` depend on the last of them alone."""
        enter, leave = _knobs.launch_enter_hook, _knobs.launch_exit_hook
        # A hook is None or a function, or in later releases a chain that may be empty.
        if not self._keeps or getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            self._through_jit((programs, blocks), args, constants, options)
            return
        active, given = driver.active, args + constants
        device = active.get_current_device()
        kinds = [
            (arg.dtype, arg.data_ptr() & 15 == 0)
            if (kind := type(arg)) is Tensor
            else kind
            if kind in _UNSPECIALISED
            else (arg == 1, arg & 15 == 0, (arg >> 31) in (0, -1), arg >> 63)
            if kind is int
            else (arg.dtype, arg.data_ptr() & 15 == 0)
            if isinstance(arg, Tensor)
            else arg
            for arg in args
        ]
        signature = (device, self._constants(given), *kinds)
        if (known := self._compiled.get(signature)) is not None:
            run, function, metadata, _ = known
            stream = active.get_current_stream(device)
            run(programs, blocks, 1, stream, function, metadata, None, None, None, *given)
            return
        compiled = self._through_jit((programs, blocks), args, constants, options)
        # AMD's target also specialises on the size of a tensor's storage.
        if getattr(compiled, "function", None) and compiled.metadata.target.backend == "cuda":
            parts = compiled.run, compiled.function, compiled.packed_metadata
            self._compiled[signature] = (*parts, compiled)  # Its code is unloaded when it goes.

    def _through_jit(
        self,
        grid: tuple[int, int],
        args: tuple[Any, ...],
        constants: tuple[Any, ...],
        options: Callable[[Any], dict[str, Any]],
    ) -> Any:
        named = dict(zip(self._names[len(args) :], constants, strict=True))
        return self.kernel[grid](*args, **named, **options(constants[-1]))
